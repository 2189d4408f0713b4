"""Finds the node to blame for a loss or a gradient that is not finite, among nodes whose values were measured."""

from collections.abc import Sequence
from dataclasses import replace

from .step import StepNode, Values
from .units import first_few

# An infinity that one of these puts out was written by the user.
_FILLING = (
    *("masked_fill", "where", "full", "fill", "pad", "constant_pad", "scalar_tensor", "new_full", "index_fill"),
    *("index_put", "setitem", "tensor", "triu", "tril"),
)
# The gradient of these is computed from their result.
_SAVING_RESULT = {"sqrt", "rsqrt", "exp", "expm1", "reciprocal", "tan", "tanh", "sigmoid", "softmax", "log_softmax"}


def operator_of(node: StepNode) -> str:
    """As the user knows it."""
    return node.torch_op or node.op


def _step_of(node: StepNode, nodes: Sequence[StepNode]) -> int | None:
    """That of the next update, if the nodes are those of a loop."""
    at = [each.id for each in nodes].index(node.id)
    before, after = ([each.step for each in part if each.step is not None] for part in (nodes[:at], nodes[at:]))
    step = after[0] if after else max(before, default=-1) + 1
    return step if step or any(after) else None


def in_words(node: StepNode) -> str:
    subject = _subject(node)
    made = f"{_values(node).nonfinite_in_words} among {_values(node).count:,}"
    when = "" if node.step is None else f" in step {node.step:,}"
    if node.is_update:
        return f"The first non-finite values are weights: the update by {subject} left {made}{when}."
    if node.given_nonfinite:
        given = f"The forward pass was given {node.given_nonfinite} that already held NaN or infinity{when}."
        return f"{given} It was first read by {subject}, which put out {made} values."
    if node.phase == "forward":
        return f"The first non-finite values were made{when} by {subject}, in forward: {made} values."
    order = "the gradient" if node.derivative < 2 else "the second derivative"
    return f"The first non-finite values were made in backward{when}, by {order} of {subject}: {made} values."


def _subject(node: StepNode, in_backward: str = "") -> str:
    place = (f" in {node.module}" if node.module else "") + (f" ({node.source})" if node.source else "")
    return f"{in_backward * (node.phase == 'backward')}{operator_of(node)}{place}"


class Nonfinite:
    """The nodes of a step at which NaN or infinity arose.

    Each node that is not finite is linked to the earlier ones that made it so. One without such parents is an origin.
    """

    def __init__(self, nodes: Sequence[StepNode]) -> None:
        """From nodes in the order in which they ran."""
        self._nodes: dict[str, StepNode] = {}
        self._parents: dict[str, list[str]] = {}
        self._masks: set[str] = set()  # the nodes whose infinities are meant
        self._feeders: dict[str, list[str]] = {}  # the nearest measured nodes before each
        if any(node.values and node.values.nonfinite for node in nodes):
            for node in nodes:
                self._add(node)
        reaching = set(self._ends())
        for name in reversed(self._parents):
            if name in reaching:
                reaching.update(self._parents[name])
        origins = [self._nodes[name] for name, parents in self._parents.items() if not parents]
        blamed = [node for node in origins if node.id in reaching]  # they reach the loss, a gradient or a weight
        known = set(map(_subject, blamed))
        others = [node for node in origins if _subject(node) not in known]
        self.first = replace(blamed[0], step=_step_of(blamed[0], nodes)) if blamed else None
        self.harmless = [node for node in others if node.id not in self._masks and not _is_given_mask(node)]
        self._has_masks = len(self.harmless) < len(others)

    def __str__(self) -> str:
        if not (self.first or self.harmless):
            return f"Every value of the step is finite{', apart from the infinities of masks' * self._has_masks}."
        verdict = in_words(self.first) if self.first else "The loss and the gradients are finite."
        places = first_few(list(dict.fromkeys(_subject(node, "the gradient of ") for node in self.harmless)), 3)
        apart = f" Harmless NaN or infinity, which reach neither loss nor gradients, come from {places}."
        return verdict + apart * bool(self.harmless)

    def _ends(self) -> list[str]:
        """The losses, the gradients and the updated weights. Where no gradient flows, the last results."""
        nodes = self._nodes.values()
        flows = any(node.phase == "forward" and node.gradient == "flows" for node in nodes)
        counted = [node for node in nodes if _is_measured(node) and (node.gradient == "flows" or not flows)]
        # Within a region, a value that is only compared is taken to have a gradient.
        readers = [*counted, *(node for node in nodes if node.region and not _gives_floats(node))]
        read = {name for node in readers for name in self._feeders[node.id]}
        last = (node for node in counted if node.id not in read or node.spoils_leaf)
        return [node.id for node in last if node.id not in self._masks or _values(node).count == 1]

    def _add(self, node: StepNode) -> None:
        """The inner nodes of an operator are not measured, and pass on what they read."""
        inputs = [self._nodes[name] for name in node.inputs if name in self._nodes]
        passing = [each for each in inputs if not _is_measured(each) and _gives_floats(each)]
        measured = [each.id for each in inputs if _is_measured(each)]
        passed_on = [name for each in passing for name in self._feeders[each.id]]
        self._feeders[node.id] = list(dict.fromkeys(measured + passed_on))
        if given := next((each.given_nonfinite for each in passing if each.given_nonfinite), ""):
            node = replace(node, given_nonfinite=given)
        self._nodes[node.id] = node
        if _is_measured(node) and _values(node).nonfinite:
            self._parents[node.id] = self._parents_of(node)

    def _parents_of(self, node: StepNode) -> list[str]:
        own = _values(node)
        spoiled = [name for name in self._feeders[node.id] if name in self._parents]
        if node.phase == "backward" and not spoiled:
            spoiled = [name for name in self._saved_for(node) if name in self._parents]
        masks = [_values(self._nodes[name]) for name in spoiled if name in self._masks]
        others = {name: _values(self._nodes[name]) for name in spoiled if name not in self._masks}
        # A NaN does not turn into an infinity.
        causes = [name for name, each in others.items() if own.nans or each.nonfinite > each.nans]
        if causes:  # -inf may be a mask too, so it is blamed last
            return [name for name in causes if not _is_minus_infinity(others[name])] or causes
        if node.phase == "forward" and not (own.nans or node.given_nonfinite):
            # It passes a mask on, unless it turns -inf into an infinite loss.
            passes_on = masks and (not own.plus_infinities or any(each.plus_infinities for each in masks))
            if passes_on or operator_of(node).strip("_").startswith(_FILLING):
                self._masks.add(node.id)
        return []

    def _saved_for(self, gradient: StepNode) -> list[str]:
        """The forward values that a backward node may read."""
        if (forward := self._nodes.get(gradient.counterpart or "")) is None:
            return []
        reads_result = forward.given_nonfinite or operator_of(forward).strip("_") in _SAVING_RESULT
        return [*self._feeders[forward.id], *[forward.id] * bool(reads_result)]


def _values(node: StepNode) -> Values:
    assert node.values is not None
    return node.values


def _is_measured(node: StepNode) -> bool:
    return node.values is not None and not node.recomputed


def _gives_floats(node: StepNode) -> bool:
    return any("float" in each.dtype for each in node.shapes)


def _is_minus_infinity(values: Values) -> bool:
    return values.nonfinite == values.minus_infinities


def _is_given_mask(node: StepNode) -> bool:
    return bool(node.given_nonfinite) and _is_minus_infinity(_values(node))
