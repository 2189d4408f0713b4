"""The `%ort_*` magics, and what they share: how a line is read and checked, and how a mistake is reported."""

import functools
import pkgutil
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from types import CodeType, MethodType
from typing import Any, Literal

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments

import ortlab
from ortlab._base.errors import FailedRehearsal
from ortlab._tools.mistakes import is_refusal, shortened
from ortlab._tools.notebook import parsing

Shell = Any  # IPython's, whose own types make each of its parts optional
Magic = Callable[..., Any]
MagicKind = Literal["line", "cell", "line_cell"]

MAGICS: dict[Magic, MagicKind] = {}
MODEL = argument("model", help="the name of a model")
MODEL_OR_CALL = argument("model", help="a name (its last call is used) or a call such as model(**batch)")
FORCE = argument("--force", action="store_true", help="replace a file that this command did not write")
LOSS = argument("--loss", metavar="FUNCTION", help="turns the model's output into a scalar")


def magic(kind: MagicKind, gives_model: bool = False) -> Callable[[Magic], Magic]:
    """Makes a magic of a function of the shell, the flags that its `@argument`s name, and the cell if there is one.

    It checks its flags before any long work, where it can by the `type` of an argument, and simply raises.
    What ortlab refuses is then one line. An error of the user's model or step keeps its type, and shows their lines.
    """

    def add(function: Magic) -> Magic:
        parser = magic_arguments()(function).parser

        @no_var_expand  # which keeps the braces of an expression; `parse_line` expands the other words
        @functools.wraps(function)
        def run(shell: Shell, line: str, *cell: str) -> Any:
            __tracebackhide__ = True  # IPython then leaves this frame out
            try:
                flags = parsing.parse_line(parser, line, shell.var_expand, shell.user_ns)
                _check_variables(function.__name__, flags, gives_model)
                result = function(shell, flags, *cell)
            except FailedRehearsal as error:
                assert isinstance(error.__cause__, Exception)
                raise shortened(error.__cause__) from None
            except Exception as error:
                if is_refusal(error):
                    raise UsageError(str(error)) from None
                raise shortened(error)  # noqa: B904
            # `model = %ort_wrap model` needs the model back, where a bare magic would print it.
            return None if gives_model and parsing.assigned_name() is None else result

        MAGICS[run] = kind
        return run

    return add


def _check_variables(magic_name: str, flags: Namespace, gives_model: bool) -> None:
    name = getattr(flags, "model", "").partition("(")[0]
    if name and not gives_model and name == parsing.assigned_name():
        raise UsageError(f"%{magic_name} gives no model back, so {name} would be lost; leave out `{name} =`")
    if (variable := getattr(flags, "v", None)) and not variable.isidentifier():
        raise UsageError(f"-v takes a variable's name, not {variable}")


def compiled(shell: Shell, cell: str) -> CodeType:
    blank_lines = len(cell) - len(cell.lstrip("\n"))
    source = "\n" * (1 + blank_lines) + shell.transform_cell(cell)  # so that lines count as in the cell
    running = shell.displayhook.exec_result
    name = shell.compile.cache(source, (running and running.execution_count) or 0)
    return compile(source, name, "exec")


def loss_of(flags: Namespace, namespace: dict[str, Any]) -> Any:
    loss = parsing.evaluate(flags.loss, namespace) if flags.loss else None
    if flags.loss and not callable(loss):
        raise UsageError(f"--loss takes a function, and {flags.loss} is of type {type(loss).__name__}")
    return loss


def register(shell: Shell) -> None:
    """Registers the magics of every module in this folder."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    for function, kind in MAGICS.items():
        shell.register_magic_function(MethodType(function, shell), kind)
    shell.user_ns.setdefault("ortlab", ortlab)  # the code that results and messages offer must run when it is pasted
