"""How the size of a value grows with batch and length, found by following those axes through a graph.

A region's inputs are labelled by position: the batch comes first and the length after it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from .._ir.graph import RESHAPES, Node
from .uses import Use

Labels = tuple[tuple[str, ...], ...]  # for each axis, the named sizes that are factors of it


def _label_input(shape: Sequence[int], named: dict[str, int], is_features: bool) -> Labels:
    batch, length = named.get("batch"), named.get("length")
    labels: list[tuple[str, ...]] = [()] * len(shape)
    if batch == 1:  # it cannot be followed, and `formula` puts it on every term
        batch = None
    if shape and batch and length and shape[0] == batch * length and shape[1:2] != (length,):
        labels[0] = "batch", "length"
        return tuple(labels)
    if shape and shape[0] == batch:
        labels[0] = ("batch",)
    # The last axis of a float tensor is its width, even where that equals the length.
    is_sequence = len(shape) > 2 and shape[0] in (batch, 1)
    axes = [axis for axis in range(len(shape) - is_features) if shape[axis] == length and not labels[axis]]
    for axis in axes[: is_sequence if is_features else None]:
        labels[axis] = ("length",)
    return tuple(labels)


def _regroup(old: Sequence[int], labels: Labels, new: Sequence[int], named: dict[str, int]) -> Labels:
    """Through a reshape, a named factor lands on the axis that holds its place in memory."""
    result: list[tuple[str, ...]] = [()] * len(new)
    for axis, names in enumerate(labels):
        before = math.prod(old[:axis]) * (old[axis] // math.prod(named[name] for name in names))
        for name in names:
            before *= named[name]
            at = next((at for at in range(len(new)) if math.prod(new[: at + 1]) >= before), None)
            if at is not None and new[at] % named[name] == 0:
                result[at] += (name,)
    return tuple(result)


def _through(
    node: Node, shapes: list[Sequence[int]], labels: list[Labels], new: Sequence[int], named: dict[str, int]
) -> Labels:
    if node.op in RESHAPES:
        return _regroup(shapes[0], labels[0], new, named)
    if node.op == "Transpose":
        return tuple(labels[0][axis] for axis in node.attributes["perm"])
    if node.op in ("Gemm", "MatMul", "FusedMatMul"):
        rows, columns = -1 if node.attributes.get("transA") else -2, -2 if node.attributes.get("transB") else -1
        return (*labels[0][:-2], labels[0][rows], labels[1][columns])
    if node.op == "Gather":
        axis = node.attributes.get("axis", 0)
        return (*labels[0][:axis], *labels[1], *labels[0][axis + 1 :])
    aligned = [
        dict(zip(range(-len(shape), 0), zip(shape, own, strict=True), strict=True))
        for shape, own in zip(shapes, labels, strict=True)
    ]
    if node.op.startswith("Conv"):
        aligned = aligned[:1]
    return tuple(
        next((each[axis][1] for each in aligned if axis in each and each[axis][0] == new[axis] and each[axis][1]), ())
        for axis in range(-len(new), 0)
    )


def label_values(use: Use, named: dict[str, int]) -> dict[str, Labels]:
    flow, shape = use.flow, use.costs.shape
    labels = {
        name: _label_input(shape(name), named, flow.graph.types[name].dtype.is_floating_point)
        for name in flow.inputs
        if name not in use.weights
    }
    for node in flow.forward:
        names = [name for name in node.inputs if name]
        given = [labels.get(name) or ((),) * len(shape(name)) for name in names]
        for output in node.outputs:
            labels[output] = _through(node, [shape(name) for name in names], given, shape(output), named)
    return labels


def formula(terms: Iterable[tuple[int, Labels]], named: dict[str, int]) -> str:
    """Signed bytes with their labels, as a polynomial in the named sizes."""
    totals: Counter[tuple[str, ...]] = Counter()
    for size, labels in terms:
        names = tuple(sorted(name for axis in labels for name in axis))
        if named.get("batch") == 1:
            names = ("batch", *names)
        totals[names] += round(size / math.prod(named[name] for name in names))
    text = ""
    for names, factor in sorted(totals.items(), key=lambda item: -len(item[0])):
        powers = [name + {1: "", 2: "²"}.get(power, f"^{power}") for name, power in Counter(names).items()]
        text += f" {'−' if factor < 0 else '+'} {' × '.join([str(abs(factor)), *powers])}" if factor else ""
    return (text.removeprefix(" +").strip() or "0") + " at these sizes" * bool(totals[()])
