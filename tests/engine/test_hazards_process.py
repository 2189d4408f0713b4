"""What could kill or litter a kernel. The deadly cases share one child process."""

import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from ortlab._base import ort_internals
from ortlab._engine.run import variant
from tests.support import count_ort_runs

from . import survival
from .comparing import step, wrapped


def small_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 2))


def test_the_process_survives_in_silence():
    command = [sys.executable, "-W", "ignore", "-m", survival.__name__]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert (child.returncode, child.stderr) == (0, "")
    assert child.stdout.split() == survival.CASES


@pytest.mark.parametrize(
    ("owner", "name", "calls_before"),
    [
        (variant, "Joint", 0),
        (ort_internals, "open_session", 1),
        *((ort_internals, "run_session", calls) for calls in (0, 1, 3)),
    ],
    ids=["gradient graph", "session", "checked forward", "checked backward", "backward"],
)
def test_an_interrupt_leaves_the_wrapper_usable(monkeypatch, owner, name, calls_before):
    model, x, original, calls = wrapped(small_network().eval()), torch.randn(3, 4), getattr(owner, name), []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == calls_before + 1:
            signal.raise_signal(signal.SIGINT)
        return original(*args)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(owner, name, interrupted)
    try:
        with pytest.raises(KeyboardInterrupt):
            step(model, [x])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert torch.is_grad_enabled()
    with count_ort_runs() as runs:
        torch.testing.assert_close(step(model, [x]), step(small_network().eval(), [x]))
    assert runs


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x.clone(), x.clone(), x * 1),
        lambda x, y: (z := x.exp(), z.clone(), x.exp()),
        lambda x, y: (x.reshape(4, 1).clone(), torch.cat([x]), x.sum(0, keepdim=True), x[:1].mean(0, keepdim=True)),
        lambda x, y: (torch.ones(4), torch.tensor([1.0, 2.0]), torch.ones(())),
    ],
    ids=["copies of an input", "copies of a result", "operators that change nothing", "constants"],
)
@pytest.mark.parametrize("training", [True, False])
def test_every_result_owns_its_memory(function, training):
    model, x = wrapped(function, strict=True), torch.randn(4, requires_grad=training)
    before = x.detach().clone()
    for _ in range(2):
        for result, expected in zip(model(x, x), function(before, before), strict=True):
            torch.testing.assert_close(result, expected)
            result.detach().add_(1)
    assert torch.equal(x, before)


def test_gradients_own_their_memory():
    model, seed = wrapped(lambda x, y: x + y.clone(), strict=True), torch.ones(4)
    x, y = torch.zeros(4, requires_grad=True), torch.zeros(4, requires_grad=True)
    for _ in range(3):
        model(x, y).backward(seed)
    assert [each.tolist() for each in (x.grad, y.grad, seed)] == [[3] * 4, [3] * 4, [1] * 4]


@pytest.mark.parametrize("function", [lambda x: x.softmax(0).clone(), torch.log1p, lambda x: x.tanh() * 1])
def test_a_result_may_be_overwritten_where_pytorch_allows_it(function):
    gradients = []
    for model in function, wrapped(function, strict=True):
        x = torch.arange(4.0, requires_grad=True)
        model(x).mul_(torch.arange(4.0)).sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_an_input_that_was_cloned_may_be_overwritten():
    model = wrapped(lambda x, queue: x @ queue.clone().detach(), strict=True)
    x, queue = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    result = model(x, queue)
    queue.zero_()
    result.sum().backward()
    assert x.grad.tolist() == [[2, 2], [2, 2]]


def test_the_negative_bit_is_resolved():
    x = torch.tensor([1 + 2j]).conj().imag
    assert x.is_neg()
    assert wrapped(lambda x: x * 2, strict=True)(x).item() == -4


def test_threads_can_share_a_wrapper():
    model, inputs = wrapped(small_network().eval(), strict=True), torch.randn(40, 3, 4)

    def gradient(x):
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)

    expected = [gradient(x) for x in inputs]
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(gradient, inputs)), expected, rtol=0, atol=0)


def test_a_deleted_model_leaves_no_thread_and_its_result_lives_on():
    layer, x, threads = nn.Linear(256, 256).requires_grad_(False), torch.ones(256, 256), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        expected, model = layer(x), wrapped(layer, strict=True)
        result = model(x)
        running = psutil.Process().num_threads() - threading.active_count()
        del model
        gc.collect()
        assert psutil.Process().num_threads() - threading.active_count() <= running - 3
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(result, expected)


def test_the_pool_is_released_while_sessions_with_constants_live():
    script = """
import psutil, torch, ortlab
model = ortlab.wrap(torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1)))
model(torch.ones(8192, 64)).sum().backward()
model.zero_grad()
before = psutil.Process().memory_info().rss
ortlab.set_recompute(model, "off")
assert before - psutil.Process().memory_info().rss > 8192 * 1024 * 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
