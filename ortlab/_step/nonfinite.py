"""Finds the node that first made a NaN or an infinity, among nodes whose values were measured."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from .step import StepNode

# An infinity that one of these puts out was written by the user.
_FILLING = (
    "masked_fill",
    "where",
    "full",
    "fill",
    "pad",
    "constant_pad",
    "scalar_tensor",
    "new_full",
    "index_fill",
    "index_put",
    "setitem",
    "tensor",
    "triu",
    "tril",
)
_TAKING_MASKS = ("softmax", "attention", "cross_entropy", "logsumexp")


def operator_of(node: StepNode) -> str:
    """As the user knows it."""
    return node.torch_op or node.op


def find_first_nonfinite(nodes: Sequence[StepNode]) -> tuple[str | None, str]:
    """The node's id and a sentence about it, from nodes in the order in which they ran."""
    if not any(node.values for node in nodes):
        return None, ""
    search = _Search(nodes)
    for node in nodes:
        if node.values and node.values.nonfinite and not node.recomputed and search.is_finding(node):
            return node.id, in_words(node)
    masks = ", apart from the infinities of masks" if search.masks else ""
    return None, f"Every value of the step is finite{masks}."


def in_words(node: StepNode) -> str:
    assert node.values is not None
    place = (f" in {node.module}" if node.module else "") + (f" ({node.source})" if node.source else "")
    subject = f"{operator_of(node)}{place}"
    made = f"{node.values.nonfinite_in_words} among {node.values.count:,}"
    if node.is_update:
        return f"The first non-finite values are weights: the update by {subject} left {made}."
    if node.given_nonfinite:
        given = f"{node.given_nonfinite} that already held NaN or infinity"
        return f"The first non-finite values come from {subject}, in forward. It was given {given}, and put out {made}."
    if node.phase == "forward":
        return f"The first non-finite values were made by {subject}, in forward: {made} values."
    order = "the gradient" if node.derivative < 2 else "the second derivative"
    return f"The first non-finite values were made in backward, by {order} of {subject}: {made} values."


def _operation(node: StepNode) -> Hashable:
    """Equal for the nodes that ORT runs for one operator of the user's."""
    return (node.region, node.phase, node.module, node.source, node.torch_op) if node.runs_in == "ort" else node.id


class _Search:
    """One walk through the nodes of a step, which remembers the masks that it has met."""

    def __init__(self, nodes: Sequence[StepNode]) -> None:
        self.masks: set[str] = set()  # the nodes whose infinities are meant
        self._by_id = {node.id: node for node in nodes}
        self._readers: dict[str, list[StepNode]] = defaultdict(list)
        for node in nodes:
            for name in node.inputs:
                self._readers[name].append(node)

    def is_finding(self, node: StepNode) -> bool:
        assert node.values is not None
        if not node.values.nans and self._is_mask(node):
            self.masks.add(node.id)
            return False
        return node.runs_in != "ort" or self._leaves_its_operator(node)

    def _is_mask(self, node: StepNode) -> bool:
        assert node.values is not None
        if node.phase != "forward":
            return False
        if operator_of(node).strip("_").startswith(_FILLING):
            return True
        masks = [each.values for each in self._measured_feeders(node) if each.id in self.masks and each.values]
        if masks:  # it passes a mask on, unless it turns -inf into an infinite loss
            return not node.values.plus_infinities or any(each.plus_infinities for each in masks)
        return not node.values.plus_infinities and all(
            not _is_nonfinite(end) or _takes_masks(end) for end in self._ends(node, stops=_takes_masks)
        )

    def _leaves_its_operator(self, node: StepNode) -> bool:
        """One node may put out what the next one, of the same operator, throws away."""
        own = _operation(node)
        ends = self._ends(node, stops=lambda each: _operation(each) != own)
        return any(_is_nonfinite(end) or _operation(end) != own for end in ends)

    def _measured_feeders(self, node: StepNode) -> Iterator[StepNode]:
        for feeder in filter(None, map(self._by_id.get, node.inputs)):
            if feeder.values:
                yield feeder
            elif not feeder.flops:  # a view, which only passes values on
                yield from self._measured_feeders(feeder)

    def _ends(self, start: StepNode, stops: Callable[[StepNode], bool]) -> Iterator[StepNode]:
        """Follows non-finite values to the nodes where they vanish, go no further, or meet `stops`."""
        waiting = [start]
        seen = {start.id}
        while waiting:
            node = waiting.pop()
            readers = self._readers[node.id]
            if not readers or not _is_nonfinite(node) or (node is not start and stops(node)):
                yield node
                continue
            waiting += [each for each in readers if each.id not in seen]
            seen.update(each.id for each in readers)


def _is_nonfinite(node: StepNode) -> bool:
    return bool(node.values and node.values.nonfinite)


def _takes_masks(node: StepNode) -> bool:
    return any(word in operator_of(node) for word in _TAKING_MASKS)
