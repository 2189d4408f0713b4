"""Recompute in blocks that custom Functions cut into pieces, as quantized layers do."""

import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.inspection import describe
from tests.estimate.models import Twins

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, packed):
        ctx.packed = packed
        return x @ (packed.to(x.dtype) / 999)

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ (ctx.packed.to(gradient.dtype) / 999).T, None


class Block(nn.Module):
    def __init__(self, is_packed):
        super().__init__()
        weight = torch.randint(99, (16, 16), dtype=torch.uint8)
        self.weight = nn.Parameter(weight, requires_grad=False) if is_packed else weight
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        x = self.norm(x)
        return (Unpack.apply(x, self.weight) + Unpack.apply(x, self.weight) + x).sin()


@pytest.mark.parametrize(("dtype", "is_packed"), [(torch.float32, True), (torch.float64, False)])
def test_layers_keeps_no_more_than_off_and_the_report_names_the_cause(dtype, is_packed):
    model = nn.Sequential(Block(is_packed), Block(is_packed)).to(dtype)
    x = torch.randn(32, 16, dtype=dtype)
    twins = Twins(model, recompute="layers")
    stashes = [describe(twins.step(lambda model: model(x).sum()).wrapped).stashed_bytes for _ in range(2)]
    report = ortlab.report(twins.wrapped)
    assert "cut the blocks into pieces" in " ".join(str(report).split())
    assert (report.operators_share > 0) == is_packed
    ortlab.set_recompute(twins.wrapped, "off")
    off = describe(twins.step(lambda model: model(x).sum()).wrapped)
    assert max(stashes if is_packed else stashes[1:]) <= off.stashed_bytes and not off.notes
