"""`%%ort_watch`."""

from IPython.core.magic import cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from ortlab._tools.notebook import parsing
from ortlab._tools.notebook.cells import kernel_shell

from .base import MODEL, OrtMagics


@magics_class
class WatchMagics(OrtMagics):
    """The magic that watches a training loop."""

    @cell_magic
    @no_var_expand
    @magic_arguments()
    @MODEL
    @argument("--every", type=int, default=10, metavar="STEPS", help="measure the layers once in so many steps")
    @argument("--no-stop", action="store_true", help="go on after a NaN")
    @argument("-v", metavar="NAME", default="ort_run", help="keep the run in this variable, and not in ort_run")
    def ort_watch(self, line: str, cell: str) -> None:
        """Run the cell's training loop with a live plot of its layers, and stop it before a NaN reaches the weights.

        Example:
            %%ort_watch model -v run
            trainer.train()
        """
        from ortlab._tools.watch.watch import WatchedRun

        flags = self._parse(self.ort_watch, line)
        target = parsing.find_target(flags.model, self.shell.user_ns)
        code = self._compiled(cell)
        run = WatchedRun(target.model, flags.every, not flags.no_stop, [self.shell.user_ns])
        self.shell.user_ns[flags.v] = run
        try:
            with run:
                exec(code, self.shell.user_global_ns, self.shell.user_ns)
        finally:
            if not kernel_shell():  # there it has been on display from the start
                display(run)
