"""Asks a running call's recompute choices what to rebuild, and guesses where they have no answer yet."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from ortlab._base.torch_internals.checkpoints import running_checkpoint
from ortlab._base.torch_internals.tracing import operator_name
from ortlab._engine.call_log import CallLog
from ortlab._engine.origins import Scope
from ortlab._engine.partition.regions import Site
from ortlab._engine.recompute.costs import Costs
from ortlab._engine.recompute.modules import around_each_block
from ortlab._engine.recompute.stash import Rebuilt
from ortlab._engine.recompute.uses import Use
from ortlab._step.plans import Checkpoints

from .variant import Variant

_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, Any]] = weakref.WeakKeyDictionary()  # by checkpoint


def rebuilt_in(call: CallLog, site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Rebuilt:
    """The values that this run of a region leaves out of its stash."""
    if (rebuilt := call.recompute.choices.rebuilt((site, scope, variant), sizes, call.recompute.place)) is None:
        call.recompute.has_guessed = True
        rebuilt = call.recompute.choices.guess_rebuilt(use_of(site, scope, sizes, variant))
    return _as_in_first_run((site, scope, variant, sizes), rebuilt)


def checkpoints_in(call: CallLog, graph: Hashable, sizes: Iterable[int]) -> Checkpoints:
    """The modules that the call checkpoints. Its first graph decides, since that tells its mode and sizes."""
    if call.recompute.checkpoints is None:
        if (checkpoints := call.recompute.choices.checkpoints(graph, tuple(sizes), call.recompute.place)) is None:
            assert call.recompute.choices.modules is not None
            call.recompute.has_guessed = True
            checkpoints = around_each_block(call.recompute.choices.modules.classes)
        call.recompute.checkpoints = _as_in_first_run(graph, checkpoints)
    return call.recompute.checkpoints


def _as_in_first_run(key: Hashable, chosen: Any) -> Any:
    """A checkpoint around the wrapper calls it again in backward, by when the choices may have been replaced."""
    checkpoint = running_checkpoint()
    return chosen if checkpoint is None else _first_runs.setdefault(checkpoint, {}).setdefault(key, chosen)


def modules_of(site: Site, scope: Scope) -> tuple[str, ...]:
    return tuple(scope.path(origin.modules[-1][0]) for origin in site.origins)


def use_of(site: Site, scope: Scope, sizes: tuple[int, ...], variant: Variant) -> Use:
    flow = variant.flow
    weights = frozenset(name for name, resident in zip(flow.inputs, variant.resident, strict=True) if resident)
    costs = Costs(flow.graph, site.fragment.bind(sizes))
    classes = {scope.path(name): kind for origin in set(site.origins) for name, kind in origin.modules}
    operators = tuple(operator_name(call.target) for call in site.fragment.calls)
    return Use((site, scope, variant), flow, sizes, costs, modules_of(site, scope), weights, {}, classes, operators)
