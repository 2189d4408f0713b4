"""Says in words what to choose, and what would help if nothing fits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ortlab._step.memory import Footprint, SettingRow
from ortlab._step.units import format_bytes, format_seconds

from .peaks import PredictedPeaks
from .prediction import largest_within

_MOSTLY_FROZEN = 0.1  # of the weights are trainable
_LORA_SHARE = 0.01  # of the gradients and optimizer state remains
_WORTH_A_WORD = 1.1  # times the chosen setting's largest size, for another setting to be named
_PART_NAMES = {"optimizer": "the optimizer's state", "scratch": "scratch memory"}


class Advice(NamedTuple):
    """A sentence, and the code that acts on it, if there is any."""

    text: str
    code: str = ""


@dataclass(frozen=True, slots=True)
class WeightSizes:
    """What the advice needs to know of a model's parameters."""

    trainable_share: float
    itemsize: float  # on average
    gathered: int  # the bytes that FSDP2 holds whole: what is in no block, and two blocks

    @classmethod
    def of(cls, model: torch.nn.Module, blocks: Sequence[str]) -> "WeightSizes":
        weights = list(model.parameters())
        total = sum(each.nbytes for each in weights)
        count = sum(each.numel() for each in weights)
        in_blocks = [sum(each.nbytes for each in model.get_submodule(path).parameters()) for path in blocks]
        trainable = sum(each.nbytes for each in weights if each.requires_grad)
        gathered = max(0, total - sum(in_blocks)) + 2 * max(in_blocks, default=0)
        return cls(trainable / max(total, 1), total / max(count, 1), gathered)


def advise(estimate: PredictedPeaks, weights: WeightSizes, longest: int | None) -> list[Advice]:
    assert estimate.room is not None and estimate.within is not None
    if not estimate.room:
        return [Advice(f"Nothing fits: what is outside the count takes all of {format_bytes(estimate.within)}.")]
    if (choice := estimate.choice) is None:
        return _ways_out(estimate, weights, estimate.room)
    cost = "with nothing rebuilt"
    if choice.extra_seconds:
        cost = f"for about {format_seconds(choice.extra_seconds)} more a step"
    text = f"Choose {estimate.label(choice.setting)}: this call fits {cost}{_reach(choice, longest, ', up to')}."
    advice = [Advice(text, choice.code)]
    furthest = max(estimate.rows, key=lambda row: (row.largest_batch or 0, row.largest_length or 0, -row.extra_seconds))
    reaches = (furthest.largest_batch, choice.largest_batch), (furthest.largest_length, choice.largest_length)
    if any(more and more >= _WORTH_A_WORD * (less or 0) for more, less in reaches):
        text = f"For more, choose {estimate.label(furthest.setting)}{_reach(furthest, longest, ': up to')}."
        advice.append(Advice(text, furthest.code))
    return advice


def _reach(row: SettingRow, longest: int | None, opening: str) -> str:
    sizes = [f"batch {row.largest_batch:,}"] if row.largest_batch else []
    if row.largest_length:
        sizes.append(f"length {row.largest_length:,}")
        if row.largest_length == longest:
            sizes[-1] += " (the model's own limit)"
    return f"{opening} {' or '.join(sizes)}" if sizes else ""


def _ways_out(estimate: PredictedPeaks, weights: WeightSizes, room: int) -> list[Advice]:
    best = min(estimate.rows, key=lambda row: row.peak)
    part, size = max(best.parts.items(), key=lambda pair: pair[1])
    opening = (
        f"Nothing fits this call. The lowest peak is {format_bytes(best.peak)}, with {estimate.label(best.setting)}, "
        f"and its largest part is {_PART_NAMES.get(part, f'the {part}')}: {format_bytes(size)}."
    )
    # Where the optimizer's step sets the peak, all settings tie. With less to train, their activations decide.
    footprints = {row.setting: estimate.footprint(row.setting) for row in estimate.rows}
    leanest = min(footprints, key=lambda setting: _most_passing(footprints[setting]))
    smaller_model = _smaller_model(estimate.label(leanest), footprints[leanest], weights, room)
    return [Advice(opening), *_smaller_steps(estimate, best, room), *smaller_model]


def _most_passing(footprint: Footprint) -> float:
    """Activations and scratch, before the last moment, which is the optimizer's."""
    return np.add(footprint.course["activations"], footprint.course["scratch"])[:-1].max()


def _smaller_steps(estimate: PredictedPeaks, best: SettingRow, room: int) -> list[Advice]:
    advice = []
    if (batch := estimate.batch) and batch > 1:
        part = largest_within(lambda each: estimate.footprint(best.setting, batch=each).accumulating, room, 1, batch)
        if part:
            turns = math.ceil(batch / part)
            split = f"{turns} batches of {math.ceil(batch / turns)}"
            text = f"Accumulation fits: sum the gradients of {split}, with {estimate.label(best.setting)}."
            advice.append(Advice(text, best.code))
        elif best.largest_batch:
            advice.append(
                Advice(
                    f"Batch {best.largest_batch} fits with {estimate.label(best.setting)}, without accumulation.",
                    best.code,
                )
            )
        else:
            advice.append(Advice("Accumulation does not help: batch 1 does not fit either."))
    if best.largest_length:
        advice.append(
            Advice(
                f"At this batch, a length of up to {best.largest_length:,} fits with {estimate.label(best.setting)}."
            )
        )
    return advice


def _smaller_model(setting: str, footprint: Footprint, weights: WeightSizes, room: int) -> list[Advice]:
    """Rough figures: each scales the parts of this step, and none is rehearsed."""
    course = footprint.course
    passing = _most_passing(footprint)
    held = max(course["weights"])
    trained = max(course["gradients"]) + max(course["optimizer"])
    with_lora = held + passing + _LORA_SHARE * trained
    halving = 2 / weights.itemsize
    ways = {"LoRA": with_lora} if weights.trainable_share > _MOSTLY_FROZEN else {}
    if halving < 0.75:
        ways["Half precision (bfloat16 weights)"] = halving * footprint.peak
        if "LoRA" in ways and min(ways.values()) > room:
            ways["LoRA in half precision"] = halving * with_lora
    advice = []
    for way, peak in ways.items():
        verdict = "fits" if peak <= room else "is still too much"
        advice.append(Advice(f"{way} would need about {format_bytes(peak)} with {setting}, which {verdict}."))
    unsharded = passing + weights.gathered * (1 + weights.trainable_share)
    if unsharded >= room:
        return [*advice, Advice(f"Sharding alone does not help: each rank would still need {format_bytes(unsharded)}.")]
    ranks = max(2, math.ceil((held + trained) / (room - unsharded)))
    text = f"Sharding with FSDP2 would fit over about {ranks} ranks, each with this batch, limit and {setting}."
    return [*advice, Advice(text)]
