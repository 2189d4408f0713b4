"""`%%ort_record`."""

from IPython.core.magic import cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

import ortlab

from .base import OrtMagics


@magics_class
class RecordMagics(OrtMagics):
    """The magic that records a cell."""

    @cell_magic
    @no_var_expand
    @magic_arguments()
    @argument("--values", action="store_true", help="measure every node, and find the first NaN or infinity")
    @argument("--times", action="store_true", help="measure where the time goes, and draw a timeline")
    @argument("--check", action="store_true", help="test the backward of each custom Function; implies --values")
    @argument("-q", action="store_true", help="show nothing")
    @argument("-v", metavar="NAME", help="keep the step in this variable")
    def ort_record(self, line: str, cell: str) -> None:
        """Run the cell and draw all of its step: models, loss, backward passes and optimizers.

        Example:
            %%ort_record --values -v step
            F.mse_loss(student(x), teacher(x)).backward()
            optimizer.step()
        """
        from ortlab._tools.record.record import RecordedStep

        flags = self._parse(self.ort_record, line)
        code = self._compiled(cell)
        step = RecordedStep(flags.values or flags.check, [self.shell.user_ns], flags.times)
        try:
            with step:
                exec(code, self.shell.user_global_ns, self.shell.user_ns)
        finally:  # what ran before an error is what the user needs to see
            if flags.v:
                self.shell.user_ns[flags.v] = step
            if not flags.q and step.is_finished:
                if has_nodes := step.describe().nodes:
                    display(ortlab.graph(step, color="time" if flags.times else "engine"))
                if flags.times or not has_nodes:
                    display(step)
        if flags.check:
            display(step.check_python_ops())
