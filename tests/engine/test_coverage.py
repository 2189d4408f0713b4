"""Idioms of real models that must run wholly in ORT, and the reasons given for those that do not."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab

from .comparing import assert_same, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")


def batches(*shape, sizes=(3, 5, 4)):
    """The second size makes the batch symbolic, and the third runs in that graph."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(size, *shape, generator=generator, requires_grad=True),) for size in sizes]


def interleaved(x):
    y = torch.empty_like(x)
    y[..., 0::2], y[..., 1::2] = x[..., :2].sin(), x[..., :2].cos()
    return y


def assigned(x):
    y = x * 2
    y[:, 0], y[-1, 1:3], y[1:, -1, 2] = 0, x[0, 0], 1.5
    y[x > 1] = -1
    return y


def in_place(x):
    y = x + 1
    y += x
    y *= 0.5
    return F.dropout(y.masked_fill_(x < 0, 0.25).clamp_(max=1).pow_(2), 0.5, inplace=True).relu_()


def heads_viewed_after_attention(x):
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(x.shape) * 2


def fresh_statistics(x):
    mean, variance = torch.zeros(4), torch.ones(4)
    return F.batch_norm(x, mean, variance, training=True) * variance + mean


IDIOMS = {
    "fresh statistics": fresh_statistics,
    "interleaved": interleaved,
    "assigned": assigned,
    "in place": in_place,
    "heads viewed after attention": heads_viewed_after_attention,
    "empty cache": lambda x: torch.cat([torch.tensor([]), x], -2).tanh(),
    "scaled by the batch": lambda x: x * x.shape[0] ** -0.5 + x / x.shape[0],
    "statistics": lambda x: torch.div(*torch.var_mean(x.exp(), (0, 1))),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1], 0),
    "einsum of three": lambda x: torch.einsum("bij,bjk,bkl", x, x, x),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_runs_in_ort(name):
    assert_same(IDIOMS[name], *batches(4, 4), atol=1e-4)


def test_a_cnn_runs_in_ort_as_its_batch_and_images_change():
    torch.manual_seed(0)
    stem = nn.Conv2d(2, 4, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    body = nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4), nn.Hardswish(), nn.Upsample(scale_factor=2)
    head = nn.Dropout2d(0.25), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    calls = [(torch.randn(batch, 2, side, side),) for batch, side in ((3, 12), (5, 16), (6, 21))]
    assert_same(nn.Sequential(*stem, *body, *head), *calls, atol=1e-4)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.layer(x, src_key_padding_mask=torch.arange(x.shape[1]).expand(x.shape[:2]) > 3)


def test_a_transformer_runs_in_ort_as_its_batch_and_length_change():
    torch.manual_seed(0)
    assert_same(Encoder(), *[(torch.randn(batch, length, 8),) for batch, length in ((3, 5), (4, 6), (6, 7))], atol=1e-4)


def test_a_float_that_changes_becomes_an_input():
    (x,) = batches(4)[0]
    calls = [(x, 1 / step) for step in range(2, 10)]
    model = assert_same(lambda x, rate: (x / rate).tanh() * (1 - rate) + rate, *calls, atol=1e-5)
    assert len(ortlab.transitions(model)) < 5


def test_a_number_from_pythons_generator_becomes_an_input():
    model, x = wrapped(lambda x: x * random.uniform(1, 2), strict=True), torch.ones(2)
    for seed in range(3):
        random.seed(seed)
        torch.testing.assert_close(model(x), x * random.Random(seed).uniform(1, 2))


def overwrite_input(x):
    x.detach().mul_(2)
    return x.sin()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.topk(2).values * 2, "ties"),
        (lambda x: x + torch.rand_like(x), "generator"),
        (lambda x: x * torch.empty_like(x).bernoulli_(0.5), "generator"),
        (lambda x: x.double().sin(), "float64"),
        (lambda x: torch.linalg.inv(x.T @ x + torch.eye(4)), "decompositions"),
        (lambda x: overwrite_input(x * 1), "in place"),
    ],
)
def test_what_stays_in_pytorch_says_why(function, reason):
    model = assert_same(function, batches(4)[0], in_ort=False, atol=1e-5)
    assert any(reason in entry.reason for entry in ortlab.report(model).left_out)


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("inference", [False, True])
def test_a_loss_for_each_row_as_the_batch_changes(loss, inference):
    calls = [(torch.randn(n, 3, requires_grad=not inference), torch.randint(3, (n,))) for n in (2, 4, 5)]
    with torch.inference_mode(inference):
        assert_same(lambda x, labels: loss(x, labels, reduction="none"), *calls)


@pytest.mark.parametrize("width", [40, 131])
def test_a_large_lookup_with_repeated_and_negative_indices(width):
    table = torch.randn(2, 7, width, requires_grad=True)
    calls = [(table, torch.randint(-7, 7, (count, 3))) for count in (30, 41, 50)]
    assert_same(lambda x, at: x[:, at], *calls, atol=1e-5)
