"""The words on cards and frames, shared by the picture and the text tree."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ortlab._step.skipping import skipped_share
from ortlab._step.step import Node, Phase, RunsIn, TensorInfo
from ortlab._step.units import format_bytes

from .items import Item, relative
from .outline import Outline
from .rows import Row

ENGINES: dict[RunsIn, str] = {"ort": "ORT", "pythonop": "PythonOp", "torch": "PyTorch"}
PLUMBING = re.compile(
    "Cast|Constant|DequantizeLinear|Expand|Flatten|Identity|If|LiveRows|Reshape|Shape|.*queeze|Transpose"
)
ARITHMETIC = re.compile("Abs|Add|And|Div|Equal|Greater.*|IsNaN|Less.*|Mul|Neg|Not|Or|Reduce.*|Sub|Sum|Where")


@dataclass(frozen=True, slots=True)
class Caption:
    title: str
    note: str = ""
    figure: str = ""  # at the right end
    second_line: str = ""


def card_caption(outline: Outline, row: Row, phase: Phase, nodes: Sequence[Node]) -> Caption:
    item = row.item
    if item.kind == "operator":
        return _node_caption(nodes[0])
    title = name_of(item, row.within, phase)
    operators = "" if all(node.op == title for node in nodes) else main_operators(nodes)
    if phase == "forward":
        return Caption(title, class_of(outline, item) or operators, "".join(map(shape_of, outline.output(item))))
    skipped = skipped_share(nodes)
    return Caption(title, operators, f"{skipped:.0%} skipped" if skipped >= 0.005 else "")


def _node_caption(node: Node) -> Caption:
    if node.runs_in != "pythonop":
        return Caption(node.op, _node_note(node), "".join(map(shape_of, node.shapes[:1])))
    info = node.python_op
    if info is None:
        return Caption(node.op, kind_of(node))
    if node.phase == "forward":
        crossing = f"{format_bytes(info.bytes_in)} in, {format_bytes(info.bytes_out)} out"
        return Caption(node.op, kind_of(node), crossing, f"({', '.join(map(str, info.arguments))})")
    return Caption(node.op, kind_of(node), "", f"saved: {', '.join(map(str, info.saved)) or 'nothing'}")


def _node_note(node: Node) -> str:
    if node.recomputed:
        return "recomputed"
    if node.runs_in == "torch":
        return "PyTorch"
    if whole_operator(node) != node.op:
        return f"in {whole_operator(node)}"
    is_telling = node.torch_op.replace("_", "") not in ("", node.op.lower())
    return f"for {node.torch_op}" if is_telling else ""


def kind_of(node: Node) -> str:
    return "PythonOpGrad" if (node.runs_in, node.phase) == ("pythonop", "backward") else ENGINES[node.runs_in]


def name_of(item: Item, within: str, phase: Phase = "forward") -> str:
    if item.kind == "module":
        name = relative(item.module, within) or item.module or "model"
        # A bare number says little, so it keeps the name of its list.
        return f"{within.rpartition('.')[2]}.{name}" if within and name.partition(".")[0].isdigit() else name
    if item.kind == "operator":
        return (item.side(phase) or item.nodes)[0].op
    first, last = item.children[0], item.children[-1]
    if all(child.kind == "module" for child in item.children):
        return _span(name_of(first, within), name_of(last, within))
    if item.kind == "repeat":
        return name_of(first, within, phase)
    modules = [name_of(child, within) for child in item.children if child.kind == "module"]
    if modules:
        return _span(modules[0], modules[-1])
    nodes = item.side(phase) or item.nodes
    if len(nodes) == 1:
        return nodes[0].op
    written, *others = {node.torch_op for node in nodes}
    return written if written and not others else f"{len(nodes):,} operators"


def _span(first: str, last: str) -> str:
    """A range that names the parent once."""
    parent = first[: first.rfind(".") + 1]
    return first if first == last else f"{first}–{last.removeprefix(parent)}"


def class_of(outline: Outline, item: Item) -> str:
    if item.kind == "repeat":
        return class_of(outline, item.children[0])
    return outline.step.modules.get(item.module, "") if item.kind == "module" else ""


def main_operators(nodes: Sequence[Node], most: int = 4) -> str:
    """Their operators by name, the most telling first."""
    flops: Counter[str] = Counter()
    for node in nodes:
        flops[whole_operator(node)] += node.flops
    ranked = sorted(flops, key=lambda op: (bool(PLUMBING.fullmatch(op)), bool(ARITHMETIC.fullmatch(op)), -flops[op]))
    return ", ".join(ranked[:most] + ["…"] * (len(ranked) > most))


def whole_operator(node: Node) -> str:
    """The engine writes some slow operators out as several fast ones."""
    return node.attributes.get("part of", node.op)


def main_engine(nodes: Sequence[Node]) -> RunsIn:
    """Where most of their work ran."""
    engines = dict.fromkeys(node.runs_in for node in nodes)
    work = {engine: [node.flops for node in nodes if node.runs_in == engine] for engine in engines}
    return max(work, key=lambda engine: (sum(work[engine]), len(work[engine])))


def shape_of(info: TensorInfo) -> str:
    return "×".join(map(str, info.shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def heading(outline: Outline) -> str:
    return f"{outline.step.model}.{outline.module}" if outline.module else outline.step.model


def summary(outline: Outline) -> str:
    step, root = outline.step, outline.root
    parts = ["train" if step.training else "eval"] + ["no_grad"] * (not step.grad_enabled)
    if root.backward:
        parts.append(f"{len(root.forward):,} forward and {counted(len(root.backward), 'backward node')}")
        parts.append(f"{format_bytes(root.stashed_bytes)} stashed")
    else:
        parts.append(counted(len(root.forward), "forward node"))
    if recomputed := sum(node.recomputed for node in root.backward):
        parts.append(f"{recomputed:,} recomputed")
    if (skipped := skipped_share(root.nodes)) >= 0.005:
        parts.append(f"{skipped:.0%} of FLOPs skipped")
    return " · ".join(parts)


def printable(text: str) -> str:
    """Control characters would break XML, and steer a terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)
