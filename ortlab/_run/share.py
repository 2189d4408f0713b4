"""How a call's arithmetic divides between ORT and PyTorch."""

from .._lower.dims import evaluate
from .._recording import LooseOp, Recording
from .choices import region_runs
from .program import GraphCall


def flops_by_place(recording: Recording) -> tuple[int, int]:
    """Forward FLOPs in ORT, and those left in PyTorch. PythonOps, and what `fast=True` chose, count as neither."""
    in_ort = in_pytorch = 0
    for _, call, site, run in region_runs(recording):
        flops = evaluate(sum(site.flops), call.bindings)
        in_ort += flops if run.variant else 0
        in_pytorch += 0 if run.variant or run.reason.startswith("fast=True") else flops
    for event in recording.events:
        if isinstance(event, GraphCall):
            in_pytorch += sum(evaluate(op.flops, event.bindings) for op in event.program.left_out)
        elif isinstance(event, LooseOp):
            in_pytorch += event.flops
    return in_ort, in_pytorch
