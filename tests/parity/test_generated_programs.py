"""Generated programs with Python state, against plain Python. ORTLAB_LONG_HUNTS=1 runs many more."""

import os
import random

import pytest
import torch

import ortlab
from tests.support import count_ort_runs

from .programs import STATES, Program

SEEDS = range(20 * len(STATES)) if os.environ.get("ORTLAB_LONG_HUNTS") == "1" else range(0, len(STATES), 2)


def history(program, wrap, monkeypatch):
    module = program.load(wrap.__name__, monkeypatch)
    torch.manual_seed(0)
    random.seed(0)
    model = module.Model()
    callable_model, seen = wrap(model), []
    for change in program.changes:
        exec(change, vars(module), {"self": model})
        model.zero_grad()
        output = callable_model(torch.randn(5, 4))
        output.square().sum().backward()
        seen.append((output.detach(), {name: weight.grad for name, weight in model.named_parameters()}))
    return [seen, model.state_dict()], [model.dump(), torch.rand(()).item(), random.random()]


def plain(model):
    return model


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_does_what_plain_python_does(seed, monkeypatch):
    monkeypatch.setenv("ORTLAB_TEST_SWITCH", "")
    monkeypatch.setenv("ORTLAB_TEST_EXTRA", "")
    program = Program(seed)
    print(program)
    expected_numbers, expected_state = history(program, plain, monkeypatch)
    with count_ort_runs() as runs:
        numbers, state = history(program, ortlab.wrap, monkeypatch)
    assert state == expected_state
    torch.testing.assert_close(numbers, expected_numbers, rtol=1e-3, atol=1e-3)
    assert runs
