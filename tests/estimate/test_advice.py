"""What an estimate advises can be pasted, and fits."""

import copy
import gc
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from scipy import optimize

import ortlab
from tests.real import models as hub

from .models import Transformer, allocated_peak, tokens


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's peak from /proc")
def test_the_largest_batch_of_each_row_fits_in_the_process_that_asked():
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_MMAP_THRESHOLD_"}
    command = [sys.executable, "-m", "tests.estimate.advised", "900MB"]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, check=True, stdout=subprocess.PIPE).stdout
    peaks = json.loads(output)
    assert list(peaks) == ["pytorch", "checkpoint", "off", "cheap", "50%", "layers"]
    assert all(0.75 * 900e6 < each < 900e6 for each in peaks.values()), peaks


def test_the_arena_is_released_at_a_wrappers_first_call_and_after_its_check(monkeypatch):
    gc.collect()  # a wrapper that goes releases it too
    wrapped, counts = ortlab.wrap(torch.nn.Linear(4, 4)), []
    monkeypatch.setattr("ortlab._engine.providers.release_memory", release := mock.Mock())
    for _ in range(4):
        wrapped(torch.ones(2, 4)).sum().backward()
        counts.append(release.call_count)
    assert counts == [1, 2, 2, 2]


def test_a_model_whose_own_checkpointing_is_on():
    model, batch = hub.llama()
    model = model.double().train()
    model.config.use_cache = False
    batch = {name: torch.cat([each] * 16) for name, each in batch.items()}
    before = ortlab.estimate(model, kwargs=batch)
    with warnings.catch_warnings(action="error", category=FutureWarning):
        exec(before.rows[1].code, {"model": model})
        estimate = ortlab.estimate(model, kwargs=batch)
        plain = copy.deepcopy(model)
        exec(estimate.rows[0].code, {"model": plain})
    assert "own checkpointing is on" in str(estimate) and "own checkpointing" not in str(before)
    assert estimate.peak("pytorch") == pytest.approx(allocated_peak(plain, **batch), rel=0.05)
    assert estimate.peak("checkpoint") == pytest.approx(allocated_peak(model, **batch), rel=0.1)


def test_the_solvers_debug_line_is_not_shown(monkeypatch, capfd):
    solve = optimize.milp

    def talking(*args, **kwargs):
        os.write(1, b"HighsMipSolverData::transformNewIntegerFeasibleSolution tmpSolver.run();\nanother thread\n")
        return solve(*args, **kwargs)

    monkeypatch.setattr(optimize, "milp", talking)
    ortlab.estimate(Transformer(1), tokens(2, 8))
    assert set(capfd.readouterr().out.splitlines()) == {"another thread"}
