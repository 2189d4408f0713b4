"""Says in words what the figures of an estimate take for granted."""

from collections.abc import Iterator, Sequence

from ortlab._step.blocks import fold_numbers

from .allowance import malloc_keeps_gaps
from .prediction import Predictor

_MOST_ABOUT_DATA = 4


def assumptions_in_words(predictor: Predictor) -> list[str]:
    return [*_of_the_step(predictor), *_of_the_model(predictor), *_of_data(predictor.plain.tape.assumptions)]


def _of_the_step(predictor: Predictor) -> Iterator[str]:
    axes = [f"{name} is {axis}" for name, axis in (("batch", predictor.batch), ("length", predictor.length)) if axis]
    yield f"The {' and the '.join(axes)}." if axes else "The model takes no other batch or length than this call's."
    if predictor.plain.tape.has_loss:
        yield "Of the output only the loss is kept, as in model(...).loss.backward()."
    else:
        yield "The output has no loss, so a gradient of its size stands for one; your loss's own memory is not counted."
    if predictor.optimizer_names:
        yield f"It includes {' and '.join(predictor.optimizer_names)}."
    else:
        yield "No optimizer was given, so no optimizer state is counted."


def _of_the_model(predictor: Predictor) -> Iterator[str]:
    if not predictor.is_training:
        yield "The model is in eval mode, which has no dropout. If you train in train mode, switch to it first."
    if predictor.fills_cache:
        yield "Its key-value cache is on. Checkpointed blocks switch it off, and use_cache=False would for all."
    if predictor.is_meta:
        yield "Its weights are on the meta device, so the kernels and times are those of this machine's CPU."
    elif malloc_keeps_gaps(predictor.device):
        yield "PyTorch's peaks are of live tensors; malloc may hold far more, unless MALLOC_MMAP_THRESHOLD_ is set."
    if not predictor.runs_in_ort:
        yield "This model stays in PyTorch, whose own checkpointing carries out each recompute setting."
    elif predictor.wrapped.tape.skips_rows:
        yield "ortlab skips padding, which is taken to keep the share that it has in this call."
    if predictor.plain.has_loop:
        yield "The number of operations grows with a size, and is taken to grow in proportion."


def _of_data(assumptions: Sequence[tuple[str, str]]) -> list[str]:
    patterns = fold_numbers(module for module, _ in assumptions)
    texts = list(dict.fromkeys(f"In {patterns[module] or 'the model'}, {text}." for module, text in assumptions))
    rest = len(texts) - _MOST_ABOUT_DATA
    return [*texts[:_MOST_ABOUT_DATA], f"{rest} more sizes or branches depend on data."] if rest > 0 else texts
