"""The plan table, as a list, as text and as HTML."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ortlab._engine.recompute.spec import write_plan_file
from ortlab._step.plans import CurvePoint, Plan, StashSummary
from ortlab._step.units import format_bytes, format_seconds

from . import html

_MOST_HOLDERS = 6
_HEADER = ("on", "plan", "count", "saves", "bytes", "extra time", "modules")
_NO_PLANS = (
    "There are no plans: each stashed value is an input of its region, is kept by another region too, or would need "
    "as much kept to rebuild it. A region ends at each block, and wherever work stays in PyTorch (see ortlab.report)."
)


class PlanTable(list[Plan]):
    def __init__(
        self,
        rows: Sequence[tuple[Plan, int]],
        summary: StashSummary,
        curve: Callable[[], tuple[CurvePoint, ...]],
        was_called: bool,
    ) -> None:
        """Each row is a plan and how many of its occurrences are on."""
        super().__init__(plan for plan, _ in rows)
        self.summary = summary
        self._chosen, self._curve, self._was_called = {plan.name: chosen for plan, chosen in rows}, curve, was_called

    @cached_property
    def curve(self) -> tuple[CurvePoint, ...]:
        """The least extra time for each size of stash, from recompute off to the smallest."""
        return self._curve()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the enabled plans as an ORTModule plan file."""
        counts = [(plan, self._chosen[plan.name]) for plan in self if plan.enabled]
        write_plan_file(
            Path(path), [(plan.name, plan.compromise, -1 if on == plan.count else on) for plan, on in counts]
        )
        return Path(path)

    def _subtitle(self) -> str:
        spec = self.summary.spec
        return spec if isinstance(spec, str) else ", ".join(spec)

    def _headline(self) -> str:
        summary = self.summary
        if not self._was_called:
            return "The model has not been called yet. Plans appear after a step with gradients."
        if not summary.stash_bytes_off:
            return "The last step stashed nothing in ORT. Plans appear after a step with gradients."
        if summary.stash_bytes == summary.stash_bytes_off:
            return f"{format_bytes(summary.stash_bytes)} stashed for backward"
        share, extra = summary.stash_bytes / summary.stash_bytes_off, format_seconds(summary.extra_seconds)
        stash = f"{format_bytes(summary.stash_bytes)} of {format_bytes(summary.stash_bytes_off)} stashed ({share:.0%})"
        return f"{stash}, for an estimated {extra} more a step"

    def _rows(self) -> list[list[str]]:
        rows = []
        for plan in self:
            chosen, modules = self._chosen[plan.name], list(dict.fromkeys(html.fold_numbers(plan.modules).values()))
            mark = "" if not chosen else "✓" if chosen == plan.count else f"{chosen}/{plan.count}"
            shown = ", ".join(module or "(model)" for module in modules[:2]) + f" and {len(modules) - 2} more" * (
                len(modules) > 2
            )
            saves = format_bytes(plan.saved_bytes) + " (compromise)" * plan.compromise
            rows.append(
                [mark, plan.name, str(plan.count), saves, plan.formula, format_seconds(plan.extra_seconds), shown]
            )
        return rows

    def _holders(self) -> list[tuple[str, int]]:
        patterns, totals = html.fold_numbers(self.summary.holders), Counter[str]()
        for module, size in self.summary.holders.items():
            totals[patterns[module] or "(model)"] += size
        return totals.most_common(_MOST_HOLDERS)

    def _notes(self) -> list[str]:
        notes = [
            "Each saving is for that plan alone: plans overlap, so they do not add up. Times are estimates."
        ] * bool(self)
        summary = self.summary
        if summary.stash_bytes_off and not self:
            notes.append(_NO_PLANS)
        elif summary.stash_bytes_off and summary.spec != "off" and summary.stash_bytes >= summary.stash_bytes_off:
            notes.append("This spec frees nothing on this step.")
        if summary.out_of_reach_bytes:
            notes.append(f"PythonOps save another {format_bytes(summary.out_of_reach_bytes)}, which no plan can free.")
        return notes

    def __repr__(self) -> str:
        lines = [f"Recompute: {self._subtitle()}", self._headline()]
        if self:
            lines += ["", *html.text_table(_HEADER, self._rows())]
        if holders := [(module, format_bytes(size)) for module, size in self._holders()]:
            lines += ["", *html.text_table(("stash held by", ""), holders), ""]
        return "\n".join(lines + self._notes()).rstrip()

    def _repr_pretty_(self, printer: object, cycle: bool) -> None:
        printer.text(repr(self))  # type: ignore[attr-defined]

    def _repr_html_(self) -> str:
        summary = self.summary
        share = summary.stash_bytes / summary.stash_bytes_off if summary.stash_bytes_off else None
        parts = [html.paragraph(self._headline() if share is None else html.bar(share, self._headline()))]
        if self:
            # A zero-width space lets a long name wrap, but would spoil a copied one, so <wbr> does it.
            rows = [
                [on, html.code(html.Html(html.text(name).replace("+", "+<wbr>"))), *rest, html.code(modules)]
                for on, name, *rest, modules in self._rows()
            ]
            parts.append(html.table("Plans", _HEADER, rows, right={2, 3, 5}))
        if holders := self._holders():
            shares = [
                (html.code(module), html.bar(size / holders[0][1], format_bytes(size), 160)) for module, size in holders
            ]
            parts.append(html.table("Who holds the stash", ("module", "stashed"), shares))
        parts += [html.paragraph(html.muted(note)) for note in self._notes()]
        return html.card("Recompute", self._subtitle(), parts)
