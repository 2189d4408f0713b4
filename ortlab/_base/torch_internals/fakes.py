"""Fake tensors, which have a shape, a dtype and a device but no memory, and operators on them."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from ortlab._base.attributes import replaced
from ortlab._base.nested import substitute

from .dispatch import Operator
from .silence import silence

READ_SCALAR = torch.ops.aten._local_scalar_dense.default
ONEDNN_RECURRENT_LAYER = torch.ops.aten.mkldnn_rnn_layer.default
NoKernel = NotImplementedError, fake_tensor.UnsupportedOperatorException
NeedsValues = fake_tensor.DynamicOutputShapeException, fake_tensor.DataDependentOutputException
out_of_rehearsal = _disable_current_modes
READ_DEVICE = torch.ops.prim.device.default
mark_as_changing = torch._dynamo.maybe_mark_dynamic  # Dynamo then makes the axes symbolic in its first trace
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


class _Result:
    """One tensor that an operator gave, kept so that an equal call need not ask again."""

    def __init__(self, tensor: torch.Tensor, operands: list[torch.Tensor]) -> None:
        self.shape = tuple(tensor.shape)
        self.strides = tensor.stride()
        self.offset = int(tensor.storage_offset())
        self.dtype = tensor.dtype
        self.device = device_of(tensor)
        sharing = (at for at, each in enumerate(operands) if each.untyped_storage() is tensor.untyped_storage())
        self.base = next(sharing, None)  # the operand whose memory it shares
        self.is_base = self.base is not None and operands[self.base] is tensor  # that very one, changed in place


class Faker:
    """Makes fake tensors and runs operators on them. Equal calls are worked out once, which makes deep models quick."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_fallback_kernels=False)
        self._mode._allow_unsafe_data_ptr_access = False  # a kernel of the user's would be handed a null pointer
        self._attributes: dict[torch.device, dict[str, Any]] = {}  # of a new fake tensor
        self._results: dict[Hashable, tuple[type | None, list[_Result | None]]] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._fake(torch.empty(shape, dtype=dtype, device="meta"), device)

    def like(self, tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        hollow = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return self._fake(hollow, device or device_of(tensor))

    def _fake(self, hollow: torch.Tensor, device: torch.device) -> torch.Tensor:
        """FakeTensor's constructor would take a sixth of a rehearsal, so it runs once, and its work is copied."""
        if device not in self._attributes:
            self._attributes[device] = dict(vars(FakeTensor(self._mode, hollow, device)))
        fake = torch.Tensor._make_subclass(FakeTensor, hollow, dispatch_device=True, device_for_backend_keys=device)
        torch._C._set_throw_on_mutable_data_ptr(fake)
        vars(fake).update(self._attributes[device])
        return fake

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Real tensors among the arguments count as fakes like them. The result is fake."""
        operands: list[torch.Tensor] = []
        key = operator, _key_of((args, tuple(kwargs.items())), operands)
        if known := self._results.get(key):
            container, results = known
            tensors: list[Any] = [each and self._rebuild(each, operands) for each in results]
            return container(tensors) if container else tensors[0]
        fakes = {id(each): each if is_fake(each) else self.like(each) for each in operands}
        args, kwargs = substitute((args, kwargs), torch.Tensor, lambda each: fakes[id(each)])
        operands = [fakes[id(each)] for each in operands]
        with self._mode, silence():
            result = operator(*args, **kwargs)
        container = type(result) if isinstance(result, list | tuple) else None
        tensors = list(result) if container else [result]
        changes_shapes = torch.Tag.inplace_view in operator.tags or "out" in kwargs
        if not changes_shapes and all(each is None or _is_simple(each) for each in (*tensors, *operands)):
            self._results[key] = container, [None if each is None else _Result(each, operands) for each in tensors]
        return result

    def _rebuild(self, result: _Result, operands: list[torch.Tensor]) -> torch.Tensor:
        base = None if result.base is None else operands[result.base]
        if base is None or not is_fake(base):
            hollow = torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device="meta")
        elif result.is_base:
            return base
        else:
            hollow = torch.empty(0, dtype=result.dtype, device="meta")
            hollow.set_(base.untyped_storage(), result.offset, result.shape, result.strides)
        return self._fake(hollow, result.device)


def _key_of(value: Any, operands: list[torch.Tensor]) -> Any:
    """All of an argument that the shape of a result can depend on. Its tensors are added to `operands`."""
    if type(value) is int:  # most are, and they need no type to tell 1 from 1.0
        return value
    if isinstance(value, torch.Tensor):
        operands.append(value)
        layout = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
        return value.shape, layout, value.dtype, device_of(value)
    if isinstance(value, list | tuple):
        return tuple([_key_of(each, operands) for each in value])
    return type(value), value if type(value).__hash__ is not None else id(value)


def _is_simple(value: Any) -> bool:
    return isinstance(value, FakeTensor) and value.layout == torch.strided and not value.is_complex()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def device_of(tensor: torch.Tensor) -> torch.device:
    """Asking a fake tensor for its device is an operator call."""
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def convolves_with_onednn(image: torch.Tensor, weight: torch.Tensor, options: Sequence[Any]) -> bool:
    with out_of_rehearsal():
        backend = torch._C._select_conv_backend(image, weight, None, *options)
    return backend.name in ("Mkldnn", "???")  # type: ignore[attr-defined]  # the transposed one has no name


def without_idle_swaps() -> contextlib.AbstractContextManager[None]:
    """`module.to()` swaps a fake weight even if nothing changes, which fails while a graph holds the weight."""
    swap = torch.utils.swap_tensors

    def swap_if_changed(old: torch.Tensor, new: torch.Tensor) -> None:
        if not is_fake(old) or old.untyped_storage() is not new.untyped_storage():
            swap(old, new)

    return replaced(torch.utils, "swap_tensors", swap_if_changed)


def is_tracing() -> bool:
    return bool(torch._C._get_dispatch_mode(_FAKE_MODE) or torch._guards.TracingContext.try_get())


def as_if_traced() -> contextlib.AbstractContextManager[None]:
    """Libraries take the paths that they take in a wrapper, where `torch.compiler.is_compiling()` is true."""
    return replaced(torch.compiler, "_is_compiling_flag", True)
