"""Finds the ONNX model of a region that the user named."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from ortlab._base.lists import grouped
from ortlab._step.step import RegionInfo, Stage, Step, StepNode
from ortlab._step.units import first_few

from .tree import is_within


def regions_of(step: Step, nodes: Sequence[StepNode]) -> dict[str, RegionInfo]:
    return {node.region: step.regions[node.region] for node in nodes if node.region}


def find_region(
    step: Step, nodes: Sequence[StepNode], name: str | None, stage: Stage | None
) -> tuple[RegionInfo, Stage]:
    """`name` is a region's key or a module's path. The stage is checked, or else the default."""
    region = step.regions[name if name and name in step.regions else _largest_region(step, nodes, name)]
    if stage is None:
        stage = "optimized" if "optimized" in region.stages else region.stages[-1]
    if stage not in region.stages:
        why = "this region ran without gradients" if stage in get_args(Stage) else f"there is no stage {stage!r}"
        raise ValueError(f"{why}; choose from {', '.join(region.stages)}")
    return region, stage


def _largest_region(step: Step, nodes: Sequence[StepNode], module: str | None) -> str:
    """The key of the first of the regions that do most of this module's work in forward."""
    own = (node for node in nodes if is_within(node.module, str(module or "")))
    by_region = grouped(own, lambda node: node.region or "")
    flops = {key: [node.flops for node in by_region[key] if node.phase == "forward"] for key in by_region if key}
    if flops:
        return max(flops, key=lambda key: (sum(flops[key]), len(flops[key])))
    if keys := list(map(repr, regions_of(step, nodes))):
        raise ValueError(f"{module!r} is neither a region ({first_few(keys, 5)}) nor a module that ran in ORT")
    raise ValueError("nothing here ran in ORT, so there is no ONNX model")


def model_of(region: RegionInfo, stage: Stage) -> bytes:
    """With the inputs that are weights named after them."""
    content = region.onnx(stage)
    if not region.input_names:
        return content
    import onnx

    model = onnx.load_from_string(content)
    weights = {name: own for own, name in region.input_names.items()}  # a tied one comes in twice, but has one name
    names = {own: name for name, own in weights.items()}
    rename_values(model.graph, lambda own: names.get(own, own))
    return model.SerializeToString()


def rename_values(graph: Any, new: Callable[[str], str]) -> None:
    """In an ONNX graph, and in the bodies of its nodes. "" is an optional input that is left out, and stays."""
    for described in *graph.input, *graph.output, *graph.value_info, *graph.initializer:
        described.name = new(described.name)
    for node in graph.node:
        for names in node.input, node.output:
            names[:] = [name and new(name) for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_values(attribute.g, new)


def about_saved_region(step: Step, nodes: Sequence[StepNode], stage: Stage | None) -> str:
    """What a graph's .onnx file holds, since one might expect the whole model."""
    region, stage = find_region(step, nodes, None, stage)
    keys = list(regions_of(step, nodes))
    place = f"{keys.index(region.id) + 1} of {len(keys)}, in {region.module or 'the model'}"
    return (
        f"the {stage} graph of one ORT region ({place}). Its weights are inputs, and are not in "
        "the file. For the whole model with its weights, use %ort_export."
    )
