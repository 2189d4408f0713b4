"""OpenVINO's own hazards. The rest of the suite runs on it with ORTLAB_PROVIDER=openvino."""

import math
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from benchmarks import stand_ins
from ortlab._engine import providers
from ortlab._engine.providers import openvino
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.providers.openvino import forms
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .comparing import assert_same, leaf, wrapped
from .halves import assert_as_close_as_pytorch
from .stash import small_gpt
from .test_half import with_logits

pytestmark = pytest.mark.skipif(not providers.is_usable("openvino"), reason="needs OpenVINO and Intel's processor")
ODD = [math.nan, math.inf, -math.inf, 0, -20, 1e-6, 3, 1e30]


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Grows with each run in OpenVINO."""
    seen, allocate = [], openvino.OpenVinoSession.allocate
    monkeypatch.setattr(openvino.OpenVinoSession, "allocate", lambda *args: seen.append(1) or allocate(*args))
    return seen


@pytest.fixture
def instructions(monkeypatch):
    """With AVX-512, OpenVINO emulates the same products. Without it, its emulation rounds towards zero."""
    monkeypatch.setattr(bfloat16, "has_instructions", lambda: True)
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        monkeypatch.setattr(openvino, "for_openvino", openvino.for_openvino)  # so that it is put back
        stand_ins.replace_half_products(stand_ins.emulated)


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


def test_rounding_is_to_the_nearest_even_at_fixed_and_changing_sizes(instructions, runs):
    model = wrapped(lambda x, one: (x @ one).bfloat16(), provider="openvino")
    for count in 3000, 2000:
        ties = torch.randn(count).bfloat16().float().view(torch.int32).add(1 << 15).view(torch.float32)
        x = torch.cat([torch.randn(count), ties, torch.tensor([*ODD[:-1], torch.finfo(torch.bfloat16).min])])[:, None]
        torch.testing.assert_close(model(x, torch.ones(1, 1)), x.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert runs


FUNCTIONS = {
    "exp": torch.exp,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x.clamp(max=1e9)) + F.gelu(x.clamp(max=1e9), approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 1),
    "greater": lambda x: (x > 0).float() + 2 * (x >= 0).float() + 4 * x.bool().float(),
    "softmax": lambda x: torch.cat([x, torch.zeros_like(x)], 1).softmax(1),
    "amax": lambda x: torch.cat([x, x - 1], 1).amax(1),
    "erf": lambda x: x.erf() * 1e6,
    "quotient": lambda x: ((x * 41) / (x * 41)).floor(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_odd_values_that_no_check_has_seen(name, runs):
    one, odd = torch.ones(1, 1), torch.tensor(ODD)[:, None]
    calls = [(each, one) for each in (torch.rand(8, 1), odd, torch.rand(24, 1), odd.repeat(3, 1))]
    assert_same(lambda x, one: FUNCTIONS[name](x @ one), *calls, provider="openvino")
    assert runs


def test_large_integers_keep_their_digits(runs):
    arguments = leaf(rows()), leaf(rows(WIDTH)), torch.tensor([2**40, 2**40 + 1, 3, 2**33])[:, None]
    assert_same(lambda x, w, n: (x @ w) * (n + 1 - 2**40).clamp(0, 5), arguments, provider="openvino")
    assert runs


@pytest.mark.parametrize(
    ("model", "x", "reason"),
    [
        (nn.Conv1d(4, 4, 3), torch.randn(2, 4, 8), "slow on convolutions"),
        (nn.LayerNorm(WIDTH), rows(), "no matrix product"),
        (nn.Linear(WIDTH, 3).half(), rows().half(), "float16"),
    ],
)
def test_what_it_does_badly_stays_on_the_cpu_provider(model, x, reason, runs):
    model = ortlab.wrap(model, provider="openvino")
    model(x).sum().backward()
    ((provider, why),) = placements(model)
    assert provider == "cpu" and reason in why and not runs


def test_a_region_that_fails_its_check_moves_to_the_cpu_provider(monkeypatch, safety_net):
    monkeypatch.setitem(forms._WRITTEN_OUT, "Tanh", lambda x: x)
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


def test_sessions_for_fixed_sizes_close_once_sizes_change():
    earlier, twins = set(openvino._compiled), Twins(Sandwich(), provider="openvino")
    twins.step(rows(4))
    fixed = set(openvino._compiled) - earlier
    twins.step(rows(5))
    assert fixed and not any(each.native for each in fixed)
    twins.step(rows(4))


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
