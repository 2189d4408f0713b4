"""Picks what to rebuild by integer programming.

For each value, one variable counts the runs that need it in backward and one the runs that rebuild it; the rest
stash it. Without a budget this is a minimum cut. Equal runs share their variables, so depth costs nothing: any
solution splits into one choice a run by asking, for the n-th run, which counts exceed n.
"""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from ortlab._base.native_output import without_lines

from .stash import Rebuilt
from .uses import Use, shared_buffers, stash_bytes

_SECONDS_TO_SOLVE = 5
_TIE_BREAK = 1e-3
_DEBUG_LINE = re.compile(rb"HighsMipSolverData::.*\n")  # which some builds of HiGHS print whatever their options


class IntegerProgram:
    """Finds the best selection for the runs of one step, under any budget."""

    def __init__(self, uses: Sequence[Use], repeat_products: bool) -> None:
        self.uses = uses
        shared = shared_buffers(uses)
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
        prices = {}
        for name in (*flow.inputs, *(name for node in nodes for name in node.outputs)):
            identity, size = use.buffer(name)
            prices[name] = 0 if identity in shared else size
        needed = {
            name: self._variable(count if name in flow.needed else 0, count, size) for name, size in prices.items()
        }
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

        pairs = np.array(self._at_least, dtype=int).reshape(-1, 2)
        rows = np.repeat(np.arange(len(pairs)), 2)
        order = sparse.csr_array(
            (np.tile([1, -1], len(pairs)), (rows, pairs.ravel())), shape=(len(pairs), len(self._low))
        )
        constraints = [optimize.LinearConstraint(order, lb=0)]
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
