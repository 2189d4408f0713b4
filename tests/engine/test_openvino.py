"""OpenVINO's own hazards. The rest of the suite runs on it with ORTLAB_PROVIDER=openvino."""

import math
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from ortlab._engine import providers
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.providers.openvino import session
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .comparing import assert_same, wrapped
from .halves import assert_as_close_as_pytorch
from .stash import small_gpt
from .test_half import with_logits

pytestmark = pytest.mark.skipif(not providers.is_installed("openvino"), reason="needs onnxruntime-ep-openvino")
ODD = [math.nan, math.inf, -math.inf, 0, -20, 1e-6, 3, 1e30]


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Grows with each run in OpenVINO."""
    seen, allocate = [], session.OpenVinoSession.allocate
    monkeypatch.setattr(session.OpenVinoSession, "allocate", lambda *args: seen.append(1) or allocate(*args))
    return seen


@pytest.fixture
def instructions(monkeypatch):
    """Without them OpenVINO emulates the same products, slowly."""
    monkeypatch.setattr(bfloat16, "has_instructions", lambda: True)


def placements(model):
    return {(each.provider, each.provider_reason) for each in ortlab.report(model)._step.regions.values()}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(300, 64), nn.Linear(64, 300)
        self.block = nn.TransformerEncoderLayer(64, 4, 128, 0.1, "gelu", batch_first=True)

    def forward(self, tokens, labels):
        hidden = self.block(self.embedding(tokens), src_key_padding_mask=tokens == 0)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("recompute", ["off", "layers"])
def test_dropout_padding_and_changing_lengths(recompute, runs):
    twins = Twins(Classifier(), provider="openvino", strict=True, recompute=recompute)
    for length in 24, 31, 17, 40:
        tokens = torch.randint(1, 300, (4, length)) * (torch.arange(length) < torch.tensor([[length], [9], [5], [1]]))
        runs.clear()
        twins.step(tokens, tokens.where(tokens > 0, -100))
        assert runs
    report = ortlab.report(twins.wrapped)
    assert report.provider == "openvino" and any(node.skipped_flops for node in report._step.nodes)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("recompute", ["off", "layers"])
def test_bfloat16_is_as_close_to_float64_as_pytorch(instructions, autocast, recompute, runs):
    model, args = small_gpt(depth=2, dropout=0.1)
    model = assert_as_close_as_pytorch(
        model if autocast else model.bfloat16(), with_logits(args), autocast, recompute=recompute
    )
    assert runs and ortlab.report(model).provider == "openvino"


def test_only_products_in_bfloat16_are_narrowed(instructions):
    """Rotary angles are such a product, which OpenVINO's own bfloat16 mode would round."""
    one, places = torch.ones(1, 1, dtype=torch.bfloat16), torch.arange(4096.0).reshape(-1, 1)
    assert_same(lambda one, places: places @ (one @ one).float(), (one, places), provider="openvino")


PRODUCTS = {
    "linear": (F.linear, (3, 5, 40), (24, 40), (24,)),
    "addmm": (lambda x, w, bias: torch.addmm(bias, x, w), (15, 40), (40, 24), (24,)),
    "matrix added": (lambda x, w, addend: torch.addmm(addend, x, w), (15, 40), (40, 24), (15, 24)),
    "broadcast": (lambda a, b: a.mT @ b, (2, 1, 40, 5), (3, 40, 6)),
    "vector": (torch.matmul, (15, 40), (40,)),
    "large": (F.linear, (20, 1024), (512, 1024)),
    "one long row": (F.linear, (1, 2), (1 << 19, 2)),
    "one long column": (F.linear, (1 << 19, 2), (1, 2)),
    "with itself": (lambda x: x @ x.mT, (2, 5, 40)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_form_of_product_is_exact_on_small_integers(instructions, name, dtype, runs):
    function, *shapes = PRODUCTS[name]
    operands = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in shapes]
    found = []
    for each in function, wrapped(function, provider="openvino"):
        result = each(*operands)
        seed = (torch.arange(result.numel()) % 3 - 1).view_as(result).to(dtype)
        found.append([result, *torch.autograd.grad(result, operands, seed)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert runs


def test_a_bias_is_added_before_the_one_rounding(instructions, runs):
    x, weight, bias = (torch.tensor(each).bfloat16() for each in ([[256, 1]], [[1, 1]], [-256]))
    assert wrapped(F.linear, provider="openvino")(x, weight, bias).item() == 1 and runs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_values_that_no_check_has_seen(instructions, dtype, runs):
    model, one = wrapped(torch.mm, provider="openvino"), torch.ones(1, 1, dtype=dtype)
    for x in torch.rand(8, 1).to(dtype), torch.tensor(ODD, dtype=dtype)[:, None]:
        torch.testing.assert_close(model(x, one), x, rtol=0, atol=0, equal_nan=True)
    assert runs


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (nn.Conv1d(4, 4, 3), torch.randn(2, 4, 8), "slow on convolutions"),
        (nn.LayerNorm(WIDTH), rows(), "no matrix product"),
    ],
)
def test_what_it_does_badly_stays_on_the_cpu_provider(model, x, reason, runs):
    model = ortlab.wrap(model, provider="openvino")
    model(x).sum().backward()
    ((provider, why),) = placements(model)
    assert provider == "cpu" and reason in why and not runs


def test_a_region_that_fails_its_check_moves_to_the_cpu_provider(monkeypatch, safety_net):
    run = session.OpenVinoSession.run
    monkeypatch.setattr(session.OpenVinoSession, "run", lambda *args: [each * 2 for each in run(*args)])
    twins = Twins(Sandwich(), provider="openvino", strict=True)
    twins.step(rows())
    ((provider, why),) = placements(twins.wrapped)
    assert provider == "cpu" and why.startswith("on openvino, ORT disagreed with PyTorch")


def test_a_forked_child_runs_old_and_new_graphs():
    twins = Twins(Sandwich(), provider="openvino")
    twins.step(rows())
    if (child := os.fork()) == 0:
        try:
            signal.alarm(120)
            twins.step(rows())
            twins.step(rows(5))
            os._exit(ortlab.report(twins.wrapped).provider != "cpu")
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_values_and_times_can_be_recorded():
    model = ortlab.wrap(Sandwich(), provider="openvino")
    for options in {"values": True}, {"times": True}:
        with ortlab.record(**options) as step:
            model(rows(512)).sum().backward()
        assert "Gemm" in str(ortlab.graph(step))
    assert all(row["forward_seconds"] > 0 for row in step.rows if row["module"] in ("bottom", "top"))


def test_all_models_and_lengths_share_the_sessions():
    """Each would keep buffers of its own."""
    first = Twins(Sandwich(), provider="openvino")
    first.step(rows(4))
    opened = set(session._sessions)
    twins = Twins(nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, 9)), provider="openvino")
    for count in 5, 6, 40:
        twins.step(rows(count))
    assert opened and set(session._sessions) <= opened


def test_a_watch_sees_the_layers_that_it_sees_on_the_cpu_provider(instructions):
    layers = nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)
    plain, x = nn.Sequential(*layers).bfloat16(), torch.randn(4, 8, 64).bfloat16()
    sizes = []
    for name in "cpu", "openvino":
        model = ortlab.wrap(plain, provider=name)
        optimizer = torch.optim.SGD(model.parameters(), 0)
        with ortlab.watch(model, every=1) as run:
            model(x).sum().backward()
            optimizer.step()
        sizes.append({row["module"]: row["activation_rms"] for row in run.rows})
    assert len(sizes[0]) > 3 and sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_measuring_values_changes_no_number(runs):
    layers = nn.Linear(64, 128), nn.SiLU(), nn.LayerNorm(128), nn.Linear(128, 64), nn.Softmax(-1)
    model, x = ortlab.wrap(nn.Sequential(*layers), provider="openvino"), torch.randn(32, 64)
    gradients = []
    for around in torch.enable_grad(), ortlab.watch(model), ortlab.record(values=True):
        model.zero_grad()
        with around:
            (model(x) * x).sum().backward()
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, rtol=0, atol=0)
    assert runs
