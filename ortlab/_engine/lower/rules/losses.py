"""Loss functions."""

from typing import Any

import torch

from ortlab._engine.lower.table import IndexRange, require, rule
from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import branch, scan
from ortlab._ir.dims import Dim, LargestDivisor, numel, replaced, tidy
from ortlab._ir.graph import RESHAPES, Type
from ortlab._ir.precision import COMPUTE

from . import exact
from .activations import log_sigmoid
from .elementwise import divide, finite_log1p
from .exact import clip

NONE, MEAN = 0, 1  # ATen's numbers for `reduction`; any other is a sum
_LONGEST_SHIFT = 8
_STRIP = 1 << 19  # elements, which stay in the cache


def _reduce(losses: Term, reduction: int) -> Term:
    if reduction == NONE:
        return losses
    axes = range(losses.rank)
    return (losses.mean(axes) if reduction == MEAN else losses.sum(axes)).reshape()


def _classes_last(scores: Term) -> Term:
    """One row a sample."""
    if scores.rank > 2:
        scores = scores.permute(0, *range(2, scores.rank), 1)
    return scores.reshape(numel(scores.shape[:-1]), scores.shape[-1])


def _label_range(scores: Any, target: Any, weight: Any, reduction: int, ignored: int, *_: Any) -> list[IndexRange]:
    if target.dtype.is_floating_point:
        return []
    classes = scores.shape[1] if len(scores.shape) > 1 else scores.shape[0]
    return [IndexRange(target, 0, classes, ignored)]


class _Labels:
    """Labels in which the ignored ones point at class 0, where every kernel can read them."""

    def __init__(self, target: Term, weight: Term | None, ignored: int) -> None:
        require(target.dtype == torch.int64, "its labels are not int64")
        g, flat = target.g, target.reshape(numel(target.shape))
        self.skipped = flat.equals(ignored)
        self.safe = g.where(self.skipped, 0, flat, torch.int64)
        self.weight = weight and g.op("Gather", weight.detach(), self.safe, shape=flat.shape)

    def weigh(self, losses: Term) -> Term:
        return losses * self.weight if self.weight else losses

    def reduce(self, losses: Term, reduction: int) -> Term:
        g = losses.g
        losses = g.where(self.skipped, 0, losses)
        if reduction == NONE:
            return losses.reshape(*g.result.shape)
        total = losses.sum([0])
        if reduction == MEAN:
            total = divide(total, g.where(self.skipped, 0, self.weight or 1).sum([0]))
        return total.reshape()


@rule("nll_loss", "nll_loss_nd", ranges=_label_range)
def nll_loss(g: Builder, scores: Term, target: Term, weight: Term | None, reduction: int, ignored: int) -> Term:
    labels = _Labels(target, weight, ignored)
    column = labels.safe.reshape(*labels.safe.shape, 1)
    picked = g.op("GatherElements", _classes_last(scores), column, axis=1, shape=column.shape)
    return labels.reduce(labels.weigh(-picked.reshape(*labels.safe.shape)), reduction)


def _before_shift(rows: Term) -> tuple[Term, int, Dim, Dim] | None:
    """If the rows are a slice like `logits[:, :-1]`: the whole logits, and the slice's axis, start and length."""
    part, node = rows.before_reshapes(["Reshape"])
    if node is None or node.op != "Slice":
        return None
    whole = rows.g.term(node.inputs[0])
    (start, *_), _, (axis, *others), steps = (rows.g.graph.known[each] for each in node.inputs[1:])
    dropped = tidy(whole.shape[axis] - part.shape[axis])
    is_shift = not others and steps == (1,) and isinstance(dropped, int) and dropped <= _LONGEST_SHIFT
    keeps_classes = axis < whole.rank - 1 and whole.shape[-1] == rows.shape[1]
    return (whole, axis, start, part.shape[axis]) if is_shift and keeps_classes else None


def _in_strips(rows: Term, labels: _Labels, weight: Term | None, smoothing: float) -> Term:
    g, classes = rows.g, rows.shape[1]
    own = labels.weigh(g.full(labels.safe.shape, 1 - smoothing))
    spread = (weight.detach() if weight else g.full([classes], 1)) * smoothing / classes if smoothing else None
    shift = _before_shift(rows)
    if shift is None:
        return cross_entropy_in_strips(rows, labels.safe, own, spread, None)
    # The slice would be a second copy, so every position gets a loss, and the slice is taken from those.
    whole, axis, start, length = shift
    places = whole.shape[:-1]
    kept = replaced(places, axis, length)
    around = axis, start, places[axis] - length - start
    safe, own = (each.reshape(*kept).pad_axis(*around).reshape(numel(places)) for each in (labels.safe, own))
    is_cut = g.full(kept, 0).pad_axis(*around, 1).equals(1)
    losses = cross_entropy_in_strips(whole.reshape(numel(places), classes), safe, own, spread, is_cut)
    return losses.reshape(*places).narrow(axis, start, length).reshape(rows.shape[0])


@rule("cross_entropy_loss", ranges=_label_range)
def cross_entropy(
    g: Builder, logits: Term, target: Term, weight: Term | None, reduction: int, ignored: int, smoothing: float
) -> Term:
    rows = _classes_last(logits)
    require(0 <= smoothing <= 1, "its label_smoothing is out of range")
    if target.dtype == COMPUTE:
        wanted = _classes_last(target)
        wanted = wanted * (1 - smoothing) + g.lift(smoothing, COMPUTE) / rows.shape[1] if smoothing else wanted
        terms = rows.apply("LogSoftmax", axis=-1) * wanted
        return _reduce(-(terms * weight if weight else terms).sum([1]), reduction).reshape(*g.result.shape)
    labels = _Labels(target, weight, ignored)
    if g.regime.exceeds(rows.shape[1], g.regime.provider.few_classes):
        return labels.reduce(_in_strips(rows, labels, weight, smoothing), reduction)
    results = [Type(COMPUTE, labels.safe.shape), Type(COMPUTE, rows.shape)]
    losses = labels.weigh(g.multi("SoftmaxCrossEntropyLoss", [rows, labels.safe], results, reduction="none")[0])
    if smoothing:
        logs = rows.apply("LogSoftmax", axis=-1)
        uniform = (logs * weight if weight else logs).mean([1]).reshape(*losses.shape)
        losses = losses * (1 - smoothing) - uniform * smoothing
    return labels.reduce(losses, reduction)


@rule("mse_loss")
def mse_loss(g: Builder, x: Term, target: Term, reduction: int) -> Term:
    error = x.cast(COMPUTE) - target.cast(COMPUTE)
    return _reduce(error * error, reduction)


@rule("l1_loss")
def l1_loss(g: Builder, x: Term, target: Term, reduction: int) -> Term:
    return _reduce((x.cast(COMPUTE) - target.cast(COMPUTE)).apply("Abs"), reduction)


def _huber(x: Term, target: Term, delta: float) -> Term:
    g, error = x.g, x.cast(COMPUTE) - target.cast(COMPUTE)
    size = error.apply("Abs")
    losses = g.where(size < delta, error * error * 0.5, (size - 0.5 * delta) * delta)
    return losses.with_gradient((error, lambda dy: dy * clip(error, -delta, delta)))


@rule("huber_loss")
def huber_loss(g: Builder, x: Term, target: Term, reduction: int, delta: float) -> Term:
    require(delta > 0, "its delta is not positive")
    return _reduce(_huber(x, target, delta), reduction)


@rule("smooth_l1_loss")
def smooth_l1_loss(g: Builder, x: Term, target: Term, reduction: int, beta: float) -> Term:
    require(beta >= 0, "its beta is negative")
    return _reduce(_huber(x, target, beta) / beta, reduction) if beta else l1_loss(g, x, target, reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(g: Builder, x: Term, target: Term, weight: Term | None, reduction: int) -> Term:
    require(all(each.dtype == COMPUTE for each in (x, target, weight) if each), "its dtypes differ")
    require(x.shape == target.shape, "its shapes differ")
    for each in x, target:  # PyTorch raises unless both are probabilities
        (each * (1 - each)).apply("Sqrt").check_finite()
    logs = [clip(each, -100, None) for each in (exact.log(x), g.where(x < 1, finite_log1p(-x), -100))]
    losses = ((target - 1) * logs[1] - target * logs[0]).with_gradient(
        (x, lambda dy: dy * (x - target) / clip((1 - x) * x, 1e-12, None)),
        (target, lambda dy: dy * ((1 - x).apply("Log") - exact.log(x))),
    )
    return _reduce(losses * weight if weight else losses, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    g: Builder, x: Term, target: Term, weight: Term | None, positive: Term | None, reduction: int
) -> Term:
    require(all(each.dtype == COMPUTE for each in (x, target, weight, positive) if each), "its dtypes differ")
    logs = log_sigmoid(g, x)
    losses = (1 - target) * x - (logs * ((positive - 1) * target + 1) if positive else logs)
    return _reduce(losses * weight if weight else losses, reduction)


@rule("kl_div")
def kl_div(g: Builder, x: Term, target: Term, reduction: int, log_target: bool) -> Term:
    if log_target:
        return _reduce(target.apply("Exp") * (target - x), reduction)
    logs = exact.log(target).with_gradient((target, lambda dy: dy / target))
    entropy = g.where(target.equals(0), 0, target * logs)
    return _reduce(entropy - target * x, reduction)


def _as_strips(x: Term, classes: Dim) -> Term:
    rows = tidy(LargestDivisor(x.shape[0], _STRIP // classes))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1])


def cross_entropy_in_strips(logits: Term, labels: Term, own: Term, spread: Term | None, is_cut: Term | None) -> Term:
    """For each row, minus the log-probability of its label times `own`, and those of all classes times `spread`.

    It works on a few rows at a time, so that the logits are the only tensor of their size. Backward computes each
    strip's probabilities again. Logits from outside the region are copied for it, since the caller may change them.

    The rows that `is_cut` marks are no part of the loss, so they get a gradient of zeros whatever they hold.
    """
    g, (rows, classes) = logits.g, logits.shape
    flops = numel(logits.shape)
    stored = logits.as_stored()
    operands = [_as_strips(each, classes) for each in (stored, labels.reshape(rows, 1), own.reshape(rows, 1))]
    source, _ = stored.before_reshapes(RESHAPES | {"Cast"})
    is_copied = logits.name in g.trainable and source.name in g.graph.inputs and source.dtype == stored.dtype

    def losses(strip: Term, labels: Term, own: Term) -> list[Term]:
        logs = strip.cast(COMPUTE).apply("LogSoftmax", axis=-1)
        picked = g.op("GatherElements", logs, labels, axis=1, shape=labels.shape) * own
        return [-(picked + (logs * spread).reduce("ReduceSum", [1]) if spread else picked), *[strip] * is_copied]

    with g.standing_for("SoftmaxCrossEntropyLoss"):
        result, *copy = scan(losses, operands, flops=flops)
    if copy:
        g.copies[source.name] = copy[0].name

    def gradient(dy: Term) -> Term:
        total = spread and spread.reduce("ReduceSum", [0])

        def of_strip(strip: Term, labels: Term, own: Term, dy: Term, *is_cut: Term) -> list[Term]:
            probabilities = _probabilities(strip, *is_cut)
            at_label = own * dy
            dense = probabilities * (at_label + dy * total) - dy * spread if spread else probabilities * at_label
            return [g.op("ScatterElements", dense, labels, -at_label, axis=1, reduction="add").cast(stored.dtype)]

        columns = [_as_strips(each.reshape(rows, 1), classes) for each in (dy, is_cut) if each]
        with g.standing_for("SoftmaxCrossEntropyLossGrad"):
            (strips,) = scan(of_strip, [*(copy or operands[:1]), *operands[1:], *columns], flops=2 * flops)
        return strips.reshape(rows, classes).cast(COMPUTE)

    return result.reshape(rows).with_gradient((logits, gradient))


def _probabilities(strip: Term, is_cut: Term | None = None) -> Term:
    """Finite in each row that is cut off. Where is slow, so it runs only if such a row needs it."""
    g, logits = strip.g, strip.cast(COMPUTE)
    if is_cut is None:
        return logits.apply("Softmax", axis=-1)
    probe = g.op("Where", is_cut, logits.reduce("ReduceSum", [1]), g.lift(0, COMPUTE)).reduce("ReduceSum", [0])
    return branch(
        (probe * 0).equals(0).reshape(),
        lambda: logits.apply("Softmax", axis=-1),
        lambda: g.op("Where", is_cut, g.lift(0, COMPUTE), logits).apply("Softmax", axis=-1),
    )
