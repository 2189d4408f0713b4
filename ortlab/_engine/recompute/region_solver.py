"""Recompute for a model in ORT: which values each run of a region rebuilds."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from ortlab._base.lists import added_up
from ortlab._base.native_output import without_lines
from ortlab._step.blocks import blocks_of, paths_to, stack_of
from ortlab._step.plans import CurvePoint, Plan

from .formula import formula, label_values
from .modules import layer_name, parents_in
from .plans import Plans, find_plans, is_moot, places_of, select
from .solver import Solver
from .spec import LAYERS, Budget, PlanList, RecomputeSpec, depends_on_sizes
from .stash import Rebuilt
from .uses import NOTHING, Selection, Use, holdings, stash_bytes

_SECONDS_TO_SOLVE = 5
_TIE_BREAK = 1e-3
_DEBUG_LINE = re.compile(rb"HighsMipSolverData::.*\n")  # which some builds of HiGHS print whatever their options


class _IntegerProgram:
    """Finds the best selection for the runs of one step, under any budget.

    For each value, one variable counts the runs that need it in backward and one the runs that rebuild it; the rest
    stash it. Without a budget this is a minimum cut. Equal runs share their variables, so depth costs nothing: any
    solution splits into one choice a run by asking, for the n-th run, which counts exceed n.
    """

    def __init__(self, uses: Sequence[Use], repeat_products: bool) -> None:
        self.uses = uses
        counts = Counter(use.buffer(name)[0] for use in uses for name in {*use.stash(NOTHING), *use.flow.inputs})
        shared = {identity for identity, count in counts.items() if count > 1}  # so no one run can free it
        groups: dict[Hashable, list[Use]] = {}
        for use in uses:
            prices = tuple((name, 0 if identity in shared else size) for name, (identity, size) in use.buffers.items())
            groups.setdefault((use.flow, use.sizes, use.weights, prices), []).append(use)
        buffers = dict(use.buffer(name) for use in uses for name in use.buffers)
        self._shared_bytes = sum(size for identity, size in buffers.items() if identity in shared)  # always kept
        self._variables: list[tuple[int, int, float, float]] = []  # the bounds of each, and what one unit of it costs
        self._at_least: list[tuple[int, int]] = []  # pairs of variables, of which the first is at least the second
        self._rebuilds: list[tuple[list[Use], dict[str, int]]] = []
        for group in groups.values():
            self._add(group, shared, repeat_products)
        self._low, self._high, self._bytes, self._seconds = np.array(self._variables, dtype=float).reshape(-1, 4).T

    def _variable(self, low: int, high: int, size: float = 0, seconds: float = 0) -> int:
        self._variables.append((low, high, size, seconds))
        return len(self._variables) - 1

    def _add(self, group: list[Use], shared: set[Hashable], repeat_products: bool) -> None:
        use = group[0]
        count = len(group)
        flow = use.flow
        nodes = [node for node in flow.forward if not flow.is_free(node)]
        prices, needed = {}, {}
        for name in (*flow.inputs, *(name for node in nodes for name in node.outputs)):
            identity, size = use.buffer(name)
            prices[name] = 0 if identity in shared else size
            needed[name] = self._variable(count if name in flow.needed else 0, count, prices[name])
        rebuilt = {}
        for node in nodes:
            if repeat_products or not node.is_heavy:
                runs = self._variable(0, count, seconds=use.costs.seconds(node))
                self._at_least += [(needed[name], runs) for name in flow.sources(node.inputs)]
                for name in node.outputs:
                    rebuilt[name] = self._variable(0, count, -prices[name])
                    self._at_least += [(needed[name], rebuilt[name]), (runs, rebuilt[name])]
        self._rebuilds.append((group, rebuilt))

    def _solve(self, objective: np.ndarray, most_bytes: float | None) -> dict[Use, Rebuilt] | None:
        from scipy import optimize, sparse

        larger, smaller = np.array(self._at_least, dtype=int).reshape(-1, 2).T
        variables = sparse.csr_array(sparse.identity(len(self._variables)))
        constraints = [optimize.LinearConstraint(variables[larger] - variables[smaller], lb=0)]
        if most_bytes is not None:
            constraints.append(optimize.LinearConstraint(self._bytes / 1e3, ub=(most_bytes - self._shared_bytes) / 1e3))
        bounds = optimize.Bounds(self._low, self._high)
        options = {"time_limit": _SECONDS_TO_SOLVE, "mip_rel_gap": 1e-3 if most_bytes else 0}
        with without_lines(1, _DEBUG_LINE):
            found = optimize.milp(objective, constraints=constraints, integrality=1, bounds=bounds, options=options)
        if (solution := found.x) is None:
            return None
        return {
            use: frozenset(name for name, variable in rebuilt.items() if round(solution[variable]) > index)
            for group, rebuilt in self._rebuilds
            for index, use in enumerate(group)
        }

    def smallest(self) -> dict[Use, Rebuilt]:
        """The least stash and, among equals, the least time."""
        if not self._variables:
            return {}
        # Time only breaks near ties: all of it is worth a thousandth of the stash.
        worth = _TIE_BREAK * stash_bytes(self.uses, {}) / max(float(self._seconds @ self._high), 1e-12)
        return self._solve((self._bytes + worth * self._seconds) / max(self._bytes.max(), 1) * 1e4, None) or {}

    def cheapest(self, budget: float) -> dict[Use, Rebuilt] | None:
        """The least time whose stash fits, or None if none does."""
        if stash_bytes(self.uses, {}) <= budget:
            return {}
        found = self._solve(self._seconds * 1e6, budget)
        if found is None or stash_bytes(self.uses, found) > budget:
            found = self.smallest()  # the program counts shared memory as kept, which the true figure may beat
        return found if stash_bytes(self.uses, found) <= budget else None


class RegionSolver(Solver[Use, Rebuilt]):
    """Budgets are solved by integer programming, and plans are subgraphs of the regions."""

    def __init__(self, uses: Sequence[Use], axes: Mapping[str, int] | None = None) -> None:
        """`axes` has the batch and length of the step, in which the plan table writes its formulas."""
        self._uses = uses
        self._axes = dict(axes or {})

    @functools.cached_property
    def _program(self) -> _IntegerProgram:
        return _IntegerProgram(self._uses, repeat_products=True)

    @functools.cached_property
    def _plans(self) -> Plans:
        return find_plans(self._uses)

    def stash_bytes(self, selection: Selection) -> int:
        return stash_bytes(self._uses, selection)

    def extra_seconds(self, selection: Selection) -> float:
        return sum(use.seconds(rebuilt) for use, rebuilt in selection.items())

    def holders(self, selection: Selection) -> Counter[str]:
        return added_up((use.module_of(name), size) for (use, name), size in holdings(self._uses, selection).items())

    def curve(self) -> tuple[CurvePoint, ...]:
        return super().curve() if self._uses else ()

    def _smallest(self, repeat_products: bool = True) -> Selection:
        return (self._program if repeat_products else _IntegerProgram(self._uses, repeat_products)).smallest()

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
        places = (place for plan in spec.plans for place in places_of(plan.name, self._plans)[: plan.count])
        selection = select([occurrence for place in places for occurrence in place])
        for pattern in spec.patterns:
            for use in self._uses:
                selection[use] = selection.get(use, NOTHING) | _inside(pattern, use)
        return selection

    def _has_plan(self, name: str) -> bool:
        """A step without regions cannot show that a name is wrong."""
        return not self._uses or bool(places_of(name, self._plans)) or is_moot(name, self._uses)

    def plans(self, selection: Selection) -> list[tuple[Plan, int]]:
        off = holdings(self._uses, {})
        labels = label_values(self._uses, self._axes)
        parents = parents_in(path for use in self._uses for path in use.classes) | {""}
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
    is_layer = module in use.classes and module not in parents
    return use.classes[module] if is_layer else layer_name(use.flow.graph.calls[call].name)
