"""Cross entropy over many classes, a few rows at a time, so that the logits are the only tensor of their size.

Backward computes each strip's probabilities again, and writes the gradient straight into its result.
"""

from ortlab._ir.builder import Term
from ortlab._ir.control import scan
from ortlab._ir.dims import Dim, LargestDivisor, numel, tidy
from ortlab._ir.precision import COMPUTE

_STRIP = 1 << 19  # elements, which stay in the cache


def _in_strips(x: Term, classes: Dim) -> Term:
    rows = tidy(LargestDivisor(x.shape[0], _STRIP // classes))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1])


def cross_entropy_in_strips(logits: Term, labels: Term, own: Term, spread: Term | None) -> Term:
    """For each row, minus the log-probability of its label times `own`, and those of all classes times `spread`."""
    g, (rows, classes) = logits.g, logits.shape
    stored = logits.as_stored()
    operands = [_in_strips(each, classes) for each in (stored, labels.reshape(rows, 1), own.reshape(rows, 1))]

    def losses(strip: Term, labels: Term, own: Term) -> list[Term]:
        logs = strip.cast(COMPUTE).apply("LogSoftmax", axis=-1)
        picked = g.op("GatherElements", logs, labels, axis=1, shape=labels.shape) * own
        return [-(picked + (logs * spread).reduce("ReduceSum", [1]) if spread else picked)]

    def gradient(dy: Term) -> Term:
        total = spread and spread.reduce("ReduceSum", [0])

        def of_strip(strip: Term, labels: Term, own: Term, dy: Term) -> list[Term]:
            probabilities, at_label = strip.cast(COMPUTE).apply("Softmax", axis=-1), own * dy
            dense = probabilities * (at_label + dy * total) - dy * spread if spread else probabilities * at_label
            return [g.op("ScatterElements", dense, labels, -at_label, axis=1, reduction="add").cast(stored.dtype)]

        with g.standing_for("SoftmaxCrossEntropyLossGrad"):
            (strips,) = scan(
                of_strip, [*operands, _in_strips(dy.reshape(rows, 1), classes)], flops=2 * numel(logits.shape)
            )
        return strips.reshape(rows, classes).cast(COMPUTE)

    with g.standing_for("SoftmaxCrossEntropyLoss"):
        (strips,) = scan(losses, operands, flops=numel(logits.shape))
    return strips.reshape(rows).with_gradient((logits, gradient))
