"""Tensors without memory, on which autograd runs as usual while a function of ours takes the place of every kernel."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .tracing import in_schema_order, private_autograd

Kernel = Callable[[Any, list[Any]], Any]  # takes an ATen overload, and every argument in the schema's order


class StandIn(torch.Tensor):
    value: Any
    kernel: Kernel
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, value: Any, kernel: Kernel, dtype: torch.dtype, shape: Sequence[Any], by_column: bool) -> Any:
        strides = [math.prod(shape[:at] if by_column else shape[at + 1 :]) for at in range(len(shape))]
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")  # type: ignore[arg-type]
        tensor.value, tensor.kernel = value, kernel
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kernel = next(each.kernel for each in args if isinstance(each, StandIn))
        return kernel(func, in_schema_order(func, args, kwargs or {}))


class Symbols:
    """Gives each changing size a symbol that has no example value, so that no formula can specialize on one."""

    def __init__(self) -> None:
        self._sizes: dict[sympy.Expr, torch.SymInt] = {}
        self._meanings: dict[sympy.Expr, sympy.Expr] = {}

    @functools.cached_property
    def _environment(self) -> ShapeEnv:
        return ShapeEnv()

    def size(self, dim: Any) -> Any:
        if isinstance(dim, int):
            return dim
        if dim not in self._sizes:
            size = self._sizes[dim] = self._environment.create_unbacked_symint()
            self._meanings[size.node.expr] = dim
            torch._check(size >= 2)  # as in AOTAutograd: what is derived for any larger size also holds for 1
        return self._sizes[dim]

    def meaning(self, size: torch.SymInt) -> sympy.Expr:
        return size.node.expr.xreplace(self._meanings)


@contextlib.contextmanager
def tracing_autograd() -> Iterator[None]:
    with private_autograd(), torch._C.DisableTorchFunction():
        yield
