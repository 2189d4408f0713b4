"""Our count of the operators that PyTorch runs equals that of its own counter."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ortlab._engine.op_log import Meter, OpLog


def step(function, *inputs):
    function(*(each.requires_grad_() for each in inputs)).sum().backward()


def counted_by_ortlab(function, *inputs):
    log = OpLog()
    Meter(log).run(step, function, *inputs)
    return log.flops


def counted_by_pytorch(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        step(function, *inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 4, 5), (6, 5), (6,)]),
        (torch.matmul, [(2, 3, 4), (2, 4, 5)]),
        (torch.baddbmm, [(2, 3, 5), (2, 3, 4), (2, 4, 5)]),
        (lambda x, weight: F.conv2d(x, weight, stride=2), [(2, 4, 9, 9), (6, 4, 3, 3)]),
        (lambda x, weight: F.conv_transpose1d(x, weight, stride=2), [(2, 4, 9), (4, 6, 3)]),
        (nn.Conv3d(2, 3, 2).requires_grad_(False), [(1, 2, 4, 4, 4)]),
    ],
)
def test_products_and_convolutions(function, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    assert counted_by_ortlab(function, *inputs) == counted_by_pytorch(function, *inputs) > 0


def test_fused_attention_counts_one_more_product_than_written_out():
    inputs = [torch.randn(2, 3, length, 8) for length in (5, 7, 7)]
    fused = counted_by_ortlab(F.scaled_dot_product_attention, *inputs)
    with sdpa_kernel(SDPBackend.MATH):
        assert 6 * fused == 7 * counted_by_pytorch(F.scaled_dot_product_attention, *inputs)
