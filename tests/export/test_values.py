"""A file has no float64 and no PyTorch to fall back on, and still gives PyTorch's values or fails."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab

from .files import File

EDGES = [0, 1e-42, 1e-38, 0.25, 1, 9, 196, 1000, 3e38, math.inf, -1, -math.inf, math.nan]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def file_of(function, path, example):
    return File(ortlab.export(Function(function), path, example))


def test_roots_and_logarithms_keep_their_range_and_their_whole_numbers(path):
    def function(x):
        return {"sqrt": x.sqrt(), "rsqrt": x.rsqrt(), "log": x.log(), "log2": x.log2(), "log10": x.log10()}

    file = file_of(function, path, torch.rand(5))
    x = torch.cat([torch.tensor(EDGES), torch.rand(1000) * 3])
    torch.testing.assert_close(file(x=x), function(x), rtol=4e-7, atol=0, equal_nan=True)
    whole = torch.arange(1.0, 101)
    assert torch.equal(file(x=whole**2)["sqrt"], whole)
    assert torch.equal(file(x=2**whole)["log2"], whole)
    assert torch.equal(file(x=10 ** whole[:10])["log10"], whole[:10])


def test_bfloat16_is_rounded_as_in_pytorch(path):
    def function(x):
        return x.bfloat16().float()

    ties = torch.arange(256.0, 2048, 0.5)
    x = torch.cat([torch.tensor([*EDGES[3:], 0, torch.finfo().min, 3.39e38, 1e-30]), ties, -ties, torch.randn(1000)])
    actual = file_of(function, path, torch.rand(5))(x=x)["output"]
    torch.testing.assert_close(actual, function(x), rtol=0, atol=0, equal_nan=True)


def test_running_sums_and_deviations_keep_their_digits(path):
    def function(x):
        return {"cumsum": x.cumsum(1), "std": x[:, :50].std(1), "arange": torch.arange(0.5, 9, 0.1)}

    file, noise = file_of(function, path, torch.rand(3, 60)), torch.rand(20_000)
    spoilt = noise.index_fill(0, torch.tensor(100), math.inf)
    x = torch.stack([torch.full_like(noise, 0.1), noise * 1e30, noise * 1e-30, noise + 1e5, spoilt])
    actual, expected = file(x=x), function(x)
    torch.testing.assert_close(actual["cumsum"][:4], expected["cumsum"][:4], rtol=3e-7, atol=0)
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0)


def test_sizes_are_rounded_as_python_rounds_them(path):
    def function(x):
        n = len(x)
        sizes = int(n * 0.7), int(n * 0.3), math.ceil(n / 3), (n + 5) // 4, n % 7, int(math.sqrt(n)), int(n / 1.5)
        return [torch.ones(each + 2) for each in sizes]

    file = file_of(function, path, torch.ones(20))
    for n in 10, 49, 90, 170, 196, 20_000:
        assert list(map(len, file(x=torch.ones(n)).values())) == list(map(len, function(torch.ones(n))))


def test_a_size_that_would_be_divided_by_zero_is_refused(path):
    def function(x):
        return x.reshape(len(x), -1, 4, 4).sum(2)

    exported = ortlab.export(Function(function), path, torch.randn(3, 12, 4))
    assert "length is a multiple of 4" in str(exported)
    file, x = File(exported), torch.randn(2, 16, 4)
    torch.testing.assert_close(file(x=x)["output"], function(x))
    for length in 0, 2, 9:
        with pytest.raises(Exception, match="this file needs"):
            file(x=x[:, :length])


def test_max_pooling_passes_on_nan_and_infinity(path):
    model = nn.Sequential(Function(lambda x: x), nn.MaxPool1d(2))
    model[0].bias = nn.Parameter(torch.zeros(10))
    model[0].function = lambda x: x + model[0].bias
    file = File(ortlab.export(model, path, torch.randn(3, 1, 10), loss=torch.sum, outputs=True))
    inf, least = math.inf, torch.finfo().min
    x = torch.tensor([[[1, math.nan, -inf, -inf, -inf, least, inf, math.nan, -inf, 2]]])
    results, expected = file(input=x), model(x)
    torch.testing.assert_close(results["output"], expected, equal_nan=True)
    inference = File(ortlab.export(model, path, torch.randn(3, 1, 10)))
    torch.testing.assert_close(inference(input=x)["output"], expected, equal_nan=True)
    torch.testing.assert_close(results["grad.0.bias"], *torch.autograd.grad(expected.sum(), model[0].bias))


@pytest.mark.parametrize(
    ("function", "bad", "said"),
    [
        (lambda x: F.binary_cross_entropy(x.sigmoid(), x), 1.5, "a value outside 0 to 1 reaches binary_cross_entropy"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), math.inf, "a NaN or an infinity reaches attention"),
        (lambda x: F.interpolate(x, (5, 5), mode="bilinear"), math.nan, "a NaN or an infinity reaches upsample"),
    ],
)
def test_where_a_result_could_differ_from_pytorchs_the_file_fails_and_says_why(function, bad, said, path):
    x = torch.rand(3, 1, 4, 4).round(decimals=1)
    file = file_of(function, path, x)
    torch.testing.assert_close(file(x=x)["output"], function(x))
    x[1, 0, 2, 2] = bad
    with pytest.raises(Exception, match=said):
        file(x=x)


def test_a_float64_buffer_that_the_step_does_not_use_is_left_out(path):
    model = nn.Linear(4, 4)
    model.register_buffer("betas", torch.linspace(0, 1, 3, dtype=torch.float64))
    file = File(ortlab.export(model, path, torch.randn(3, 4), loss=torch.sum))
    assert file.state.keys() == {"weight", "bias", "seed"}
