"""Finds the ONNX model of a region that the user named."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ortlab._step.step import RegionInfo, Stage, Step, StepNode

from .items import is_within

STAGES: tuple[Stage, ...] = get_args(Stage)


def regions_of(step: Step, nodes: Sequence[StepNode]) -> dict[str, RegionInfo]:
    return {node.region: step.regions[node.region] for node in nodes if node.region}


def largest_region(step: Step, nodes: Sequence[StepNode]) -> RegionInfo | None:
    """The first of the regions that do most of these nodes' work."""
    work: dict[str, tuple[int, int]] = {}
    for node in nodes:
        if node.region and node.phase == "forward":
            flops, count = work.get(node.region, (0, 0))
            work[node.region] = flops + node.flops, count + 1
    if not work:
        return next(iter(regions_of(step, nodes).values()), None)
    return step.regions[max(work, key=work.__getitem__)]


def find_region(step: Step, nodes: Sequence[StepNode], name: str | None) -> RegionInfo:
    """By key, or else the largest region in the module of that path."""
    if name and name in step.regions:
        return step.regions[name]
    if region := largest_region(step, [node for node in nodes if is_within(node.module, str(name or ""))]):
        return region
    if keys := list(regions_of(step, nodes)):
        known = ", ".join(map(repr, keys[:5])) + (", …" if len(keys) > 5 else "")
        raise ValueError(f"{name!r} is neither a region ({known}) nor a module that ran in ORT")
    raise ValueError("nothing here ran in ORT, so there is no ONNX model")


def model_of(region: RegionInfo, stage: Stage) -> bytes:
    """With the inputs that are weights named after them."""
    content = region.onnx(stage)
    if not region.input_names:
        return content
    import onnx

    model = onnx.load_from_string(content)
    # A tied weight may come in twice, and a name can be used only once.
    _rename(model.graph, {own: name for name, own in {name: own for own, name in region.input_names.items()}.items()})
    return model.SerializeToString()


def _rename(graph: Any, names: Mapping[str, str]) -> None:
    for value in *graph.input, *graph.output, *graph.value_info:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for values in node.input, node.output:
            values[:] = [names.get(name, name) for name in values]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def checked_stage(region: RegionInfo, stage: Stage | None) -> Stage:
    if stage is None:
        return "optimized" if "optimized" in region.stages else region.stages[-1]
    if stage not in region.stages:
        why = "this region ran without gradients" if stage in STAGES else f"there is no stage {stage!r}"
        raise ValueError(f"{why}; choose from {', '.join(region.stages)}")
    return stage
