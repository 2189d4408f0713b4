"""The contenders side by side: as data, as cells of words, and as plain text."""

import textwrap
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from ortlab._step.units import format_bytes, format_seconds
from ortlab._tools.comparison.records import Entry, Findings
from ortlab._tools.comparison.speed import speedup, typical
from ortlab._tools.views.html import text_table

from .summary import summarize

_BLANK = "–"
_RUNS_TWICE = (
    " A checkpointed block runs again in backward, so what it changes is changed twice: batch norm's statistics, or a"
    " key-value cache, which use_cache=False switches off."
)


def as_rows(findings: Findings) -> list[dict[str, Any]]:
    plain = findings.entries[0]
    blank = dict.fromkeys(_measured(plain, plain))
    return [
        {"name": entry.name, "error": entry.error, **(blank if entry.error else _measured(plain, entry))}
        for entry in findings.entries
    ]


def _measured(plain: Entry, entry: Entry) -> dict[str, Any]:
    gain, memory = speedup(plain.samples, entry.samples), entry.memory
    row: dict[str, Any] = {
        "step_seconds": typical(entry.samples),
        "forward_seconds": typical(entry.samples, "forward"),
        "backward_seconds": typical(entry.samples, "backward"),
        "first_call_seconds": entry.first_seconds,
        "speedup": gain.ratio,
        "speedup_low": gain.low,
        "speedup_high": gain.high,
        "speed": None if entry is plain else gain.verdict,
        "peak_bytes": memory and memory.peak,
        "weight_bytes": memory and memory.weights,
        "gradient_bytes": memory and max(moment.gradients for moment in memory.timeline),
        "activation_bytes": memory and memory.activations,
        "kept_bytes": memory and memory.kept,
        "pool_bytes": memory and memory.pool,
        "ort_share": entry.ort_share,
        "agreement": entry.agreement and entry.agreement.verdict,
    }
    for group in "outputs", "gradients", "buffers":
        difference = entry.agreement.differences.get(group) if entry.agreement else None
        row[f"{group.removesuffix('s')}_error"] = difference and difference.relative
        row[f"{group.removesuffix('s')}_error_at"] = difference and difference.where
    return row | {
        "samples": [asdict(sample) for sample in entry.samples],
        "modules": [asdict(module) for module in entry.modules],
        "sweep": [asdict(point) for point in entry.sweep],
        "losses": list(entry.losses),
    }


def cells(findings: Findings) -> list[dict[str, str]]:
    """For each contender that finished, its words by column. Columns that say nothing are left out."""
    rows = [_cells(findings.entries[0], entry) for entry in findings.finished]
    columns = [column for column in rows[0] if any(row[column] != _BLANK for row in rows)]
    return [{column: row[column] for column in columns} for row in rows]


def _cells(plain: Entry, entry: Entry) -> dict[str, str]:
    gain, memory, agreement = speedup(plain.samples, entry.samples), entry.memory, entry.agreement
    backward = typical(entry.samples, "backward")
    numbers = agreement.verdict if agreement else _BLANK
    if agreement and numbers == "differs":
        groups = [group for group, each in agreement.differences.items() if each.relative > each.tolerance]
        numbers += f" in {', '.join(groups)}"
    elif agreement and numbers == "matches":
        worst = max(difference.relative for difference in agreement.differences.values())
        numbers += f" ({worst:.0e})" if worst else " exactly"
    return {
        "contender": entry.name,
        "step": format_seconds(typical(entry.samples)),
        "against PyTorch": _BLANK if entry is plain else str(gain),
        "forward": format_seconds(typical(entry.samples, "forward")),
        "backward": format_seconds(backward) if backward else _BLANK,
        "first call": format_seconds(entry.first_seconds or 0) + ("*" if entry.reused_trace else ""),
        "peak": format_bytes(memory.peak) if memory else _BLANK,
        "activations": format_bytes(memory.activations) if memory else _BLANK,
        "in ORT": _BLANK if entry.ort_share is None else f"{entry.ort_share:.0%}",
        "numbers": numbers,
    }


def heading(findings: Findings) -> str:
    setup = findings.setup
    threads = findings.environment.get("threads", "?")
    parts = setup.inputs, setup.mode, f"loss: {setup.loss}", "1 thread" if threads == "1" else f"{threads} threads"
    return " · ".join(filter(None, parts))


def problems(findings: Findings) -> list[str]:
    failures = [f"{entry.name} failed: {entry.error}" for entry in findings.entries if entry.error]
    failed_points = defaultdict(list)
    for entry in findings.entries:
        for point in entry.sweep:
            if point.error:
                failed_points[point.axis, point.size, point.error].append(entry.name)
    for (axis, size, error), names in failed_points.items():
        failures.append(f"At {axis} {size}, {', '.join(names)} failed: {error}")
    return failures + [line for entry in findings.finished for line in _peer_difference(entry)] + findings.notes


def _peer_difference(entry: Entry) -> list[str]:
    """The first answer covers ortlab's own contenders."""
    if entry.kind == "ortlab" or not entry.agreement or entry.agreement.verdict != "differs":
        return []
    worst = max(entry.agreement.differences.values(), key=lambda each: each.relative / each.tolerance)
    cause = _RUNS_TWICE if entry.kind == "checkpoint" else ""
    return [f"{entry.name} differs from PyTorch at {worst.where}.{cause}"]


def footnote(findings: Findings) -> str:
    reused = any(entry.reused_trace for entry in findings.finished)
    notes = ["* Reused the trace of a contender above."] if reused else []
    if findings.half_precision:
        notes.append("Errors are from a float64 run, and match up to twice those of PyTorch's own half precision.")
    if method := findings.setup.memory_method:
        notes.append(f"Memory: {method}.")
    if any(entry.memory and entry.memory.pool is None for entry in findings.finished):
        notes.append("Spare blocks in ORT's arena could not be measured, and are not counted.")
    return " ".join(notes)


def _sweep_cells(findings: Findings) -> list[dict[str, str]]:
    """A row for each size, and a column for each contender."""
    rows: dict[tuple[str, int], dict[str, str]] = {}
    for entry in findings.finished:
        for point in entry.sweep:
            blank = {"sweep": f"{point.axis} {point.size}"} | {each.name: _BLANK for each in findings.finished}
            row = rows.setdefault((point.axis, point.size), blank)
            if point.error is None:
                memory = "" if point.activations is None else f", {format_bytes(point.activations)}"
                row[entry.name] = format_seconds(typical(point.samples)) + memory
    return list(rows.values())


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    lines = text_table(list(rows[0]), [list(row.values()) for row in rows]) if rows else []
    return [line.removeprefix("  ") for line in lines]


def as_text(findings: Findings) -> str:
    answers = [textwrap.fill(answer.text, 110, subsequent_indent="  ") for answer in summarize(findings)]
    trained = [
        {f"after {len(entry.losses)} steps": entry.name, "loss": f"{entry.losses[-1]:.6g}"}
        for entry in findings.finished
        if entry.losses
    ]
    blocks = (
        [f"{findings.setup.model}: {heading(findings)}"],
        answers,
        [*_aligned(cells(findings)), textwrap.fill(footnote(findings), 110)],
        _aligned(_sweep_cells(findings)),
        _aligned(trained),
        problems(findings),
    )
    return "\n\n".join("\n".join(block).rstrip() for block in blocks if block)
