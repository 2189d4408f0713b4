"""Runs the expression on a magic's line, and finds the step to show: a wrapper's last one, or a record of the line."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.error import UsageError

from ortlab._tools.notebook import parsing

from .base import one_line_errors, require_wrapped


def named_step(source: str, namespace: dict[str, Any]) -> Any:
    """The record that the source names, or None."""
    with one_line_errors():  # there may be no runtime to import
        from ortlab._tools.inspection import is_step

    value = parsing.evaluate(source, namespace) if parsing.is_assignable(source) else None
    return value if is_step(value) else None


@contextmanager
def step_of(source: str, namespace: dict[str, Any]) -> Iterator[Any]:
    """If a model raises, what ran until then is shown first, and the error follows."""
    if step := named_step(source, namespace):
        yield step
        return
    from torch.nn import Module

    from ortlab._capture.state import is_wrapped
    from ortlab._tools.inspection import last_step
    from ortlab._tools.record.record import RecordedStep

    record = RecordedStep(False, [namespace])
    subject: Any = record
    try:
        with record:
            target = parsing.read_target(source, namespace)
            # Arguments that come from other models belong to the step. A model that is merely fetched shows its last.
            is_fetched = isinstance(target.model, Module) and target.function is None
            is_whole_line = not is_fetched and (
                record.has_wrapped_call or (is_wrapped(target.model) and record.has_model_call)
            )
            if is_whole_line:
                target.run()
        if not is_whole_line:
            require_wrapped(parsing.model_only(target))
            subject = target.model
            target.run()
    except Exception as error:
        has_run = subject is not record or record.has_wrapped_call
        if has_run and not isinstance(error, UsageError) and last_step(subject).describe().nodes:
            yield subject
        raise
    yield subject
