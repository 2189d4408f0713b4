"""The ways to add a guard to a trace."""

import functools
from typing import Any

from torch._dynamo.guards import _get_closure_vars, install_guard

from ortlab._base.torch_internals.older_torch.names import check_of_key


def add_guard(source: Any, check: Any, **options: Any) -> None:
    install_guard(source.make_guard(_bound(check, **options) if options else check))


def guard_presence(source: Any, key: Any, *, is_present: bool) -> None:
    check, options = check_of_key(key, is_present=is_present)
    add_guard(source, check, **options)


@functools.lru_cache(4096)
def _bound(check: Any, **options: Any) -> Any:
    """Dynamo drops a repeated guard only if its function is the same object."""
    return functools.partial(check, **options)


def add_python_guard(builder: Any, guard: Any, code: str, shown: str, **functions: Any) -> None:
    """Adds a guard that is written in Python, and runs after all others. Its code may call the `functions`."""
    names = _get_closure_vars() | functions
    builder.add_python_lambda_leaf_guard_to_root([code], [shown], closure_vars=names)
