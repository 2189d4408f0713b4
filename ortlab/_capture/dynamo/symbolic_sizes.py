"""What an export needs of Dynamo: sizes that are symbolic from the first trace, and what it assumed about them."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._dynamo import maybe_mark_dynamic

from ortlab._base.torch_internals.tracing import fake_mode_of

from .patches.shared import Assumption

assume = torch._check
make_symbolic = maybe_mark_dynamic


@contextlib.contextmanager
def without_choice_of_kernels() -> Iterator[None]:
    """Even on fake tensors a convolution picks its kernel by the size of the batch, which leaves a guard."""
    with torch.backends.nnpack.flags(enabled=False), contextlib.ExitStack() as stack:
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        yield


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
