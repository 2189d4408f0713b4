"""The times of a step's nodes: by ORT's profiler on made-up inputs and, in a timed record, by the stopwatch."""

import functools
import tempfile
import timeit
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from cachetools import LRUCache
from torch.overrides import TorchFunctionMode

from ortlab._base.lists import added_up, grouped
from ortlab._engine.providers import draw_mask
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.run.runner import Runner
from ortlab._engine.run.variant import Variant
from ortlab._ir.graph import PART_OF
from ortlab._step.step import StepNode
from ortlab._step.times import Stretch, Times, Work

_RUNS = 4
_MOST_PROFILES = 8  # of one variant
_profiles = weakref.WeakKeyDictionary[Variant, LRUCache[Any, dict[tuple[str, str], float]]]()


def time_nodes(
    variant: Variant, rebuilt: Rebuilt, sizes: tuple[int, ...], fast: bool, skips: bool, *, with_masks: bool = True
) -> dict[tuple[str, str], float]:
    """The least time of each node, by pass and name. Drawing a dropout mask may count at the node that reads it.

    With `skips`, backward is the graph that skips rows, though in made-up gradients it finds none.
    """
    if variant.provider.is_asynchronous:  # the profiler would time how long a node takes to be queued
        return {}
    sized = variant.sized(sizes)
    device = variant.fragment.device
    generator = torch.Generator(device).manual_seed(0)

    def made_up(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if dtype.is_floating_point:
            return torch.rand(shape, generator=generator, dtype=dtype, device=device) * 0.2 - 0.1
        return torch.full(shape, dtype in (torch.bool, torch.uint8), dtype=dtype, device=device)  # 0 is a safe index

    inputs = [
        made_up(shape, meta.dtype) for shape, meta in zip(sized.input_shapes, variant.fragment.inputs, strict=True)
    ]
    seed = made_up(sized.result_shape, variant.fragment.metas[-1].dtype)
    times: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        runner = Runner(variant, rebuilt, sized, folder)
        for _ in range(_RUNS):
            _, stash = runner.forward(inputs, sized, trusting=True)
            if runner.receivers:
                runner.backward(stash, seed, sized, {} if skips else None)
        bindings = {**sized.bindings, **(runner.skipper.skipping.totals(sized.bindings) if runner.skipper else {})}
        for name, pipeline in runner.pipelines.items():
            phase = "forward" if name == "forward" else "backward"
            times |= {(phase, node): seconds for node, seconds in pipeline.seconds.items()}
            for session in pipeline.sessions.values():
                times |= {(phase, node): seconds for node, seconds in session.node_seconds(bindings).items()}
    # A node that ran as several has the time of all of them.
    for phase, part in [key for key in times if PART_OF in key[1]]:
        whole = phase, part.partition(PART_OF)[0]
        times[whole] = times.get(whole, 0) + times.pop((phase, part))
    for node in runner.halves.forward.nodes:
        reads_dropout_mask = node.op == "DequantizeLinear" and node.inputs[0] in variant.flow.inputs
        if reads_dropout_mask and with_masks:
            mask = inputs[variant.flow.inputs.index(node.inputs[0])]
            draw = functools.partial(draw_mask, mask.shape, range(mask.dim()), 0.1, mask.device, fast=fast)
            with _PrivateDraws():
                times["forward", node.name] += min(timeit.repeat(draw, number=1, repeat=2))
    return times


def kept_profile(variant: Variant, *how: Any) -> dict[tuple[str, str], float]:
    """For sharing out a region's measured time. It is kept, so that two records get the same shares."""
    profiles = _profiles.setdefault(variant, LRUCache(_MOST_PROFILES))
    if (key := (variant.threads, *how)) not in profiles:
        profiles[key] = time_nodes(variant, *how, with_masks=False)  # type: ignore[misc]
    return profiles[key]


class _PrivateDraws(TorchFunctionMode):
    """Gives this thread's draws a generator of their own. Another thread may be training from the global one."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = func in (torch.Tensor.bernoulli_, torch.Tensor.random_)
        return func(*args, **(kwargs or {}) | ({"generator": self._generator} if draws else {}))


def with_times(
    nodes: Sequence[StepNode], works: Mapping[str, Work], modules: Mapping[Work | None, str], times: Times
) -> tuple[tuple[StepNode, ...], Times]:
    """`works` says for each node's id what it ran in. A region is timed whole, and shared out as its profile says."""
    members = grouped((node for node in nodes if node.id in works), lambda node: works[node.id])
    runs = grouped(times.stretches, lambda stretch: (stretch.activity.work, stretch.activity.is_recomputed))
    placed: list[Stretch] = []
    for (work, _), own in runs.items():
        if work and work in members:
            placed += _shared_out(own, members[work])
        elif work in modules:
            placed += [replace(each, activity=each.activity._replace(module=modules[work])) for each in own]
        else:
            placed += own
    seconds = added_up((stretch.activity.node, stretch.seconds) for stretch in placed)
    timed = tuple(replace(node, seconds=seconds.get(node.id)) for node in nodes)
    return timed, replace(times, stretches=sorted(placed, key=lambda each: each.start))


def _shared_out(stretches: Sequence[Stretch], nodes: Sequence[StepNode]) -> Iterator[Stretch]:
    """The nodes take their turns through the stretches."""
    weights = [node.seconds or 0.0 for node in nodes]
    weights = weights if any(weights) else [node.flops + 1.0 for node in nodes]
    scale = sum(each.seconds for each in stretches) / sum(weights)
    turns = list(pairwise(accumulate((weight * scale for weight in weights), initial=0.0)))
    done = 0.0
    for stretch in stretches:
        activity = stretch.activity
        for node, (begin, end) in zip(nodes, turns, strict=True):
            low = max(begin - done, 0)
            high = min(end - done, stretch.seconds)
            if high > low:
                is_again = activity.is_recomputed and node.phase == "forward"  # under a checkpoint of ortlab's own
                own = activity._replace(module=node.module, name=node.op, node=node.id + "/again" * is_again)
                own = own._replace(is_recomputed=activity.is_recomputed or node.recomputed)
                pace = (stretch.end - stretch.start) / stretch.seconds
                waited = stretch.waited * (high - low) / stretch.seconds
                start = stretch.start + low * pace
                yield Stretch(own, start, stretch.start + high * pace, high - low, waited, stretch.nbytes)
        done += stretch.seconds
