"""Carries out a running call's recompute choices: which values a region rebuilds, and which modules are checkpointed.

A checkpointed stretch is a pure function of its values, so hooks run once, and a key-value cache is filled once.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ortlab._base.nested import leaf_copy
from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals import dispatch, tracing
from ortlab._base.torch_internals.autograd import running_checkpoint
from ortlab._engine import providers, stopwatch
from ortlab._engine.call_log import CallLog
from ortlab._engine.origins import Origin, Scope
from ortlab._engine.partition.ops import Op, Value
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import Use
from ortlab._step.blocks import common_module, paths_to
from ortlab._step.plans import Checkpoints
from ortlab._step.units import first_few

from .saved_tensors import SMALL_BUFFER, Checksum
from .variant import Variant

_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by checkpoint
ProgramSteps = Sequence[Op | Site]
_AUTOCAST_DEPTH = {tracing.ENTER_AUTOCAST: 1, tracing.EXIT_AUTOCAST: -1}


def rebuilt_in(call: CallLog, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
    """The values that this run of a region leaves out of its stash."""
    own = call.recompute
    if (rebuilt := own.choices.rebuilt((site, scope, variant.flow), sizes, own.place)) is None:
        own.has_guessed = True
        with stopwatch.building():
            rebuilt = own.choices.guess_rebuilt(Use.of(site, scope, sizes, variant.flow))
    return _as_in_first_run((site, scope, variant, sizes), rebuilt)


def checkpoints_in(call: CallLog, graph: Hashable, sizes: Iterable[int]) -> Checkpoints:
    """The modules that the call checkpoints. Its first graph decides, since that tells its mode and sizes."""
    own = call.recompute
    if own.checkpoints is None:
        own.first_graph = graph, tuple(sizes)
        if (checkpoints := own.choices.checkpoints(*own.first_graph, own.place)) is None:
            own.has_guessed = True
            checkpoints = own.choices.guess_checkpoints()
        own.checkpoints = _as_in_first_run(graph, checkpoints)
    return own.checkpoints


def _as_in_first_run(key: Hashable, chosen: Any) -> Any:
    """A checkpoint around the wrapper calls it again in backward, by when the choices may have been replaced."""
    checkpoint = running_checkpoint()
    return chosen if checkpoint is None else _first_runs.setdefault(checkpoint, {}).setdefault(key, chosen)


def region_name(origins: Sequence[Origin], scope: Scope) -> str:
    """For torch.profiler: the module around all of a region or, if that is the whole model, those within it."""
    paths = list(dict.fromkeys(map(scope.module_of, origins)))
    return f"ortlab: {common_module(paths) or first_few(list(filter(None, paths)), 8) or origins[0].modules[0][1]}"


@dataclass(frozen=True, slots=True)
class Segment:
    """The steps of one program that one call of a module takes. A graph break within the module makes two."""

    path: str
    steps: range
    inputs: tuple[Value, ...]
    overwritten: frozenset[Value]  # inputs that change before backward
    can_repeat: bool
    switches_modes: bool  # such as autocast, so its second run must not stop halfway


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
            found += [_segment(path[0], steps, own, last_writes), *within(own, depth + 1)] if path else []
        return found

    return within(range(len(steps)), 0)


def _segment(path: str, steps: ProgramSteps, span: range, last_writes: Mapping[Any, int]) -> Segment:
    own = steps[span.start : span.stop]
    made = {step.result for step in own}
    ops = [step for step in own if isinstance(step, Op)]
    inputs = tuple(dict.fromkeys(value for step in own for value in step.operands if value not in made))
    overwritten = [value for value in inputs if any(last_writes.get(each, -1) >= span.start for each in value.storages)]
    # Copies of two views would not see each other's changes, and a generator of the user's would not be put back.
    written = {storage for op in ops for storage in op.writes}
    views = [storage for value in inputs for storage in value.storages if storage in written]
    has_generator = any(op.kwargs and op.kwargs.get("generator") is not None for op in ops)
    depths = list(itertools.accumulate(_AUTOCAST_DEPTH.get(op.target, 0) for op in ops))
    is_balanced = not depths or min(depths) == depths[-1] == 0
    can_repeat = len(views) == len(set(views)) and not has_generator and is_balanced
    return Segment(path, span, inputs, frozenset(overwritten), can_repeat, len({op.epoch for op in ops}) > 1)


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
