"""What an export needs of Dynamo: sizes that are symbolic from the first trace, and what it assumed about them."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import SymNodeVariable

from ortlab._base.attributes import replaced

from .patches.shared import users_frame
from .tracing import fake_mode_of

SET_GRAD_ENABLED = torch._C._set_grad_enabled
assume = torch._check


class Assumption(NamedTuple):
    """Something that a trace took to be true of its sizes."""

    formula: sympy.Basic
    line: tuple[str, int] | None  # the innermost outside torch
    asker: str | None = None  # the Python module that branched on it; None if an operator asked
    is_guarded: bool = True  # False if it follows from the guards, or from no size being below 2


def make_symbolic(tensor: torch.Tensor, axes: Iterable[int]) -> None:
    maybe_mark_dynamic(tensor, list(axes))


@contextlib.contextmanager
def noting_branches(branches: list[Assumption]) -> Iterator[None]:
    """Dynamo keeps no record of a branch such as `size == 1`, which it decides without a guard."""
    plain = SymNodeVariable.evaluate_expr

    def evaluate(variable: Any, *args: Any, **kwargs: Any) -> Any:
        node, tx = variable.sym_num.node, InstructionTranslator.current_tx().output.current_tx
        asked, guards = node.expr, len(node.shape_env.guards)
        answer, user = plain(variable, *args, **kwargs), users_frame(tx)
        formula = (asked if answer else ~asked) if isinstance(answer, bool) else sympy.Eq(asked, answer)
        line, asker = (user.f_code.co_filename, user.lineno), tx.f_globals.get("__name__", "")
        branches.append(Assumption(formula, line, asker, len(node.shape_env.guards) > guards))
        return answer

    with compile_lock, replaced(SymNodeVariable, "evaluate_expr", evaluate):
        yield


@contextlib.contextmanager
def without_choice_of_kernels() -> Iterator[None]:
    """Even on fake tensors a convolution picks its kernel by the size of the batch, which leaves a guard."""
    outer = torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_nnpack_enabled(False)
        yield
    finally:
        torch._C._set_mkldnn_enabled(outer[0])
        torch._C._set_nnpack_enabled(outer[1])


def assumptions_of(examples: list[Any], branches: Iterable[Assumption]) -> list[tuple[Assumption, sympy.Basic]]:
    """Each with its formula in the symbols that are left. `examples` are the graph's fake values."""
    environment, found = fake_mode_of(examples).shape_env, list(branches)
    for guard in environment.guards:
        place = re.search(r"# (.+):(\d+) in \S+$", guard.sloc.maybe_user_loc or "")
        found.append(Assumption(guard.expr, (place[1], int(place[2])) if place else None))
    return [(each, environment.replace(each.formula)) for each in found]


def first_symbol(size: Any) -> sympy.Expr | None:
    """The symbol that a size began as, even if the trace has fixed it since."""
    return size.node._expr if isinstance(size, torch.SymInt) else None


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_gradient_hooks(weight: torch.Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)
