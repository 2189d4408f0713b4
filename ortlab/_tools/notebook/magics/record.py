"""The magics that record a cell, compare two records, and watch a training loop."""

from argparse import Namespace

from IPython.core.magic_arguments import argument
from IPython.display import display

import ortlab
from ortlab._tools.notebook import parsing
from ortlab._tools.notebook.cells import kernel_shell

from .base import MODEL, Shell, compiled, magic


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
