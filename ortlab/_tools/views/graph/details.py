"""The side panel: facts about the selected node or module, or about the whole step."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ortlab._step.skipping import shares_in_words, skipped_share
from ortlab._step.step import Node, RunsIn
from ortlab._step.units import format_bytes, format_seconds

from .captions import ENGINES, class_of, counted, kind_of, name_of
from .items import Item
from .outline import Outline
from .shapes import Markup, tag

MOST_LINES = 8


def step_details(outline: Outline) -> Markup:
    step, root = outline.step, outline.root
    regions = len({node.region for node in root.nodes if node.region})
    gradients = {"ort": "ORT's gradient builder", "torch": "PyTorch's autograd"}.get(step.gradients, step.gradients)
    notes = list(step.notes)
    if any(node.runs_in == "torch" for node in root.backward):
        notes.append("The stash does not count what operators left in PyTorch save.")
    return _panel(
        "This step",
        "",
        *_totals(root),
        _fact("ORT regions", f"{regions:,}"),
        _fact("Gradients by", gradients if regions and root.backward else ""),
        _section("Notes", notes, "og-prose"),
    )


def item_details(outline: Outline, item: Item) -> Markup:
    repeats = f"{len(item.children)} alike, added up" if item.kind == "repeat" else ""
    return _panel(
        name_of(item, ""),
        class_of(outline, item),
        _fact("Folded", repeats),
        _fact("In module", item.module if item.kind == "group" else ""),
        *_totals(item),
        _section("Output", map(str, outline.output(item))),
        _section("Forward", _tally(node.op for node in item.forward)),
        _section("Backward", _tally(node.op for node in item.backward)),
    )


def node_details(outline: Outline, item: Item, node: Node) -> Markup:
    is_forward = node.phase == "forward"
    parts = [
        _fact("Module", node.module or "the model itself"),
        _fact("Lowered from", node.torch_op),
        _fact("Stashed", format_bytes(node.stashed_bytes) if node.stashed_bytes else ""),
        _fact("Time", "" if node.seconds is None else format_seconds(node.seconds)),
        _fact("FLOPs", f"{node.flops:,}" if node.flops else ""),
        _fact("Rows skipped", f"{skipped_share([node]):.0%}" if node.skipped_flops else ""),
    ]
    if info := node.python_op:
        parts += [
            _fact("Bytes in", format_bytes(info.bytes_in)),
            _fact("Bytes out", format_bytes(info.bytes_out)),
            _section("Class", [info.qualified_name]),
            _section("Arguments", (f"{index}: {value}" for index, value in enumerate(info.arguments))),
            _section("Saved tensors", [str(saved) for saved in info.saved] or ["none"]),
        ]
    else:
        parts.append(_section("Inputs", map(str, node.input_shapes)))
    others = item.backward if is_forward else item.forward
    other_pass = "Backward" if is_forward else "Repeats" if node.recomputed else "Gradient of"
    return _panel(
        node.op,
        " · ".join([kind_of(node), node.phase] + ["recomputed"] * node.recomputed),
        *parts,
        _section("Outputs", map(str, node.shapes)),
        _section("Why not in ORT", [node.reason], "og-prose"),
        _section("Why in ORT", [outline.step.regions[node.region].measured if node.region else ""], "og-prose"),
        _section("Attributes", (f"{name} = {value}" for name, value in node.attributes.items())),
        _section(other_pass, _tally(f"{other.op} ({kind_of(other)})" if info else other.op for other in others)),
        _section("Source", [node.source]),
        _section("ONNX name", [node.onnx_name]),
    )


def _totals(item: Item) -> list[Markup]:
    recomputed = sum(node.recomputed for node in item.backward)
    python_ops = (node.op for node in item.forward if node.runs_in == "pythonop")
    left_out: dict[str, list[str]] = {}
    for node in item.forward:
        if node.runs_in == "torch":
            left_out.setdefault(node.reason, []).append(node.op)
    reasons = [f"{', '.join(_tally(ops))}: {reason}" for reason, ops in left_out.items()]
    return [
        _shares(item.nodes),
        _fact("Stashed", format_bytes(item.stashed_bytes) if item.backward else ""),
        _fact("Recomputed", counted(recomputed, "node") if recomputed else ""),
        _fact("Forward time", _time(item.forward)),
        _fact("Backward time", _time(item.backward)),
        _section("FLOPs skipped, on rows that change nothing", [shares_in_words(item.nodes)], "og-prose"),
        _section("PythonOps", _tally(python_ops)),
        _section("Left in PyTorch", _tally(reasons), "og-prose"),
    ]


def _shares(nodes: Sequence[Node]) -> Markup:
    counts: Counter[RunsIn] = Counter(node.runs_in for node in nodes)
    engines = [engine for engine in ENGINES if counts[engine]]
    bar = tag("div", "og-bar", *(tag("i", f"og-share-{engine}", style=f"flex:{counts[engine]}") for engine in engines))
    return tag("div", "", bar, *(_fact(ENGINES[engine], counted(counts[engine], "node")) for engine in engines))


def _time(nodes: Sequence[Node]) -> str:
    seconds = sum(node.seconds or 0 for node in nodes)
    return format_seconds(seconds) if seconds else ""


def _tally(names: Iterable[str]) -> list[str]:
    counts = Counter(names).most_common()
    lines = [name if count == 1 else f"{name} ×{count}" for name, count in counts[:MOST_LINES]]
    return lines + [f"and {len(counts) - MOST_LINES} more"] * (len(counts) > MOST_LINES)


def _panel(title: str, subtitle: str, *parts: Markup) -> Markup:
    head = tag("div", "og-panel-title", *_breakable(title)), tag("div", "og-panel-subtitle", subtitle)
    # Facts are one line each, and read best together above the lists.
    return tag("div", "", *head, *sorted(parts, key=lambda part: part.startswith("<section")))


def _fact(name: str, value: str) -> Markup:
    return tag("div", "og-fact", tag("span", "", name), tag("b", "", *_breakable(value))) if value else Markup()


def _breakable(path: str) -> list[str]:
    """Lets a long module path wrap before a dot."""
    return [part for word in re.split(r"(?=\.\D)", path) for part in (Markup("<wbr>"), word)][1:]


def _section(name: str, lines: Iterable[str], classes: str = "") -> Markup:
    shown = [tag("div", "og-entry", line) for line in lines if line]
    return tag("section", classes, tag("div", "og-section-name", name), *shown) if shown else Markup()
