"""Errors and interrupts are the user's own, and leave the wrapper as good as new."""

import logging
import os
import threading
import types
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import ortlab
from ortlab._capture.sources import source_line
from ortlab._capture.state import state_of
from ortlab._engine.call_log import EagerOp
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import Block, Tower, events, notes


def picky(self, h):
    torch._assert(len(h) != 2, "not two")
    if len(h) == 3:
        raise ValueError("not three")
    return h.sin()


@pytest.mark.parametrize("x", [torch.ones(4, WIDTH + 1), rows().double(), rows(2), rows(3), None], ids=range(5))
def test_a_mistake_raises_pytorchs_error_and_costs_nothing_later(x, capfd):
    twins = Twins(Sandwich(picky))
    with pytest.raises((RuntimeError, AssertionError, ValueError, TypeError)) as expected:
        twins.plain(x)
    with pytest.raises(expected.type) as actual:
        twins.wrapped(x)
    assert (actual.type, str(actual.value)) == (expected.type, str(expected.value))
    twins.step(rows())
    assert not events(twins.wrapped, EagerOp)
    assert capfd.readouterr() == ("", "")


def test_an_error_inside_no_grad_leaves_gradients_on():
    def filling(self, h, index):
        with torch.no_grad():
            picked = h[index]
        return h + picked

    wrapped = ortlab.wrap(Sandwich(filling))
    with pytest.raises(IndexError):
        wrapped(rows(), torch.tensor([99]))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("countdown", [0, 2])
def test_an_interrupt_during_tracing(countdown, monkeypatch):
    twins = Twins(Tower([Block(), Block()]))
    engine = state_of(twins.wrapped).engine
    compile_graph, remaining = engine.compile, iter(range(countdown, -99, -1))

    def interrupted(*args):
        if next(remaining) == 0:
            raise KeyboardInterrupt
        return compile_graph(*args)

    monkeypatch.setattr(engine, "compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        twins.wrapped(rows())
    assert not torch.compiler.is_compiling()
    twins.step(rows())
    assert not events(twins.wrapped, EagerOp)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def overridden(model, x):
    with BaseTorchFunctionMode():
        return model(x)


FOREIGN = {
    "torch.func": lambda model, x: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
    "forward-mode": dual,
    "dispatch mode": counted,
    "function mode": overridden,
    "another tracer": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x + 1),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("name", FOREIGN)
def test_other_tools_see_plain_pytorch(name):
    twins, x = Twins(Sandwich()), rows()
    twins.agree(lambda model: FOREIGN[name](model, x), in_ort=False)
    assert name in notes(twins.wrapped)
    twins.step(x)
    assert not notes(twins.wrapped)


@pytest.mark.filterwarnings("ignore:.*nested tensor")
def test_nested_and_sparse_inputs_after_a_dense_one():
    twins, x = Twins(Sandwich()), rows()
    twins.step(x)
    twins.agree(lambda model: model(torch.nested.nested_tensor([x, x[:2]])).unbind(), in_ort=False)
    assert "nested tensor" in notes(twins.wrapped)
    twins.step(x.to_sparse())


@pytest.mark.filterwarnings("ignore:.*nested tensor", "ignore:.*stayed in PyTorch")
@pytest.mark.parametrize("holder", [dict, types.SimpleNamespace])
def test_a_nested_tensor_within_an_argument(holder):
    class Unpacks(Sandwich):
        def forward(self, batch):
            return super().forward(batch["x"] if holder is dict else batch.x)

    twins, x = Twins(Unpacks()), rows()
    twins.step(holder(x=x))
    nested = holder(x=torch.nested.nested_tensor([x, x[:2]]))
    twins.agree(lambda model: model(nested).unbind(), in_ort=False)
    twins.step(holder(x=x))


def test_other_threads_are_heard_during_a_trace(caplog, monkeypatch):
    is_compiling = []

    def speak():
        logging.getLogger("bystander").warning("logged")
        warnings.warn("warned", stacklevel=1)
        is_compiling.append(torch.compiler.is_compiling())

    def compile_with_company(*args):
        thread = threading.Thread(target=speak)
        thread.start()
        thread.join()
        return compile_graph(*args)

    wrapped = ortlab.wrap(Sandwich())
    compile_graph = state_of(wrapped).engine.compile
    monkeypatch.setattr(state_of(wrapped).engine, "compile", compile_with_company)
    with pytest.warns(UserWarning, match="warned"):
        wrapped(rows())
    assert caplog.messages == ["logged"]
    assert is_compiling == [False]


def test_strict_refuses_a_call_that_would_be_plain():
    with pytest.raises(ortlab.StrictError, match="dispatch mode"):
        counted(ortlab.wrap(Sandwich(), strict=True), rows())


def test_a_default_device_and_substituted_weights_keep_ort():
    twins, x, weight = Twins(Sandwich()), rows(), torch.ones(3, WIDTH)
    with torch.device("cpu"):
        twins.step(x)
    twins.agree(lambda model: torch.func.functional_call(model, {"top.weight": weight}, x))


def test_new_tensors_are_on_the_default_device():
    class Making(torch.nn.Linear):
        def forward(self, x):
            made = torch.tensor([1, 2]), torch.as_tensor([1.0]), torch.arange(2), torch.ones(2), torch.as_tensor(x)
            return super().forward(x), *made, torch.tensor(1, device="cpu")

    twins, x = Twins(Making(WIDTH, WIDTH)), rows()
    for device in "meta", "cpu":
        with torch.device(device):
            assert [each.device for each in twins.wrapped(x)] == [each.device for each in twins.plain(x)]


def test_a_line_is_named_after_the_working_directory_has_been_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert source_line(str(tmp_path / "net.py"), 3) == "net.py:3"


def test_the_report_does_not_quote_dynamo():
    class Guarded(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x).relu()
            try:
                y = y * os.getpid()
            finally:
                y = y.tanh()
            return y

    model = ortlab.wrap(Guarded(8, 8))
    model(torch.randn(4, 8))
    assert {each.reason for each in ortlab.report(model).left_out} == {"tracing stops at Python that cannot be traced"}
