"""How the size of a value grows with batch and length, found by following those axes through a step.

An input of a region has the labels of the result that it is. Failing that, it is labelled by position: the batch comes
first and the length after it.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import torch

from ortlab._ir.graph import RESHAPES, Node

from .uses import Use

Factor = tuple[str, int]  # a named size, and the product of the factors that come before it in its axis
Labels = tuple[tuple[Factor, ...], ...]  # for each axis, the named sizes that are factors of it


def _label_input(shape: Sequence[int], named: dict[str, int], is_features: bool) -> Labels:
    batch = named.get("batch")
    length = named.get("length")
    labels: list[tuple[Factor, ...]] = [()] * len(shape)
    if batch == 1:  # it cannot be followed, and `formula` puts it on every term
        batch = None
    if shape and batch and length and shape[0] == batch * length and shape[1:2] != (length,):
        labels[0] = ("batch", 1), ("length", batch)
        return tuple(labels)
    if shape and shape[0] == batch:
        labels[0] = (("batch", 1),)
    axes = [axis for axis, size in enumerate(shape) if size == length and not labels[axis]]
    if is_features:  # it has at most one length, and its last axis is its width, even where that equals the length
        is_sequence = len(shape) > 2 and shape[0] in (batch, 1)
        axes = [axis for axis in axes if axis < len(shape) - 1][:1] if is_sequence else []
    for axis in axes:
        labels[axis] = (("length", 1),)
    return tuple(labels)


def _regroup(old: Sequence[int], labels: Labels, new: Sequence[int]) -> Labels:
    """Through a reshape, a named factor lands on the axis in which its place in memory begins."""
    result: list[tuple[Factor, ...]] = [()] * len(new)
    for axis, factors in enumerate(labels):
        for name, outer in factors:
            before = math.prod(old[:axis]) * outer
            at = next((at for at in range(len(new)) if math.prod(new[: at + 1]) > before), None)
            if at is not None:
                result[at] += ((name, before // math.prod(new[:at])),)
    return tuple(result)


def _broadcast(shapes: list[Sequence[int]], labels: list[Labels], new: Sequence[int]) -> Labels:
    """Beside an operand that has the result's whole shape, no other adds a second factor of a size that it has."""
    operands = list(zip(shapes, labels, strict=True))
    whole = next((own for shape, own in operands if tuple(shape) == tuple(new) and any(own)), ())
    result = list(whole or [()] * len(new))
    present = {name for axis in whole for name, _ in axis}
    for shape, own in operands:
        for axis in range(-min(len(shape), len(new)), 0):
            if shape[axis] == new[axis] and not result[axis]:
                result[axis] = tuple(factor for factor in own[axis] if factor[0] not in present)
    return tuple(result)


def _through(node: Node, shapes: list[Sequence[int]], labels: list[Labels], new: Sequence[int]) -> Labels:
    """The labels of a node's result, whose shape is `new`, from the shapes and labels of its inputs."""
    if node.op in RESHAPES:
        return _regroup(shapes[0], labels[0], new)
    if node.op == "Transpose":
        return tuple(labels[0][axis] for axis in node.attributes["perm"])
    if node.op in ("Gemm", "MatMul", "FusedMatMul"):
        rows = -1 if node.attributes.get("transA") else -2
        columns = -2 if node.attributes.get("transB") else -1
        return (*labels[0][:-2], labels[0][rows], labels[1][columns])
    if node.op == "Gather":
        axis = node.attributes.get("axis", 0)
        return (*labels[0][:axis], *labels[1], *labels[0][axis + 1 :])
    if len(new) < len(shapes[0]):  # axes were dropped, and the others keep their order
        left = iter(zip(shapes[0], labels[0], strict=True))
        return tuple(next((own for old, own in left if old == size), ()) for size in new)
    if node.op.startswith("Conv"):  # its weight has no part in the result's batch or length
        return _broadcast(shapes[:1], labels[:1], new)
    return _broadcast(shapes, labels, new)


def _label_region(use: Use, named: dict[str, int], made: dict[Hashable, Labels]) -> dict[str, Labels]:
    flow = use.flow
    shape = use.costs.shape
    dtypes = {name: flow.graph.types[name].dtype for name in flow.inputs if name not in use.weights}
    masks = [name for name, dtype in dtypes.items() if dtype == torch.uint8]  # of dropout, shaped like what they drop
    labels = {
        name: made.get((use.buffer(name)[0], shape(name))) or _label_input(shape(name), named, dtype.is_floating_point)
        for name, dtype in dtypes.items()
        if name not in masks
    }
    for node in flow.forward:
        names = [name for name in node.inputs if name]
        given = [labels.get(name) or ((),) * len(shape(name)) for name in names]
        for output in node.outputs:
            labels[output] = _through(node, [shape(name) for name in names], given, shape(output))
    result = flow.joint.forward_outputs[0]
    if any(labels.get(result, ())):
        made[use.buffer(flow.result)[0], shape(result)] = labels[result]
    return labels | {name: _label_input(shape(name), named, is_features=True) for name in masks}


def label_values(uses: Sequence[Use], named: dict[str, int]) -> dict[Use, dict[str, Labels]]:
    made: dict[Hashable, Labels] = {}  # results so far, by their memory and shape
    return {use: _label_region(use, named, made) for use in uses}


def formula(terms: Iterable[tuple[int, Labels]], named: dict[str, int]) -> str:
    """Signed bytes with their labels, as a polynomial in the named sizes."""
    totals: Counter[tuple[str, ...]] = Counter()
    for size, labels in terms:
        names = tuple(sorted(name for axis in labels for name, _ in axis))
        if named.get("batch") == 1:
            names = ("batch", *names)
        totals[names] += round(size / math.prod(named[name] for name in names))
    text = ""
    for names, factor in sorted(totals.items(), key=lambda item: -len(item[0])):
        powers = [name + {1: "", 2: "²"}.get(power, f"^{power}") for name, power in Counter(names).items()]
        if factor:
            text += f" {'−' if factor < 0 else '+'} {' × '.join([str(abs(factor)), *powers])}"
    text = text.removeprefix(" +").strip() or "0"
    return f"{text} at these sizes" if totals[()] else text
