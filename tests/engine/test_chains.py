"""The CPU provider's fused steps of norms, which only large inputs reach."""

import pytest
import torch
from torch import nn

from ortlab._engine.providers.cpu import CpuProvider
from ortlab._engine.providers.cpu.convolutions import block_size

from .comparing import assert_same, leaf


@pytest.mark.parametrize(
    ("norm", "shape", "has_channels"),
    [
        (nn.BatchNorm2d(8), (8, 72, 72), True),
        (nn.BatchNorm1d(64).eval(), (64, 512), True),
        (nn.GroupNorm(2, 8), (8, 64, 64), True),
        (nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 8)), (128, 256), False),
        (nn.RMSNorm(256), (128, 256), False),
    ],
)
def test_norms_at_fixed_and_changing_sizes(norm, shape, has_channels, monkeypatch):
    operators, open_session = set(), CpuProvider.open

    def noting(self, graph, *args, **kwargs):
        operators.update(node.op for node in graph.nodes)
        return open_session(self, graph, *args, **kwargs)

    monkeypatch.setattr(CpuProvider, "open", noting)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    for weight in norm.parameters():
        nn.init.uniform_(weight, 0.5, 1)
    assert_same(norm, *[(leaf(torch.randn(batch, *shape) + 1),) for batch in (2, 3)], atol=2e-3, provider="cpu")
    assert ("BatchNormalization" in operators) == has_channels
    assert "FusedMatMul" in operators or not (norm.training and block_size())
