import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from tests.support import count_ort_runs

from .comparing import Function, step, wrapped
from .halves import assert_as_close_as_pytorch
from .stash import held_bytes, small_cnn, small_gpt

HALVES = torch.bfloat16, torch.float16


def with_logits(args):
    """The loss alone is one number, which either side may hit by luck."""

    def call(model):
        dtype, seen = next(model.parameters()).dtype, []
        head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        with head.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            return model(*(each.to(dtype) if each.is_floating_point() else each for each in args)), *seen

    return call


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer(dtype, autocast, gradients):
    model, args = small_gpt(depth=2, dropout=0.1)
    model = model if autocast else model.to(dtype)
    model = assert_as_close_as_pytorch(model, with_logits(args), dtype if autocast else None, gradients=gradients)
    assert ortlab.report(model).flops_share == 1


def test_a_cnn_rounds_as_pytorch_does():
    model, (images, labels) = small_cnn()
    model = assert_as_close_as_pytorch(model.bfloat16(), with_logits((images.bfloat16(), labels)), tracks_pytorch=True)
    assert ortlab.report(model).flops_share == 1


def test_a_cnn_under_autocast():
    """A few flipped ReLUs make up most of one batch's error, on either side, so it takes several to compare them."""
    model, (images, labels) = small_cnn()
    calls = [with_logits((torch.randn_like(images).bfloat16(), labels)) for _ in range(8)]

    def call(model):
        losses, logits = zip(*(each(model) for each in calls), strict=True)
        return sum(losses), *logits

    assert ortlab.report(assert_as_close_as_pytorch(model, call, torch.bfloat16)).flops_share == 1


@pytest.mark.parametrize("spec", ["cheap", "50%", "layers"])
def test_recompute(spec):
    model, args = small_gpt(dropout=0.1)
    model = assert_as_close_as_pytorch(model.bfloat16(), with_logits(args), recompute=spec)
    model(*args)  # without the hook, this is another trace
    held, summary = held_bytes(model, args), ortlab.plans(model).summary
    assert summary.stash_bytes < 0.9 * summary.stash_bytes_off
    assert held == pytest.approx(summary.stash_bytes, rel=0.02)


def test_the_stash_is_half_and_holds_no_weight():
    def held(dtype):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 1)).to(dtype)
        return held_bytes(ortlab.wrap(net), (torch.randn(1, 64, dtype=dtype),))

    model, args = small_gpt(dropout=0.1)
    full = held_bytes(ortlab.wrap(copy.deepcopy(model)), args)
    assert held_bytes(ortlab.wrap(model.bfloat16()), args) < 0.6 * full
    assert held(torch.bfloat16) == held(torch.float32) / 2


def test_the_gradient_of_a_vast_embedding_is_never_held_in_float32():
    tokens = torch.randint(5000, (4, 20))
    model = nn.Sequential(nn.Embedding(5000, 64, padding_idx=0), nn.Tanh()).bfloat16()
    ours = wrapped(copy.deepcopy(model))
    torch.testing.assert_close(step(ours, [tokens]), step(model, [tokens]), rtol=2e-2, atol=1e-2)
    tables = [each for node in ortlab.report(ours)._step.nodes for each in node.shapes if each.shape == (5000, 64)]
    assert {each.dtype for each in tables} == {"bfloat16"}


def test_no_grad_gives_the_same_result():
    model, args = small_gpt(dropout=0.1)
    model = ortlab.wrap(model.bfloat16(), strict=True)
    with torch.no_grad():
        quiet = model.eval()(*args)
    assert torch.equal(quiet, model(*args))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, dtype: x - x.to(dtype).float(),
        lambda x, dtype: (x.to(dtype) == 0.1).float() * x,
        lambda x, dtype: (x.to(dtype) * 300).floor().float() + x,
        lambda x, dtype: (x.to(dtype) * 3).argmax(-1, keepdim=True) + x,
        lambda x, dtype: torch.arange(3000, 3050).to(dtype).float() + x,
        lambda x, dtype: torch.full((50,), 0.1, dtype=dtype).float() + x,
        lambda x, dtype: (x.to(dtype) * 6e4).isinf() + x,
        lambda x, dtype: (y := x.to(dtype) * 300) - y.floor(),
        lambda x, dtype: (y := x.to(dtype).masked_fill(x < 9, -6.1e4 + 1) * 1.01) - y.view(-1).amax(),
        lambda x, dtype: ((y := x.to(dtype) * 3) - y.min()) / (y.max() - y.min()),
        lambda x, dtype: x.to(dtype) * 3 - (x.to(dtype) * 3).amax(-1, keepdim=True),
        lambda x, dtype: (x.to(dtype).clamp(min=0.7) - 0.7).sqrt(),
        lambda x, dtype: (x.to(dtype) * 100 - x[1, 0] * 100) + torch.arange(3000, 3050),
    ],
)
def test_rounding_that_the_program_can_see_is_kept(function, dtype):
    x = torch.cat([torch.full((1, 50), 0.1), torch.randn(20, 50, generator=torch.Generator().manual_seed(0))])
    assert torch.equal(wrapped(function, strict=True)(x, dtype), function(x, dtype))


@pytest.mark.parametrize(
    "narrow",
    [lambda x: torch.as_tensor(x, dtype=torch.bfloat16), lambda x: torch.empty_like(x, dtype=torch.bfloat16).copy_(x)],
    ids=["as_tensor", "copy_"],
)
def test_a_cast_under_autocast_rounds(narrow):
    x = torch.randn(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(wrapped(lambda x: x - narrow(x), strict=True)(x), x - narrow(x))


@pytest.mark.parametrize("autocast", [False, True])
def test_an_activation_that_overflows_float16_shows_in_the_loss(autocast):
    def loss(x, weight):
        return ((x @ weight * 1e4).relu() @ weight * 1e-4).float().mean()

    x, weight = (torch.full((8, 8), 1.0, dtype=torch.float32 if autocast else torch.float16) for _ in range(2))
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        assert wrapped(loss, strict=True)(x, weight.requires_grad_()) == loss(x, weight) == torch.inf


@pytest.mark.parametrize("recompute", ["off", "layers"])
def test_backward_sees_the_values_that_forward_saw(recompute):
    def function(x):
        y = x * 1234.5 - 1e6
        return (y - y.amax(-1, keepdim=True)).exp()

    x = torch.randn(16, 16).bfloat16().requires_grad_()
    ours, theirs = (step(each, (x,)) for each in (wrapped(function, recompute=recompute), Function(function)))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=20)  # gradients are in the thousands


@pytest.mark.parametrize(
    ("dtype", "function"),
    [
        (torch.float16, lambda x: x.masked_fill(x > 0, -1e9)),
        (torch.float16, lambda x: x.clamp(max=100_000)),
        (torch.float16, lambda x: F.pad(x, (1, 1), value=-1e9)),
        (torch.float16, lambda x: (x * 2).fill_(1e9)),
        (torch.bfloat16, lambda x: x + torch.full_like(x, torch.finfo(torch.float32).min)),
        (torch.float32, lambda x: x.masked_fill(x > 0, -1e40)),
        (torch.int64, lambda x: x.masked_fill(x > 0, -torch.inf)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
def test_a_number_that_the_dtype_cannot_hold_raises_as_in_pytorch(dtype, function):
    for each in function, wrapped(function):
        with pytest.raises(RuntimeError, match="overflow"):
            each(torch.randn(4, 4).to(dtype))


def test_a_maximum_finds_its_place_under_recompute():
    class Pooled(nn.Linear):
        def forward(self, x):
            return super().forward(F.gelu(x * 1.1)).tanh().amax(0).square().sum()

    torch.manual_seed(0)
    model, x = Pooled(40, 40).bfloat16(), torch.randn(30, 40).bfloat16()
    model = ortlab.wrap(model, recompute="cheap", strict=True)
    assert all(each.isfinite().all() and each.any() for each in step(model, (x.requires_grad_(),))["gradients"])


def test_autocast_that_is_switched_within_forward():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x):
            with torch.autocast("cpu", torch.float16):
                low = self.first(x)
                with torch.autocast("cpu", enabled=False):
                    full = self.second(low.to(x.dtype))
                mixed = torch.einsum("ab,cb->ac", full, full)
            return self.third(mixed.to(x.dtype)).square().mean(), low, full, mixed

    torch.manual_seed(0)
    x = torch.randn(32, 32)
    assert_as_close_as_pytorch(Mixed(), lambda model: model(x.to(model.first.weight.dtype)), strict=True)


def test_grad_scaler_skips_overflowing_steps_and_trains():
    def train(model, autocast=True):
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler("cpu", 2.0**26, enabled=autocast),
        )
        steps = 0
        while steps < 4:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=autocast):
                loss = model(*args)
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            steps += scaler.get_scale() == scale
        return nn.utils.parameters_to_vector(model.parameters()).detach().double(), scaler.get_scale()

    model, args = small_gpt(depth=1)
    model.head.register_forward_hook(lambda *_: None)
    exact, _ = train(copy.deepcopy(model).double(), autocast=False)
    theirs, their_scale = train(copy.deepcopy(model))
    with count_ort_runs() as runs:
        ours, our_scale = train(ortlab.wrap(model))
    assert runs
    assert their_scale <= our_scale
    assert (ours - exact).norm() <= (theirs - exact).norm()


def test_second_derivatives():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)).bfloat16(), torch.randn(16, 32).bfloat16()

    def curvature(model):
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).sum(), leaf, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    with count_ort_runs() as runs:
        torch.testing.assert_close(curvature(ortlab.wrap(model)), curvature(model), rtol=0.05, atol=0.01)
    assert runs
