"""The autograd Function of a region. The stash goes through `save_for_backward`, so PyTorch owns its lifetime."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ortlab._base.ort_internals import is_readable
from ortlab._base.torch_internals import dispatch
from ortlab._base.torch_internals.tracing import direct_apply, profiled_as, version
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import BackwardHook, BackwardObserver, Detail, NodeValues, OpLog
from ortlab._engine.stopwatch import Lap
from ortlab._step.times import Activity

from .rows import RowCounts
from .runner import Runner
from .variant import Sized

_CREATE_GRAPH = Fallback(Cause.UNSUPPORTED, "create_graph=True needs a gradient that PyTorch can differentiate again")
_UNREADABLE = Fallback(Cause.UNSUPPORTED, "its gradient has no memory that ORT can read")
_ANOMALY = Fallback(Cause.DEBUGGING, "anomaly detection is on, and names PyTorch's own operators")


class BackwardContext(NamedTuple):
    """What the backward pass of one run of a region reports to."""

    log: OpLog
    hook: BackwardHook
    detail: Detail
    strict: bool
    counts: RowCounts  # filled if it skips rows
    name: Callable[[], str]  # in torch.profiler


class OrtRegion(torch.autograd.Function):
    """Returns the result, and for each linked input an empty handle through which second gradients reach it."""

    @staticmethod
    def forward(
        ctx: Any, runner: Runner, sized: Sized, context: BackwardContext, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        result, stash = runner.forward(inputs, sized, values=context.log.node_values)
        replay = runner.replay
        handles = [result.new_zeros(()).expand(sized.input_shapes[at]).detach() for at in replay.linked]
        ctx.runner, ctx.sized, ctx.context = runner, sized, context
        ctx.weights = [(inputs[at], version(inputs[at])) for at in replay.weights]
        ctx.checksums = runner.guard.protect(stash, sized.input_shapes)
        ctx.foreseen = None  # a `Foresight` may set it
        ctx.set_materialize_grads(False)
        kept = (inputs[at].clone() if inputs[at].is_inference() else inputs[at] for at in replay.kept)
        ctx.save_for_backward(*stash, *kept, *handles)
        return result, *handles

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, *through_handles: torch.Tensor | None) -> tuple[Any, ...]:
        runner: Runner = ctx.runner
        gradients: list[Any] = [None] * len(ctx.sized.input_shapes)
        if grad is not None:
            saved = list(ctx.saved_tensors)  # a checkpoint runs its function again here, in sight of any watcher
            lap = Lap(Activity("backward", (ctx.context.log.visit().moment, 0)))
            paused = dispatch.pause_watchers()
            try:
                with lap, profiled_as(ctx.context.name, " backward"):
                    gradients = _gradients(ctx, saved, grad)
            finally:
                dispatch.resume_watchers(paused)
        for at, extra in zip(runner.replay.linked, through_handles, strict=True):
            if extra is not None:
                gradients[at] = extra if gradients[at] is None else gradients[at] + extra
        return None, None, None, *gradients


run_differentiably = direct_apply(OrtRegion)


def _gradients(ctx: Any, saved: list[torch.Tensor], grad: torch.Tensor) -> list[torch.Tensor | None]:
    runner = ctx.runner
    log, hook, detail, strict, counts, _ = ctx.context
    counts.clear()
    fallback = _fallback_for(saved, grad)
    grad = runner.guard.verify(saved, ctx.checksums, bool(fallback), grad)
    if fallback:
        complaint = "strict=True, but the backward pass of a region would run in PyTorch"
        fallback.permit(strict and not torch.is_anomaly_enabled(), complaint)
        observer = BackwardObserver(log, hook, detail)
        observer.before()
        log.visit().reason = fallback.reason
        gradients = _in_pytorch(ctx, saved, grad)
        observer.after(gradients)
        return gradients
    hook()
    visit = log.visit()
    visit.node_values = NodeValues(detail) if Detail.VALUES in detail else None
    ctx.maybe_clear_saved_tensors()  # unless the graph is retained
    grad = grad.resolve_neg().contiguous()
    foreseen = ctx.foreseen and ctx.foreseen()
    if not (runner.skipper and runner.skipper.is_worthwhile(grad, ctx.sized, foreseen)):
        return runner.backward(saved, grad, ctx.sized, None, visit.node_values)
    results = runner.backward(saved, grad, ctx.sized, counts, visit.node_values, foreseen)
    runner.skipper.learn_from(counts, ctx.sized)
    return results


def _fallback_for(saved: list[torch.Tensor], grad: torch.Tensor) -> Fallback | None:
    if torch.is_grad_enabled():
        return _CREATE_GRAPH
    if not is_readable(grad) or not all(map(is_readable, saved)):
        return _UNREADABLE
    return _ANOMALY if torch.is_anomaly_enabled() else None


def _in_pytorch(ctx: Any, saved: list[torch.Tensor], grad: torch.Tensor) -> list[torch.Tensor | None]:
    """For `create_graph=True`, and for gradients that ORT cannot read."""
    runner, sized = ctx.runner, ctx.sized
    create_graph = torch.is_grad_enabled()
    replay, fragment = runner.replay, runner.fragment
    known = {slot: saved[at] for slot, at in replay.from_stash.items()}
    known.update(zip(replay.kept + replay.linked, saved[len(runner.halves.stash) :], strict=True))
    for at, (weight, seen) in zip(replay.weights, ctx.weights, strict=True):
        if version(weight) != seen and at not in runner.updated:
            raise RuntimeError("a weight needed for gradient computation has been modified by an inplace operation")
        known[at] = weight

    def input_for_replay(at: int) -> torch.Tensor:
        if at in known and at not in replay.linked + runner.updated:
            return known[at].view_as(known[at])  # an alias, so that a tensor passed twice gets two gradients
        if at in known:
            own = known[at].clone(memory_format=torch.contiguous_format)
            if at in replay.linked and at in replay.from_stash:
                own.data.copy_(saved[replay.from_stash[at]].view(own.shape))
            return own
        zeros = torch.zeros(sized.input_shapes[at], dtype=fragment.inputs[at].dtype, device=fragment.device)
        return zeros.requires_grad_(at in runner.receivers)

    # Only attention's math backend has a second derivative.
    with torch.enable_grad(), torch.autocast(fragment.device.type, enabled=False), sdpa_kernel(SDPBackend.MATH):
        inputs = [input_for_replay(at) for at in range(len(fragment.inputs))]
        for slot, result in enumerate(fragment.steps(inputs, sized.bindings), len(inputs)):
            if slot in known:
                result.data.copy_(known[slot].detach().view(result.shape))  # also changes what the operator saved
    wanted = [at for at in runner.receivers if inputs[at].requires_grad]
    found = torch.autograd.grad(
        result, [inputs[at] for at in wanted], grad, create_graph=create_graph, allow_unused=True
    )
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(at) for at in range(len(inputs))]
