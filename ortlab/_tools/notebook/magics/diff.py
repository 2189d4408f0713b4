"""`%ort_diff`."""

from IPython.core.magic import line_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

import ortlab
from ortlab._tools.notebook import parsing

from .base import OrtMagics


@magics_class
class DiffMagics(OrtMagics):
    """The magic that compares two records."""

    @line_magic
    @no_var_expand
    @magic_arguments()
    @argument("before", help="a recorded step")
    @argument("after", help="another")
    def ort_diff(self, line: str) -> None:
        """Show which modules differ between two recorded steps, with the largest change first.

        Example:
            %ort_diff before after
        """
        flags = self._parse(self.ort_diff, line)
        display(ortlab.diff(*(parsing.evaluate(name, self.shell.user_ns) for name in (flags.before, flags.after))))
