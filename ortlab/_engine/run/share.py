"""How a call's arithmetic divides between ORT and PyTorch."""

from ortlab._engine.call_log import CallLog, EagerOp
from ortlab._engine.partition.masks import draw_mask
from ortlab._engine.recompute.recorded import region_runs
from ortlab._ir.dims import evaluate

from .program import GraphCall

_COST_OF_A_CALL = 1e-3  # seconds; about the most that capture adds
_COST_BETWEEN_REGIONS = 0.15  # share of a step, where ORT's threads and PyTorch's often take over from each other


def flops_by_place(call_log: CallLog) -> tuple[int, int]:
    """Forward FLOPs in ORT, and those left in PyTorch. PythonOps, and what `fast=True` chose, count as neither."""
    in_ort = in_pytorch = 0
    for call, site, run in region_runs(call_log):
        flops = evaluate(sum(site.flops), call.bindings)
        in_ort += flops if run.variant else 0
        in_pytorch += 0 if run.variant or run.is_quicker else flops
    for event in call_log.events:
        if isinstance(event, GraphCall):
            in_pytorch += sum(evaluate(op.flops, event.bindings) for op in event.program.left_out)
        elif isinstance(event, EagerOp):
            in_pytorch += event.flops
    return in_ort, in_pytorch


def clearly_gains(call_log: CallLog) -> bool:
    """Whether `fast=True` found ORT's regions to save more than capture costs. Its cheap dropout masks always do."""
    steps = (step for event in call_log.events if isinstance(event, GraphCall) for step in event.program.steps)
    if any(getattr(step, "target", None) is draw_mask for step in steps):
        return True
    timings = [run.variant.timing for *_, run in region_runs(call_log) if run.variant and run.variant.timing]
    in_ort, in_pytorch = sum(each.ort for each in timings), sum(each.pytorch for each in timings)
    return in_pytorch - in_ort > max(_COST_OF_A_CALL, _COST_BETWEEN_REGIONS * in_pytorch)
