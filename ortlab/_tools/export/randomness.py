"""Random numbers that follow from a seed which is an input, so that an exported step is a pure function.

ONNX's own random operators keep their state in the session. Here each row and each column of a tensor gets a hashed odd
key, and an element's 32 bits are the product of its two keys: one multiplication an element.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ortlab._base.torch_internals import dispatch
from ortlab._engine.providers import draw_mask
from ortlab._ir.builder import Term
from ortlab._ir.dims import Shape, numel

aten = torch.ops.aten
_PRIME = 2**31 - 1  # a square of a smaller number fits in int64
_SPREAD = 1_103_515_245
_ROUNDS = 3
_KEEPING = aten.bernoulli.p, aten.bernoulli_.float
_UNIFORM = aten.rand.default, aten.rand_like.default
_NORMAL = aten.randn.default, aten.randn_like.default


@dataclass(frozen=True, slots=True)
class Draw:
    """One random tensor of a step."""

    number: int  # in program order
    kind: Literal["bernoulli", "uniform", "normal"]
    chance: float = 0.0  # of a 1, for "bernoulli"

    @classmethod
    def of(cls, number: int, target: Any, args: Any) -> "Draw | None":
        """None if the call draws nothing, or nothing that a file can draw."""
        if target is draw_mask:
            return cls(number, "bernoulli", 1 - args[2])
        if target in _KEEPING and isinstance(args[1], int | float):
            return cls(number, "bernoulli", args[1])
        if target in _UNIFORM:
            return cls(number, "uniform")
        return cls(number, "normal") if target in _NORMAL else None

    def in_onnx(self, seed: Term, shape: Shape) -> Term:
        return self._numbers(seed, shape, seed.g.arange, Term.cast, Term.apply)

    def in_pytorch(self, seed: int, shape: tuple[int, ...]) -> torch.Tensor:
        """The same numbers, for PyTorch's side of a comparison."""
        made = self._numbers(seed, shape or (1,), torch.arange, torch.Tensor.to, lambda x, op: getattr(x, op.lower())())
        return made.reshape(shape)

    def _numbers(self, seed: Any, shape: Shape, arange: Any, cast: Any, apply: Any) -> Any:
        """Written once, for terms and for tensors."""
        columns = numel(shape[-1:])
        rows = numel(shape[:-1])

        def bits(stream: int) -> Any:
            """Numbers that are spread evenly over int32. Each draw has two streams of its own."""
            keys = cast(_keys(arange(columns + rows), seed, 2 * self.number + stream), torch.int32) * 2 + 1
            return (keys.narrow(0, columns, rows).reshape(rows, 1) * keys.narrow(0, 0, columns)).reshape(*shape)

        def uniform(stream: int) -> Any:  # rounding may reach neither 0 nor 1
            return cast(bits(stream), torch.float32) * (2**-32 * (1 - 2**-22)) + 0.5

        if self.kind == "bernoulli":
            return bits(0) < min(round(self.chance * 2**32) - 2**31, 2**31 - 1)
        if self.kind == "uniform":
            return uniform(0)
        # The Box-Muller transform makes a normal number of two uniform ones.
        return apply(apply(uniform(0), "Log") * -2, "Sqrt") * apply(uniform(1) * math.tau, "Cos")


def _keys(positions: Any, seed: Any, stream: int) -> Any:
    """A hash of each position, by repeated squaring."""
    key = (seed % _PRIME * _SPREAD + 1) % _PRIME
    key = (key * key + (stream + 1) * _SPREAD) % _PRIME
    keys = (positions * _SPREAD + key) % _PRIME
    for _ in range(_ROUNDS):
        keys = (keys * keys + key) % _PRIME
    return keys


@contextlib.contextmanager
def seeded_draws(seed: int) -> Iterator[None]:
    """PyTorch's dropout and other draws take the numbers that a file would draw from this seed."""
    count = 0
    faults: list[Exception] = []  # raised after the block, or they would come up through the model as its own

    def observe(operator: Any, args: Any, kwargs: Any) -> Any:
        nonlocal count
        result = operator(*args, **kwargs)
        with_chance = (*args, kwargs.get("p", 0.5))  # the dispatcher leaves out the default of `bernoulli_`
        try:
            if draw := Draw.of(count, operator, with_chance):
                count += 1
                result.copy_(draw.in_pytorch(seed, tuple(result.shape)))
        except Exception as error:
            faults.append(error)
        return result

    watcher = dispatch.Watcher(observe)
    watcher.start()
    try:
        yield
    finally:
        watcher.stop()
        if faults:
            raise faults[0]
