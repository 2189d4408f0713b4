"""Plans how PyTorch can differentiate a region from its stash, for gradients of gradients.

Replaying needs the region's inputs, but keeping them all would hold more than PyTorch does. So an input is
dropped when zeros can take its place: when it only passes through operators that save nothing, or that save
just their result, which the stash then supplies.
"""

from collections.abc import Sequence

from ortlab._base.nested import leaves
from ortlab._engine.recompute.stash import Dataflow
from ortlab._ir.fragment import VIEWS, Call, Fragment, Slot

from .saved_tensors import BILINEAR, MOVE_ROWS, SAVE_NOTHING, SAVE_RESULT


def _tolerates(call: Call, unknown: set[int], result_is_stashed: bool, differentiable: set[int]) -> bool:
    """Whether the call's gradient is right although some of its operands hold zeros in place of their values."""
    if call.name in VIEWS | SAVE_NOTHING or (call.name in SAVE_RESULT and result_is_stashed):
        return True
    if call.name in MOVE_ROWS:
        return unknown.isdisjoint(slot.index for slot in call.slots[1:])
    first, second = ([slot.index for slot in leaves(arg, Slot)] for arg in (*call.args, None)[:2])

    def is_fixed(slots: list[int]) -> bool:
        return not unknown.intersection(slots) and not differentiable.intersection(slots)

    if call.name in BILINEAR:
        return is_fixed(first) or is_fixed(second) or not unknown.intersection(first + second)
    return call.name == "div" and is_fixed(second)


class Replay:
    """Where the replay of a fragment finds each of its inputs, given one stash."""

    def __init__(self, fragment: Fragment, flow: Dataflow, stash: Sequence[str], resident: Sequence[bool]) -> None:
        self._fragment = fragment
        self._differentiable = flow.joint.differentiable
        count = len(fragment.inputs)
        copies = ((name, copy) for name, copy in flow.joint.builder.copies.items() if name not in stash)
        copied = {flow.inputs.index(name): stash.index(copy) for name, copy in copies if copy in stash}
        # For each slot that the stash holds, its place there.
        self.from_stash = {slot: stash.index(name) for slot, name in enumerate(flow.inputs) if name in stash} | copied
        for slot, call in enumerate(fragment.calls, count):
            root = flow.stored(flow.root(flow.joint.slots[slot]))
            if root in stash and root not in flow.inputs and call.name not in VIEWS:
                self.from_stash[slot] = stash.index(root)
        absent = [slot for slot in range(count) if slot not in self.from_stash]
        dropped: set[int] = set()
        for slot in absent if flow.joint.receivers else ():
            if not resident[slot] and self._reaches_stash(dropped | {slot}) is not None:
                dropped.add(slot)
        self.weights = [slot for slot in absent if resident[slot]]  # they are alive anyway
        self.kept = [slot for slot in absent if not (resident[slot] or slot in dropped)]  # saved for the replay alone
        # Dropped or copied inputs on which the stash depends, so that second gradients must reach them.
        self.linked = [slot for slot in sorted(dropped) if slot in flow.joint.receivers and self._reaches_stash({slot})]
        self.linked += copied
        if any(call.name == "cross_entropy_loss" for call in fragment.calls):  # small logits are copied
            self.linked += [slot for slot in flow.joint.receivers if flow.inputs[slot] in flow.pinned]

    def _reaches_stash(self, dropped: set[int]) -> bool | None:
        """None if the inputs cannot be dropped."""
        unknown = set(dropped)
        reached = False
        for slot, call in enumerate(self._fragment.calls, len(self._fragment.inputs)):
            if unknown.intersection(each.index for each in call.slots):
                is_stashed = slot in self.from_stash
                if slot in self._differentiable and not _tolerates(call, unknown, is_stashed, self._differentiable):
                    return None
                reached |= is_stashed
                unknown.update([] if is_stashed else [slot])
        return reached
