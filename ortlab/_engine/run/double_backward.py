"""Plans how PyTorch can differentiate a region from its stash, for gradients of gradients.

Replaying needs the region's inputs, but keeping them all would hold more than PyTorch does. So an input is
dropped when zeros can take its place: when it only passes through operators that save nothing, or that save
just their result, which the stash then supplies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ortlab._base.nested import leaves
from ortlab._engine.recompute.stash import Dataflow
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import VIEWS, Call, Fragment, Slot

from .saved_tensors import BILINEAR, MOVE_ROWS, SAVE_NOTHING, SAVE_RESULT


@dataclass(frozen=True, slots=True)
class Replay:
    """Where the replay of one runner finds each of its inputs."""

    from_stash: dict[int, int]  # slot -> its place among the saved tensors
    kept: tuple[int, ...]  # inputs that are saved after the stash, for the replay alone
    weights: tuple[int, ...]  # inputs that are alive anyway
    linked: tuple[int, ...]  # dropped or copied inputs on which the stash depends, so that second gradients reach them


def _tolerates(call: Call, unknown: set[int], result_is_stashed: bool, differentiable: set[int]) -> bool:
    """Whether the call's gradient is right although some of its operands hold zeros in place of their values."""
    name = call.name
    if name in VIEWS or name in SAVE_NOTHING or (name in SAVE_RESULT and result_is_stashed):
        return True
    if name in MOVE_ROWS:
        return unknown.isdisjoint(slot.index for slot in call.slots[1:])
    first, second = ([slot.index for slot in leaves(arg, Slot)] for arg in (*call.args, None)[:2])

    def is_fixed(slots: list[int]) -> bool:
        return not unknown.intersection(slots) and not differentiable.intersection(slots)

    if name in BILINEAR:
        return is_fixed(first) or is_fixed(second) or not unknown.intersection(first + second)
    return name == "div" and is_fixed(second)


def plan_replay(fragment: Fragment, flow: Dataflow, stash: Sequence[str], resident: Sequence[bool]) -> Replay:
    count = len(fragment.inputs)
    differentiable = flow.joint.differentiable
    from_stash = {slot: stash.index(name) for slot, name in enumerate(flow.inputs) if name in stash}
    copies = {flow.inputs.index(name): copy for name, copy in flow.joint.builder.copies.items() if name not in stash}
    copied = {slot: stash.index(copy) for slot, copy in copies.items() if copy in stash}
    from_stash |= copied
    for slot, call in enumerate(fragment.calls, count):
        root = flow.stored(flow.root(flow.joint.slots[slot]))
        if root in stash and root not in flow.inputs and call.name not in VIEWS:
            from_stash[slot] = stash.index(root)

    def reaches_stash(dropped: set[int]) -> bool | None:
        """None if the inputs cannot be dropped."""
        unknown = set(dropped)
        reached = False
        for slot, call in enumerate(fragment.calls, count):
            if unknown.intersection(each.index for each in call.slots):
                if slot in differentiable and not _tolerates(call, unknown, slot in from_stash, differentiable):
                    return None
                if slot in from_stash:
                    reached = True
                else:
                    unknown.add(slot)
        return reached

    absent = [slot for slot in range(count) if slot not in from_stash and not resident[slot]]
    dropped: set[int] = set()
    for slot in absent if flow.joint.receivers else ():
        if reaches_stash(dropped | {slot}) is not None:
            dropped.add(slot)
    linked = [slot for slot in sorted(dropped) if slot in flow.joint.receivers and reaches_stash({slot})]
    linked += copied
    if any(call.name == "cross_entropy_loss" for call in fragment.calls):  # small logits are copied
        linked += [slot for slot in flow.joint.receivers if flow.inputs[slot] in flow.pinned]
    weights = [slot for slot in range(count) if slot not in from_stash and resident[slot]]
    return Replay(from_stash, tuple(slot for slot in absent if slot not in dropped), tuple(weights), tuple(linked))


def run_replay(
    fragment: Fragment, inputs: Sequence[torch.Tensor], known: dict[int, torch.Tensor], bindings: Bindings
) -> torch.Tensor:
    for slot, result in enumerate(fragment.steps(inputs, bindings), len(inputs)):
        if slot in known:
            result.data.copy_(known[slot].detach().view(result.shape))  # also changes what the operator saved
    return result
