"""What all magics share: how a line is read and checked, and how a mistake is reported."""

import functools
from argparse import Namespace
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics
from IPython.core.magic_arguments import argument

from ortlab._base.errors import FailedRehearsal
from ortlab._tools.mistakes import is_refusal, shortened
from ortlab._tools.notebook import parsing
from ortlab._tools.notebook.parsing import Target

MODEL = argument("model", help="the name of a model")
MODEL_OR_CALL = argument("model", help="a name (its last call is used) or a call such as model(**batch)")
FORCE = argument("--force", action="store_true", help="replace a file that this command did not write")
LOSS = argument("--loss", metavar="FUNCTION", help="turns the model's output into a scalar")


class OrtMagics(Magics):
    """Each `ort_*` method of a subclass reports its mistakes in the same way, so it simply raises.

    It checks its flags before any long work, where it can by the `type` of an argument; `parsing` has those.
    It is marked `no_var_expand`, which keeps the braces of an expression. `_parse` expands the other words.
    """

    shell: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in [name for name in vars(cls) if name.startswith("ort_")]:
            setattr(cls, name, _reporting_mistakes(getattr(cls, name)))

    def _parse(self, magic: Any, line: str, gives_model: bool = False) -> Namespace:
        flags = parsing.parse_line(magic.parser, line, self.shell.var_expand, self.shell.user_ns)
        name = getattr(flags, "model", "").partition("(")[0]
        if name and not gives_model and name == parsing.assigned_name():
            raise UsageError(f"%{magic.__name__} gives no model back, so {name} would be lost; leave out `{name} =`")
        if (variable := getattr(flags, "v", None)) and not variable.isidentifier():
            raise UsageError(f"-v takes a variable's name, not {variable}")
        return flags

    def _compiled(self, cell: str) -> CodeType:
        blank_lines = len(cell) - len(cell.lstrip("\n"))
        source = "\n" * (1 + blank_lines) + self.shell.transform_cell(cell)  # so that lines count as in the cell
        running = self.shell.displayhook.exec_result
        name = self.shell.compile.cache(source, (running and running.execution_count) or 0)
        return compile(source, name, "exec")

    def _loss(self, flags: Namespace) -> Any:
        loss = parsing.evaluate(flags.loss, self.shell.user_ns) if flags.loss else None
        if flags.loss and not callable(loss):
            raise UsageError(f"--loss takes a function, and {flags.loss} is of type {type(loss).__name__}")
        return loss

    def _wrapped_target(self, source: str) -> Target:
        target = parsing.find_target(source, self.shell.user_ns)
        require_wrapped(target)
        return target


def _reporting_mistakes(magic: Callable[..., Any]) -> Callable[..., Any]:
    """What ortlab refuses is one line. An error of the user's model or step keeps its type, and shows their lines."""

    @functools.wraps(magic)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # IPython then leaves this frame out
        try:
            return magic(*args, **kwargs)
        except FailedRehearsal as error:
            assert isinstance(error.__cause__, Exception)
            raise shortened(error.__cause__) from None
        except Exception as error:
            if is_refusal(error):
                raise UsageError(str(error)) from None
            raise shortened(error)  # noqa: B904

    return reporting


def require_wrapped(target: Target) -> None:
    from ortlab._capture.state import is_wrapped, wrapped_part

    if is_wrapped(target.model):
        return
    if part := wrapped_part(target.model):
        raise UsageError(f"{target.name} is not wrapped, but a part of it is: give {target.name}{part}")
    raise UsageError(f"{target.name} is not wrapped; run %ort_wrap {target.name} first")
