"""The only importer of onnxruntime, and the only user of its private names."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import onnx.parser
import torch

from .errors import OrtlabError
from .native_output import without_lines
from .torch_internals.tracing import from_capsule


def _import_runtime() -> Any:
    # Current builds would report to Microsoft, from threads whose absence kills a forked child as it exits.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # The training build would import its old PyTorch front end, which replaces torch.manual_seed.
    block = "onnxruntime.training" not in sys.modules
    if block:
        sys.modules["onnxruntime.training"] = None  # type: ignore[assignment]
    try:
        import onnxruntime
        import onnxruntime.capi._pybind_state
    except ImportError as error:
        raise OrtlabError(f"ONNX Runtime cannot be imported ({error}); `ortlab doctor` says how to mend it") from None
    finally:
        if block:
            del sys.modules["onnxruntime.training"]
    onnxruntime.disable_telemetry_events()  # Windows has no such variable, and the user may have imported ORT first
    return onnxruntime


ort = _import_runtime()
_native = ort.capi._pybind_state
HAS_TRAINING: bool = hasattr(_native, "GradientGraphBuilder")
# Older builds do not know DLPack's booleans: they take bytes, and a flag that says what those are.
BOOLS_AS_BYTES: bool = "is_bool_tensor" in _native.OrtValueVector.push_back.__doc__
PLACEHOLDER_DOMAIN = "org.pytorch.aten"
FATAL_ONLY = 4
_LOG_LINE = re.compile(rb"(\x1b\[[\d;]*m)?\d{4}-[\d\-:. ]+\[[VIWE]:onnxruntime:[^\n]*\n")
# ORT has no type of error for these.
_NO_MEMORY = re.compile(r"Failed to allocate memory|bad.alloc|Available memory of|Cannot allocate memory")
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter


class EngineFailure(OrtlabError):
    """ORT could not open or run a graph. Its own errors share no base, so they are given this one."""


def parse_model(graph: str) -> bytes:
    """From ONNX's text form, such as `(float x) => (float y) { y = Neg(x) }`."""
    opsets = '"" : 18, "com.microsoft" : 1, "com.microsoft.nchwc" : 1'
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> small {graph}").SerializeToString()


SMALLEST_MODEL = parse_model("(float x) => (float y) { y = Identity(x) }")


def _with_own_pool(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY
    if sys.float_info.min / 2 == 0:  # the first session of a process would undo torch.set_flush_denormal(True)
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
    return options


def quiet_run_options() -> Any:
    """A failed run raises, and need not be logged too."""
    options = ort.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options


def session_options(threads: int) -> Any:
    options = _with_own_pool(threads)
    if _has_global_pool():
        options.use_per_session_threads = False
        options.intra_op_num_threads = 0
    return options


def _has_global_pool() -> bool:
    """Whether the user has called `set_global_thread_pool_sizes`. It has no getter, but then forbids other pools.

    ortlab does not call it: every session with default options would fail, and the pool spins after each run.
    """
    if not hasattr(ort, "set_global_thread_pool_sizes"):
        return False
    try:
        _native.InferenceSession(_with_own_pool(threads=1), SMALLEST_MODEL, False, False)
    except RuntimeError:
        return True
    return False


def open_session(model: bytes, options: Any, **execution_providers: dict[str, str]) -> Any:
    """The native session, without the Python wrapper and its costs per call.

    ORT's default execution provider is best left unnamed. Named, the training build would hand every session the
    first one of the process, with the arena of whoever opened that.
    """
    try:
        session = _native.InferenceSession(options, model, False, False)
        session.initialize_session(list(execution_providers), list(execution_providers.values()), set())
    except Exception as error:
        raise _translated(error) from None
    return session


@functools.cache
def _ort_device(device: torch.device) -> Any:
    kind = getattr(_native.OrtDevice, device.type)()
    return _native.OrtDevice(kind, _native.OrtDevice.default_memory(), device.index or 0)


def _translated(error: Exception) -> Exception:
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        # Loops that retry with a smaller batch look for PyTorch's type, or for its words.
        return torch.OutOfMemoryError(
            f"ONNX Runtime is out of memory (DefaultCPUAllocator: can't allocate memory): {error}"
        )
    return EngineFailure(f"{type(error).__name__}: {error}")


def is_readable(tensor: torch.Tensor) -> bool:
    """ORT would crash on a tensor without memory, such as a fake, zero, freed or vmapped one."""
    try:
        return type(tensor) in _PLAIN_TENSORS and tensor.data_ptr() != 0
    except RuntimeError:
        return False


def empty_value(shape: Sequence[int], onnx_type: int, device: torch.device, arena: Any) -> Any:
    """From the registered allocator with this OrtMemoryInfo, if there is one and ORT is new enough."""
    from_arena = getattr(_native.OrtValue, "ortvalue_from_shape_and_onnx_type_for_memory_info", None)
    try:
        if arena and from_arena:
            return from_arena(shape, onnx_type, arena)
        return _native.OrtValue.ortvalue_from_shape_and_onnx_type(shape, onnx_type, _ort_device(device))
    except Exception as error:
        raise _translated(error) from None


def run_session(
    session: Any,
    options: Any,
    input_names: Sequence[str],
    capsules: Sequence[Any],
    are_bool: Sequence[bool],
    output_names: Sequence[str],
    device: torch.device,
    into: Sequence[Any] = (),
) -> list[Any]:
    """Runs on fresh DLPack capsules, `into` values of `empty_value`. A used capsule, or no outputs, would crash."""
    inputs, outputs = _native.OrtValueVector(), _native.OrtValueVector()
    for capsule, is_bool in zip(capsules, are_bool, strict=True):
        if is_bool:
            inputs.push_back(capsule, True)
        else:
            inputs.push_back(capsule)
    for value in into:
        outputs.push_back(value)
    places = [_ort_device(device)] * len(output_names)
    try:
        session.run_with_ortvaluevector(options, input_names, inputs, output_names, outputs, places)
    except Exception as error:
        raise _translated(error) from None
    return list(outputs.to_dlpacks(from_capsule))


def build_gradient_graph(model: bytes, output: str, inputs: set[str]) -> bytes:
    """ORT's gradient builder alone, without the fusions that ORTModule runs first and that change some results."""
    with without_log_lines():
        builder = _native.GradientGraphBuilder(model, {output}, inputs, "")
        builder.build()
        return builder.get_model()


def without_log_lines() -> contextlib.AbstractContextManager[None]:
    """Some parts of ORT log at a level of their own."""
    return without_lines(2, _LOG_LINE)


def register_placeholder(arity: int) -> str:
    """Teaches the builder an operator whose gradient is one placeholder node, and returns the operator's name."""
    name = f"ortlab_{arity}"
    attribute = _native.GradientNodeAttributeDefinition()
    attribute.name = "operator"
    attribute.value_json = '"own"'
    attribute.dtype = "string"
    attribute.is_tensor = False
    node = _native.GradientNodeDefinition()
    node.op_type = "ATen"
    node.domain = PLACEHOLDER_DOMAIN
    node.attributes = [attribute]
    node.inputs, node.outputs = ["GO(0)"], [f"GI({index})" for index in range(arity)]
    _native.register_gradient_definition(f"{PLACEHOLDER_DOMAIN}::ATen::{name}::", [node])
    return name
