"""Inputs on which an exporter, ORT's gradient builder or its kernels give a wrong number or fail."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor

import ortlab

from .comparing import assert_same, leaf, wrapped

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch", "ignore:.*degrees of freedom")
attention = F.scaled_dot_product_attention
NAN, INF = math.nan, math.inf


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)


def partly_without_gradients(x):
    with torch.no_grad():
        y = x * 3
    return x * y


def written_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


HEADS, PAIR, FIRST = noise(1, 2, 3, 4), leaf([1, 2]), tensor([0, 0])
IN_ORT = {
    "detach": (lambda x: x + (x * 2).detach(), leaf([2])),
    "no_grad block": (partly_without_gradients, leaf([2])),
    "tiny constant": (lambda x: (x + 1e-8).log(), leaf([0])),
    "factor near one": (lambda x: (x * 1.000005 - x) * 1e6, tensor([1.0])),
    "attention dropout": (lambda q: attention(q, q, q, dropout_p=0.5), HEADS),
    "row masked by False": (lambda q, mask: attention(q, q, q, mask), HEADS, torch.ones(3, 3).tril(-1).bool()),
    "row masked by -inf": (lambda q, mask: attention(q, q, q, mask), HEADS, torch.ones(3, 3).tril(-1).log()),
    "NaN query": (
        lambda q, k: attention(q, k, k, k[..., :1] < 9),
        torch.full((1, 1, 1, 4), NAN),
        torch.ones(1, 1, 1, 4),
    ),
    "grouped queries": (lambda q, k: attention(q, k, k, enable_gqa=True), noise(1, 4, 3, 4), HEADS),
    "label smoothing": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2), leaf([[0, 1]]), tensor([0])),
    "soft labels": (F.cross_entropy, noise(2, 3), noise(2, 3).softmax(1).detach()),
    "one-dimensional logits": (F.cross_entropy, leaf([0, 1]), tensor(1)),
    "all labels ignored": (F.cross_entropy, noise(2, 3), tensor([-100, -100])),
    "padding index": (lambda w, at: F.embedding(at, w, padding_idx=0), noise(2, 3), tensor([0, 1])),
    "denormal": (lambda x: x.sqrt() + x.rsqrt().detach() * 1e-20 + x.detach().log(), leaf([1e-40])),
    "log1p and expm1": (lambda x: (x.log1p() + x.expm1()) * 1e8, leaf([1e-8])),
    "clamp at its bound": (lambda x: x.clamp(min=0) + 2 * x.clamp(max=0), leaf([0])),
    "kinks": (lambda x: F.relu6(x) + 2 * F.hardtanh(x) + 4 * x.relu().clamp(-1, 1), leaf([0, 6, 1, -1])),
    "relu of NaN": (lambda x: x.relu() * 2, leaf([NAN, 1, -1])),
    "long relu of NaN": (lambda x: x.relu() * 2, leaf([NAN, 1, -1]).repeat(2000)),
    "batch norm in eval mode": (nn.BatchNorm1d(1).eval(), leaf([[1], [3]])),
    "running variance": (nn.BatchNorm1d(1), leaf([[1], [3]])),
    "where that broadcasts": (lambda x, c: torch.where(c, x.softmax(0)[:1], 0), PAIR, tensor([False, True])),
    "unused chunk": (lambda x: x.softmax(0).chunk(2)[1] + x, PAIR),
    "scatter_add": (lambda x, at: x.scatter_add(0, at, x * 2), PAIR, FIRST),
    "index_add": (lambda x, at: x.index_add(0, at, x * 2), PAIR, FIRST),
    "nearly RMS norm": (lambda x, w: x / ((x**4).mean(-1, keepdim=True) + 1e-6).sqrt() * w, noise(2, 3), noise(3)),
    "norms of a vector": (lambda x: x.norm(dim=0) + x.std(0) + torch.norm(x), noise(3)),
    "deviation of zero": (lambda x: x.std(), leaf([[1, 1]])),
    "certain probabilities": (F.binary_cross_entropy, leaf([0, 1, 0, 1]), tensor([0.0, 1, 1, 0])),
    "negative slope": (lambda x: F.leaky_relu(x, -0.5), leaf([-1, 1])),
    "layer norm without weights": (nn.LayerNorm(4, elementwise_affine=False), noise(2, 4)),
    "layer norm written out": (written_layer_norm, leaf([[1000, 1000.125]])),
    "RMS norm of width one": (nn.RMSNorm(1, eps=0.1), noise(2, 1)),
    "far tail of a sigmoid": (lambda x: F.logsigmoid(x) + x.sigmoid().log(), leaf([-15, -18])),
    "far tail of a logit": (F.binary_cross_entropy_with_logits, leaf([-18]), tensor([1.0])),
    "max pool with ceil_mode": (lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True), noise(1, 1, 3)),
    "oblong average pool": (lambda x: F.avg_pool3d(x, 2), noise(1, 1, 2, 2, 4)),
    "pool behind relu": (lambda x: F.max_pool2d(x.relu(), 2) + F.avg_pool2d(x.relu(), 2), noise(1, 1, 2, 2)),
    "operand used twice": (lambda a, b: torch.cat([a, b, a]) + (b * b).sum(), PAIR, PAIR),
    "unused input": (lambda a, b: a * 2, PAIR, PAIR),
    "products with a vector": (lambda m, v: m @ v + v @ m + v @ v, noise(2, 2), PAIR),
    "flip and reflect": (lambda x: F.pad(x.flip(1), (1, 2), "reflect"), noise(2, 3)),
    "transposed convolution": (nn.ConvTranspose2d(2, 2, 3, 2), HEADS),
    "interpolation": (lambda x: F.interpolate(x, (5, 7), mode="bilinear"), HEADS),
}
IN_PYTORCH = {
    "scale_grad_by_freq": (lambda w, at: F.embedding(at, w, scale_grad_by_freq=True), noise(2, 3), FIRST),
    "divisor_override": (lambda x: F.avg_pool2d(x, 2, divisor_override=1), HEADS),
    "partial window": (lambda x: F.avg_pool1d(x, 2, ceil_mode=True), leaf([[1, 1, 1]])),
    "accumulating index_put": (lambda x, at: x.index_put((at,), x * 2, accumulate=True), PAIR, FIRST),
    "scatter_reduce": (lambda x, at: x.scatter_reduce(0, at, x * 2, "amax"), PAIR, FIRST),
    "power of zero": (lambda x: x**0.0, leaf([0])),
    "tensor exponent": (torch.pow, leaf([1, 2, 3]), noise(2, 3)),
    "float64": (lambda x: (x * 0.1 + 1 / 3).mean(), noise(3).double()),
    "nan_to_num in half": (torch.nan_to_num, noise(3).bfloat16()),
    "sort with NaN": (lambda x: x.sort().values, leaf([3, NAN, 1, 2])),
    "max pool of NaN": (lambda x: F.max_pool1d(x, 2), leaf([[1, NAN, -INF, -INF]])),
    "dropout of everything": (lambda x: F.dropout(x, 1.0), PAIR),
    "embedding_bag": (lambda w, at: F.embedding_bag(at[None], w), noise(2, 3), FIRST),
}


@pytest.mark.parametrize("name", IN_ORT)
def test_runs_in_ort_with_the_numbers_of_pytorch(name):
    function, *args = IN_ORT[name]
    assert_same(function, args, atol=1e-5)


@pytest.mark.parametrize("name", IN_PYTORCH)
def test_stays_in_pytorch_with_a_reason(name):
    function, *args = IN_PYTORCH[name]
    left_out = ortlab.report(assert_same(function, args, in_ort=False)).left_out
    assert left_out
    assert all(entry.reason for entry in left_out)


EXACT = {
    "roots of squares": (torch.sqrt, torch.arange(4096.0) ** 2),
    "logarithms of powers of two": (lambda x: x.log2().floor(), 2 ** torch.arange(-149.0, 128)),
    "logarithms of powers of ten": (lambda x: x.log10().floor(), 10 ** torch.arange(11.0)),
    "where tanh saturates": (lambda x: (1 - x.tanh().abs()).sign(), torch.linspace(-10, 10, 2001)),
    "elu plus one": (lambda x: (F.elu(x) + 1).sqrt().isnan(), torch.linspace(-30, 0, 20001)),
    "deviation of vast and tiny values": (lambda x: x.std(1, correction=0), tensor([[-1e30, 1e30], [0, 2**-100]])),
    "uneven average of ones": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), torch.ones(1, 25, 31)),
    "clamp of a large integer": (lambda n: n.clamp(min=0), torch.full((64,), 3 * 10**9)),
    "sum of large integers": (torch.sum, torch.full((63,), 2**53 + 1)),
}


@pytest.mark.parametrize("name", EXACT)
def test_gives_the_very_numbers_of_pytorch(name):
    function, x = EXACT[name]
    model = wrapped(function, strict=True)
    model(torch.ones_like(x))
    torch.testing.assert_close(model(x), function(x), rtol=0, atol=0)


def test_layer_norm_keeps_its_digits_under_a_large_mean():
    x = torch.cat([noise(4, 64).detach() + 1000, torch.full((1, 64), 10.125)])
    result = ortlab.wrap(nn.LayerNorm(64), strict=True)(x)
    torch.testing.assert_close(result, F.layer_norm(x.double(), [64]).float(), rtol=0, atol=1e-4)


def test_group_norm_keeps_its_digits_over_a_large_image():
    assert_same(lambda x: F.group_norm(x, 1), (noise(1, 4, 512, 512),), atol=1e-5)


def test_consecutive_dropout_masks_are_those_of_pytorch():
    plain = nn.Dropout(0.5)
    draws = []
    for model in plain, ortlab.wrap(plain, strict=True):
        torch.manual_seed(0)
        draws.append([model(torch.ones(64)) for _ in range(20)])
    torch.testing.assert_close(*draws, rtol=0, atol=0)


def test_equal_indices_lose_no_update_on_several_threads():
    model, threads = ortlab.wrap(_Counter(), strict=True), torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        totals = {model(torch.zeros(200_000, dtype=torch.int64)).item() for _ in range(20)}
    finally:
        torch.set_num_threads(threads)
    assert totals == {200_000}


class _Counter(nn.Module):
    def forward(self, index):
        return torch.zeros(1).index_add(0, index, torch.ones(index.shape))
