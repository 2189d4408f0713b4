"""Private names of PyTorch that the engine needs: ATen schemas, fake tensors, autograd's state and the profiler."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode_temporarily

from ortlab._base.nested import tensors_in

from .autograd import saved_tensor_hooks
from .dispatch import is_composite

NATIVE_LIBRARY: str = torch._C.__file__
HigherOrderOperator = torch._ops.HigherOrderOperator
to_capsule = torch._C._to_dlpack
from_capsule = torch._C._from_dlpack
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
safe_softmax = torch.ops.aten._safe_softmax
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
without_modes = _disable_current_modes
unintercepted = _pop_mode_temporarily
_UNNAMED = contextlib.nullcontext()


def is_aten(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def operator_name(target: Any) -> str:
    return target.overloadpacket.__name__ if is_aten(target) else getattr(target, "__name__", str(target))


@functools.cache
def _keywords(target: Any) -> tuple[str, ...]:
    return tuple(each.name for each in target._schema.arguments if each.kwarg_only) if is_aten(target) else ()


def call_in_schema_order(target: Any, args: Sequence[Any], kernel: Callable[..., Any] | None = None) -> Any:
    """`kernel` is called in the operator's place."""
    keywords = _keywords(target)
    split = len(args) - len(keywords)
    return (kernel or target)(*args[:split], **dict(zip(keywords, args[split:], strict=True)))


def in_schema_order(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(each.name, each.default_value) for each in target._schema.arguments[len(args) :])]


def written_arguments(target: Any) -> list[int]:
    return [at for at, each in enumerate(target._schema.arguments) if each.alias_info and each.alias_info.is_write]


def written_by(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    arguments = in_schema_order(target, args, kwargs) if target._schema.is_mutable else []
    return tensors_in([arguments[at] for at in written_arguments(target)]) if arguments else []


def _parameter_types(target: Any) -> list[str]:
    return [str(each.type) for each in target._schema.arguments]


def number_arguments(target: Any, args: Sequence[Any]) -> list[float]:
    """Those that an ATen operator takes as values, and not as sizes, axes or flags."""
    kinds = _parameter_types(target) if is_aten(target) else []
    numbers = (each for each, kind in zip(args, kinds, strict=False) if "number" in kind or "float" in kind)
    return [each for each in numbers if isinstance(each, int | float)]


@functools.cache
def out_of_place(target: Any) -> Any:
    """The overload that returns what an in-place one writes, or None."""
    name = operator_name(target)
    name = name.replace("__i", "__") if name.startswith("__") else name.removesuffix("_")
    packet: Any = getattr(torch.ops.aten, name, None) if target.namespace == "aten" else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    alike = [each for each in overloads if _parameter_types(each) == _parameter_types(target)]
    return next((each for each in alike if not written_arguments(each)), None)


def definition_of(target: Any) -> Callable[..., Any] | None:
    """The code of an operator that merely calls others, which are then what autograd differentiates."""
    if target.namespace != "aten" or not is_composite(target):
        return None
    definition = functools.partial(target._op_dk, torch.DispatchKey.CompositeImplicitAutograd)
    return lambda *args: call_in_schema_order(target, args, definition)


def is_random(target: Any) -> bool:
    return is_aten(target) and torch.Tag.nondeterministic_seeded in target.tags


@functools.cache
def changes_shape_in_place(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    packet: Any = getattr(torch.ops.aten, name, None) if is_in_place else None
    return bool(packet) and any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())


def storage_id(tensor: torch.Tensor) -> int:
    try:
        return tensor.untyped_storage()._cdata
    except (RuntimeError, NotImplementedError):  # sparse and nested tensors have none
        return id(tensor)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_plain_fake(tensor: torch.Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def is_buffer(placeholder: torch.fx.Node) -> bool:
    """Dynamo names an input after the attributes that lead to it."""
    return "_buffers_" in placeholder.name


def is_wrapped_number(node: torch.fx.Node) -> bool:
    """Dynamo passes a Python float as a float64 tensor, even where its example is a float32 one."""
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def to_dim(size: Any) -> Any:
    """An int, or the sympy expression of a symbolic one."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def example_size(size: Any) -> int:
    """The size in the traced call, without a guard on it."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def fake_mode_of(examples: Sequence[Any]) -> Any:
    """The mode that made these tensors. Dynamo gives its backend another one."""
    own = next((each.fake_mode for each in examples if isinstance(each, FakeTensor)), None)
    return own or torch._guards.detect_fake_mode(examples)


class Interceptor(TorchDispatchMode):
    """Hands each ATen call to `handle`, with every argument in the schema's order."""

    def __init__(self, handle: Callable[[Any, list[Any]], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        return self.handle(func, in_schema_order(func, args, kwargs or {}))


@contextlib.contextmanager
def intercept_aten(fake_mode: Any, handle: Callable[[Any, list[Any]], Any]) -> Iterator[None]:
    """Below autograd, composite operators such as linear and dropout arrive whole."""
    with fake_mode, enable_python_dispatcher(), torch._C._AutoDispatchBelowADInplaceOrView(), Interceptor(handle):
        yield


def autocast_reached(device_type: str, is_on: bool) -> Any:
    """Autocast comes before a dispatch mode, so calls that the mode itself makes would pass it by."""
    key = getattr(torch.DispatchKey, f"Autocast{device_type.upper()}")
    return torch._C._SetExcludeDispatchKeyGuard(key, not is_on)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply` without the Python around it, which only serves torch.func transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextlib.contextmanager
def private_autograd() -> Iterator[None]:
    """Records gradients out of sight of the user's modes, autocast, anomaly detection and saved-tensor hooks."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if saved_tensor_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        yield


def profiled_as(name: Callable[[], str], suffix: str = "") -> Any:
    """Names a stretch of work in the user's own torch.profiler.

    Unlike `record_function` it runs no operator, which a selective checkpoint would see in only one of its runs.
    """
    return torch._C._profiler._RecordFunctionFast(name() + suffix) if torch.autograd._profiler_enabled() else _UNNAMED
