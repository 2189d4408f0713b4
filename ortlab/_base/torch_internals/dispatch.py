"""PyTorch's dispatcher: watching operators, counting their FLOPs, and states in which ORT must not run."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from ortlab._base.flops import heavy_flops, is_heavy

from .frames import untraced_with_callees

Operator = torch._ops.OpOverload
_depth = torch._C._len_torch_dispatch_stack
_push = torch._C._push_on_torch_dispatch_stack
_pop = torch._C._pop_torch_dispatch_stack
_mode_at = torch._C._get_dispatch_stack_at
is_transforming = torch._C._are_functorch_transforms_active
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas do not say so
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


class Watcher(TorchDispatchMode):
    """The dispatch mode through which ortlab sees operators, real or fake. Dynamo and its guards do not see it."""

    supports_higher_order_operators = True
    stays_on = False  # within a wrapped call and during ortlab's own arithmetic, where others are paused

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `untraced_with_callees` does it for less

    def __init__(self, observe: Callable[[Operator, tuple[Any, ...], dict[str, Any]], Any] | None = None) -> None:
        """It is given the function that observes, unless a subclass has that method."""
        super().__init__()
        self._observe = observe
        _allow_subclass_constructors()

    def observe(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the operator, and returns its result."""
        assert self._observe is not None
        return self._observe(operator, args, kwargs)

    @untraced_with_callees
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, Operator):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and is_composite(func):  # elsewhere, autograd has taken it apart
            _push(self)
            try:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                _pop(None)
        return self.observe(func, args, kwargs)

    def start(self) -> None:
        _push(self)

    def stop(self) -> bool:
        """Does nothing and returns False unless this is the innermost mode."""
        depth = _depth()
        if depth and _mode_at(depth - 1) is self:
            _pop(None)
            return True
        return False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            self.start()
            return function(*args)
        finally:
            self.stop()


_DISPATCH = Watcher.__torch_dispatch__.__code__


def pause_watchers() -> list[Watcher]:
    """Stops the innermost modes that are ours, and returns them for `resume_watchers`."""
    paused = []
    while watcher := _innermost_watcher():
        _pop(None)
        paused.append(watcher)
    return paused


def resume_watchers(paused: list[Watcher]) -> None:
    """Safe to repeat."""
    while paused:
        _push(paused.pop())


def is_watching() -> bool:
    return _innermost_watcher() is not None


def _innermost_watcher() -> Watcher | None:
    depth = _depth()
    mode = _mode_at(depth - 1) if depth else None
    return mode if isinstance(mode, Watcher) and not mode.stays_on else None


@contextlib.contextmanager
def out_of_sight() -> Iterator[None]:
    """For ortlab's own arithmetic, which is no part of the user's step."""
    paused = pause_watchers()
    try:
        yield
    finally:
        resume_watchers(paused)


@functools.cache
def _allow_subclass_constructors() -> None:
    """Under any dispatch mode, PyTorch refuses `Subclass(...)` of a tensor, such as attention's causal bias."""
    plain = torch.Tensor.__new__

    @untraced_with_callees
    def new(cls: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        with contextlib.nullcontext() if cls is torch.Tensor else out_of_sight():
            return plain(cls, *args, **kwargs)

    torch.Tensor.__new__ = staticmethod(new)  # type: ignore[assignment]


def is_composite(operator: Operator) -> bool:
    name = operator.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch._C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE) and not has_kernel(name, "CPU")


def operator_frame() -> FrameType:
    """The frame that called the operator which a watcher is looking at."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code is not _DISPATCH:
        frame = frame.f_back
    while frame.f_back and (frame.f_code is _DISPATCH or frame.f_code.co_filename == torch._ops.__file__):
        frame = frame.f_back
    return frame


def operator_name(operator: Operator) -> str:
    name = operator.overloadpacket.__name__
    return "item" if name == "_local_scalar_dense" else name


@functools.cache
def allocates(operator: Operator) -> bool:
    """Whether its results have memory of their own."""
    return not makes_view(operator) and not any(each.alias_info for each in operator._schema.returns)


def makes_view(operator: Operator) -> bool:
    return operator.is_view or operator_name(operator) in _UNDECLARED_VIEWS


def is_product(operator: Any) -> bool:
    """Whether `operator_flops` counts it: a matrix product, a convolution or attention."""
    return isinstance(operator, Operator) and operator.namespace == "aten" and is_heavy(operator_name(operator))


def operator_flops(operator: Operator, args: tuple[Any, ...], result: Any) -> int:
    if not is_product(operator) or any(isinstance(each, torch.Tensor) and each.is_nested for each in args):
        return 0
    shapes = [each.shape if isinstance(each, torch.Tensor) else each for each in args]
    return int(heavy_flops(operator_name(operator), shapes, result.shape if isinstance(result, torch.Tensor) else ()))


def gpus_in_use() -> list[int]:
    """To wait for any other would start CUDA on it, which takes memory there."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]  # type: ignore[attr-defined]


def foreign_state(watcher: Watcher | None = None) -> str | None:
    """Names what is active that must see PyTorch's own operators, if anything is."""
    if is_transforming():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._is_tracing() or is_fx_symbolic_tracing():
        return "another tracer"
    depth = _depth()
    if depth and not all(mode is watcher or getattr(mode, "stays_on", False) for mode in map(_mode_at, range(depth))):
        return "a dispatch mode, such as a FLOP counter,"
    if torch._C._len_torch_function_stack():
        modes = _get_current_function_mode_stack()
        return None if all(isinstance(mode, DeviceContext) for mode in modes) else "a torch function mode"
    return None
