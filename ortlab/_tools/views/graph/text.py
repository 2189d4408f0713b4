"""The picture as a text tree, for terminals."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ortlab._step.step import Node
from ortlab._step.units import format_bytes, format_seconds

from .captions import card_caption, class_of, heading, kind_of, main_operators, name_of, printable, summary
from .outline import Outline
from .rows import Row

WIDEST_COLUMN = 72


def to_text(outline: Outline) -> str:
    two_sided = bool(outline.root.backward)
    table = [
        ("forward", "stash", "backward") if two_sided else ("forward", "", ""),
        *_lines(outline, outline.rows(), ""),
    ]
    width = min(WIDEST_COLUMN, max(len(forward) for forward, _, backward in table if backward or not two_sided))
    lines = [f"{forward:<{width}}  {stash:>8}  {backward}".rstrip() for forward, stash, backward in table]
    notice = [outline.notice] if outline.notice else []
    return "\n".join(map(printable, [f"{heading(outline)}: {summary(outline)}", *lines, *notice]))


def _lines(outline: Outline, rows: Sequence[Row], indent: str) -> Iterator[tuple[str, str, str]]:
    for row in rows:
        item = row.item
        branch, below = ("└─ ", "   ") if row is rows[-1] else ("├─ ", "│  ")
        if row.rows:
            stands_for = f"(one of {len(row.repeat.children)})" if row.repeat and row.repeat is not item else ""
            yield indent + branch + _words(name_of(item, row.within), class_of(outline, item), stands_for), "", ""
            yield from _lines(outline, row.rows, indent + below)
            continue
        forward, second_line = "·", ""
        if item.forward:
            caption = card_caption(outline, row, "forward", item.forward)
            times = f"×{len(item.children)}" if item.kind == "repeat" else ""
            note = caption.note if item.children else ""
            forward = _words(caption.title, note, times, _tags(item.forward))
            second_line = _words(caption.second_line, caption.figure) if caption.second_line else ""
        backward = main_operators(item.backward) if item.children else ", ".join(node.op for node in item.backward)
        stash = format_bytes(item.stashed_bytes) if item.stashed_bytes else ""
        yield indent + branch + forward, stash, _words(backward, _tags(item.backward))
        if second_line:
            yield f"{indent}{below}  {second_line}", "", ""


def _tags(nodes: Sequence[Node]) -> str:
    """What is not plain ORT among these nodes, and their time if it was measured."""
    counts = Counter(kind_of(node) for node in nodes if node.runs_in != "ort")
    counts.update("recomputed" for node in nodes if node.recomputed)
    tags = [kind if count == len(nodes) else f"{count} {kind}" for kind, count in counts.items()]
    if seconds := sum(node.seconds or 0 for node in nodes):
        tags.append(format_seconds(seconds))
    return f"[{', '.join(tags)}]" if tags else ""


def _words(*words: str) -> str:
    return " ".join(filter(None, words))
