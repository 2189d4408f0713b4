"""The magics that run a call or a cell: to compare, estimate, export, record or watch it."""

import ast
import re
from argparse import Namespace
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import argument
from IPython.display import display

import ortlab
from ortlab._step.blocks import paths_to
from ortlab._tools.notebook import parsing
from ortlab._tools.notebook.kernel import kernel_shell
from ortlab._tools.views.graph.scene import check_module

from . import LOSS, MODEL, MODEL_OR_CALL, Shell, compiled, loss_of, magic


@magic("line_cell")
@LOSS
@argument("--recompute", action="append", default=[], metavar="SPEC", help="ortlab under this spec; may repeat")
@argument("--provider", action="append", default=[], metavar="NAME", help="ortlab on this provider; may repeat")
@argument("--fast", action="store_true", help="ortlab with fast=True")
@argument("--peer", action="append", default=[], choices=("checkpoint", "compile"), help="a rival; may repeat")
@argument("--batch", type=parsing.sizes, metavar="8,16,32", help="sweep over these batch sizes")
@argument("--length", type=parsing.sizes, metavar="64,128", help="sweep over these lengths")
@argument("--train", type=int, default=0, metavar="STEPS", help="overlay training curves of this many steps")
@argument("--no-memory", action="store_true", help="do not measure memory")
@argument("-r", type=int, metavar="ROUNDS", help="rounds of timing")
@argument("-n", type=int, metavar="STEPS", help="steps in each round")
@argument("-q", action="store_true", help="show nothing")
@argument("-o", action="store_true", help="return the Comparison")
@argument("-v", metavar="NAME", help="keep the Comparison in this variable")
@MODEL_OR_CALL
def ort_compare(shell: Shell, flags: Namespace, cell: str | None = None) -> "ortlab.Comparison | None":
    """Measure speed, memory and agreement against plain PyTorch. The model is left as it was.

    Examples:
        %ort_compare model(**batch)
        %ort_compare model --recompute off --recompute 50% --peer checkpoint

    As a cell magic it measures your own step, with each contender under the model's name:
        %%ort_compare model
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    if cell is not None and not flags.model.isidentifier():
        raise UsageError(f"%%ort_compare takes the name that the cell calls the model by, not {flags.model}")
    target = parsing.find_target(flags.model, shell.user_ns)
    if target.function not in (None, target.model):
        raise UsageError(f"to compare a method, write the step in a cell under %%ort_compare {target.name}")
    settings: list[dict[str, Any]] = [{"recompute": parsing.read_spec([spec])} for spec in flags.recompute]
    settings += [{"provider": name} for name in flags.provider]
    if flags.fast:
        settings.append({"fast": True})
    sweep = {axis: sizes for axis in ("batch", "length") if (sizes := getattr(flags, axis))}
    result = ortlab.compare(
        target.model,
        target.args,
        target.kwargs,
        loss=loss_of(flags, shell.user_ns),
        step=None if cell is None else _as_step(compiled(shell, cell), shell.user_ns, target.name),
        settings=settings or None,
        peers=flags.peer,
        sweep=sweep or None,
        train=flags.train,
        rounds=flags.r,
        repeats=flags.n,
        memory=not flags.no_memory,
        progress=not flags.q,
    )
    _deliver(shell, flags, result)
    return result if flags.o else None


def _deliver(shell: Shell, flags: Namespace, result: object) -> None:
    if flags.v:
        shell.user_ns[flags.v] = result
    if not getattr(flags, "q", False):
        display(result)


def _as_step(code: CodeType, notebook: dict[str, Any], name: str) -> Callable[[Any], None]:
    model = notebook[name]

    def step(contender: Any) -> None:
        # The name is rebound in the notebook itself, so that functions which the cell calls see the contender too.
        # What the cell assigns goes to a copy.
        notebook[name] = contender
        try:
            exec(code, dict(notebook))
        finally:
            notebook[name] = model

    return step


@magic("line")
@argument("--within", type=parsing.memory_size, metavar="SIZE", help="the memory that the process may use: 4GB")
@argument("--optimizer", metavar="NAME", help="your optimizer, a class of torch.optim such as AdamW, or adamw_8bit")
@argument("--device", metavar="NAME", help="cuda, to estimate for a GPU that this machine need not have")
@argument("--weights", metavar="FORMAT", help="nf4 or int8, to estimate as if bitsandbytes had quantized the model")
@argument("-v", metavar="NAME", help="keep the estimate in this variable")
@MODEL_OR_CALL
def ort_estimate(shell: Shell, flags: Namespace) -> None:
    """Predict a training step's peak memory at any batch and length, and say what fits. The call is not run.

    Examples:
        %ort_estimate model(**batch) --within 4GB --optimizer optimizer
        %ort_estimate model(x, y) --optimizer AdamW -v estimate
        %ort_estimate model(**batch) --device cuda --weights nf4 --optimizer adamw_8bit --within 24GiB
    """
    from ortlab._tools.estimate.estimate import estimate_for_variable

    notebook = shell.user_ns
    target = parsing.find_target(_call_of_model(flags.model, notebook), notebook)
    if target.function not in (None, target.model) and target.function.__name__ != "forward":
        raise UsageError(f"an estimate takes a call of the model itself, such as {target.name}(x), not of a method")
    optimizer = flags.optimizer
    if optimizer and (optimizer in notebook or not optimizer.isidentifier()):
        optimizer = parsing.evaluate(optimizer, notebook)
    variable = "model" if "(" in target.name else target.name
    result = estimate_for_variable(
        variable, target.model, target.args, target.kwargs, optimizer, flags.within, flags.device, flags.weights
    )
    _deliver(shell, flags, result)


def _call_of_model(source: str, notebook: dict[str, Any]) -> str:
    """The model's call in `loss_fn(model(x), y)` or `model(**batch).loss.backward()`. Evaluating these would run it."""
    from torch.nn import Module

    try:
        tree = ast.parse(source, mode="eval").body
    except SyntaxError:  # `find_target` says so
        return source
    for call in _calls_in(tree):
        if not _calls_in(call.func):
            function = parsing.evaluate(ast.unparse(call.func), notebook)
            owner = getattr(function, "__self__", function)
            has_weights = isinstance(owner, Module) and next(owner.parameters(), None) is not None  # a loss has none
            if has_weights and (function is owner or function.__name__ not in ("train", "eval", "to")):
                return ast.unparse(call)
    return source


def _calls_in(tree: ast.expr) -> list[ast.Call]:
    """Outermost first."""
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


@magic("line")
@argument("--loss", metavar="FUNCTION", help="turns the model's output, and any labels in the call, into a scalar")
@argument("--optimizer", metavar="NAME", help="an SGD, Adam or AdamW, whose step becomes a part of the file")
@argument("--grad-norm", action="store_true", help="a step also gives the norm of its gradients")
@argument("--outputs", action="store_true", help="a step also gives what the model returns")
@argument("--force", action="store_true", help="replace files that export did not write")
@argument("--netron", nargs="?", const="", metavar="MODULE", help="open the file, or one module of it, in Netron")
@argument("-v", metavar="NAME", help="keep the summary in this variable")
@MODEL_OR_CALL
@argument("path", help="the file to write, ending in .onnx")
def ort_export(shell: Shell, flags: Namespace) -> None:
    """Write a model, or a whole training step, as one ONNX file. The model and the optimizer are left as they were.

    Examples:
        %ort_export model(x) model.onnx
        %ort_export model(**batch) step.onnx --optimizer opt
        %ort_export model(x, y) step.onnx --loss F.cross_entropy --optimizer opt
    """
    namespace = shell.user_ns
    target = parsing.find_target(flags.model, namespace)
    if target.function not in (None, target.model):
        raise UsageError(f"only a call of the model itself can be exported, as in {target.name}(x)")
    if (unknown := re.search(r"{.+?}|\$\w+", flags.path)) and not re.search(r"{{|\$\$", flags.line):
        raise UsageError(f"cannot fill in {unknown[0]} in the file's name; is it defined?")
    options = {"grad_norm": flags.grad_norm, "outputs": flags.outputs, "force": flags.force}
    for name in "loss", "optimizer":
        if source := getattr(flags, name):
            options[name] = parsing.evaluate(source, namespace)
            if options[name] is None:  # as a Trainer's optimizer is before it trains
                raise UsageError(f"--{name} {source} is None")
    if flags.netron:  # a file's nodes are named after modules, the seed, and each weight that the optimizer updates
        updated = [f"optimizer.{key}" for key, _ in target.model.named_parameters() if flags.optimizer]
        paths = ["seed", *dict(target.model.named_modules()), *(path for key in updated for path in paths_to(key))]
        check_module(target.name, flags.netron, dict.fromkeys(paths))
    exported = ortlab.export(target.model, flags.path, target.args, target.kwargs, **options)
    _deliver(shell, flags, exported)
    if flags.netron is not None:
        display(exported.netron(flags.netron or None))


@magic("cell")
@argument("--values", action="store_true", help="measure every node, and find the first NaN or infinity")
@argument("--times", action="store_true", help="measure where the time goes, and draw a timeline")
@argument("--check", action="store_true", help="test the backward of each custom Function; implies --values")
@argument("-q", action="store_true", help="show nothing")
@argument("-v", metavar="NAME", help="keep the step in this variable")
def ort_record(shell: Shell, flags: Namespace, cell: str) -> None:
    """Run the cell and draw all of its step: models, loss, backward passes and optimizers.

    Example:
        %%ort_record --values -v step
        F.mse_loss(student(x), teacher(x)).backward()
        optimizer.step()
    """
    from ortlab._tools.record.record import RecordedStep

    code = compiled(shell, cell)
    step = RecordedStep(flags.values or flags.check, [shell.user_ns], flags.times)
    try:
        with step:
            exec(code, shell.user_global_ns, shell.user_ns)
    finally:  # what ran before an error is what the user needs to see
        if flags.v:
            shell.user_ns[flags.v] = step
        if not flags.q and step.is_finished:
            if has_nodes := step.describe().nodes:
                display(ortlab.graph(step, color="time" if flags.times else "engine"))
            if flags.times or not has_nodes:
                display(step)
    if flags.check:
        display(step.check_python_ops())


@magic("line")
@argument("before", help="a recorded step")
@argument("after", help="another")
def ort_diff(shell: Shell, flags: Namespace) -> None:
    """Show which modules differ between two recorded steps, with the largest change first.

    Example:
        %ort_diff before after
    """
    display(ortlab.diff(*(parsing.evaluate(name, shell.user_ns) for name in (flags.before, flags.after))))


@magic("cell")
@MODEL
@argument("--every", type=int, default=10, metavar="STEPS", help="measure the layers once in so many steps")
@argument("--no-stop", action="store_true", help="go on after a NaN")
@argument("-v", metavar="NAME", default="ort_run", help="keep the run in this variable, and not in ort_run")
def ort_watch(shell: Shell, flags: Namespace, cell: str) -> None:
    """Run the cell's training loop with a live plot of its layers, and stop it before a NaN reaches the weights.

    Example:
        %%ort_watch model -v run
        trainer.train()
    """
    from ortlab._tools.watch.watch import WatchedRun

    target = parsing.find_target(flags.model, shell.user_ns)
    code = compiled(shell, cell)
    run = WatchedRun(target.model, flags.every, not flags.no_stop, [shell.user_ns])
    shell.user_ns[flags.v] = run
    try:
        with run:
            exec(code, shell.user_global_ns, shell.user_ns)
    finally:
        if not kernel_shell():  # there it has been on display from the start
            display(run)
