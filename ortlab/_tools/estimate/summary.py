"""What an estimate shows: its advice, a row for each setting, what the peak is made of, and what it assumes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ortlab._capture.rehearsal.fake_model import FakeModel
from ortlab._engine import providers
from ortlab._ir.precision import dtype_name
from ortlab._step.blocks import fold_numbers
from ortlab._step.memory import MemoryPart
from ortlab._step.units import format_bytes, format_seconds
from ortlab._tools.views.document import Document, Element, bar, bold, code_block, muted, paragraph, table

from .advice import Advice
from .allowance import Allowance, malloc_keeps_gaps
from .peaks import PredictedPeaks, holders_of, moment_of_peak
from .prediction import Predictor

_MOST_ABOUT_DATA = 4


def _subtitle(estimate: PredictedPeaks) -> str:
    sizes = [f"{name} {axis.size:,}" for name, axis in estimate.predictor.call.axes.items()]
    text = ", ".join([f"{estimate.model} on {estimate.device}", *sizes])
    if estimate.within is None or estimate.room is None:
        return text
    return f"{text}, within {format_bytes(estimate.within)}, which leaves {format_bytes(estimate.room)} for a step"


def _table(estimate: PredictedPeaks) -> Element:
    axes = list(estimate.predictor.call.axes) if estimate.within else []
    most = max(row.peak for row in estimate.rows) or 1
    parts: tuple[MemoryPart, ...] = "gradients", "activations", "scratch"
    lasting = {name: format_bytes(size) for name, size in estimate.rows[0].parts.items()}
    caption = f"Each peak includes {lasting['weights']} of weights and {lasting['optimizer']} of optimizer state"
    rows = []
    for row in estimate.rows:
        fits = [] if row.fits is None else ["✓ choose" if row is estimate.choice else "✓" if row.fits else "no"]
        largest = [f"{size:,}" if (size := getattr(row, f"largest_{axis}")) else "none" for axis in axes]
        extra = f"+{format_seconds(row.extra_seconds)}" if row.extra_seconds else ""
        peak = bar(row.peak / most, format_bytes(row.peak), 50)
        held = [format_bytes(row.parts[each]) for each in parts]
        gaps = [f"+{format_bytes(row.gaps)}"] if estimate.has_gaps else []
        rows.append([estimate.label(row.setting), peak, *held, *gaps, extra, *largest, *fits])
    header = ["setting", "peak", *parts, *["malloc's gaps"] * estimate.has_gaps, "extra time"]
    header += [f"largest {axis}" for axis in axes]
    return table([*header, "fits"] if estimate.within else header, rows, caption, right=range(2, len(header)))


def _about_the_peak(estimate: PredictedPeaks) -> str:
    footprint = estimate.footprint(estimate.shown.setting)
    listed = ", ".join(f"{module} ({format_bytes(size)})" for module, size in holders_of(footprint))
    text = f"With {estimate.label(estimate.shown.setting)}, the peak falls in {moment_of_peak(footprint)}."
    return f"{text} Most activations and scratch are then held by {listed}." if listed else text


def document_of(estimate: PredictedPeaks, advice: Sequence[Advice], assumptions: Sequence[str], draw: Any) -> Document:
    """`draw` gives the figures as HTML."""
    elements: list[Any] = []
    for text, source in advice:
        elements += [text if elements else paragraph(bold(text)), code_block(source)]
    elements += [_table(estimate), draw, _about_the_peak(estimate), paragraph(muted("\n".join(assumptions)))]
    return Document("Estimate", _subtitle(estimate), elements)


def assumptions_in_words(predictor: Predictor, allowance: Allowance | None) -> list[str]:
    words = [*_of_the_device(predictor.fake_model), *_of_the_step(predictor), *_of_the_model(predictor)]
    words += _of_data(predictor.call.plain.tape.assumptions)
    return [*words, allowance.in_words] if allowance else words


def _of_the_device(model: FakeModel) -> Iterator[str]:
    if model.device != model.host:
        yield (
            "This follows PyTorch's rules for CUDA, on a card with flash attention, and has not been measured on a "
            "GPU. Times are those of a typical card."
        )
    elif model.is_meta:
        device = model.device.type.upper()
        yield f'The kernels and times are those of this machine\'s {device}. For a GPU, pass device="cuda".'
    elif malloc_keeps_gaps(model.device):
        yield "A peak counts live tensors. malloc may hold far more in gaps, which an estimate with a limit allows for."
    if model.autocast:
        yield f"The forward pass runs under autocast to {dtype_name(model.autocast)}, as this estimate did."
    if model.quantized:
        yield f"Linear layers in {' and '.join(sorted(model.quantized))} are frozen, and stored as by bitsandbytes."


def _of_the_step(predictor: Predictor) -> Iterator[str]:
    axes = [f"{name} is {axis}" for name, axis in predictor.call.axes.items()]
    yield f"The {' and the '.join(axes)}." if axes else "The model takes no other batch or length than this call's."
    if predictor.call.plain.tape.has_loss:
        yield "Of the output only the loss is kept, as in model(...).loss.backward()."
    else:
        yield "The output has no loss, so a gradient of its size stands for one; your loss's own memory is not counted."
    optimizers = " and ".join(predictor.optimizer_names)
    yield f"It includes {optimizers}." if optimizers else "No optimizer was given, so no optimizer state is counted."
    if predictor.update.buckets:
        yield "The gradients include DDP's buckets."


def _of_the_model(predictor: Predictor) -> Iterator[str]:
    if not predictor.fake_model.template.training:
        yield "The model is in eval mode, which has no dropout. If you train in train mode, switch to it first."
    if predictor.fills_cache:
        yield "Its key-value cache is on. Checkpointed blocks switch it off, and use_cache=False would for all."
    if predictor.has_own_checkpoints:
        yield "The model's own checkpointing is on. That is the row of checkpointed blocks; the others switch it off."
    if predictor.fake_model.computes_forward:
        yield "Sizes depend on the values of activations, so the forward pass was computed, on this call's data."
    if not predictor.uses_wrapper:
        yield "A wrapper cannot rebuild across quantized layers or reads of values, so each row uses plain checkpoints."
    elif not predictor.runs_in_ort:
        yield "Each recompute setting is taken to run in PyTorch, and to use its checkpoints."
    else:
        yield "A wrapper must leave some room for its first step, which checks ORT against PyTorch."
    if predictor.handicap:
        yield f'With "off", layers stay in PyTorch, because {predictor.handicap}.'
    for provider in predictor.providers - {providers.for_device(predictor.fake_model.device)}:
        yield f"The buffers of {provider.name} are not counted, so a wrapper needs more than shown, and may not fit."
    if predictor.wrapped.tape.skips_rows:
        yield "ortlab skips padding, which is taken to keep the share that it has in this call."
    if predictor.call.plain.has_loop:
        yield "The number of operations grows with a size, and is taken to grow in proportion."


def _of_data(assumptions: Collection[tuple[str, str]]) -> list[str]:
    patterns = fold_numbers(module for module, _ in assumptions)
    texts = list(dict.fromkeys(f"In {patterns[module] or 'the model'}, {text}." for module, text in assumptions))
    rest = len(texts) - _MOST_ABOUT_DATA
    return [*texts[:_MOST_ABOUT_DATA], f"{rest} more sizes or branches depend on data."] if rest > 0 else texts
