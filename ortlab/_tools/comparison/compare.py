"""The public function: checks its arguments, and hands them to an experiment."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

import torch

from ortlab._base.errors import whole_number
from ortlab._capture.state import is_wrapped, state_of
from ortlab._engine.options import Options, check_options
from ortlab._engine.recompute.spec import PlanFile
from ortlab._tools.arguments import check_function, check_recompute, given_inputs, last_inputs, plain_model
from ortlab._tools.mistakes import shortened
from ortlab._tools.notebook.kernel import name_of
from ortlab._tools.progress import Progress
from ortlab._tools.snapshot import Snapshot

from .experiment import Experiment
from .measure.bench import AXES, Bench, Task, size_along
from .measure.contenders import PEERS, line_up
from .result import Comparison


def compare(
    model: torch.nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], torch.Tensor] | None = None,
    step: Callable[[Any], Any] | None = None,
    settings: Sequence[Any] | None = None,
    peers: Iterable[str] = (),
    sweep: Mapping[str, Iterable[int]] | None = None,
    train: int = 0,
    rounds: int | None = None,
    repeats: int | None = None,
    memory: bool = True,
    progress: bool = True,
) -> Comparison:
    """Measure speed, memory and agreement against plain PyTorch.

        ortlab.compare(model, (x,), loss=lambda logits: F.cross_entropy(logits, y))
        ortlab.compare(wrapped, settings=["off", "50%", {"fast": True}], peers=["checkpoint"])

    Weights, gradients, buffers, modes, inputs and random generators are afterwards as they were, whatever happens.

    Args:
        model: Plain or wrapped. Its present mode is used, and under `torch.no_grad()` only forward runs.
        args, kwargs: The call. With neither, a wrapped model's last call.
        loss: From the output to a scalar. Without it: a scalar output, its `.loss`, or else a synthetic gradient.
        step: Your own step, in place of the three above. It is called with each contender as its one argument.
        settings: The ortlab contenders, each a dict of `wrap` options or a recompute spec. By default the model's
            own options, then those with `fast=True`, and with `recompute="layers"`.
        peers: Any of "checkpoint" (torch.utils.checkpoint around each repeated block) and "compile".
        sweep: Sizes to measure as well, as `{"batch": [8, 16]}` or `{"length": [64, 128]}`. The inputs are repeated
            or cut along their first or second dimension.
        train: Train this many steps with each contender and overlay the losses. Repeats `step` if it is given,
            and otherwise fits the one batch with Adam.
        rounds: How many turns each contender is timed for. By default 6 to 15, by the length of a step.
        repeats: Steps in a turn. By default 1 to 20.
        memory: False skips the memory runs.
        progress: False hides the progress bar.
    """
    plain = plain_model(model, "compare")
    task = _task(model, args, kwargs, loss, step)
    rounds = None if rounds is None else whole_number("rounds", rounds)
    repeats = None if repeats is None else whole_number("repeats", repeats)
    sizes = _sweep(sweep or {}, task)
    train = whole_number("train", train, least=0)
    if train and not torch.is_grad_enabled():
        raise ValueError("train needs gradients, which are switched off")
    peers = [peers] if isinstance(peers, str) else list(peers)
    if unknown := [peer for peer in peers if peer not in PEERS]:
        raise ValueError(f"unknown peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    contenders = line_up(plain, _settings(model, settings), peers)
    __tracebackhide__ = True  # IPython then leaves this frame out
    try:
        with Progress("Comparing", "starting", visible=progress) as bar:
            bench = Bench(plain, task, Snapshot(plain))
            findings = Experiment(bench, contenders, rounds, repeats, memory, sizes, train, bar).run()
    except Exception as error:
        raise shortened(error)  # noqa: B904
    findings.variable = name_of(model) or "model"
    return Comparison(findings)


def _task(model: torch.nn.Module, args: Any, kwargs: Any, loss: Any, step: Any) -> Task:
    check_function("loss", loss)
    check_function("step", step)
    inputs = given_inputs(args, kwargs)
    if step is not None and (any(inputs) or loss is not None):
        raise ValueError("step makes its own call and loss: leave out args, kwargs and loss")
    if step is not None or any(inputs):
        return Task(inputs, loss, step)
    if is_wrapped(model):
        return Task(last_inputs(model), loss)
    try:
        with suppress(ValueError):  # a scripted forward has no signature
            inspect.signature(model.forward).bind()
    except TypeError:
        cure = "give its inputs, as in compare(model, (x,))"
        raise TypeError(f"a plain model has no last call to repeat: {cure}") from None
    return Task(inputs, loss)


def _settings(model: torch.nn.Module, settings: Any) -> list[dict[str, Any]]:
    own = asdict(state_of(model).engine.options) if is_wrapped(model) else {}
    if settings is None:
        recomputing = [own | {"recompute": "off"}, own | {"recompute": "layers"}] if torch.is_grad_enabled() else []
        return [own, own | {"fast": True}, *recomputing]
    names = [field.name for field in fields(Options)]
    provider: dict[str, Any] = {"provider": own.get("provider")}  # a user's choice holds for every setting
    found = []
    for setting in [settings] if isinstance(settings, str | Mapping) else settings:
        options = {**provider, **setting} if isinstance(setting, Mapping) else own | {"recompute": setting}
        if unknown := [name for name in options if name not in names]:
            raise ValueError(f"unknown setting {unknown[0]!r}; the options are {', '.join(names)}")
        spec = options.get("recompute", "off")
        if not isinstance(spec, PlanFile):
            options["recompute"] = tuple(map(str, spec)) if isinstance(spec, list | tuple) else str(spec)
        check_recompute(model, check_options(**options).recompute)
        found.append(options)
    return found


def _sweep(sweep: Any, task: Task) -> list[tuple[str, int]]:
    usable = isinstance(sweep, Mapping) and all(axis in AXES and isinstance(sweep[axis], Iterable) for axis in sweep)
    if not usable:
        raise ValueError('sweep must look like {"batch": [8, 16, 32]} or {"length": [64, 128]}')
    if sweep and task.step is not None:
        raise ValueError("sweep resizes the inputs of a call, so it cannot be used with step")
    for axis in sweep:
        size_along(task.inputs, axis)
    return sorted({(axis, whole_number(f"a {axis} to sweep", size)) for axis in sweep for size in sweep[axis]})
