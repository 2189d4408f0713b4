"""The magics that wrap a model and look at its last step."""

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, get_args

from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.display import display

import ortlab
from ortlab._step.step import Stage
from ortlab._step.units import format_bytes, format_seconds, printable
from ortlab._tools.notebook import parsing
from ortlab._tools.views.document import Element, folded
from ortlab._tools.views.graph.regions import about_saved_region
from ortlab._tools.views.graph.scene import check_module
from ortlab._tools.views.graph.style import Color
from ortlab._tools.views.plans import plans_destination

from . import FORCE, LOSS, MODEL, MODEL_OR_CALL, Shell, loss_of, magic

_LIKE_A_SPEC = re.compile(r"off|cheap|layers|peak:.*|[\d.].*|.*(\+|\.json)|[\w.]*\.\*[\w.*]*")


@magic("line", gives_model=True)
@argument("--recompute", default="off", metavar="SPEC", help="off, cheap, layers, a budget, or a list of plans")
@argument("--fast", action="store_true", help="leave operators in PyTorch where that is faster")
@argument("--strict", action="store_true", help="raise where tensor work would be left in PyTorch")
@argument("--gradients", choices=("ort", "torch"), help="who derives the backward graph")
@argument("--provider", metavar="NAME", help="whose kernels ORT uses; by default the best that is installed")
@MODEL
def ort_wrap(shell: Shell, flags: Namespace) -> Any:
    """Run a model's forward and backward on ONNX Runtime. The name is rebound; the weights are shared.

    Examples:
        %ort_wrap model
        %ort_wrap model --recompute 50% --fast
    """
    from ortlab._capture.state import is_wrapped, state_of

    model = _named_model(flags.model, shell.user_ns).model
    given = {name: getattr(flags, name) for name in ("fast", "strict", "gradients", "provider")}
    before = asdict(state_of(model).engine.options) if is_wrapped(model) else {}
    wrapped = ortlab.wrap(model, recompute=parsing.read_spec([flags.recompute]), **given)
    _rebind(flags.model, wrapped, shell.user_ns)
    now = asdict(state_of(wrapped).engine.options)
    print(f"{flags.model} {_where_it_runs(wrapped, now['provider'])} To go back: %ort_unwrap {flags.model}")
    if changes := [f"{name}={now[name]!r} (was {was!r})" for name, was in before.items() if was != now[name]]:
        print(f"It was wrapped already, and each %ort_wrap sets every option: now {', '.join(changes)}.")
    return wrapped


@magic("line", gives_model=True)
@MODEL
def ort_unwrap(shell: Shell, flags: Namespace) -> Any:
    """Bind the name to the plain PyTorch model again. It keeps what it has learnt.

    Example:
        %ort_unwrap model
    """
    plain = ortlab.unwrap(_named_model(flags.model, shell.user_ns).wrapped())
    _rebind(flags.model, plain, shell.user_ns)
    print(f"{flags.model} is plain PyTorch again, with the same weights.")
    return plain


@magic("line")
@MODEL_OR_CALL
def ort_report(shell: Shell, flags: Namespace) -> None:
    """Show where the last step ran, and why anything stayed in PyTorch.

    Examples:
        %ort_report model
        %ort_report model(x, y)
    """
    with _step_of(flags.model, shell.user_ns) as step:
        display(ortlab.report(step))


@magic("line")
@argument("--depth", type=parsing.count, metavar="N", help="open the modules down to this level")
@argument("--module", metavar="PATH", help="show this module only, such as blocks.0.mlp")
@argument("--color", choices=get_args(Color), default="engine", help="what the colours stand for")
@argument("--netron", choices=get_args(Stage), metavar="STAGE", help="open Netron at a stage: %(choices)s")
@argument("--save", metavar="FILE", help="also write an .html, .svg, .png, .txt or .onnx file")
@FORCE
@MODEL_OR_CALL
def ort_graph(shell: Shell, flags: Namespace) -> None:
    """Draw the forward and backward graphs of one step.

    Examples:
        %ort_graph model
        %ort_graph model(**batch) --module blocks.0 --color stash
        %ort_graph critic(maker(z))
    """
    _check_graph_flags(flags, shell.user_ns)
    with _step_of(flags.model, shell.user_ns) as step:
        module = _module_within(step, flags.module, flags.model)
        graph = ortlab.graph(step, depth=flags.depth, module=module, color=flags.color)
        if flags.save:
            path = graph.save(flags.save, stage=flags.netron, netron=bool(flags.netron), force=flags.force)
            about = path.suffix.lower() == ".onnx" and about_saved_region(graph.step, graph.nodes, flags.netron)
            print(f"Wrote {path}: {about}" if about else f"Wrote {path}")
        display(graph.netron(flags.netron) if flags.netron else graph)


@magic("line")
@argument("--save", metavar="FILE", help="write the choice as an ORTModule plan file")
@FORCE
@MODEL_OR_CALL
@argument("spec", nargs="*", help="off, cheap, layers, a budget, a plan file, or plan names and module patterns")
def ort_recompute(shell: Shell, flags: Namespace) -> None:
    """List what can be rebuilt in backward instead of being kept, or choose it for the next call.

    Examples:
        %ort_recompute model
        %ort_recompute model 50%
        %ort_recompute model Gelu+ blocks.*.mlp
    """
    from ortlab._tools.arguments import check_recompute

    if _LIKE_A_SPEC.fullmatch(flags.model) and flags.model not in shell.user_ns:
        raise UsageError(f"the model comes first, as in %ort_recompute model {flags.model}")
    if flags.save:
        plans_destination(flags.save, flags.force)
    spec = parsing.read_spec(flags.spec)
    if (model := _named_step(flags.model, shell.user_ns)) is None:
        target = parsing.find_target(flags.model, shell.user_ns)
        model = target.wrapped()
        check_recompute(model, spec)
        target.run()
    table = ortlab.set_recompute(model, spec) if flags.spec else ortlab.plans(model)
    if flags.save:
        table.save(flags.save, force=flags.force)
        print(f"Wrote {flags.save}")
    if flags.spec:
        display(_folded(table), raw=True)
    else:
        display(table)


@magic("line")
@LOSS
@MODEL_OR_CALL
def ort_panel(shell: Shell, flags: Namespace) -> None:
    """Open live controls for modes and recompute, with the graph and measured memory and time.

    Example:
        %ort_panel model(x, y)
    """
    loss = loss_of(flags, shell.user_ns)
    target = parsing.find_target(flags.model, shell.user_ns)
    model = target.wrapped()
    target.run()
    display(ortlab.panel(model, loss=loss))


@magic("line")
def ort_doctor(shell: Shell, flags: Namespace) -> None:
    """Check the installation, and name the command that mends each problem.

    Example:
        %ort_doctor
    """
    print(ortlab.doctor())


def _named_model(source: str, namespace: dict[str, Any]) -> parsing.Target:
    if not parsing.is_assignable(source):
        raise UsageError(f"expected the name of a model, which will be rebound, not {source}")
    return parsing.find_target(source, namespace)


def _rebind(name: str, model: Any, namespace: dict[str, Any]) -> None:
    try:
        exec(f"{name} = __model", {"__model": model}, namespace)
    except (AttributeError, TypeError) as error:
        raise UsageError(f"cannot rebind {name}: {error}") from None


def _where_it_runs(wrapped: Any, provider: str | None) -> str:
    from ortlab._engine.fitness import misfit_of

    if (misfit := misfit_of(wrapped, provider)) is None:
        return "now runs on ONNX Runtime, with the same weights."
    place = "PyTorch will run it, not" if misfit.share == 1 else "only a part of it will run on"
    return f"is wrapped, but {place} ONNX Runtime. {misfit}"


def _check_graph_flags(flags: Namespace, namespace: dict[str, Any]) -> None:
    """As far as that can be done before the line's call runs."""
    from ortlab._tools.notebook.graph import NEEDS_VALUES, graph_destination

    if flags.save:
        graph_destination(flags.save, flags.force)
    if flags.color in ("activation", "gradient") and not _named_step(flags.model, namespace):
        raise UsageError(f"--color {flags.color} {NEEDS_VALUES}")
    name = flags.model.partition("(")[0]
    if flags.module and flags.model.count("(") == 1 and parsing.is_model(namespace.get(name)):
        check_module(name, flags.module, dict(namespace[name].named_modules(remove_duplicate=False)))


def _module_within(step: Any, module: str | None, source: str) -> str | None:
    """In a recorded line, each path starts with its model's name. That of the outermost call may be left out."""
    if module is None or not getattr(step, "is_recorded", False):
        return module
    named = f"{source.partition('(')[0]}.{module}"
    return named if named in step.describe().modules else module


def _folded(table: Any) -> dict[str, str]:
    """What a choice does, in one line. The table of plans was seen before it, and is a click away."""
    summary = table.summary
    spec = summary.spec if isinstance(summary.spec, str) else " ".join(summary.spec)
    line = f"Recompute is {spec} from the next call on"
    if summary.stash_bytes_off:
        line += f": {format_bytes(summary.stash_bytes)} of {format_bytes(summary.stash_bytes_off)} kept for backward"
    if summary.extra_seconds:
        line += f", for about {format_seconds(summary.extra_seconds)} more"
    html = folded(f"{line}.", Element(html=table._repr_html_())).html
    return {"text/plain": printable(f"{line}."), "text/html": html}


def _named_step(source: str, namespace: dict[str, Any]) -> Any:
    """The record that the source names, or None."""
    from ortlab._tools.inspection import HeldStep

    value = parsing.evaluate(source, namespace) if parsing.is_assignable(source) else None
    return value if isinstance(value, HeldStep) else None


@contextmanager
def _step_of(source: str, namespace: dict[str, Any]) -> Iterator[Any]:
    """Runs the expression on a magic's line, and yields the step to show: a wrapper's last, or a record of the line.

    If a model raises, what ran until then is shown first, and the error follows.
    """
    if step := _named_step(source, namespace):
        yield step
        return
    from ortlab._capture.state import is_wrapped
    from ortlab._tools.inspection import last_step
    from ortlab._tools.record.record import RecordedStep

    record = RecordedStep(False, [namespace])
    subject: Any = record
    try:
        with record:
            target = parsing.read_target(source, namespace)
            # Arguments that come from other models belong to the step. A model that is merely fetched shows its last.
            is_fetched = parsing.is_model(target.model) and target.function is None
            is_whole_line = not is_fetched and (
                record.has_wrapped_call or (is_wrapped(target.model) and record.has_model_call)
            )
            if is_whole_line:
                target.run()
        if not is_whole_line:
            subject = target.wrapped()
            target.run()
    except Exception as error:
        has_run = subject is not record or record.has_wrapped_call
        if has_run and not isinstance(error, UsageError) and last_step(subject).describe().nodes:
            yield subject
        raise
    yield subject
