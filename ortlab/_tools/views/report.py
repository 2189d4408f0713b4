"""Where a step ran and why."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ortlab._base.lists import added_up, grouped
from ortlab._step.blocks import fold_numbers, fold_own_numbers
from ortlab._step.step import Step, StepNode, skipping_in_words
from ortlab._step.units import counted, first_few, format_bytes

from .document import Displayable, Document, Element, bar, code, paragraph, table

_MOST_ROWS = 40
_MOST_ROWS_A_REASON = 8  # past this, the reason is given once
_MOST_TRANSITIONS = 6
_HALVES = "bfloat16", "float16"
_SOURCES = {"ort": "ORT's gradient builder", "torch": "PyTorch's formulas, run by ORT"}
_NEVER_CALLED = "This wrapped model was never called, so nothing has run in ORT. Call the wrapper, not the original."


@dataclass(frozen=True, slots=True)
class LeftOut:
    """An operator that PyTorch ran, and how often."""

    op: str
    module: str
    source: str
    reason: str
    count: int


def _grouped(nodes: Sequence[StepNode]) -> list[LeftOut]:
    counts = Counter((node.op, node.module, node.source, node.reason) for node in nodes)
    return [LeftOut(*key, count) for key, count in counts.items()]


def _rows(entries: Sequence[LeftOut], root: str = "(model)") -> list[tuple[str, int, str, str, str]]:
    """One row for an operator that repeats in numbered blocks."""
    patterns = fold_numbers(entry.module for entry in entries)
    counts = added_up(((own.op, patterns[own.module] or root, own.source, own.reason), own.count) for own in entries)
    return [(op, count, module, source, reason) for (op, module, source, reason), count in counts.items()]


def _applies_dropout_mask(node: StepNode) -> bool:
    """Dropout turns its mask into factors by this operator. Other rules use it only as a part of a larger one."""
    return node.op == "DequantizeLinear" and node.phase == "forward" and "part of" not in node.attributes


def _percent(share: float) -> str:
    """Never rounded up to a whole that it is not."""
    return "100%" if share == 1 else f"{math.floor(share * 1000) / 10:g}%"


class Report(Displayable):
    """What `ortlab.report` returns: a snapshot of one step that displays itself."""

    def __init__(self, step: Step, transitions: Sequence[str] = ()) -> None:
        self._step = step
        self._transitions = transitions
        self.provider = step.provider
        nodes = [node for node in step.nodes if node.gradient != "stops" and not node.is_update]
        forward = [node for node in nodes if node.phase == "forward"]
        self._left_by_backward = [node for node in nodes if node.is_left_by_backward]
        self.left_out = _grouped([node for node in forward if node.runs_in == "torch"] + self._left_by_backward)
        self._python_ops = _grouped([node for node in forward if node.runs_in == "pythonop"])
        self._operators = step.ort_operators + sum(entry.count for entry in self.left_out + self._python_ops)
        self.operators_share = step.ort_operators / max(self._operators, 1)
        # Backward is split between ORT and PyTorch as forward is, unless it leaves extra work to PyTorch.
        shared_out = nodes if self._left_by_backward else forward
        self._flops = max(sum(node.flops for node in shared_out), 1)
        self.flops_share = sum(node.flops for node in shared_out if node.runs_in == "ort") / self._flops
        self._uncounted = list(dict.fromkeys(node.op for node in forward if not node.is_counted))
        self._in_python_ops = added_up((node.op, node.flops) for node in forward if node.runs_in == "pythonop")
        rows = Counter(row[-1] for row in _rows(self.left_out))
        misfit = step.misfit.reason if step.misfit else None
        self._common_reasons = [reason for reason in rows if rows[reason] > _MOST_ROWS_A_REASON or reason == misfit]

    def _subtitle(self) -> str:
        step = self._step
        passes = max((node.backward_pass for node in step.nodes), default=0)
        counts = [f"{step.calls} calls"] if step.calls > 1 else []
        counts += [f"{passes} backward passes"] if passes > 1 else []
        if step.is_recorded:
            return ": ".join(filter(None, ("recorded step", ", ".join(counts))))
        modes = "train" if step.training else "eval", f"gradients {'on' if step.grad_enabled else 'off'}"
        return f"last step: {', '.join([*counts, *modes])}"

    def _shares(self) -> list[Element]:
        counts = f" ({self._step.ort_operators} of {self._operators})" if self._operators else ""
        operators = f"{_percent(self.operators_share)} of operators in ORT{counts}"
        bound = "at most " if self._uncounted and self.flops_share else ""
        flops = f"{bound}{_percent(self.flops_share)} of FLOPs in ORT"
        return [paragraph(bar(self.flops_share, flops)), paragraph(bar(self.operators_share, operators))]

    def _causes(self) -> list[str]:
        """What keeps much of the work out of ORT, each said once."""
        causes = []
        misfit = self._step.misfit
        for reason in self._common_reasons:
            entries = [entry for entry in self.left_out if entry.reason == reason]
            count = sum(entry.count for entry in entries)
            names = list(dict.fromkeys(entry.op for entry in entries))
            cure = misfit if misfit and misfit.reason == reason else "The report's .left_out lists them."
            causes.append(f"{counted(count, 'operator')} ({first_few(names, 4)}) stayed in PyTorch: {reason}. {cure}")
        if flops := sum(node.flops for node in self._left_by_backward):
            share = _percent(flops / self._flops)
            causes.append(f"{share} of both passes' FLOPs are extra work that backward left to PyTorch.")
        if self._uncounted and self.flops_share:
            causes.append(
                f"The cost of {', '.join(self._uncounted)} is unknown, and may be most of the step. "
                "ortlab.compare measures the time."
            )
        if flops := self._in_python_ops.total():
            largest = ", ".join(name for name, own in self._in_python_ops.most_common(3) if own)
            share = _percent(flops / self._flops) if flops > self._flops / 1000 else "Under 0.1%"
            causes.append(f"{share} of FLOPs are inside PythonOps ({largest}), which run their own code in PyTorch.")
        return causes

    def _methods(self) -> list[str]:
        """How ORT ran the step, where that differs from what the program says."""
        nodes = [node for node in self._step.nodes if node.runs_in == "ort"]
        dtypes = {each.dtype for node in nodes for each in (*node.input_shapes, *node.shapes)}
        part = ", apart from products, sums and copies" if self.provider == "cuda" else ""
        methods = [f"Values are stored in {name} and computed in float32{part}." for name in _HALVES if name in dtypes]
        if any(node.op == "Scan" and node.torch_op == "attention" for node in nodes):
            methods.append("Long attention runs in tiles, which skip the keys that its mask hides.")
        if skipped := skipping_in_words(self._step):
            methods.append(skipped)
        return methods

    def _providers(self) -> list[Element]:
        """On which provider each region ran, and why."""
        groups = grouped(self._step.regions.values(), lambda region: (region.provider, region.provider_reason))
        if len(groups) < 2:
            return [paragraph(f"ORT used its {name} provider, because {reason}.") for name, reason in groups]
        flops = added_up((node.region, node.flops) for node in self._step.nodes if node.provider)
        rows = []
        for (name, reason), regions in groups.items():
            share = sum(flops[region.id] for region in regions) / max(flops.total(), 1)
            modules = dict.fromkeys(fold_own_numbers(region.module for region in regions).values())
            rows.append((name, f"{share:.0%}", code(first_few([each or "(model)" for each in modules], 3)), reason))
        return [table(("provider", "of ORT's FLOPs", "modules", "reason"), rows, "Providers")]

    def _models(self) -> list[str]:
        """For a record: where gradients went."""
        if not self._step.is_recorded:
            return []
        forward = [node for node in self._step.nodes if node.phase == "forward"]
        names = list(dict.fromkeys(node.module.partition(".")[0] for node in forward if node.module))
        reached = {node.module.partition(".")[0] for node in forward if node.gradient == "flows"}
        updates = [
            (f"{node.op} ({node.attributes['optimizer']})".removesuffix(" ()"), node.attributes["weights"])
            for node in self._step.nodes
            if node.is_update
        ]
        groups = {
            "Gradients flow through": [name for name in names if name in reached],
            "No gradient reaches": [name for name in names if name not in reached],
            "Frozen:": [name for name in names if name in self._step.frozen],
            "Detached at": [node.source for node in forward if node.gradient == "stops"],
            "Updated by": [name for name, weights in updates if weights != "0"],
            "There was no gradient for": [name for name, weights in updates if weights == "0"],
        }
        sentences = [f"{words} {', '.join(dict.fromkeys(found))}." for words, found in groups.items() if found]
        return [" ".join(sentences)] if sentences else []

    def _facts(self) -> list[str]:
        step = self._step
        findings = [f"The step raised {step.error}"] if step.error else []
        findings += filter(None, [step.finding])
        if not step.nodes and (step.notes or step.is_recorded or findings):
            return [*findings, *step.notes] or ["No tensor work was recorded."]
        regions = counted(len(step.regions), "ORT region")
        if any(node.phase == "backward" for node in step.nodes):
            spec = step.recompute if isinstance(step.recompute, str) else ", ".join(step.recompute)
            stash = f"{format_bytes(step.stashed_bytes)} stashed for backward (recompute: {spec})"
            source = f"gradients from {_SOURCES[step.gradients]}; " if step.regions else ""
            facts = [f"{regions}; {source}{stash}."]
        else:
            facts = [f"{regions}, forward only; nothing is stashed."]
        if any(map(_applies_dropout_mask, step.nodes)):
            drawn = "by a quicker generator, seeded by PyTorch's" if step.is_fast else "by PyTorch, so they are its own"
            facts.append(f"Dropout masks are drawn {drawn}.")
        return [*findings, *self._causes(), *facts, *self._models(), *self._methods(), *step.notes]

    def _tables(self) -> Iterator[Element]:
        root = "(none)" if self._step.is_recorded else "(model)"
        singly = [entry for entry in self.left_out if entry.reason not in self._common_reasons]
        for caption, entries, columns in ("Left in PyTorch", singly, 5), ("PythonOps", self._python_ops, 4):
            rows = [
                (code(op), count, code(module), code(source), reason)[:columns]
                for op, count, module, source, reason in _rows(entries, root)
            ]
            more = f" (the first {_MOST_ROWS} of {len(rows)}; .left_out has all)" if len(rows) > _MOST_ROWS else ""
            header = ("operator", "calls", "module", "source", "reason")[:columns]
            yield table(header, rows[:_MOST_ROWS], caption + more)
        measured = [region for region in self._step.regions.values() if region.measured]
        chosen = _rows([LeftOut("", region.module, "", region.measured, 1) for region in measured])
        regions = [(code(module), calls, reason) for _, calls, module, _, reason in chosen]
        yield table(("module", "calls", "reason"), regions, "Chosen for ORT")
        numbered = list(enumerate(self._transitions, 1))
        more = f" (the last {_MOST_TRANSITIONS} of {len(numbered)})" if len(numbered) > _MOST_TRANSITIONS else ""
        yield table(("#", "what changed, and what it cost"), numbered[-_MOST_TRANSITIONS:], "Transitions" + more)

    def _document(self) -> Document:
        if not (self._step.calls or self._step.is_recorded):
            return Document(self._step.model, "never called", [_NEVER_CALLED], heading="{} ({})")
        elements: list[Element | str] = [*self._shares(), *self._facts(), *self._providers(), *self._tables()]
        return Document(self._step.model, self._subtitle(), elements, heading="{} ({})")
