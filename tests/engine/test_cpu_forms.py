"""The forms in which the CPU provider runs norms and convolutions, some of which only large inputs reach."""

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


@pytest.mark.parametrize(
    ("layer", "plane"),
    [
        (nn.Conv2d(8, 16, 3, 2, 1), (9, 10)),
        (nn.Conv2d(8, 16, (1, 3), (2, 3), (0, 2), (1, 2)), (9, 10)),
        (nn.Conv2d(8, 16, 7, 2, 3), (9, 10)),
        (nn.Conv2d(8, 16, 3, 2, groups=2), (9, 10)),
        (nn.Conv2d(8, 16, 1, 1, 2), (9, 10)),
        (nn.Conv2d(8, 16, 1, (2, 3)), (9, 10)),
        (nn.Conv1d(8, 16, 3, 2, 1), (11,)),
        (nn.Conv3d(8, 4, 2, 2), (4, 5, 6)),
        (nn.ConvTranspose2d(8, 4, 4, 2, 1), (5, 6)),
        (nn.ConvTranspose1d(8, 4, 2, 3, 1, 2), (5,)),
    ],
)
def test_strided_convolutions_at_fixed_and_changing_sizes(layer, plane):
    calls = [(leaf(torch.randn(2, 8, *(size + more for size in plane))),) for more in range(4)]
    assert_same(layer, *calls, atol=1e-4, provider="cpu")


def test_wide_pointwise_convolution_and_a_batch_of_one(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert_same(nn.Conv2d(256, 512, 1), (leaf(torch.randn(1, 256, 4, 4)),), atol=1e-4, provider="cpu")
    assert_same(nn.RMSNorm(64), *[(leaf(torch.randn(1, rows, 64)),) for rows in (9, 70)], atol=1e-4, provider="cpu")
