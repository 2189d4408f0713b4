"""What is recorded of a PythonOp, and what it keeps alive."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._engine.call_log import PythonOpCall
from tests.parity.harness import WIDTH, Sandwich, Twins, rows
from tests.support import count_ort_runs

from .helpers import Block, Double, Tower, events, modules_in_ort, reasons


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, label, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return None, grad @ weight.T, x.T @ grad


def test_the_record_of_a_call():
    wrapped = ortlab.wrap(Sandwich(lambda self, h: Project.apply("a", h, self.bottom.weight)), strict=True)
    for _ in range(2):
        wrapped(rows())
        [call] = events(wrapped, PythonOpCall)
        assert (call.name, call.module, call.log.differentiable) == ("Project", "", True)
        assert list(map(str, call.info.arguments)) == ["'a'", "float32[4, 6]", "float32[6, 6]"]
        assert (len(call.info.saved), call.log.saved[0][1], call.log.flops) == (2, 4 * WIDTH * 4, 2 * 4 * WIDTH * WIDTH)
        assert call.source.startswith("tests/capture/test_python_ops.py:") and call.ports[0] is not None


def passthrough(function):
    return lambda *args: function(*args)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class OtherSquare(Square):
    pass


class Decorated(Double):
    forward = staticmethod(passthrough(Double.forward))


def test_names_of_subclasses_aliases_and_decorated_functions():
    def filling(self, h):
        return passthrough(Square.apply)(Decorated.apply(alias(h)))

    alias = OtherSquare.apply
    twins = Twins(Sandwich(filling), strict=True)
    twins.step(rows())
    recorded = [(call.name, len(call.info.saved)) for call in events(twins.wrapped, PythonOpCall)]
    assert recorded == [("OtherSquare", 1), ("Decorated", 0), ("Square", 1)]
    with torch.no_grad():
        twins.wrapped(rows())
    assert not any(call.log.differentiable or call.log.saved for call in events(twins.wrapped, PythonOpCall))


@pytest.mark.parametrize("gradients", [True, False])
def test_its_python_runs_once_a_call_in_every_block(gradients):
    calls = []

    class Counted(Double):
        @staticmethod
        def forward(ctx, x):
            calls.append(type(x))
            return 2 * x

    wrapped = ortlab.wrap(Tower([Block(Counted) for _ in range(3)]).train(gradients))
    for count in 1, 2:
        with torch.set_grad_enabled(gradients):
            wrapped(rows())
        assert calls == [torch.Tensor] * 3 * count
    assert [call.module for call in events(wrapped, PythonOpCall)] == ["blocks.0", "blocks.1", "blocks.2"]
    layers = {f"blocks.{index}.{name}" for index in range(3) for name in ("norm", "linear")}
    assert modules_in_ort(wrapped) == layers | {"", "head"}


def test_unsaved_inputs_are_freed_by_the_end_of_forward():
    storages = []

    class Watched(Double):
        @staticmethod
        def forward(ctx, x):
            storages.append(weakref.ref(x.untyped_storage()))
            return 2 * x

    wrapped = ortlab.wrap(Tower([Block(Watched) for _ in range(32)]))
    wrapped(rows()).sum().backward()
    storages.clear()
    gc.disable()
    try:
        output = wrapped(rows())
        assert [storage() for storage in storages] == [None] * 32
    finally:
        gc.enable()
    output.sum().backward()


@pytest.mark.parametrize("backward", [True, False])
def test_the_context_goes_with_the_output(backward):
    payloads = []

    class Holding(Double):
        @staticmethod
        def forward(ctx, x):
            ctx.payload = torch.zeros(8)
            payloads.append(weakref.ref(ctx.payload))
            return 2 * x

    wrapped = ortlab.wrap(Tower([Block(Holding)]))
    for _ in range(3):
        output = wrapped(rows())
        assert payloads[-1]() is not None
        if backward:
            output.sum().backward()
        del output
        assert payloads[-1]() is None


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_run_in_ort_both_times(reentrant):
    def runs_in_backward(filling):
        wrapped = ortlab.wrap(Sandwich(filling, inner=nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())))
        wrapped(rows()).sum().backward()
        loss = wrapped(rows()).sum()
        assert "inner.0" in modules_in_ort(wrapped)
        with count_ort_runs() as runs:
            loss.backward()
        return len(runs)

    plain = runs_in_backward(lambda self, h: Double.apply(self.inner(Double.apply(h))))
    assert runs_in_backward(lambda self, h: checkpoint(self.inner, h, use_reentrant=reentrant)) == plain + 1


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(3))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            chosen = (choice == index).nonzero()[:, 0]
            output = output.index_add(0, chosen, self.run_expert(expert, Double.apply(x[chosen])))
        return output * gate[:, None]

    def run_expert(self, expert, tokens):
        return expert(tokens)


def test_experts_whose_shapes_change_at_every_step():
    twins = Twins(Mixture())
    for step in range(14):
        twins.step(rows(60))
        if step == 3:
            settled = reasons(twins.wrapped)
    assert reasons(twins.wrapped) == settled
    assert {"router", "experts.0.0", "experts.1.0", "experts.2.0"} <= modules_in_ort(twins.wrapped)
