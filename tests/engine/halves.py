"""The promise in half precision: ortlab is at least as close to a float64 run as PyTorch is."""

import contextlib
import copy

import torch

import ortlab
from tests.support import count_ort_runs


def _step(model, call, autocast):
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
        outputs = call(model)
    outputs[0].backward()
    return list(outputs), [weight.grad for weight in model.parameters() if weight.requires_grad]


def _error(tensors, exact):
    return float(
        torch.cat([(a.detach().double() - b.detach()).flatten() for a, b in zip(tensors, exact, strict=True)]).norm()
    )


def assert_as_close_as_pytorch(model, call, autocast=None, tracks_pytorch=False, **options):
    """`call(model)` gives a loss and more outputs. Returns the wrapper.

    Where both round alike, the closer to float64 is so by luck. `tracks_pytorch` measures against PyTorch instead.
    """
    exact = _step(copy.deepcopy(model).double(), call, None)
    theirs = _step(model, call, autocast)
    wrapped = ortlab.wrap(copy.deepcopy(model), **options)
    with count_ort_runs() as runs:
        ours = _step(wrapped, call, autocast)
    assert runs
    for own, plain, truth in zip(ours, theirs, exact, strict=True):
        assert [each.dtype for each in own] == [each.dtype for each in plain]
        errors = _error(own, plain if tracks_pytorch else truth), _error(plain, truth)
        assert errors[0] <= errors[1], errors
    return wrapped
