"""What all magics share."""

import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics
from IPython.core.magic_arguments import argument

import ortlab
from ortlab._tools.notebook import parsing
from ortlab._tools.notebook.parsing import Target

MODEL = argument("model", help="the name of a model")
MODEL_OR_CALL = argument("model", help="a name (its last call is used) or a call such as model(**batch)")
FORCE = argument("--force", action="store_true", help="replace a file that this command did not write")


class OrtMagics(Magics):
    """A magic is marked `no_var_expand`, which keeps the braces of an expression. `_parse` expands the other words."""

    shell: Any

    def _parse(self, magic: Any, line: str, gives_model: bool = False) -> Namespace:
        flags = parsing.parse_line(magic.parser, line, self.shell.var_expand)
        name = getattr(flags, "model", "").partition("(")[0]
        if name and not gives_model and name == parsing.assigned_name():
            raise UsageError(f"%{magic.__name__} gives no model back, so {name} would be lost; leave out `{name} =`")
        return flags

    def _called_model(self, source: str) -> Any:
        target = parsing.find_target(source, self.shell.user_ns)
        require_wrapped(target)
        target.run()
        return target.model


def require_variable_name(name: str | None) -> None:
    if name and not name.isidentifier():
        raise UsageError(f"-v takes a variable's name, not {name}")


def require_wrapped(target: Target) -> None:
    with one_line_errors():  # there may be no runtime to import
        from ortlab._capture.state import is_wrapped

    if not is_wrapped(target.model):
        raise UsageError(f"{target.name} is not wrapped; run %ort_wrap {target.name} first")


@contextmanager
def one_line_errors() -> Iterator[None]:
    """For what ortlab itself refuses. An error from the user's own model or step keeps its traceback."""
    try:
        yield
    except (ortlab.OrtlabError, OSError) as error:
        raise UsageError(str(error)) from None
    except (TypeError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("ortlab."):
            raise UsageError(str(error)) from None
        raise
