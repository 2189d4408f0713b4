"""A fragment built for one set of trainable inputs, with its sessions for each choice of stash."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._gradient.derive import derive
from .._lower.dims import Bindings, evaluate, numel
from .._lower.fragment import Fragment, Slot, substitute
from .._lower.graph import Graph
from .._lower.lowering import index_ranges
from .._model.units import format_seconds
from .._recompute.stash import Dataflow, Rebuilt
from .._recompute.uses import NOTHING
from .replay import plan_replay, saves_result
from .session import Session

MAX_SIZES = 256
_CLEARLY_QUICKER = 0.9
_ONE_THREAD_BELOW = 1 << 15  # elements; waking a second thread would take longer than the work


@dataclass(frozen=True, slots=True)
class Sized:
    """What follows from the sizes of one call."""

    bindings: Bindings
    table: torch.Tensor
    result_shape: tuple[int, ...]
    input_shapes: tuple[tuple[int, ...], ...]
    ranges: tuple[tuple[int, int, int, int | None], ...]  # input, low, high, ignored
    has_empty: bool

    def holds_indices(self, inputs: Sequence[torch.Tensor]) -> bool:
        for at, low, high, ignored in self.ranges:
            indices = inputs[at].numpy().ravel()
            # The extremes are found without NumPy's reductions, which cost more than a small model's layer.
            if indices[indices.argmin()] < low or indices[indices.argmax()] >= high:
                outside = indices[(indices < low) | (indices >= high)]
                if ignored is None or (outside != ignored).any():
                    return False
        return True


@dataclass(frozen=True, slots=True)
class Timing:
    ort: float
    pytorch: float

    @property
    def favours_pytorch(self) -> bool:
        return self.pytorch < _CLEARLY_QUICKER * self.ort

    def __str__(self) -> str:
        return f"fast=True measured {format_seconds(self.pytorch)} in PyTorch against {format_seconds(self.ort)} in ORT"


@dataclass(frozen=True, slots=True)
class _Operand:
    slot: int
    shape: tuple
    dtype: torch.dtype


class Variant:
    def __init__(self, fragment: Fragment, resident: tuple[bool, ...], wanted: tuple[int, ...], source: str) -> None:
        self.fragment, self.resident, self.wanted = fragment, resident, wanted
        self.joint = derive(fragment, wanted, source)
        self.flow = Dataflow(self.joint)
        replay = plan_replay(fragment, self.flow, self.flow.walk(NOTHING)[0], resident)
        self.flow.pinned = [self.flow.inputs[at] for at in replay.kept]
        self.runners: dict[tuple[Rebuilt, int, bool], Runner] = {}
        self.is_checked = False
        self.timing: Timing | None = None  # measured with fast=True
        sizes = [numel(meta.shape) for meta in fragment.metas]
        self.is_small = all(isinstance(size, int) and size < _ONE_THREAD_BELOW for size in sizes)
        self._sized: dict[tuple[int, ...], Sized] = {}
        operands = [_Operand(slot, meta.shape, meta.dtype) for slot, meta in enumerate(fragment.metas)]
        self._ranges = [
            each
            for call in fragment.calls
            for each in index_ranges(call.target, substitute(call.args, Slot, lambda slot: operands[slot.index]))
        ]

    def sized(self, sizes: tuple[int, ...]) -> Sized:
        found = self._sized.get(sizes)
        if found is None:
            if len(self._sized) >= MAX_SIZES:
                self._sized.clear()
            found = self._sized[sizes] = self._evaluate(self.fragment.bind(sizes))
        return found

    def _evaluate(self, bindings: Bindings) -> Sized:
        graph, fragment = self.joint.graph, self.fragment
        dims = {dim for meta in fragment.metas for dim in meta.shape}
        values = {dim: evaluate(dim, bindings) for dim in dims}
        shapes = [tuple(values[dim] for dim in meta.shape) for meta in (*fragment.inputs, fragment.metas[-1])]
        table = torch.tensor([evaluate(dim, bindings) for dim in graph.size_table], dtype=torch.int64, device="cpu")
        ranges = [
            (each.index.slot, evaluate(each.low, bindings), evaluate(each.high, bindings), each.ignored)
            for each in self._ranges
        ]
        return Sized(
            bindings, table, shapes[-1], tuple(shapes[:-1]), tuple(ranges), min(values.values(), default=1) < 1
        )


class Doubted(Exception):
    """The input holds values on which an ORT kernel is known to differ from PyTorch's."""


class Runner:
    """The forward and the backward session for one choice of stash."""

    def __init__(self, variant: Variant, rebuilt: Rebuilt, threads: int, profile_prefix: str | None = None) -> None:
        joint, flow = variant.joint, variant.flow
        self.fragment, self.receivers, self.updated = variant.fragment, joint.receivers, joint.updated
        self.halves = flow.cut(rebuilt)

        def open_session(graph: Graph, name: str) -> Session:
            return Session(graph, threads, profile_prefix and profile_prefix + name)

        self.forward_session = open_session(self.halves.forward, "forward")
        self.backward_session = open_session(self.halves.backward, "backward") if joint.receivers else None
        available = [*flow.inputs, *self.halves.forward.outputs]
        self._stash = [available.index(name) for name in self.halves.stash]
        self._read = len(self.halves.backward.inputs) - 1
        # The user may overwrite a result unless PyTorch would have saved it too.
        self._copies_result = len(flow.inputs) in self._stash and not saves_result(variant.fragment)
        self._doubts = slice(1 + len(joint.updated), len(joint.forward_outputs))
        self.replay = plan_replay(variant.fragment, flow, self.halves.stash, variant.resident)

    def forward(
        self, inputs: Sequence[torch.Tensor], sized: Sized, trusting: bool = False
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The result and the stash. Running statistics are updated in place."""
        outputs = self.forward_session.run(inputs, sized.table)
        if not trusting and not all(map(math.isfinite, outputs[self._doubts])):
            raise Doubted
        for at, new in zip(self.updated, outputs[1:], strict=False):
            inputs[at].data.copy_(new.view_as(inputs[at]))  # like PyTorch, without a new version
        available = [*inputs, *outputs]
        result = outputs[0].clone() if self._copies_result else outputs[0]
        return _shaped(result, sized.result_shape), [available[at] for at in self._stash]

    def backward(self, stash: Sequence[torch.Tensor], grad: torch.Tensor, sized: Sized) -> list[torch.Tensor | None]:
        """One entry for each input."""
        assert self.backward_session is not None
        gradients: list[torch.Tensor | None] = [None] * len(sized.input_shapes)
        results = self.backward_session.run([*stash[: self._read], grad], sized.table)
        for at, gradient in zip(self.receivers, results, strict=True):
            gradients[at] = _shaped(gradient, sized.input_shapes[at])
        return gradients


def _shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Detached, since autograd forbids in-place changes to a view that a Function returns."""
    return tensor if tensor.shape == shape else tensor.view(shape).detach()
