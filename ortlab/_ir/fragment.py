"""A piece of a traced graph with one result: what a region computes, free of where it was found."""

import traceback
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch

from ortlab._base.nested import leaves, substitute
from ortlab._base.torch_internals.tracing import call_in_schema_order, operator_name
from ortlab._step.step import TensorInfo

from .dims import Bindings, Shape, evaluate
from .precision import dtype_name

# Families of ATen operators, by name, that several stages ask about.
RESHAPING = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
VIEWS = RESHAPING | {"alias", "detach", "expand", "expand_as", "permute", "transpose", "t", "slice", "narrow", "select"}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided"}
PRODUCTS_AFTER_ADDEND = {"addmm", "baddbmm"}
MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm"} | PRODUCTS_AFTER_ADDEND
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}


@dataclass(frozen=True, slots=True)
class Meta:
    """The dtype, the shape and the device of a tensor in PyTorch."""

    dtype: torch.dtype
    shape: Shape
    device: torch.device

    def info(self, bindings: Bindings) -> TensorInfo:
        shape = tuple(evaluate(dim, bindings) for dim in self.shape)
        return TensorInfo(shape, dtype_name(self.dtype), self.dtype.itemsize)


def tensor_info(tensor: torch.Tensor) -> TensorInfo:
    shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
    return TensorInfo(shape, dtype_name(tensor.dtype), tensor.element_size())


@dataclass(frozen=True, slots=True)
class Slot:
    """A tensor of a fragment: its inputs come first, then the result of each call."""

    index: int


def constants_in(name: str, args: Any) -> tuple[float, ...]:
    """The numbers among an operator's arguments. Those of a view or of a new tensor only say where, or how large."""
    is_shaping = name in VIEWS or name.removeprefix("new_") in ("empty", "zeros", "ones", "full", "arange")
    return tuple(leaves(args, float if is_shaping else (int, float)))


def exact_key(args: Any) -> Hashable:
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(args, list | tuple):
        return isinstance(args, list), *map(exact_key, args)
    if isinstance(args, dict):
        return tuple((key, exact_key(arg)) for key, arg in args.items())
    if isinstance(args, slice):
        return "slice", exact_key((args.start, args.stop, args.step))
    return (type(args).__name__, repr(args)) if isinstance(args, bool | float | complex) else args


@dataclass(frozen=True)
class Call:
    """One operator of a fragment, with slots in the place of tensors."""

    target: Any  # an ATen overload, or a function of `pure`
    args: tuple[Any, ...]  # every argument, in the schema's order
    meta: Meta

    @cached_property
    def slots(self) -> list[Slot]:
        return leaves(self.args, Slot)

    @cached_property
    def name(self) -> str:
        return operator_name(self.target)

    def run(self, values: Any, bindings: Bindings) -> torch.Tensor:
        """In PyTorch. `values` is indexed by slot."""

        def resolve(leaf: Slot | sympy.Expr) -> Any:
            return values[leaf.index] if isinstance(leaf, Slot) else evaluate(leaf, bindings)

        return call_in_schema_order(self.target, substitute(self.args, (Slot, sympy.Expr), resolve))


@dataclass(frozen=True, eq=False)
class Fragment:
    """Calls in order, with one result. Partitioning makes it, and equal ones share a region."""

    inputs: tuple[Meta, ...]
    calls: tuple[Call, ...]  # the last gives the result

    @cached_property
    def key(self) -> Hashable:
        return self.inputs, tuple((call.target, exact_key(call.args), call.meta) for call in self.calls)

    @cached_property
    def metas(self) -> tuple[Meta, ...]:
        return self.inputs + tuple(call.meta for call in self.calls)

    @property
    def device(self) -> torch.device:
        return self.calls[-1].meta.device

    @cached_property
    def symbols(self) -> tuple[sympy.Symbol, ...]:
        sizes = leaves([[meta.shape for meta in self.metas], [call.args for call in self.calls]], sympy.Expr)
        return tuple(sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str))

    def bind(self, sizes: Sequence[int]) -> Bindings:
        return dict(zip(self.symbols, map(sympy.Integer, sizes), strict=True))

    def steps(self, inputs: Sequence[Any], bindings: Bindings) -> Iterator[torch.Tensor]:
        """Runs in PyTorch, yielding the result of each call."""
        values = list(inputs)
        last_use = {slot.index: at for at, call in enumerate(self.calls) for slot in call.slots}
        for at, call in enumerate(self.calls):
            values.append(call.run(values, bindings))
            for slot in call.slots:
                if last_use[slot.index] == at:
                    values[slot.index] = None
            yield values[-1]

    def run(self, inputs: Sequence[Any], bindings: Bindings) -> torch.Tensor:
        with torch.autocast(self.device.type, enabled=False):  # its conversions are among the calls already
            for result in self.steps(inputs, bindings):  # noqa: B007
                pass
        return result.contiguous()


def failed_call(error: BaseException) -> int:
    """Which call of a fragment raised the error as PyTorch ran it; the first, if none did."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is Fragment.steps.__code__]
    return frames[0].f_locals.get("at", 0) if frames else 0
