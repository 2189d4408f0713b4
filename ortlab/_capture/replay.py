"""A trace runs its graph first and its side effects afterwards, so a graph that fails would lose all of them.

The failed graph is therefore undone, and the function runs again as plain Python, up to the same error.
"""

import random
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from ortlab._base import interrupts
from ortlab._base.errors import OrtlabError
from ortlab._base.torch_internals import frames

from .modes import Modes
from .traced_call import run_plain, running


class _Undone(Exception):
    """A graph has failed with the error that caused this one, and has left no mark."""


def undoable(program: Callable[..., Any], written: Sequence[int]) -> Callable[..., Any]:
    """`written` are the places of the graph's inputs that it changes."""

    def run(recording: Any, scope: Any, *inputs: Any) -> Any:
        copies = [inputs[at].detach().clone() for at in written]
        modes, generator = Modes.current(), torch.get_rng_state()
        device_generators = get_device_states(*inputs[:1])
        try:
            return program(recording, scope, *inputs)
        except (OrtlabError, torch.OutOfMemoryError):
            raise  # plain Python would not fail in the same way
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            for at, copy in zip(written, copies, strict=True):
                inputs[at].data.copy_(copy)
            modes.restore()
            torch.set_rng_state(generator)
            set_device_states(*device_generators)
            raise _Undone from error

    return run


def replaying(traced: CodeType) -> frames.Handler:
    """Runs in place of a function, whose trace has this code and an `undoable` graph."""

    @interrupts.calls_traced_code
    def run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, generator = running.call, random.getstate()
        assert call is not None
        trace = frames.untraced(FunctionType(traced, function.__globals__, closure=function.__closure__))
        frames.set_callback(call.tracer.callback)
        try:
            return trace(*args, **kwargs)
        except _Undone as undone:
            error: Any = undone.__cause__
        finally:
            frames.set_callback(None)
        random.setstate(generator)
        call.unwatched(run_plain, function, args, kwargs)
        raise error  # which was not the model's own, since plain Python got through

    return run
