"""ortlab shares a process with PyTorch's threads, the user's own sessions, and other threads of the user's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ortlab._base import ort_internals
from ortlab._tools.inspection import describe

from . import neighbours
from .comparing import wrapped


@pytest.mark.skipif(sys.platform != "linux", reason="it reads malloc's count and the cores of threads")
@pytest.mark.parametrize("case", ["things_that_came_first", "things_that_come_later", "running_out_of_memory"])
def test_in_a_new_process(case):
    command, environment = [sys.executable, "-m", neighbours.__name__, case], os.environ | {"OMP_PROC_BIND": "CLOSE"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)


@pytest.mark.skipif(not ort_internals.HAS_TRAINING, reason="only the gradient builder logs")
def test_what_others_write_while_a_gradient_is_built_is_kept(monkeypatch, capfd):
    builder = ort_internals._native.GradientGraphBuilder

    def interrupted(*args):
        os.write(2, b"epoch 1: 50%")
        return builder(*args)

    monkeypatch.setattr(ort_internals._native, "GradientGraphBuilder", interrupted)
    wrapped(nn.Linear(2, 2), strict=True)(torch.ones(2))
    assert capfd.readouterr().err == "epoch 1: 50%"


@pytest.mark.parametrize("fast", [False, True])
def test_timing_the_nodes_never_touches_the_generator(monkeypatch, fast):
    model = wrapped(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), strict=True, fast=fast)
    model(torch.ones(8, 8))
    before = torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", pytest.fail)  # turning it back would undo another thread's draws
    assert any(node.seconds for node in describe(model, timed=True).nodes)
    assert torch.equal(torch.get_rng_state(), before)
