"""The four answers that open a comparison."""

from collections import Counter

from ortlab._step.units import first_few, format_bytes, format_seconds
from ortlab._tools.views.document import Headline

from .findings import Entry, Findings, Memory, Speedup, typical

_WORTHWHILE_SAVING = 0.9  # of PyTorch's peak
_LEAST_SAVING = 1_000_000  # bytes
_NOTABLE_CHANGE = 0.01  # of the step
_EQUAL_PEAKS = 0.1  # of the largest saving
_MOST_NAMED = 3
_SAME = "Same as PyTorch?"


def summarize(findings: Findings) -> list[Headline]:
    plain, *others = findings.finished
    if not (wrapped := [entry for entry in others if entry.kind == "ortlab"]):
        return [Headline(_SAME, "Unknown", "No ortlab contender finished.", "bad")]
    answers = [_sameness(findings, wrapped), _speed(plain, wrapped[0], findings.skipped)]
    if plain.memory and wrapped[0].memory:
        answers.append(_memory(wrapped[0].name, wrapped[0].memory, plain.memory))
    return [*answers, _advice(plain, others, findings.variable)]


def wrap_line(options: dict, name: str) -> str:
    values = {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()}
    return f"{name} = ortlab.wrap({', '.join([name, *(f'{key}={value!r}' for key, value in values.items())])})"


def _sameness(findings: Findings, wrapped: list[Entry]) -> Headline:
    checked = [(entry, entry.agreement) for entry in wrapped if entry.agreement]
    incomparable = [entry.name for entry, agreement in checked if agreement.verdict == "not comparable"]
    aside = f" Not comparable, for drawing other random numbers: {', '.join(incomparable)}." if incomparable else ""
    if not_finite := findings.not_finite:
        aside = f" Plain PyTorch itself gives NaN or infinity in {first_few(not_finite, _MOST_NAMED)}.{aside}"
    found = [
        (difference, entry)
        for entry, agreement in checked
        if entry.name not in incomparable
        for difference in agreement.differences.values()
    ]
    if not found:
        return Headline(_SAME, "Unchecked", aside.strip() or "The step gave no loss, output or gradient to compare.")
    worst, entry = max(found, key=lambda pair: pair[0].relative / pair[0].tolerance)
    size = f"{worst.relative:.0e} of the tensor's scale, at {worst.where}"
    if worst.pytorch is not None:
        size = f"{worst.relative:.1e} of the tensor's scale from a float64 run, at {worst.where}"
        size += f", and PyTorch's own {findings.half_precision} by {worst.pytorch:.1e}"
    if worst.relative > worst.tolerance:
        return Headline(_SAME, "No", f"{entry.name} is off by {size}.{aside}", "bad")
    if not_finite:
        return Headline(_SAME, "Yes, but not all numbers are finite", aside.strip(), "bad")
    if findings.half_precision:
        headline = f"Yes, as close to float64 as PyTorch's {findings.half_precision}"
        return Headline(_SAME, headline, f"At worst it is off by {size}.{aside}", "good")
    detail = f"The largest error is {size}." if worst.relative else "The numbers are the same, bit for bit."
    return Headline(_SAME, "Yes, it matches PyTorch", detail + aside, "good")


def _speed(plain: Entry, entry: Entry, skipped: str) -> Headline:
    gain = Speedup(plain.samples, entry.samples)
    base = typical(plain.samples)
    detail = f"{entry.name} takes {format_seconds(typical(entry.samples))} a step, PyTorch {format_seconds(base)}."
    if gain.is_range:
        detail += " The machine drifted: one end of the range is their ratio, the other is taken round by round."
    if entry.ort_share is not None and entry.ort_share < 0.5:
        detail += f" {1 - entry.ort_share:.0%} of its FLOPs stayed in PyTorch."
    if gain.is_measurable and entry.modules:
        detail += _cause(plain, entry, sign=1 if gain.verdict == "slower" else -1)
    detail = f"{detail} {skipped}".strip()
    headline = {"faster": f"Yes, {gain}", "slower": f"No, {gain}"}.get(gain.verdict, gain.verdict.capitalize())
    return Headline("Is it faster?", headline, detail, {"faster": "good", "slower": "bad"}.get(gain.verdict, "plain"))


def outside_operators(plain: Entry, entry: Entry) -> float:
    """The part of the measured change in step time that the two profiles do not account for."""
    return typical(entry.samples) - typical(plain.samples) - sum(row.change for row in entry.modules)


def _cause(plain: Entry, entry: Entry, sign: int) -> str:
    """Where the contender loses most (`sign` is 1) or gains most (-1)."""
    row = max(entry.modules, key=lambda row: sign * row.change)
    verb = "loses" if sign > 0 else "gains"
    words = ""
    if sign * outside_operators(plain, entry) > sum(max(0, sign * each.change) for each in entry.modules):
        words = " Most of that lies outside the operators, in Python, guards or allocation."
    if sign * row.change >= _NOTABLE_CHANGE * typical(plain.samples):
        ((op, _),) = Counter(row.ortlab if sign > 0 else row.pytorch).most_common(1)
        words += f" By module, it {verb} most in {row.module} ({format_seconds(abs(row.change))}), mainly {op}."
    return words


def _memory(contender: str, memory: Memory, plain: Memory) -> Headline:
    peak = memory.at_peak
    parts = {"activations": peak.activations, "weights": memory.weights, "gradients": peak.gradients}
    parts["spare blocks in ORT's arena"] = memory.pool or 0
    split = ", ".join(f"{format_bytes(size)} of {name}" for name, size in parts.items() if size)
    detail = f"{contender} peaks with {split}. PyTorch peaks at {format_bytes(plain.peak)}."
    largest = max(parts, key=parts.__getitem__)
    return Headline("Where is the memory?", f"{format_bytes(memory.peak)}, mostly {largest}", detail)


def _advice(plain: Entry, others: list[Entry], variable: str) -> Headline:
    trusted = [entry for entry in others if entry.agreement and entry.agreement.verdict != "differs"]
    gains = {entry.name: Speedup(plain.samples, entry.samples) for entry in trusted}
    advice = {}
    if faster := [entry for entry in trusted if gains[entry.name].verdict == "faster"]:
        fastest = max(faster, key=lambda entry: gains[entry.name].ratio)
        best = next(entry for entry in faster if Speedup(entry.samples, fastest.samples).verdict != "faster")
        advice[f"{best.name} for speed"] = f"{_how(best, variable)} is {gains[best.name]}."
    weighed = [(entry.memory, entry) for entry in trusted if entry.memory]
    if plain.memory and plain.memory.activations and weighed:
        least = min(memory.peak for memory, _ in weighed)
        worthwhile = min(_WORTHWHILE_SAVING * plain.memory.peak, plain.memory.peak - _LEAST_SAVING)
        enough = min(worthwhile, least + _EQUAL_PEAKS * (plain.memory.peak - least))
        if smallest := [(memory, entry) for memory, entry in weighed if memory.peak <= enough]:
            memory, best = max(smallest, key=lambda pair: gains[pair[1].name].ratio)
            share = memory.activations / plain.memory.activations
            gain = gains[best.name]
            cost = gain if gain.is_measurable else f"speed: {gain}"
            saving = f"peaks at {format_bytes(memory.peak)}, with {share:.0%} of PyTorch's memory per batch"
            advice[f"{best.name} for memory"] = f"{_how(best, variable)} {saving} ({cost})."
    advice = advice or {"Nothing": "No contender was shown to beat plain PyTorch on this step."}
    return Headline("What should I switch on?", "; ".join(advice), " ".join(advice.values()))


def _how(entry: Entry, variable: str) -> str:
    peers = {"checkpoint": "torch.utils.checkpoint on each block", "compile": f"torch.compile({variable})"}
    return peers.get(entry.kind) or wrap_line(entry.options, variable)
