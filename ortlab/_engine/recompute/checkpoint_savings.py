"""What a checkpoint around a module would free, keep and repeat, read from the tape of a step."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ortlab._engine.memory_log import ModuleCall
from ortlab._engine.tape import Tape, TapeSizes
from ortlab._step.plans import Checkpoints

from .modules import holders_of_blocks
from .rates import pytorch_rates


@dataclass(frozen=True, slots=True)
class ModuleCheckpoint:
    """A checkpoint that could go around every call of one module."""

    path: str
    keeps_products: bool
    repeats_products: bool
    kept: frozenset[int]  # buffers
    freed: tuple[int, ...]  # buffers, if it is the only checkpoint


class Savings:
    """Answers for any checkpoints and sizes, so that one serves all the sizes of an estimate."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.calls: dict[str, list[ModuleCall]] = {}  # those that save anything, by module
        for call in tape.calls:
            if call.saves:
                self.calls.setdefault(call.path, []).append(call)
        parents = {tape.calls[call.parent].path for call in tape.calls if call.parent is not None}
        self.layers = {call.path for call in tape.calls} - parents - {""}  # modules that call no others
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
        made = (
            index for at in call.operations if self.tape.operations[at].flops for index in self.tape.operations[at].made
        )
        return [index for index in made if self.tape.buffers[index].last_read >= 0 or index in self._saved]

    def can_keep_products(self, call: ModuleCall) -> bool:
        """Selective checkpointing refuses a kept result that is later changed in place."""
        products = self.products_of(call)
        return bool(products) and not any(self.tape.buffers[index].is_overwritten for index in products)

    def kept_by(self, call: ModuleCall, keeps_products: bool) -> list[int]:
        return self.inputs_of(call) + (self.products_of(call) if keeps_products else [])

    def repeated_in(self, call: ModuleCall) -> range:
        """The second run stops once it has made the last saved tensor."""
        return range(call.operations.start, self.tape.saves[call.saves[-1]].at)

    @functools.cached_property
    def _saved(self) -> set[int]:
        return {save.buffer for save in self.tape.saves}

    @functools.cached_property
    def lasting_saves(self) -> dict[int, int]:
        """Index of each save of an activation that is still held when forward ends -> its buffer."""
        tape = self.tape
        return {
            at: save.buffer
            for at, save in enumerate(tape.saves)
            if save.at <= tape.forward_end < save.released and tape.buffers[save.buffer].kind != "weights"
        }

    @functools.cached_property
    def candidates(self) -> list[ModuleCheckpoint]:
        """The checkpoints that would free anything."""
        too_large = holders_of_blocks(self.tape.classes)
        saves_of: dict[int, list[int]] = {}  # by buffer
        for at, buffer in self.lasting_saves.items():
            saves_of.setdefault(buffer, []).append(at)
        found = []
        for path, calls in self.calls.items():
            saves = {at for call in calls for at in call.saves if at in self.lasting_saves}
            saved = {self.lasting_saves[at] for at in saves}
            dropped = {buffer for buffer in saved if saves.issuperset(saves_of[buffer])}  # nothing else saves them
            repeats = any(self.tape.operations[at].flops for call in calls for at in self.repeated_in(call))
            may_be_selective = repeats and all(map(self.can_keep_products, calls))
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
        saved = {buffer for at, buffer in self.lasting_saves.items() if at not in dropped}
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
        held = Counter[int]()
        for index, at in {index: at for at, index in sorted(claims, reverse=True) if index in stash}.items():
            held[at] += round(sizes.nbytes[index])
        return +held

    def seconds_of(self, call: ModuleCall, keeps_products: bool, sizes: TapeSizes) -> float:
        rates = pytorch_rates(self.tape.device, self.tape.dtype)
        repeated = self.repeated_in(call)
        if id(call) not in self._moved:
            light = [each for at in repeated if not ((each := self.tape.operations[at]).flops or each.is_view)]
            self._moved[id(call)] = np.array(
                [index for each in light for index in {*each.reads, *each.made}], dtype=int
            )
        moved = sizes.nbytes[self._moved[id(call)]].sum()
        flops = 0 if keeps_products else sizes.flops[repeated.start : repeated.stop].sum()
        return float(
            len(call.operations) * rates.seconds_an_operator
            + moved / rates.bytes_a_second
            + flops / rates.flops_a_second
        )
