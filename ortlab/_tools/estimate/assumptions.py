"""Says in words what the figures of an estimate take for granted."""

from collections.abc import Sequence

from ortlab._step.blocks import fold_numbers

from .prediction import Predictor

_MOST_ASSUMPTIONS = 4  # about data


def assumptions_in_words(predictor: Predictor, optimizers: Sequence[str]) -> list[str]:
    axes = [f"{name} is {axis}" for name, axis in (("batch", predictor.batch), ("length", predictor.length)) if axis]
    found = [f"The {' and the '.join(axes)}." if axes else "The model takes no other batch or length than this call's."]
    tape = predictor.plain.tape
    found.append(
        "Of the output only the loss is kept, as in model(...).loss.backward()."
        if tape.has_loss
        else "The output has no loss, so a gradient of its size stands for one; your loss's own memory is not counted."
    )
    found.append(
        f"It includes {' and '.join(optimizers)}."
        if optimizers
        else "No optimizer was given, so no optimizer state is counted."
    )
    if not predictor.is_training:
        found.append("The model is in eval mode, which has no dropout. If you train in train mode, switch to it first.")
    if predictor.fills_cache:
        found.append("Its key-value cache is on. Checkpointed blocks switch it off, and use_cache=False would for all.")
    if predictor.is_meta:
        found.append("Its weights are on the meta device, so the kernels and times are those of this machine's CPU.")
    if not predictor.runs_in_ort:
        found.append("This model stays in PyTorch, whose own checkpointing carries out each recompute setting.")
    elif predictor.wrapped.tape.skips_rows:
        found.append("ortlab skips padding, which is taken to keep the share that it has in this call.")
    if predictor.plain.has_loop:
        found.append("The number of operations grows with a size, and is taken to grow in proportion.")
    return found + _of_data(tape.assumptions)


def _of_data(assumptions: Sequence[tuple[str, str]]) -> list[str]:
    patterns = fold_numbers(module for module, _ in assumptions)
    texts = list(dict.fromkeys(f"In {patterns[module] or 'the model'}, {text}." for module, text in assumptions))
    rest = len(texts) - _MOST_ASSUMPTIONS
    return [*texts[:_MOST_ASSUMPTIONS], f"{rest} more sizes or branches depend on data."] if rest > 0 else texts
