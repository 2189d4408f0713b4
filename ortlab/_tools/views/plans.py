"""The table of recompute plans: what it shows, and the files that it saves."""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ortlab._base.files import Destination
from ortlab._step.blocks import fold_numbers, summed
from ortlab._step.plans import CurvePoint, Plan, StashSummary
from ortlab._step.units import format_bytes, format_seconds

from .document import Displayable, Document, bar, bold, code, code_block, folded, muted, paragraph, span, table

_MOST_HOLDERS = 6
_NO_PLANS = (
    "There are no plans: each stashed value is an input of its region, is kept by another region too, or would need "
    "as much kept to rebuild it. A region ends at each block, and wherever work stays in PyTorch (see ortlab.report)."
)
_NO_CHECKPOINTS = "There are no plans: a checkpoint around any module would keep as much as it frees."
_IN_PYTORCH = "This model stays in PyTorch, so its plans are carried out by PyTorch's own checkpointing."


class Code(str):
    """Python source that displays as it would be typed."""

    def __repr__(self) -> str:
        return str(self)


def _signed(code: str) -> str:
    """The last line tells the code as it was saved from a script that has grown out of it."""
    return f"{code}\n# Saved by ortlab.plans, checksum {zlib.crc32(code.encode()):08x}"


def _is_saved_choice(path: Path) -> bool:
    """ORTModule's format has no room for a mark, so a plan file is told by its exact layout."""
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(1 << 20).removesuffix("\n")
    is_plan_file = re.fullmatch(r'\[(\n  "[^"\n]+\+:[12]:-?\d+"(,|\n))*\]', text)
    return bool(is_plan_file) or text == _signed(text.rpartition("\n")[0])


def plans_destination(path: str | os.PathLike[str], force: bool) -> Destination:
    return Destination(path, "plans.save", _is_saved_choice, force=force)


class PlanTable(Displayable, list[Plan]):
    """What `ortlab.plans` returns: the plans of one step, with what the spec makes of them. It displays itself."""

    def __init__(
        self,
        rows: Sequence[tuple[Plan, int]],
        summary: StashSummary,
        curve: Callable[[], tuple[CurvePoint, ...]],
        was_called: bool,
        code: str = "",
    ) -> None:
        """Each row is a plan and how many of its occurrences are on."""
        super().__init__(plan for plan, _ in rows)
        self.summary = summary
        self.code = Code(code)  # the choice as plain PyTorch
        self._chosen = {plan.name: chosen for plan, chosen in rows}
        self._curve = curve
        self._was_called = was_called

    @cached_property
    def curve(self) -> tuple[CurvePoint, ...]:
        """The least extra time for each size of stash, from recompute off to the smallest."""
        return self._curve()

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> Path:
        """Writes the enabled plans as an ORTModule plan file, or to a `.py` file the choice as plain PyTorch.

        A file that this did not write, or that was edited since, is replaced only with `force=True`.
        """
        destination = plans_destination(path, force)
        enabled = [plan for plan in self if plan.enabled]
        if Path(path).suffix == ".py":
            text = _signed(self.code)
        elif stray := next((plan.name for plan in enabled if not plan.name.endswith("+")), None):
            raise ValueError(f"a plan file cannot hold a checkpoint such as {stray!r}; save this choice as a .py file")
        else:
            text = json.dumps([self._file_entry(plan) for plan in enabled], indent=2)
        return destination.write(text + "\n")

    def _file_entry(self, plan: Plan) -> str:
        chosen = self._chosen[plan.name]
        return f"{plan.name}:{2 if plan.compromise else 1}:{-1 if chosen == plan.count else chosen}"

    def _headline(self) -> str:
        summary = self.summary
        if not self._was_called:
            return "The model has not been called yet. Plans appear after a step with gradients."
        if not summary.stash_bytes_off:
            place = "" if summary.in_pytorch else " in ORT"
            return f"The last step stashed nothing{place}. Plans appear after a step with gradients."
        if summary.stash_bytes == summary.stash_bytes_off:
            return f"{format_bytes(summary.stash_bytes)} stashed for backward"
        share = summary.stash_bytes / summary.stash_bytes_off
        stash = f"{format_bytes(summary.stash_bytes)} of {format_bytes(summary.stash_bytes_off)} stashed ({share:.0%})"
        return f"{stash}, for an estimated {format_seconds(summary.extra_seconds)} more a step"

    def _row(self, plan: Plan) -> list[object]:
        chosen = self._chosen[plan.name]
        on = "" if not chosen else "✓" if chosen == plan.count else f"{chosen}/{plan.count}"
        saves = format_bytes(plan.saved_bytes) + (" (compromise)" if plan.compromise else "")
        operators = [span(each, "display:inline-block") for each in re.split(r"(?<=\+)", plan.name)]  # it wraps here
        name = [code(operators), "\n", muted(plan.formula)] if plan.formula else code(operators)
        return [on, code(plan.place), bold(plan.what), plan.count, saves, format_seconds(plan.extra_seconds), name]

    def _notes(self) -> list[str]:
        summary = self.summary
        notes = [_IN_PYTORCH] if self and summary.in_pytorch else []
        if self:
            notes.append(
                "A plan's name is a spec. Each saving is for that plan alone: plans overlap, so they do not add up. "
                "Times are estimated from this machine's rates."
            )
        if summary.stash_bytes_off and not self:
            notes.append(_NO_CHECKPOINTS if summary.in_pytorch else _NO_PLANS)
        elif summary.stash_bytes_off and summary.spec != "off" and summary.stash_bytes >= summary.stash_bytes_off:
            notes.append("This spec frees nothing on this step.")
        if summary.out_of_reach_bytes:
            others = format_bytes(summary.out_of_reach_bytes)
            notes.append(f"PythonOps and operators in PyTorch save another {others}, which no plan can free.")
        return notes

    def _document(self) -> Document:
        summary = self.summary
        share = summary.stash_bytes / summary.stash_bytes_off if summary.stash_bytes_off else None
        headline = paragraph(self._headline() if share is None else bar(share, self._headline()))
        header = "on", "modules", "rebuilds", "count", "saves", "extra time", "plan"
        elements = [headline, table(header, list(map(self._row, self)), "Plans", right={3, 4, 5})]
        holders = summed(summary.holders, fold_numbers(summary.holders)).most_common(_MOST_HOLDERS)
        rows = [(code(module), bar(size / holders[0][1], format_bytes(size), 160)) for module, size in holders]
        elements.append(table(("module", "stashed"), rows, "Who holds the stash"))
        if self.code and summary.stash_bytes < summary.stash_bytes_off:
            choice = "This choice" if summary.in_pytorch else "The nearest choice"
            elements.append(folded(f"{choice} in plain PyTorch, without ortlab", code_block(self.code)))
        elements += [paragraph(muted(note)) for note in self._notes()]
        spec = summary.spec if isinstance(summary.spec, str) else ", ".join(summary.spec)
        return Document("Recompute", spec, elements)
