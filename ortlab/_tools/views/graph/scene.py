"""A step as the plain JSON that the scripts draw from."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any

from ortlab._step.step import Step, StepNode, TensorInfo
from ortlab._tools.views.times import timeline_of

from .tree import Item, build_tree, is_within

Scene = dict[str, Any]


def nodes_within(step: Step, module: str) -> tuple[StepNode, ...]:
    return tuple(node for node in step.nodes if is_within(node.module, module))


def scene_of(step: Step, *, module: str = "", depth: int | None = None, remark: str = "") -> Scene:
    """`remark` is a sentence to show above the picture."""
    nodes = nodes_within(step, module)
    numbers = {node.id: number for number, node in enumerate(nodes)}
    outside_reads = {source for node in step.nodes if node.id not in numbers for source in node.inputs}
    tensors: dict[TensorInfo, int] = {}
    # In columns, equal layers make long runs, which compress to almost nothing.
    columns: dict[str, list[Any]] = {}
    for field in fields(StepNode):
        column = [getattr(node, field.name) for node in nodes]
        if field.name in ("shapes", "input_shapes"):
            columns[field.name] = [[tensors.setdefault(info, len(tensors)) for info in own] for own in column]
        else:
            columns[field.name] = [_plain(value) for value in column]
    apart = "nodes", "regions", "times"
    facts = {field.name: getattr(step, field.name) for field in fields(step) if field.name not in apart}
    regions = {
        key: {name: getattr(region, name) for name in ("module", "measured", "stages", "provider_reason")}
        for key, region in step.regions.items()
    }
    return {
        "step": _plain(facts | {"regions": regions, "provider": step.provider}),
        "columns": columns,
        "tensors": _plain(list(tensors)),
        "root": _plain_item(build_tree(step, nodes, module), numbers),
        "read_outside": sorted(outside_reads & numbers.keys()),
        "module": module,
        "depth": depth,
        "remark": remark,
        "timeline": step.times and _plain(timeline_of(step, step.times)),
    }


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    return [_plain(each) for each in value]


def _plain_item(item: Item, numbers: Mapping[str, int]) -> dict[str, Any]:
    plain: dict[str, Any] = {"key": item.key, "kind": item.kind, "module": item.module}
    if item.kind == "operator":
        plain["forward"] = [numbers[node.id] for node in item.forward]
        plain["backward"] = [numbers[node.id] for node in item.backward]
    else:
        plain |= {"call": item.call, "children": [_plain_item(child, numbers) for child in item.children]}
    return plain


def checked_module(step: Step, module: str | None) -> str:
    if module is None or module == "":
        return ""
    if not isinstance(module, str):
        raise TypeError(f"module must be a path from named_modules(), not a {type(module).__name__}")
    if not nodes_within(step, module):
        check_module(step.model, module, step.modules)
        raise ValueError(f"the module {module!r} ran no operator in this step")
    return module


def check_module(model: str, module: str, paths: Collection[str]) -> None:
    if module not in paths:
        nearest = [path for path in paths if path.endswith(f".{module}")] or get_close_matches(module, paths)
        hint = f"; did you mean {' or '.join(map(repr, nearest[:3]))}?" if nearest else ""
        raise ValueError(f"{model} has no module {module!r}{hint}")
