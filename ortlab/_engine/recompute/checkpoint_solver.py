"""Recompute for a model that stays in PyTorch: which modules `torch.utils.checkpoint` is put around.

Budgets are solved by dynamic programming over the tree of modules. The savings of modules side by side nearly add up,
so each module offers its own checkpoints, or any mixture of what the modules inside it offer.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ortlab._base.lists import added_up, grouped
from ortlab._engine.tape import ModuleCall, Tape, TapeSizes
from ortlab._step.blocks import fold_numbers
from ortlab._step.plans import Checkpoints, Plan

from .modules import around_each_block, holders_of_blocks, layer_name, modules_around, outermost_matches, parents_in
from .rates import pytorch_rates
from .solver import Solver
from .spec import PlanList

_MOST_POINTS = 400  # so a budget is met within a 400th of the stash
_NEAR_TIE = 1e-3  # of the largest saving
_EARLIER_FIRST = 0.01  # of its time. Early blocks are rebuilt last, when most of the stash is gone.
_NEGLIGIBLE = 0.05  # of the largest buffer that a checkpoint frees, for an operator to be named
_MOST_NAMED = 4  # operators in a plan's name
_LEAST_SAVING = 1e-3  # of the stash, for a plan to be listed


class ModuleCheckpoint(NamedTuple):
    """A checkpoint that could go around every call of one module."""

    path: str
    keeps_products: bool
    repeats_products: bool
    kept: frozenset[int]  # buffers
    freed: tuple[int, ...]  # buffers, if it is the only checkpoint


class Savings:
    """What checkpoints would free, keep and repeat on one tape. It serves any sizes, such as those of an estimate."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        saving = (call for call in tape.calls if call.saves)
        self.calls = dict(grouped(saving, lambda call: call.path))  # those that save anything, by module
        called = {call.path for call in tape.calls}
        self.layers = called - parents_in(called) - {""}  # modules that call no others
        self._saved = {save.buffer for save in tape.saves}
        self._lasting_saves = {  # the buffer of each save of an activation that is still held when forward ends
            at: save.buffer
            for at, save in enumerate(tape.saves)
            if save.at <= tape.forward_end < save.released and tape.buffers[save.buffer].kind != "weights"
        }
        self._inputs: dict[int, list[int]] = {}  # by id of a call
        self._moved: dict[int, np.ndarray] = {}  # likewise: the buffers that its light operators read and write

    def calls_under(self, checkpoints: Checkpoints) -> list[tuple[ModuleCall, bool]]:
        """In order, each with whether it keeps its products. A checkpoint inside another counts for nothing."""
        found: list[tuple[ModuleCall, bool]] = []
        for call in self.tape.calls:
            is_inside = bool(found) and call.saves.start < found[-1][0].saves.stop
            if call.path in checkpoints and call.saves and not is_inside:
                found.append((call, checkpoints[call.path]))
        return found

    def inputs_of(self, call: ModuleCall) -> list[int]:
        """The buffers from outside that it reads, and that its checkpoint therefore keeps."""
        if id(call) not in self._inputs:
            tape = self.tape
            read = {index for at in call.operations for index in tape.operations[at].reads}
            self._inputs[id(call)] = [index for index in read if tape.buffers[index].born < call.operations.start]
        return self._inputs[id(call)]

    def products_of(self, call: ModuleCall) -> list[int]:
        """The results of its products. A kernel's workspace, which nothing reads or saves, is not among them."""
        operations = self.tape.operations
        made = (index for at in call.operations if operations[at].flops for index in operations[at].made)
        return [index for index in made if self.tape.buffers[index].last_read >= 0 or index in self._saved]

    def _can_keep_products(self, call: ModuleCall) -> bool:
        """Selective checkpointing refuses a kept result that is later changed in place."""
        products = self.products_of(call)
        return bool(products) and not any(self.tape.buffers[index].is_overwritten for index in products)

    def kept_by(self, call: ModuleCall, keeps_products: bool) -> list[int]:
        return self.inputs_of(call) + (self.products_of(call) if keeps_products else [])

    def repeated_in(self, call: ModuleCall) -> range:
        """The second run stops once it has made the last saved tensor."""
        return range(call.operations.start, self.tape.saves[call.saves[-1]].at)

    @functools.cached_property
    def candidates(self) -> list[ModuleCheckpoint]:
        """The checkpoints that would free anything."""
        too_large = holders_of_blocks(self.tape.classes)
        times_saved = Counter(self._lasting_saves.values())
        found = []
        for path, calls in self.calls.items():
            saves = {at for call in calls for at in call.saves if at in self._lasting_saves}
            own = Counter(self._lasting_saves[at] for at in saves)
            dropped = {buffer for buffer, count in own.items() if count == times_saved[buffer]}  # by nothing else
            repeats = any(self.tape.operations[at].flops for call in calls for at in self.repeated_in(call))
            may_be_selective = repeats and all(map(self._can_keep_products, calls))
            for keeps in (False, True) if may_be_selective else (False,):
                kept = self._kept_activations([(call, keeps) for call in calls])
                if path not in too_large and (freed := tuple(sorted(dropped - kept))):
                    found.append(ModuleCheckpoint(path, keeps, repeats and not keeps, frozenset(kept), freed))
        return found

    def _kept_activations(self, rebuilt: list[tuple[ModuleCall, bool]]) -> set[int]:
        kept = (index for call, keeps_products in rebuilt for index in self.kept_by(call, keeps_products))
        return {index for index in kept if self.tape.buffers[index].kind != "weights"}

    def stash(self, checkpoints: Checkpoints) -> set[int]:
        """The buffers that are kept for backward, weights aside."""
        rebuilt = self.calls_under(checkpoints)
        dropped = {at for call, _ in rebuilt for at in call.saves}
        saved = {buffer for at, buffer in self._lasting_saves.items() if at not in dropped}
        return saved | self._kept_activations(rebuilt)

    def held_by_operation(self, checkpoints: Checkpoints, sizes: TapeSizes) -> Counter[int]:
        """The bytes of the stash, each buffer counted at the first operation that keeps it."""
        operations = self.tape.operations
        rebuilt = self.calls_under(checkpoints)
        dropped = {at for call, _ in rebuilt for at in call.saves}
        claims = [(save.saver, save.buffer) for at, save in enumerate(self.tape.saves) if at not in dropped]
        for call, keeps_products in rebuilt:
            kept = set(self.kept_by(call, keeps_products))
            own = [at for at in call.operations if not operations[at].is_view]
            claims += [(at, index) for at in own for index in kept & {*operations[at].reads, *operations[at].made}]
            claims += [(own[0], index) for index in kept.difference(index for _, index in claims)]
        stash = self.stash(checkpoints)
        first_claims = {index: at for at, index in sorted(claims, reverse=True) if index in stash}
        return +added_up((at, round(sizes.nbytes[index])) for index, at in first_claims.items())

    def seconds_of(self, call: ModuleCall, keeps_products: bool, sizes: TapeSizes) -> float:
        rates = pytorch_rates(self.tape.device, self.tape.dtype)
        repeated = self.repeated_in(call)
        if id(call) not in self._moved:
            light = [each for at in repeated if not ((each := self.tape.operations[at]).flops or each.is_view)]
            moved = [index for each in light for index in {*each.reads, *each.made}]
            self._moved[id(call)] = np.array(moved, dtype=int)
        moving = sizes.nbytes[self._moved[id(call)]].sum() / rates.bytes_a_second
        flops = 0 if keeps_products else sizes.flops[repeated.start : repeated.stop].sum()
        return float(len(call.operations) * rates.seconds_an_operator + moving + flops / rates.flops_a_second)


class _Front(NamedTuple):
    """A Pareto front: sets of checkpoints by rising saving, none both slower and less saving than another."""

    saved: np.ndarray
    seconds: np.ndarray
    sets: list[tuple[ModuleCheckpoint, ...]]  # the first is empty


class CheckpointSolver(Solver[str, bool]):
    """A selection maps a module's path to whether its checkpoint keeps the results of products."""

    def __init__(self, savings: Savings, sizes: TapeSizes) -> None:
        self._savings = savings
        self._sizes = sizes
        self._classes = savings.tape.classes

    def stash_bytes(self, selection: Checkpoints) -> int:
        return round(self._sizes.nbytes[list(self._savings.stash(selection))].sum())

    def extra_seconds(self, selection: Checkpoints) -> float:
        calls = self._savings.calls_under(selection)
        return sum(self._savings.seconds_of(call, keeps_products, self._sizes) for call, keeps_products in calls)

    def holders(self, selection: Checkpoints) -> Counter[str]:
        held = self._savings.held_by_operation(selection, self._sizes)
        return added_up((self._savings.tape.operations[at].module, size) for at, size in held.items())

    def _smallest(self, repeat_products: bool = True) -> Checkpoints:
        light = [each for each in self._savings.candidates if not each.repeats_products]
        front = self._front if repeat_products else self._front_of(light)
        return _selection_of(front.sets[np.searchsorted(front.saved, (1 - _NEAR_TIE) * front.saved[-1])])

    def _cheapest(self, most_bytes: float) -> Checkpoints | None:
        sets = self._front.sets
        at = bisect.bisect_left(sets, True, key=lambda each: self.stash_bytes(_selection_of(each)) <= most_bytes)
        return _selection_of(sets[at]) if at < len(sets) else None

    def _layers(self) -> Checkpoints:
        """Graph breaks cut a block into pieces, and the inputs of those may outweigh the whole stash."""
        blocks = around_each_block(self._classes)
        return blocks if self.stash_bytes(blocks) <= self.stash_bytes_off else self._smallest()

    def _listed(self, spec: PlanList) -> Checkpoints:
        chosen = _selection_of(each for plan in spec.plans for each in self._places_of(plan.name)[: plan.count])
        chosen |= dict.fromkeys(outermost_matches(spec.patterns, self._classes), False)
        return {path: keeps for path, keeps in chosen.items() if chosen.keys().isdisjoint(modules_around(path))}

    def _has_plan(self, name: str) -> bool:
        return bool(self._places_of(name))

    def _places_of(self, name: str) -> list[ModuleCheckpoint]:
        """Case does not matter, so that `Gelu+`, from a run in ORT, finds `GELU+`."""
        return {own.lower(): places for own, places in self._plans.items()}.get(name.lower(), [])

    @functools.cached_property
    def _plans(self) -> dict[str, list[ModuleCheckpoint]]:
        """A whole checkpoint is named by its module's pattern, and a selective one by what it frees, as in `GELU+`."""
        patterns = fold_numbers(self._classes)
        plans: dict[str, list[ModuleCheckpoint]] = {}
        for candidate in self._savings.candidates:
            name = patterns[candidate.path]
            if candidate.keeps_products or not name:
                name = "".join(f"{each}+" for each in self._operators_of(candidate)[:_MOST_NAMED])
            plans.setdefault(name, []).append(candidate)
        return plans

    def _operators_of(self, candidate: ModuleCheckpoint) -> list[str]:
        """The layers or operators whose results it frees, in order."""
        tape = self._savings.tape
        nbytes = self._sizes.nbytes
        layers = self._savings.layers
        least = _NEGLIGIBLE * nbytes[list(candidate.freed)].max()
        makers = [tape.operations[tape.buffers[index].born] for index in candidate.freed if nbytes[index] >= least]
        names = (tape.classes[each.module] if each.module in layers else layer_name(each.name) for each in makers)
        return list(dict.fromkeys(names))

    def plans(self, selection: Checkpoints) -> list[tuple[Plan, int]]:
        rows = []
        for name, places in self._plans.items():
            by_pattern = dict.fromkeys(outermost_matches([name], self._classes), False)
            alone = _selection_of(places) if name.endswith("+") else by_pattern
            chosen = sum(_is_covered(each, selection) for each in places)
            plan = Plan(
                name=name,
                count=len(places),
                saved_bytes=self.stash_bytes_off - self.stash_bytes(alone),
                enabled=chosen > 0,
                modules=tuple(each.path for each in places),
                formula="",
                extra_seconds=self.extra_seconds(alone),
                operators=tuple(dict.fromkeys(operator for each in places for operator in self._operators_of(each))),
            )
            if plan.saved_bytes > _LEAST_SAVING * self.stash_bytes_off:
                rows.append((plan, chosen))
        return rows

    @functools.cached_property
    def _front(self) -> _Front:
        return self._front_of(self._savings.candidates)

    def _front_of(self, candidates: Sequence[ModuleCheckpoint]) -> _Front:
        saved, seconds = self._gains_and_costs(candidates)
        own = dict(grouped(range(len(candidates)), lambda at: candidates[at].path))  # by module, as indices
        inside: dict[str, list[str]] = {}  # the nearest modules with candidates inside each
        for path in filter(None, own):
            parent = next(each for each in reversed(modules_around(path)) if each in own or not each)
            inside.setdefault(parent, []).append(path)

        def front_of(path: str) -> _Front:
            nothing = _Front(np.zeros(1), np.zeros(1), [()])
            mixed = functools.reduce(_side_by_side, map(front_of, inside.get(path, ())), nothing)
            indices = own.get(path, [])
            all_saved = np.append(mixed.saved, saved[indices])
            all_seconds = np.append(mixed.seconds, seconds[indices])
            sets = mixed.sets + [(candidates[at],) for at in indices]
            best = _best(all_saved, all_seconds)
            return _Front(all_saved[best], all_seconds[best], [sets[at] for at in best])

        return front_of("")

    def _gains_and_costs(self, candidates: Sequence[ModuleCheckpoint]) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that each saves and the time that it adds. Those that keep one buffer, such as a mask, share it."""
        savings = self._savings
        nbytes = self._sizes.nbytes
        depths = {each.path: len(modules_around(each.path)) for each in candidates}
        kept_by_module = {(index, each.path) for each in candidates for index in each.kept}
        keepers = Counter((index, depths[path]) for index, path in kept_by_module)
        stashed = savings.stash({})
        saved, seconds = np.zeros((2, len(candidates)))
        for at, each in enumerate(candidates):
            # Two keepers may be the module that makes a buffer and the one that reads it, so only further ones count.
            shares = (nbytes[index] / max(1, keepers[index, depths[each.path]] - 1) for index in each.kept - stashed)
            saved[at] = nbytes[list(each.freed)].sum() - sum(shares)
            time = sum(savings.seconds_of(call, each.keeps_products, self._sizes) for call in savings.calls[each.path])
            seconds[at] = time * (1 + _EARLIER_FIRST * at / len(candidates))
        return saved, seconds


def _selection_of(checkpoints: Iterable[ModuleCheckpoint]) -> dict[str, bool]:
    return {each.path: each.keeps_products for each in checkpoints}


def _is_covered(candidate: ModuleCheckpoint, selection: Checkpoints) -> bool:
    around = (selection[each] for each in (*modules_around(candidate.path), candidate.path) if each in selection)
    return any(candidate.keeps_products or not keeps_products for keeps_products in around)


def _best(saved: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The indices of those that nothing beats, by rising saving, and no more than can be told apart."""
    order = np.lexsort((-saved, seconds))
    best = order[np.diff(np.maximum.accumulate(saved[order]), prepend=-1) > 0]
    if len(best) <= _MOST_POINTS:
        return best
    bands = (saved[best] * (_MOST_POINTS / saved[best[-1]])).astype(int)
    return best[np.unique([0, *np.flatnonzero(np.diff(bands, append=bands[-1] + 1))])]


def _side_by_side(first: _Front, second: _Front) -> _Front:
    saved = np.add.outer(first.saved, second.saved).ravel()
    seconds = np.add.outer(first.seconds, second.seconds).ravel()
    best = _best(saved, seconds)
    pairs = (divmod(at, len(second.sets)) for at in best.tolist())
    return _Front(saved[best], seconds[best], [first.sets[one] + second.sets[other] for one, other in pairs])
