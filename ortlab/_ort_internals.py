"""The only importer of onnxruntime, and the only user of its private names."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ._errors import OrtlabError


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
    return onnxruntime


ort = _import_runtime()
_native = ort.capi._pybind_state
HAS_TRAINING: bool = hasattr(_native, "GradientGraphBuilder")
# Older builds do not know DLPack's booleans: they take bytes, and a flag that says what those are.
BOOLS_AS_BYTES: bool = "is_bool_tensor" in _native.OrtValueVector.push_back.__doc__
PLACEHOLDER_DOMAIN = "org.pytorch.aten"
FATAL_ONLY = 4
_redirecting = threading.Lock()
_CPU = _native.OrtDevice(_native.OrtDevice.cpu(), _native.OrtDevice.default_memory(), 0)


def share_one_arena() -> None:
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    # Free blocks merge only within one chunk of the arena, so chunks are large; pages cost nothing until touched.
    sizes = {"initial_chunk_size_bytes": 1 << 10, "initial_growth_chunk_size_bytes": 1 << 30}
    settings = {"arena_extend_strategy": 0, "max_dead_bytes_per_chunk": 1 << 10, **sizes}
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(settings))


def open_session(model: bytes, options: Any) -> Any:
    """The native session, without the Python wrapper and its costs per call."""
    session = _native.InferenceSession(options, model, False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def run_session(
    session: Any,
    options: Any,
    input_names: Sequence[str],
    capsules: Sequence[Any],
    are_bool: Sequence[bool],
    output_names: Sequence[str],
    from_capsule: Callable[[Any], Any],
) -> list[Any]:
    """Runs on fresh DLPack capsules. A used capsule, or no outputs, would kill the process."""
    inputs, outputs = _native.OrtValueVector(), _native.OrtValueVector()
    for capsule, is_bool in zip(capsules, are_bool, strict=True):
        if is_bool:
            inputs.push_back(capsule, True)
        else:
            inputs.push_back(capsule)
    session.run_with_ortvaluevector(options, input_names, inputs, output_names, outputs, [_CPU] * len(output_names))
    return list(outputs.to_dlpacks(from_capsule))


def build_gradient_graph(model: bytes, output: str, inputs: set[str]) -> bytes:
    """ORT's gradient builder alone, without the fusions that ORTModule runs first and that change some results."""
    with _standard_error_closed():
        builder = _native.GradientGraphBuilder(model, {output}, inputs, "")
        builder.build()
        return builder.get_model()


@contextlib.contextmanager
def _standard_error_closed() -> Iterator[None]:
    """The builder logs at a level of its own, straight to the descriptor."""
    with _redirecting, Path(os.devnull).open("wb") as nowhere:
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def register_placeholder(arity: int) -> str:
    """Teaches the builder an operator whose gradient is one placeholder node, and returns the operator's name."""
    name = f"ortlab_{arity}"
    attribute = _native.GradientNodeAttributeDefinition()
    attribute.name, attribute.value_json, attribute.dtype, attribute.is_tensor = "operator", '"own"', "string", False
    node = _native.GradientNodeDefinition()
    node.op_type, node.domain, node.attributes = "ATen", PLACEHOLDER_DOMAIN, [attribute]
    node.inputs, node.outputs = ["GO(0)"], [f"GI({index})" for index in range(arity)]
    _native.register_gradient_definition(f"{PLACEHOLDER_DOMAIN}::ATen::{name}::", [node])
    return name
