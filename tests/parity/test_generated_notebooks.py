"""Random models that are edited between calls, against the user's own Python. ORTLAB_LONG_HUNTS=1 runs many more."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import ortlab
from tests.support import count_ort_runs

from .notebooks import TOPICS, Notebook

SEEDS = range(len(TOPICS) * (30 if os.environ.get("ORTLAB_LONG_HUNTS") == "1" else 1))


def calls_of(notebook, wrap, monkeypatch):
    """What each call returned or raised, and what it left behind."""
    torch.manual_seed(0)
    names = vars(notebook.load(wrap.__name__, monkeypatch))
    wrap_once, numbers, states = functools.cache(wrap), [], []
    with contextlib.ExitStack() as undo:
        names["patch"] = lambda *args: undo.enter_context(mock.patch.object(*args))
        names["hook_all"] = lambda hook: undo.enter_context(register_module_forward_hook(hook))
        for cell in notebook.cells:
            exec(f"x, ids = torch.randn(5, 4), IDS\n{cell}", names)
            model, output = names["model"], None
            model.zero_grad()
            with contextlib.suppress(IndexError):
                output = wrap_once(model)(names["x"], names["ids"])
            if output is not None and output.requires_grad:
                output.sum().backward()
            gradients = {name: weight.grad for name, weight in model.named_parameters()}
            numbers.append((output, gradients, [each.clone() for each in model.buffers()]))
            states.append(repr(names["state"]()))
    return numbers, states


def plain(model):
    return model


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize("seed", SEEDS)
def test_every_call_does_what_plain_python_does(seed, monkeypatch):
    notebook = Notebook(seed)
    print(notebook)
    expected_numbers, expected_states = calls_of(notebook, plain, monkeypatch)
    with count_ort_runs() as runs:
        numbers, states = calls_of(notebook, ortlab.wrap, monkeypatch)
    assert states == expected_states
    torch.testing.assert_close(numbers, expected_numbers, rtol=1e-3, atol=1e-3)
    assert runs
