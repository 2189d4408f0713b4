"""Recompute for a model in ORT: which values each run of a region rebuilds."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from ortlab._step.blocks import blocks_of, paths_to, stack_of
from ortlab._step.plans import CurvePoint, Plan

from .formula import formula, label_values
from .integer_program import IntegerProgram
from .modules import layer_name, modules_around
from .plans import Plans, find_plans, is_moot, places_of, select
from .solver import Solver
from .spec import LAYERS, Budget, PlanList, RecomputeSpec, depends_on_sizes
from .stash import Rebuilt
from .uses import NOTHING, Selection, Use, holdings, stash_bytes


class RegionSolver(Solver[Use, Rebuilt]):
    """Budgets are solved by integer programming, and plans are subgraphs of the regions."""

    def __init__(self, uses: Sequence[Use], axes: Mapping[str, int] | None = None) -> None:
        """`axes` has the batch and length of the step, in which the plan table writes its formulas."""
        self._uses = uses
        self._axes = dict(axes or {})

    @functools.cached_property
    def _program(self) -> IntegerProgram:
        return IntegerProgram(self._uses, repeat_products=True)

    @functools.cached_property
    def _plans(self) -> Plans:
        return find_plans(self._uses)

    def stash_bytes(self, selection: Selection) -> int:
        return stash_bytes(self._uses, selection)

    def extra_seconds(self, selection: Selection) -> float:
        return sum(use.seconds(rebuilt) for use, rebuilt in selection.items())

    def holders(self, selection: Selection) -> Counter[str]:
        holders = Counter[str]()
        for (use, name), size in holdings(self._uses, selection).items():
            holders[use.module_of(name)] += size
        return holders

    def curve(self) -> tuple[CurvePoint, ...]:
        return super().curve() if self._uses else ()

    def _smallest(self, repeat_products: bool = True) -> Selection:
        return (self._program if repeat_products else IntegerProgram(self._uses, repeat_products)).smallest()

    def _cheapest(self, most_bytes: float) -> Selection | None:
        return self._program.cheapest(most_bytes)

    def _layers(self) -> Selection:
        """One graph may see only a part of a block, so it takes a whole step to tell which runs are in blocks."""
        classes = {path: kind for use in self._uses for path, kind in use.classes.items()}
        paths = [path for use in self._uses for path in use.modules]
        stacks = {path: stack_of(path, classes) for path in set(paths)}
        blocks = blocks_of(stacks[path] for path in paths)
        if in_blocks := [use for use in self._uses if all(blocks[stacks[path]] for path in use.modules)]:
            return {use: _part_of_block(use) for use in in_blocks}
        return {use: frozenset(use.flow.producer) for use in self._uses}

    def _listed(self, spec: PlanList) -> Selection:
        places = (place for plan in spec.plans for place in plan.first(places_of(plan.name, self._plans)))
        selection = select([occurrence for place in places for occurrence in place])
        for pattern in spec.patterns:
            for use in self._uses:
                selection[use] = selection.get(use, NOTHING) | _inside(pattern, use)
        return selection

    def _plan_names(self) -> Collection[str]:
        return self._plans

    def _has_plan(self, name: str) -> bool:
        """A step without regions cannot show that a name is wrong."""
        return not self._uses or bool(places_of(name, self._plans)) or is_moot(name, self._uses)

    def plans(self, selection: Selection) -> list[tuple[Plan, int]]:
        off = holdings(self._uses, {})
        labels = label_values(self._uses, self._axes)
        parents = {name for use in self._uses for path in use.classes for name in modules_around(path)} | {""}
        rows = []
        for name, occurrences in self._plans.items():
            alone = select(occurrences)
            held = holdings(self._uses, alone)
            changes = [(size, key) for key, size in off.items() if key not in held]
            changes += [(-size, key) for key, size in held.items() if key not in off]
            chosen = sum(candidate.rebuilt <= selection.get(use, NOTHING) for use, candidate in occurrences)
            operators = (_name_in_pytorch(use, at, parents) for use, each in occurrences for at in each.calls)
            plan = Plan(
                name=name,
                count=len(occurrences),
                saved_bytes=sum(size for size, _ in changes),
                enabled=chosen > 0,
                modules=tuple(dict.fromkeys(use.module_of(candidate.value) for use, candidate in occurrences)),
                formula=formula(((size, labels[use][value]) for size, (use, value) in changes), self._axes),
                extra_seconds=self.extra_seconds(alone),
                compromise=any(candidate.compromise for _, candidate in occurrences),
                operators=tuple(dict.fromkeys(operators)),
            )
            if plan.saved_bytes > 0:
                rows.append((plan, chosen))
        return rows


def guess(spec: RecomputeSpec, use: Use) -> Rebuilt:
    """The choice for a run that no step has shown yet. Under a budget in bytes, that is the smallest stash."""
    if spec == LAYERS:  # one run cannot show whether it is in a block, and most are
        return _part_of_block(use)
    return RegionSolver([use]).choose(Budget("0%") if depends_on_sizes(spec) else spec).get(use, NOTHING)


def _all_but_result(use: Use) -> Rebuilt:
    """The result is the next block's input. A copy of an input is no larger than what it would be rebuilt from."""
    return frozenset(use.flow.producer) - {use.flow.result, *use.flow.joint.builder.copies.values()}


def _part_of_block(use: Use) -> Rebuilt:
    """Between two PythonOps, a run may have more bytes of inputs than of stash. It then rebuilds nothing."""
    rebuilt = _all_but_result(use)
    return rebuilt if stash_bytes([use], {use: rebuilt}) <= stash_bytes([use], {}) else NOTHING


def _inside(pattern: str, use: Use) -> Rebuilt:
    """What the matching modules compute and do not hand on, as if each were checkpointed."""
    owners = [next((each for each in paths_to(path) if fnmatchcase(each, pattern)), None) for path in use.modules]
    flow = use.flow
    owner = {name: owners[node.place.call] for name, node in flow.producer.items()}
    handed_on: set[str] = set()
    for node in flow.forward:
        if not flow.is_free(node):
            handed_on.update(name for name in flow.sources(node.inputs) if owner.get(name) != owners[node.place.call])
    return frozenset(name for name in _all_but_result(use) - handed_on if owner[name])


def _name_in_pytorch(use: Use, call: int, parents: set[str]) -> str:
    """The class of a layer, or else the name of the operator."""
    module = use.modules[call]
    return use.classes[module] if module in use.classes and module not in parents else layer_name(use.operators[call])
