"""What a comparison shows: its answers, the contenders side by side, the figures and the details."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ortlab._base.lists import added_up, grouped
from ortlab._step.units import format_bytes, format_seconds, signed
from ortlab._tools.views.document import Document, Element, bold, cards, dot, folded, muted, paragraph, span, table

from .findings import Difference, Entry, Findings, ModuleTime, Speedup, furthest, typical
from .headlines import outside_operators, summarize
from .plots import looks

_BLANK = "–"
_RUNS_TWICE = (
    " A checkpointed block runs again in backward, so what it changes is changed twice: batch norm's statistics, or a"
    " key-value cache, which use_cache=False switches off."
)
_TIMING = (
    "After a warm-up the contenders took turns, with equal threads. A speed-up is the median of the rounds' ratios, "
    "and counts only if its 95% interval excludes 1, and both it and the ratio of the typical times are over 2%."
)
_MEMORY = (
    "Memory was measured in separate runs, the same way for all. Inputs and optimizer state are not counted. ORT's "
    "arena was off for this; on Linux, one more run with it on shows what its spare blocks add to resident memory, and "
    "the peak includes that. The memory per batch is what the peak would grow by with each further batch of this "
    "size, read off the timeline, and at least what forward keeps. Weights are counted, and the moment at which a "
    "gradient was allocated is estimated."
)
_ESTIMATED = (
    "Estimated: the recompute curve, and the time of operators that ortlab left in PyTorch. The profiles come from "
    "separate runs, ORT's on synthetic inputs; a fused operator counts for one of its modules."
)


def document_of(findings: Findings, draw: Callable[[], str]) -> Document:
    """`draw` gives the figures as HTML."""
    plain, *others = findings.finished
    elements: list[Any] = [cards(summarize(findings)), _contenders(findings), paragraph(muted(_footnote(findings)))]
    elements += [paragraph(problem, is_problem=True) for problem in _problems(findings)]
    elements += [draw, _sweep(findings), _training(findings), _spread(plain, others)]
    elements += [_time_by_module(plain, entry) for entry in others if entry.modules]
    setup = findings.setup
    threads = findings.environment.get("threads", "?")
    about = setup.inputs, setup.mode, f"loss: {setup.loss}", "1 thread" if threads == "1" else f"{threads} threads"
    return Document(setup.model, " · ".join(filter(None, about)), [*elements, _method(findings)], has_frame=False)


def _contenders(findings: Findings) -> Element:
    """A row for each contender that finished. Columns that say nothing are left out."""
    cells = [_cells(findings.entries[0], entry) for entry in findings.finished]
    columns = [column for column in cells[0] if any(row[column] != _BLANK for row in cells)]
    if not any("provider" in entry.options for entry in findings.entries):
        columns = [column for column in columns if column != "provider"]
    rows = [
        [[dot(looks(findings.entries)[entry.name][0]), entry.name], *(row[column] for column in columns)]
        for entry, row in zip(findings.finished, cells, strict=True)
    ]
    return table(["contender", *columns], rows, right=range(1, len(columns) + 1), is_wide=True)


def _cells(plain: Entry, entry: Entry) -> dict[str, str]:
    memory = entry.memory
    agreement = entry.agreement
    backward = typical(entry.samples, "backward")
    numbers = agreement.verdict if agreement else _BLANK
    if agreement and numbers == "differs":
        groups = [group for group, each in agreement.differences.items() if each.relative > each.tolerance]
        numbers += f" in {', '.join(groups)}"
    elif agreement and numbers == "matches":
        worst = max(difference.relative for difference in agreement.differences.values())
        numbers += f" ({worst:.0e})" if worst else " exactly"
    return {
        "step": format_seconds(typical(entry.samples)),
        "against PyTorch": _BLANK if entry is plain else str(Speedup(plain.samples, entry.samples)),
        "forward": format_seconds(typical(entry.samples, "forward")),
        "backward": format_seconds(backward) if backward else _BLANK,
        "first call": format_seconds(entry.first_seconds or 0) + ("*" if entry.reused_trace else ""),
        "peak": format_bytes(memory.peak) if memory else _BLANK,
        "per batch": format_bytes(memory.activations) if memory else _BLANK,
        "in ORT": _BLANK if entry.ort_share is None else f"{entry.ort_share:.0%}",
        "provider": entry.provider if entry.provider and entry.provider != entry.options.get("provider") else _BLANK,
        "numbers": numbers,
    }


def _problems(findings: Findings) -> list[str]:
    problems = [f"{entry.name} failed: {entry.error}" for entry in findings.entries if entry.error]
    failed = [(point, entry.name) for entry in findings.entries for point in entry.sweep if point.error]
    for (axis, size, error), own in grouped(failed, lambda each: (each[0].axis, each[0].size, each[0].error)).items():
        problems.append(f"At {axis} {size}, {', '.join(name for _, name in own)} failed: {error}")
    for entry in findings.finished:  # the first answer covers ortlab's own contenders
        if entry.kind != "ortlab" and entry.agreement and entry.agreement.verdict == "differs":
            worst = furthest(entry.agreement.differences.values())
            cause = _RUNS_TWICE if entry.kind == "checkpoint" else ""
            problems.append(f"{entry.name} differs from PyTorch at {worst.where}.{cause}")
    return problems + findings.notes


def _footnote(findings: Findings) -> str:
    reused = any(entry.reused_trace for entry in findings.finished)
    notes = ["* Reused the trace of a contender above."] if reused else []
    if findings.half_precision:
        notes.append("Errors are from a float64 run, and match up to twice those of PyTorch's own half precision.")
    if method := findings.setup.memory_method:
        notes.append(f"Memory: {method}.")
    if any(entry.memory and entry.memory.pool is None for entry in findings.finished):
        notes.append("Spare blocks in ORT's arena could not be measured, and are not counted.")
    if any(entry.memory and entry.provider == "openvino" for entry in findings.finished):
        notes.append("OpenVINO keeps buffers of its own between steps, which its peak may leave out.")
    return " ".join(notes)


def _sweep(findings: Findings) -> Element:
    """A row for each size, and a column for each contender."""
    names = [entry.name for entry in findings.finished]
    sizes: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(names, _BLANK))
    for entry in findings.finished:
        for point in entry.sweep:
            row = sizes[f"{point.axis} {point.size}"]
            if point.error is None:
                memory = "" if point.activations is None else f", {format_bytes(point.activations)}"
                row[entry.name] = format_seconds(typical(point.samples)) + memory
    return table(["sweep", *names], [[size, *row.values()] for size, row in sizes.items()])


def _training(findings: Findings) -> Element:
    steps = max(len(entry.losses) for entry in findings.finished)
    rows = [(entry.name, f"{entry.losses[-1]:.6g}") for entry in findings.finished if entry.losses]
    return table([f"after {steps} steps", "loss"], rows)


def _spread(plain: Entry, others: list[Entry]) -> Element:
    rows = []
    for entry in others:
        gain = Speedup(plain.samples, entry.samples)
        interval = f"{gain.low:.2f} to {gain.high:.2f}" if gain.sure else _BLANK
        differences = entry.agreement.differences if entry.agreement else {}
        errors = "\n".join(f"{group}: {_error(each)}" for group, each in differences.items())
        samples = f"{len(entry.samples)} in {gain.rounds} rounds"
        rows.append([entry.name, f"{gain.ratio:.2f}", interval, samples, errors])
    header = "contender", "speed-up", "95% interval", "samples", "largest error (of the tensor's scale; absolute)"
    return folded("Spread of the timings, and the largest errors", table(header, rows, right={1, 2, 3}, is_wide=True))


def _error(difference: Difference) -> str:
    own = "" if difference.pytorch is None else f" (PyTorch: {difference.pytorch:.1e})"
    size = f"{difference.relative:.1e}; {difference.absolute:.1e} at {difference.where}{own}"
    return size if difference.relative else "none"


def _time_by_module(plain: Entry, entry: Entry) -> Element:
    def row(name: object, module: ModuleTime, count: int) -> list[object]:
        change = signed(format_seconds, module.change)
        return [name, change, _longest(module.pytorch, count), _longest(module.ortlab, count)]

    pytorch = added_up(pair for module in entry.modules for pair in module.pytorch.items())
    ortlab = added_up(pair for module in entry.modules for pair in module.ortlab.items())
    total = ModuleTime("all modules", dict(pytorch), dict(ortlab))
    rows = [row(bold(total.module), total, 8), *(row(each.module, each, 3) for each in entry.modules[:10])]
    rest = muted("the measured change less the above: Python, guards, allocation and noise")
    rows.append([muted("not in the profiles"), signed(format_seconds, outside_operators(plain, entry)), "", rest])
    header = "module", "change", "PyTorch", entry.name
    return folded(f"Time by module and operator: {entry.name}", table(header, rows, right={1}, is_wide=True))


def _longest(times: dict[str, float], count: int) -> list[object]:
    return [
        [", " if index else "", span([op, " ", muted(format_seconds(seconds))], "white-space:nowrap")]
        for index, (op, seconds) in enumerate(Counter(times).most_common(count))
    ]


def _method(findings: Findings) -> Element:
    texts = [_TIMING, _MEMORY, _ESTIMATED] if findings.setup.memory_method else [_TIMING, _ESTIMATED]
    machine = " · ".join(f"{name} {value}" for name, value in findings.environment.items())
    return folded("How it was measured", *map(paragraph, texts), paragraph(muted(machine)))
