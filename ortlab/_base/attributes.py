"""Gives an attribute another value for a while."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Afterwards the owner is as it was, also if it only inherited the attribute."""
    before = vars(owner).get(name, ...)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is ...:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
