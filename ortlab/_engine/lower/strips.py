"""Cross entropy over many classes, a few rows at a time, so that the logits are the only tensor of their size.

Backward computes each strip's probabilities again, and writes the gradient straight into its result. Logits that come
from outside the region are copied for it, since the caller may change those before backward, as for a metric.
"""

from ortlab._ir.builder import Term
from ortlab._ir.control import branch, scan
from ortlab._ir.dims import Dim, LargestDivisor, numel, tidy
from ortlab._ir.precision import COMPUTE

_STRIP = 1 << 19  # elements, which stay in the cache


def _in_strips(x: Term, classes: Dim) -> Term:
    rows = tidy(LargestDivisor(x.shape[0], _STRIP // classes))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1])


def _input_behind(x: Term) -> str | None:
    """The input of the region of which this is only a reshape or a conversion."""
    source, node = x.before_reshapes()
    if node and node.op == "Cast":
        return _input_behind(x.g.term(node.inputs[0]))
    return source.name if source.name in x.g.graph.inputs else None


def cross_entropy_in_strips(logits: Term, labels: Term, own: Term, spread: Term | None, is_cut: Term | None) -> Term:
    """For each row, minus the log-probability of its label times `own`, and those of all classes times `spread`.

    The rows that `is_cut` marks are no part of the loss, so they get a gradient of zeros whatever they hold.
    """
    g, (rows, classes) = logits.g, logits.shape
    stored = logits.as_stored()
    operands = [_in_strips(each, classes) for each in (stored, labels.reshape(rows, 1), own.reshape(rows, 1))]
    source = _input_behind(stored) if logits.name in g.trainable else None
    is_copied = source is not None and g.term(source).dtype == stored.dtype

    def losses(strip: Term, labels: Term, own: Term) -> list[Term]:
        logs = strip.cast(COMPUTE).apply("LogSoftmax", axis=-1)
        picked = g.op("GatherElements", logs, labels, axis=1, shape=labels.shape) * own
        return [-(picked + (logs * spread).reduce("ReduceSum", [1]) if spread else picked), *[strip] * is_copied]

    with g.standing_for("SoftmaxCrossEntropyLoss"):
        result, *copy = scan(losses, operands, flops=numel(logits.shape))
    if source and copy:
        g.copies[source] = copy[0].name

    def gradient(dy: Term) -> Term:
        total = spread and spread.reduce("ReduceSum", [0])

        def of_strip(strip: Term, labels: Term, own: Term, dy: Term, *is_cut: Term) -> list[Term]:
            probabilities, at_label = _probabilities(strip, *is_cut), own * dy
            dense = probabilities * (at_label + dy * total) - dy * spread if spread else probabilities * at_label
            return [g.op("ScatterElements", dense, labels, -at_label, axis=1, reduction="add").cast(stored.dtype)]

        columns = [_in_strips(each.reshape(rows, 1), classes) for each in (dy, is_cut) if each]
        with g.standing_for("SoftmaxCrossEntropyLossGrad"):
            (strips,) = scan(
                of_strip, [*(copy or operands[:1]), *operands[1:], *columns], flops=2 * numel(logits.shape)
            )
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
