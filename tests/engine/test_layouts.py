"""Results have the strides that PyTorch's kernels give. They decide whether `view` works, and where dropout lands.

ORTLAB_LAYOUTS=SEED   the long hunt: every operator, with more samples, also large and at symbolic sizes
"""

import contextlib
import os
import random

import pytest
import torch
import torch.nn.functional as F

from ortlab._engine.partition.nodes import order_of
from ortlab._ir.fragment import leaves
from tests.support import count_ort_runs

from .comparing import assert_same
from .opinfo import catalogue, forms
from .opinfo.harness import Compiled, GraphBreak, Sample, check, in_pytorch
from .opinfo.names import IN_ORT

LONG, GRADIENTS = os.environ.get("ORTLAB_LAYOUTS"), os.environ.get("ORTLAB_GRADIENTS")
SEED, SAMPLES = (int(LONG), 3) if LONG else (0, 1)
QUICK = """
    F.avg_pool2d F.batch_norm F.binary_cross_entropy F.conv2d F.dropout F.group_norm F.instance_norm
    F.interpolate:nearest F.layer_norm F.pad:reflect F.pad:replicate F.pixel_shuffle cat flip logical_and where
""".split()  # noqa: SIM905
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def laid_out(tensor, order):
    axes = order(list(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute([axes.index(axis) for axis in range(len(axes))])


def channels_last(axes):
    return [*axes[:1], *axes[2:], *axes[1:2]]


def layouts_of(sample, draws):
    yield sample.map(lambda each: laid_out(each, channels_last))
    yield sample.map(lambda each: laid_out(each, lambda axes: draws.sample(axes, len(axes))))
    if LONG:
        first, *others = sample.tensors
        yield sample.holding([laid_out(first.detach(), channels_last).requires_grad_(first.requires_grad), *others])
        yield sample.map(lambda each: laid_out(each, lambda axes: axes[::-1]))


def _orders(results):
    return [order_of(each) for each in leaves(results, torch.Tensor)]


def _compare(sample, symbolic=False):
    """Returns whether ORT took part."""
    with contextlib.suppress(GraphBreak):
        compiled = Compiled(sample, GRADIENTS, symbolic)
        if compiled.targets and in_pytorch(sample):
            check(compiled, sample)
            given = _orders(sample.tensors)
            assert _orders(compiled(*sample.tensors)) == _orders(sample.call(*sample.tensors)), f"{given}: {sample}"
            return True
    return False


def _has_a_layout(sample):
    return any(sum(size > 1 for size in each.shape) > 1 for each in sample.tensors)


def _samples(name, draws):
    """Those of the most axes, which have the most layouts."""
    samples = [
        each for each in catalogue.samples_of(name) or catalogue.samples_of(name, torch.bool) if _has_a_layout(each)
    ]
    draws.shuffle(samples)
    return sorted(samples, key=lambda sample: -sum(size > 1 for size in sample.tensors[0].shape))


@pytest.mark.parametrize("name", IN_ORT if LONG else QUICK)
def test_an_operator(name):
    draws, reached = random.Random(SEED), 0
    for sample in _samples(name, draws)[: 12 * SAMPLES]:
        runs = [_compare(each) for each in layouts_of(sample, draws)]
        if LONG and any(runs):
            runs += [_compare(each, symbolic=True) for each in layouts_of(forms.enlarged(sample) or sample, draws)]
        reached += any(runs)
        if reached == SAMPLES:
            break
    assert reached or name not in QUICK


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "function",
    [lambda x: F.batch_norm(x, None, None, training=True), lambda x: F.interpolate(x, scale_factor=2)],
    ids=["batch norm", "nearest"],
)
def test_a_transposed_sequence(function, symbolic):
    assert _compare(Sample(function, (torch.randn(2, 4, 6).transpose(1, 2).requires_grad_(),), {}), symbolic)


@pytest.mark.parametrize(
    "finish", [lambda y: y.view(2, -1), lambda y: F.dropout(y.relu(), 0.5)], ids=["view", "dropout"]
)
def test_what_follows_a_batch_norm_sees_its_real_strides(finish):
    sequences = [(torch.randn(2, length, 6, requires_grad=True),) for length in (4, 5, 7)]
    assert_same(lambda x: finish(F.batch_norm(x.transpose(1, 2), None, None, training=True)), *sequences, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.roll(1, 2),
        lambda x: x.roll((1, 2), (2, 3)),
        lambda x: F.channel_shuffle(x, 2),
        lambda x: F.logsigmoid(x),
        lambda x: F.rrelu(x, training=True),
        lambda x: torch.normal(x.detach(), 1.0) + x,
        lambda x: x.detach() // 0.3 + x,
        lambda x: x.detach().div(0.3, rounding_mode="floor") + x,
        lambda x: x.copysign(-x),
        lambda x: F.max_pool1d(x.flatten(2), 2),
        lambda x: F.max_pool1d(x.detach().flatten(2), 2) + x.mean(),
    ],
)
def test_dropout_lands_where_the_real_kernel_puts_its_result(function):
    x = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    with count_ort_runs() as runs:
        assert_same(lambda x: F.dropout(function(x)), (x,), in_ort=False)
    assert runs
