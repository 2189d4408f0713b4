"""Says in words what to choose, and what would help if nothing fits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ortlab._engine.forecast.forecast import Outcome
from ortlab._step.memory import SettingRow
from ortlab._step.units import format_bytes, format_seconds

from .peaks import PredictedPeaks, largest_within
from .prediction import Predictor

_MOSTLY_FROZEN = 0.1  # of the weights are trainable
_LORA_SHARE = 0.01  # of the gradients and optimizer state remains
_WORTH_A_WORD = 1.1  # times the chosen setting's largest size, for another setting to be named
_PART_NAMES = {"optimizer": "the optimizer's state", "scratch": "scratch memory"}


class Advice(NamedTuple):
    """A sentence, and the code that acts on it, if there is any."""

    text: str
    code: str = ""


def advise(estimate: PredictedPeaks) -> list[Advice]:
    if estimate.room is None or estimate.within is None:
        return []
    if not estimate.room:
        return [Advice(f"Nothing fits: what is outside the count takes all of {format_bytes(estimate.within)}.")]
    advice = list(_what_to_choose(estimate, estimate.choice) if estimate.choice else _ways_out(estimate, estimate.room))
    if estimate.has_gaps:
        text = "The gaps are memory that glibc's malloc keeps. To fit more, start Python or Jupyter with"
        advice.append(Advice(f"{text} MALLOC_MMAP_THRESHOLD_=1048576, which prevents them, and estimate again."))
    return advice


def _what_to_choose(estimate: PredictedPeaks, choice: SettingRow) -> Iterator[Advice]:
    longest = estimate.predictor.call.longest
    cost = "with nothing rebuilt"
    if choice.extra_seconds:
        cost = f"for about {format_seconds(choice.extra_seconds)} more a step"
    text = f"Choose {estimate.label(choice.setting)}: this call fits {cost}{_reach(choice, longest, ', up to')}."
    yield Advice(text, choice.code)
    furthest = max(estimate.rows, key=lambda row: (row.largest_batch or 0, row.largest_length or 0, -row.extra_seconds))
    reaches = (furthest.largest_batch, choice.largest_batch), (furthest.largest_length, choice.largest_length)
    if any(more and more >= _WORTH_A_WORD * (less or 0) for more, less in reaches):
        text = f"For more, choose {estimate.label(furthest.setting)}{_reach(furthest, longest, ': up to')}."
        yield Advice(text, furthest.code)


def _reach(row: SettingRow, longest: int | None, opening: str) -> str:
    sizes = [f"batch {row.largest_batch:,}"] if row.largest_batch else []
    if row.largest_length:
        sizes.append(f"length {row.largest_length:,}")
        if row.largest_length == longest:
            sizes[-1] += " (the model's own limit)"
    return f"{opening} {' or '.join(sizes)}" if sizes else ""


def _ways_out(estimate: PredictedPeaks, room: int) -> Iterator[Advice]:
    best = estimate.shown
    part, size = max(best.parts.items(), key=lambda pair: pair[1])
    gaps = f" and {format_bytes(best.gaps)} of gaps" if best.gaps else ""
    yield Advice(
        f"Nothing fits this call. The lowest peak is {format_bytes(best.peak)}{gaps}, with "
        f"{estimate.label(best.setting)}, and its largest part is {_PART_NAMES.get(part, f'the {part}')}: "
        f"{format_bytes(size)}."
    )
    yield from _smaller_steps(estimate, best, room)
    # Where the optimizer's step sets the peak, all settings tie. With less to train, their activations decide.
    outcomes = {setting: estimate.predictor.verified(setting) for setting in estimate.predictor.settings}
    leanest = min(outcomes, key=lambda setting: _most_passing(outcomes[setting]))
    yield from _smaller_model(estimate.predictor, estimate.label(leanest), outcomes[leanest], room)


def _most_passing(outcome: Outcome) -> float:
    """Activations and scratch, before the last moment, which is the optimizer's. A wrapper's first step needs more."""
    course = outcome.footprint.course
    return np.add(course["activations"], course["scratch"])[:-1].max() + outcome.first_peak - outcome.peak


def _smaller_steps(estimate: PredictedPeaks, best: SettingRow, room: int) -> Iterator[Advice]:
    def accumulating(batch: int) -> int:
        outcome = estimate.predictor.outcome(best.setting, batch)
        return max(outcome.footprint.accumulating, outcome.first_peak) + estimate.gaps_of(outcome)

    label = estimate.label(best.setting)
    if (batch := estimate.batch) and batch > 1:
        if part := largest_within(accumulating, room, 1, batch):
            turns = math.ceil(batch / part)
            split = f"{turns} batches of {math.ceil(batch / turns)}"
            yield Advice(f"Accumulation fits: sum the gradients of {split}, with {label}.", best.code)
        elif best.largest_batch:
            yield Advice(f"Batch {best.largest_batch} fits with {label}, without accumulation.", best.code)
        else:
            yield Advice("Accumulation does not help: batch 1 does not fit either.")
    if best.largest_length:
        yield Advice(f"At this batch, a length of up to {best.largest_length:,} fits with {label}.")


def _smaller_model(predictor: Predictor, setting: str, outcome: Outcome, room: int) -> Iterator[Advice]:
    """Rough figures: each scales the parts of this step, and none is rehearsed."""
    model = predictor.fake_model.template
    total = max(1, sum(each.nbytes for each in model.parameters()))
    trainable_share = sum(each.nbytes for each in model.parameters() if each.requires_grad) / total
    halving = 2 * sum(each.numel() for each in model.parameters()) / total
    passing = _most_passing(outcome)
    most = {kind: max(sizes) for kind, sizes in outcome.footprint.course.items()}
    held, trained = most["weights"], most["gradients"] + most["optimizer"]
    with_lora = held + passing + _LORA_SHARE * trained
    ways = {"LoRA": with_lora} if trainable_share > _MOSTLY_FROZEN else {}
    if 0 < halving < 0.75:
        ways["Half precision (bfloat16 weights)"] = halving * outcome.first_peak
        if "LoRA" in ways and min(ways.values()) > room:
            ways["LoRA in half precision"] = halving * with_lora
    for way, peak in ways.items():
        verdict = "fits" if peak <= room else "is still too much"
        yield Advice(f"{way} would need about {format_bytes(peak)} with {setting}, which {verdict}.")
    # FSDP2 holds whole what is in no block, and two blocks.
    blocks = [sum(each.nbytes for each in model.get_submodule(path).parameters()) for path in predictor.blocks]
    gathered = max(0, total - sum(blocks)) + 2 * max(blocks, default=0)
    if (unsharded := passing + gathered * (1 + trainable_share)) >= room:
        yield Advice(f"Sharding alone does not help: each rank would still need {format_bytes(unsharded)}.")
    else:
        ranks = max(2, math.ceil((held + trained) / (room - unsharded)))
        yield Advice(f"Sharding with FSDP2 would fit over about {ranks} ranks, each with this batch and {setting}.")
