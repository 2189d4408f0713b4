"""Runs the steps that a call of a module takes under `torch.utils.checkpoint`, for a model that stays in PyTorch.

A checkpointed stretch is a pure function of its values, so hooks run once, and a key-value cache is filled once.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ortlab._base.nested import leaf_copy
from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals import dispatch, tracing
from ortlab._base.torch_internals.autograd import running_checkpoint
from ortlab._engine import providers
from ortlab._engine.origins import Origin, Scope
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._step.blocks import paths_to
from ortlab._step.plans import Checkpoints

from .saved_tensors import SMALL_BUFFER, Checksum

ProgramSteps = Sequence[Op | Site]
_AUTOCAST_DEPTH = {tracing.ENTER_AUTOCAST: 1, tracing.EXIT_AUTOCAST: -1}


class Segment:
    """The steps of one program that one call of a module takes. A graph break within the module makes two."""

    def __init__(self, path: str, steps: ProgramSteps, span: range, last_writes: Mapping[Any, int]) -> None:
        self.path = path
        self.steps = span
        own = steps[span.start : span.stop]
        made = {step.result for step in own}
        ops = [step for step in own if isinstance(step, Op)]
        self.inputs = tuple(dict.fromkeys(value for step in own for value in step.operands if value not in made))
        self.overwritten = {  # inputs that change before backward
            value for value in self.inputs if any(last_writes.get(each, -1) >= span.start for each in value.storages)
        }
        self.switches_modes = len({op.epoch for op in ops}) > 1  # such as autocast, so a second run must not stop early
        # Copies of two views would not see each other's changes, and a generator of the user's would not be put back.
        written = {storage for op in ops for storage in op.writes}
        views = [storage for value in self.inputs for storage in value.storages if storage in written]
        has_generator = any(op.kwargs and op.kwargs.get("generator") is not None for op in ops)
        depths = list(itertools.accumulate(_AUTOCAST_DEPTH.get(op.target, 0) for op in ops))
        is_balanced = not depths or min(depths) == depths[-1] == 0
        self.can_repeat = len(views) == len(set(views)) and not has_generator and is_balanced


def _modules_around(origin: Origin, scope: Scope) -> list[str]:
    owner, *inner = (scope.path(name) for name, _ in origin.modules)
    return list(dict.fromkeys(["", *paths_to(owner), *inner]))


def segments_of(steps: ProgramSteps, scope: Scope) -> list[Segment]:
    """Of every module, each before those inside it."""
    chains = []
    for step in steps:
        origins = step.origins if isinstance(step, Site) else [step.origin]
        columns = zip(*(_modules_around(each, scope) for each in set(origins)), strict=False)
        chains.append([column[0] for column in itertools.takewhile(lambda each: len(set(each)) == 1, columns)])
    last_writes = {storage: at for at, step in enumerate(steps) if isinstance(step, Op) for storage in step.writes}

    def within(span: range, depth: int) -> list[Segment]:
        found = []
        for path, group in itertools.groupby(span, lambda at: chains[at][depth : depth + 1]):
            own = range((places := list(group))[0], places[-1] + 1)
            found += [Segment(path[0], steps, own, last_writes), *within(own, depth + 1)] if path else []
        return found

    return within(range(len(steps)), 0)


def chosen_segments(segments: Sequence[Segment], checkpoints: Checkpoints) -> dict[int, Segment]:
    """By their first step. One inside another counts for nothing."""
    found = {}
    end = 0
    for segment in segments:
        if segment.path in checkpoints and segment.can_repeat and segment.steps.start >= end:
            found[segment.steps.start] = segment
            end = segment.steps.stop
    return found


class SegmentRun:
    """One run of a segment. Its checkpoint keeps it until backward has run the steps again."""

    def __init__(self, segment: Segment, steps: ProgramSteps, again: Callable[..., None]) -> None:
        """`again(at, values)` runs one step a second time."""
        self._segment = segment
        self._steps = steps
        self._again = again
        self._first: Callable[[int], None] | None = None
        self._copied: set[Value] = set()
        self._checksums: dict[int, Checksum] = {}  # of the inputs that the second run reads as they are
        self._at = 0

    def run(self, first: Callable[[int], None], values: dict[Value, Any], keeps_products: bool) -> None:
        """`first(at)` runs one step on `values`."""
        segment = self._segment
        self._copied = {value for value in segment.inputs if self._may_change(value, values[value])}
        kept = [leaf_copy(values[value]) if value in self._copied else values[value] for value in segment.inputs]
        if running_checkpoint() is None:  # an outer one runs all of this afresh
            self._checksums = {at: Checksum.of(each) for at, each in enumerate(kept) if _can_hash(each)}
        options: dict[str, Any] = {"use_reentrant": False, "early_stop": not segment.switches_modes}
        if keeps_products:
            options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, self._is_kept)
        self._first = first
        checkpoint(self._run_steps, *kept, **options)

    def _may_change(self, value: Value, tensor: Any) -> bool:
        """The second run gets a copy of these, so BatchNorm's statistics are read as they were, and updated once."""
        if not isinstance(tensor, torch.Tensor):
            return False
        is_buffer = value.resident and not isinstance(tensor, torch.nn.Parameter) and tensor.numel() <= SMALL_BUFFER
        return is_buffer or value in self._segment.overwritten or tensor.is_inference()

    def _run_steps(self, *kept: Any) -> None:
        run, self._first = self._first, None
        if run is None:
            pairs = zip(self._segment.inputs, kept, strict=True)
            with tracing.without_modes():  # a selective checkpoint would miss these copies in the first run
                for at, checksum in self._checksums.items():
                    checksum.verify(kept[at], is_recomputed=True)
                values = {value: each.clone() if value in self._copied else each for value, each in pairs}
            run = functools.partial(self._again, values=values)
        for at in self._segment.steps:
            self._at = at
            run(at)

    def _is_kept(self, context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        step = self._steps[self._at]
        return isinstance(step, Op) and step.result.is_intact and dispatch.is_product(operator)


def _can_hash(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and not value.is_nested and is_readable(value)
    return is_plain and providers.for_device(value.device).uses_malloc
