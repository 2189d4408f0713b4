"""Finds modules and nodes by name, visible or not."""

from collections.abc import Iterator
from typing import NamedTuple

from ortlab._step.step import Node

from .captions import class_of, kind_of, whole_operator
from .items import Item
from .outline import Outline


class Match(NamedTuple):
    item: Item
    node: Node | None = None


def search(outline: Outline, text: str) -> list[Match]:
    """From top to bottom. A module that matches hides the matches inside it."""
    text = text.strip().casefold()
    return list(_matches_in(outline, outline.root, text)) if text else []


def _matches_in(outline: Outline, parent: Item, text: str) -> Iterator[Match]:
    for item in parent.children:
        if item.kind == "operator":
            nodes = [node for node in item.nodes if text in _names(node).casefold()]
            yield from (Match(item, node) for node in nodes[:1])
        elif item.kind == "module" and text in f"{item.module} {class_of(outline, item)}".casefold():
            yield Match(item.stand_in)
        else:
            yield from _matches_in(outline, item, text)


def _names(node: Node) -> str:
    kind = "" if node.runs_in == "ort" else kind_of(node)
    return f"{node.op} {whole_operator(node)} {node.torch_op} {kind} {'recomputed' if node.recomputed else ''}"
