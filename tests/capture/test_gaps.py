"""Tensor work outside every traced graph is reported, on every step."""

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture.state import state_of
from ortlab._engine.call_log import EagerOp
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import Block, Double, Tower, events, modules_in_ort

pytestmark = pytest.mark.filterwarnings("ignore::ortlab.OrtlabWarning")
CASES = {
    "item": (lambda self, h: h * (h.max().item() > 0), "a tensor's value that is read into Python"),
    "index": (lambda self, h: h[h[:, 0] < 99], "a shape that depends on a tensor's values"),
    "gru": (lambda self, h: self.gru(h)[0], "recurrent layers"),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_has_its_line_and_reason(name):
    filling, reason = CASES[name]
    wrapped = ortlab.wrap(Sandwich(filling, gru=nn.GRU(WIDTH, WIDTH)))
    for _ in range(3):
        wrapped(rows())
        [event] = events(wrapped, EagerOp)
        assert (event.name, event.source) == (name, f"tests/capture/test_gaps.py:{filling.__code__.co_firstlineno}")
        assert reason in event.reason and event.ports[0] is not None
    with pytest.raises(ortlab.StrictError, match=f"{name} in .*{reason}"):
        ortlab.wrap(wrapped, strict=True)(rows())


class Guarded(Block):
    def forward(self, x):
        try:
            return Double.apply(x) @ self.linear.weight
        finally:
            self.has_run = True


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_frame_that_cannot_be_traced(context):
    wrapped = ortlab.wrap(Sandwich(lambda self, h: self.inner(h), inner=Guarded()))
    with context():
        wrapped(rows())
    [event] = events(wrapped, EagerOp)
    assert (event.name, event.module, event.log.flops) == ("mm", "inner", 2 * 4 * WIDTH * WIDTH)
    assert event.log.differentiable == (context is torch.enable_grad)
    assert "Guarded.forward" in event.reason and "custom autograd Function" in event.reason


def test_strict_allows_views_and_metadata():
    def filling(self, h):
        for _ in range(2):
            h = Double.apply(h.view(h.shape[0], -1)[:, :])
        return h

    Twins(Sandwich(filling), strict=True).step(rows())


def test_a_whole_trace_is_not_watched_until_a_gap_opens():
    wrapped = ortlab.wrap(Sandwich(lambda self, h, read=False: h * int(h.max() > 0) if read else h))
    wrapped(rows())
    assert not state_of(wrapped).tracer.gaps.need_watching
    wrapped(rows(), read=True)
    assert [event.name for event in events(wrapped, EagerOp)] == ["item"]


def test_paths_follow_replaced_and_shared_layers():
    wrapped = ortlab.wrap(Tower([Block(), Block()]))
    wrapped(rows())
    wrapped.blocks[1] = Block()
    wrapped.blocks[1].norm = wrapped.blocks[0].norm
    wrapped(rows())
    assert modules_in_ort(wrapped) == {"", "blocks.0.norm", "blocks.0.linear", "blocks.1.linear", "head"}


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def loss(self, x):
        return (self.decoder(self.encoder(x)) - x).square().mean()


def test_the_modules_that_a_method_calls_make_one_step():
    twins, x = Twins(Autoencoder()), rows()
    twins.agree(lambda model: model.loss(x).backward())
    assert modules_in_ort(twins.wrapped) == {"encoder", "decoder"}
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        twins.wrapped.loss(x.T)
    twins.agree(lambda model: model.encoder(x), in_ort=False)
