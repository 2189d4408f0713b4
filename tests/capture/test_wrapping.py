"""What `wrap` accepts, and what it leaves alone."""

import gc
import logging
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.torch_internals import frames
from ortlab._capture import transitions, turns
from ortlab._capture.state import state_of
from tests.parity.harness import Sandwich, Twins, assert_close, rows
from tests.support import count_ort_runs

from .helpers import Block, Tower, reasons


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.relu, "expected a torch.nn.Module, got builtin_function"),
        (lambda: nn.Linear, "make an instance"),
        (lambda: torch.jit.ScriptModule(), "TorchScript"),
    ],
)
def test_what_is_no_plain_module_is_refused(make, message):
    with pytest.raises(TypeError, match=message):
        ortlab.wrap(make())


def test_a_plain_model_has_no_transitions():
    with pytest.raises(TypeError, match=r"call ortlab\.wrap"):
        ortlab.transitions(Sandwich())


def test_wrapping_again_changes_the_options():
    wrapped = ortlab.wrap(Sandwich())
    assert ortlab.wrap(wrapped, strict=True) is wrapped
    with pytest.raises(ValueError, match="gradients"):
        ortlab.wrap(wrapped, gradients="nobody's")
    assert state_of(wrapped).engine.options.strict


def test_subclass_registries_do_not_hear_of_wrappers():
    registered = []

    class Registering(Sandwich):
        def __init_subclass__(cls):
            registered.append(cls)

    ortlab.wrap(Registering())
    assert not registered


def test_last_inputs_hold_no_autograd_graph():
    wrapped, x = ortlab.wrap(Sandwich(lambda self, h, more: h + more[0])), rows().requires_grad_()
    wrapped(x.sin(), more=[x.cos()])
    args, kwargs = state_of(wrapped).last_inputs
    assert all(tensor.is_leaf and tensor.requires_grad for tensor in (args[0], kwargs["more"][0]))
    assert_close(args[0], x.sin())


def test_progress_is_told_of_slow_calls_only(monkeypatch):
    messages, wrapped = [], ortlab.wrap(Sandwich())
    monkeypatch.setattr(transitions, "progress_observers", [messages.append])
    wrapped(rows())
    assert (messages[0], messages[-1]) == ("Tracing Sandwich", None)
    messages.clear()
    wrapped(rows())
    assert not messages


@pytest.mark.parametrize("make", [Sandwich, lambda: Tower([Block(), Block()])])
def test_deleting_a_wrapper_frees_everything(make):
    wrapped = ortlab.wrap(make())
    wrapped(rows()).sum().backward()
    state = state_of(wrapped)
    references = [weakref.ref(each) for each in (state.engine, state.model, next(wrapped.parameters()))]
    del wrapped, state
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_fifty_wrappers_of_one_class_each_start_afresh():
    wrappers = [ortlab.wrap(nn.Linear(6, 2)) for _ in range(50)]
    for count, wrapped in enumerate(wrappers, 2):
        with count_ort_runs() as runs:
            wrapped(rows(count))
        assert runs and reasons(wrapped) == ["first call"]


def test_a_wrapper_inside_a_wrapped_model():
    twins = Twins(Tower([Block(), Block()]))
    twins.model.blocks[0] = ortlab.wrap(twins.model.blocks[0])
    twins.model.head = ortlab.wrap(twins.model.head)
    twins.step(rows())


@pytest.mark.parametrize("make", [Sandwich, lambda: Tower([Block(), Block()])])
def test_threads_share_a_wrapper(make):
    twins, barrier = Twins(make()), threading.Barrier(3)

    def gradients(model, x):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    def work(x):
        barrier.wait()
        return [gradients(twins.wrapped, x) for _ in range(5)]

    batches = [rows(3), rows(3), rows(5)]
    with count_ort_runs() as runs, ThreadPoolExecutor(3) as pool:
        for x, results in zip(batches, pool.map(work, batches), strict=True):
            assert_close(results, [gradients(twins.plain, x)] * 5)
    assert runs and logging.root.manager.disable == logging.NOTSET
    assert frames.get_cache() == -1


def test_threads_take_turns_with_their_own_wrappers():
    models, barrier, x = [Tower([Block(), Block()]) for _ in range(3)], threading.Barrier(3), rows()

    def work(model):
        wrapped = ortlab.wrap(model, strict=True)
        barrier.wait()
        return [wrapped(x) for _ in range(20)], len(ortlab.transitions(wrapped))

    with ThreadPoolExecutor(3) as pool:
        for model, (outputs, count) in zip(models, pool.map(work, models), strict=True):
            assert_close(outputs, [model(x)] * 20)
            assert count == 1
    assert frames.get_cache() == -1


def test_a_model_that_waits_for_a_wrapper_on_another_thread(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 0.01)
    inner = ortlab.wrap(nn.Tanh())

    @torch.compiler.disable
    def elsewhere(self, hidden):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner, hidden).result()

    Twins(Sandwich(elsewhere)).step(rows())
    assert "another thread" in str(ortlab.report(inner))


SESSION = """
import random, torch, ortlab
from tests.capture.helpers import Block, Tower

def settings():
    dynamo = torch._dynamo.config.get_config_copy()
    return dynamo, torch.distributions.Distribution._validate_args, torch.manual_seed, torch.nn.Module.__init__

def graphs_of_the_users_compile(model):
    graphs = []
    torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)(x)
    return [[node.target for node in graph.graph.nodes if node.op != "placeholder"] for graph in graphs]

import torch._dynamo
model, x = Tower([Block(), Block()]), torch.randn(4, 6)
before, generators = settings(), (torch.get_rng_state().tolist(), random.getstate())
wrapped = ortlab.wrap(model)
for size in 4, 3, 2:
    wrapped(x[:size]).sum().backward()
assert settings() == before
assert (torch.get_rng_state().tolist(), random.getstate()) == generators

import warnings
warnings.filterwarnings("ignore", module="torch")
[graph] = graphs_of_the_users_compile(model)  # one graph: neither our graph breaks nor our giving up apply to it
assert graph.count(torch.nn.functional.linear) == 3
torch.compile(torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.LSTM(6, 6)), backend="eager")(x)

from tests.support import count_ort_runs
with count_ort_runs() as runs:
    ortlab.wrap(torch.nn.Linear(6, 2))(x)
assert runs
torch.compiler.reset()
with count_ort_runs() as runs:
    torch.testing.assert_close(wrapped(x), model(x))
assert runs
torch.testing.assert_close(torch.compile(wrapped, backend="eager")(x), model(x))
try:
    ortlab.wrap(torch.compile(model))
except TypeError as error:
    print(error)
"""


def test_a_fresh_process_is_silent_and_keeps_its_settings_and_its_torch_compile():
    result = subprocess.run([sys.executable, "-c", SESSION], capture_output=True, text=True, check=False)
    assert result.stderr == ""
    assert result.stdout == "this model comes from torch.compile; wrap the module that it was made from\n"
