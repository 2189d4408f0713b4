"""Predicted peaks against those of real steps."""

import copy
import gc
import platform
import re
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._engine import providers
from ortlab._step.units import format_bytes
from ortlab._tools.estimate import allowance
from tests.real import models as hub
from tests.support import count_ort_runs

from .models import Block, ConvNet, Net, Transformer, allocated_peak, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")


@pytest.fixture(scope="module")
def model():
    return Transformer(4, 32).double()


@pytest.fixture(scope="module")
def estimate(model):
    return ortlab.estimate(model, (tokens(2, 16),), optimizer=torch.optim.AdamW)


@pytest.fixture
def no_interpreter(monkeypatch):
    """So that a limit of a few megabytes leaves room for a step."""
    monkeypatch.setattr(allowance.Allowance, "_in_use", lambda *args: (0, "nothing"))


@pytest.mark.parametrize("setting", ["pytorch", "checkpoint", "off", "cheap", "50%", "layers", "blocks.*.mlp"])
def test_each_setting_at_eight_times_the_size(model, estimate, setting):
    real = copy.deepcopy(model)
    if setting == "checkpoint":
        exec(next(row.code for row in estimate.rows if row.setting == setting), {"model": real})
    elif setting != "pytorch":
        real = ortlab.wrap(real, recompute=setting)
    optimizer = torch.optim.AdamW(real.parameters())
    measured = allocated_peak(real, tokens(2, 128), optimizer=optimizer)
    assert estimate.peak(setting, length=128) == pytest.approx(measured, rel=0.06)
    if setting in ("pytorch", "checkpoint"):
        for batch, length in (16, 16), (9, 100), (1, 1):
            measured = allocated_peak(real, tokens(batch, length), optimizer=optimizer)
            assert estimate.peak(setting, batch=batch, length=length) == pytest.approx(measured, rel=0.06)


def test_the_parts_of_a_peak_and_its_modules(model, estimate):
    weights = sum(each.nbytes for each in model.parameters())
    footprint = estimate.footprint("checkpoint", batch=32)
    assert footprint.peak == estimate.peak("checkpoint", batch=32)
    assert footprint.parts["weights"] == weights
    assert footprint.parts["optimizer"] == pytest.approx(2 * weights, rel=0.001)
    assert (footprint.moment, footprint.module[:6]) == ("backward", "blocks")
    assert estimate.footprint(batch=1, length=1).moment == "update"
    assert [row.setting for row in estimate.rows if row.extra_seconds] == ["checkpoint", "cheap", "50%", "layers"]


def test_in_ort_the_peak_is_that_of_a_measured_step():
    model, small, large = Transformer(2, 64), tokens(4, 32), tokens(32, 32)
    with count_ort_runs() as runs:
        estimate = ortlab.estimate(model, (small,))
    assert not runs and not any(each.grad is not None for each in model.parameters())
    specs = "off", "layers"
    result = ortlab.compare(
        model, (large,), settings=[{"recompute": each} for each in specs], rounds=2, repeats=1, progress=False
    )
    for spec, entry in zip(specs, result._findings.entries[1:], strict=True):
        course = estimate.footprint(spec, batch=32).course
        in_use = max(map(sum, zip(*course.values(), strict=True)))
        assert in_use == pytest.approx(entry.memory.peak - (entry.memory.pool or 0), rel=0.1)
        assert in_use <= estimate.peak(spec, batch=32) < 1.35 * in_use  # the arena has gaps


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # oneDNN's kernels, and PyTorch's own
def test_the_workspace_of_a_convolution_is_counted(dtype, monkeypatch):
    monkeypatch.setattr("ortlab._capture.rehearsal.wrapper.stays_in_pytorch", lambda *args: True)  # spares the trace
    model, images = ConvNet(8).to(dtype), torch.randn(16, 3, 32, 32, dtype=dtype)
    estimate = ortlab.estimate(model, images[:2])
    assert estimate.peak(batch=16) == pytest.approx(allocated_peak(model, images), rel=0.05)
    assert "The batch is axis 0 of images." in estimate.assumptions


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_the_optimizers_kernels_for_a_gpu(model, kind):
    real = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(real.parameters(), **{kind: True})
    predicted = ortlab.estimate(real, tokens(2, 2), optimizer=optimizer).peak()
    assert predicted == pytest.approx(allocated_peak(real, tokens(2, 2), optimizer=optimizer), rel=0.02)


def test_in_ort_a_batch_that_fills_its_blocks_of_channels_needs_no_padded_copy():
    model = Net(lambda net, x: net.conv(x).mean(), conv=nn.Conv2d(16, 16, 3))
    estimate = ortlab.estimate(model, torch.empty(2, 16, 64, 64))
    wrapped = ortlab.wrap(model, recompute="peak:1GB")  # which rehearses the graph of this one size
    wrapped(torch.ones(16, 16, 64, 64))
    assert f"predicted at {format_bytes(estimate.peak('off', batch=16))}" in str(ortlab.report(wrapped))


class SummedBlock(Block):
    def forward(self, x):
        return super().forward(x).sum()


def test_bfloat16_that_is_left_to_pytorch_is_counted_as_pytorch_runs_it(monkeypatch):
    monkeypatch.setattr("ortlab._engine.providers.cpu.bfloat16.has_instructions", lambda: True)
    monkeypatch.setattr("ortlab._engine.providers.recommend_for_handicap", lambda provider: None)
    monkeypatch.setattr(providers, "PROVIDERS", [providers.default()])
    model, batch = SummedBlock(32, 0.1).bfloat16(), torch.randn(16, 64, 32, dtype=torch.bfloat16)
    estimate = ortlab.estimate(model, batch[:2])
    wrapped = ortlab.wrap(model)
    with count_ort_runs() as runs:
        wrapped(batch).backward()
    assert not runs  # the profiler would not see ORT's memory
    assert estimate.peak("off", batch=16) == pytest.approx(allocated_peak(wrapped, batch), rel=0.1)
    assert "layers stay in PyTorch, because this processor multiplies bfloat16" in str(estimate)


def test_eval_mode_is_named_and_a_compiled_model_refused(model):
    assert "eval mode" in str(ortlab.estimate(copy.deepcopy(model).eval(), tokens(2, 4)))
    with pytest.raises(ortlab.OrtlabError, match=r"0 went through torch\.compile"):
        ortlab.estimate(nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")), torch.ones(2, 2))


class WideHead(nn.Module):
    """Its logits are visible, and its graph breaks before the loss."""

    def __init__(self):
        super().__init__()
        self.embed, self.dropout, self.head = nn.Embedding(4096, 512), nn.Dropout(0.1), nn.Linear(512, 4096, bias=False)

    def forward(self, tokens):
        logits = self.head(self.dropout(self.embed(tokens)))
        torch._dynamo.graph_break()
        return {"logits": logits, "loss": nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())}


def test_in_ort_large_results_count_once_and_masks_belong_to_their_module():
    model, batch = WideHead(), tokens(8, 128)
    footprint = ortlab.estimate(model, batch).footprint("off")
    logits = 8 * 128 * 4096 * 4
    assert footprint.holders["dropout"] >= 8 * 128 * 512  # a byte an element
    passing = map(sum, zip(footprint.course["activations"], footprint.course["scratch"], strict=True))
    assert 2 * logits < max(list(passing)[: footprint.forward_end]) < 2.5 * logits  # with the loss's own copy
    wrapped = ortlab.wrap(model, recompute="peak:1GB")  # whose one rehearsal has to trace
    wrapped(batch)
    assert f"predicted at {format_bytes(footprint.peak)}" in str(ortlab.report(wrapped))


def test_an_estimate_keeps_no_weights_alive():
    model = nn.Linear(4, 4)
    estimate, weight = ortlab.estimate(model, (torch.ones(2, 4),)), weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None and estimate.peak("cheap", batch=10_000) > 10_000 * 4 * 4 * 2


def test_a_peak_in_ort_picks_a_cheaper_selection_than_layers_and_keeps_the_numbers():
    model, batch = Transformer(4, 32, dropout=0), tokens(8, 64)
    estimate = ortlab.estimate(model, (batch,))
    limit = (estimate.peak("off") + estimate.peak("layers")) // 2
    assert 0.85 * limit < estimate.peak(f"peak:{limit}B") <= limit
    wrapped = ortlab.wrap(model, recompute=f"peak:{limit}B")
    expected = torch.autograd.grad(model(batch), list(model.parameters()))
    with count_ort_runs() as runs:
        for _ in range(2):
            torch.testing.assert_close(
                torch.autograd.grad(wrapped(batch), list(model.parameters())), expected, rtol=2e-4, atol=2e-5
            )
    summary = ortlab.plans(wrapped).summary
    assert runs and summary.spec == f"peak:{limit}B" and "peak is predicted at" in str(ortlab.report(wrapped))
    assert estimate.peak(f"{summary.stash_bytes}B") <= 1.02 * limit
    assert 0 < summary.extra_seconds < ortlab.set_recompute(wrapped, "layers").summary.extra_seconds


def test_the_largest_sizes_fit_and_the_next_do_not(model, no_interpreter):
    estimate = ortlab.estimate(model, (tokens(12, 64),), within="10MB")
    assert (estimate.room, estimate.rows[0].fits) == (9_000_000, False)
    for row in estimate.rows:
        for axis in "batch", "length":
            size = getattr(row, f"largest_{axis}")
            assert (
                estimate.peak(row.setting, **{axis: size})
                <= estimate.room
                < estimate.peak(row.setting, **{axis: size + 1})
            )
    assert estimate.choice == min((row for row in estimate.rows if row.fits), key=lambda row: row.extra_seconds)
    variables = {"model": copy.deepcopy(model)}
    exec(estimate.choice.code, variables)
    assert allocated_peak(variables["model"], tokens(12, 64)) < 10e6
    assert list(estimate.figures) == ["batch", "length", "timeline"]
    assert estimate._repr_html_().count("<img") == 3 and estimate.choice.code.splitlines()[0] in str(estimate)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc's malloc")
def test_the_gaps_of_malloc_are_allowed_for_unless_it_is_told_to_keep_none(model, monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    by_default = ortlab.estimate(model, (tokens(64, 64),), within="1TB")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "1048576")
    told = ortlab.estimate(model, (tokens(64, 64),), within="1TB")
    plain, checkpointed = by_default.rows[:2]
    assert checkpointed.gaps / checkpointed.peak > plain.gaps / plain.peak > 0
    assert "MALLOC_MMAP_THRESHOLD_" in by_default.advice[-1].text and "gaps" in str(by_default)
    assert not any(row.gaps for row in told.rows) and "gaps" not in str(told)


def test_a_table_of_positions_limits_the_length(model):
    estimate = ortlab.estimate(model, (tokens(1, 16),), within="1TB")
    assert {row.largest_length for row in estimate.rows} == {300} and estimate.choice.setting == "pytorch"
    assert estimate.room < 0.9 * (1e12 - 3e8) and "the interpreter" in estimate.assumptions[-1]
    with pytest.warns(ortlab.OrtlabWarning, match="at most 300"):
        estimate.peak(length=301)


def test_when_nothing_fits_it_says_what_would(model, no_interpreter):
    def advice(batch, within):
        estimate = ortlab.estimate(model, (tokens(batch, 8),), optimizer="adamw", within=within)
        assert estimate.choice is None
        return " ".join(each.text for each in estimate.advice)

    assert "largest part is the activations" in (text := advice(512, "8MB")) and "Accumulation fits" in text
    text = advice(2, "1.6MB")
    assert "largest part is the optimizer's state" in text and "batch 1 does not fit either" in text
    assert all(way in text for way in ("LoRA would need", "Half precision", "FSDP2 would fit over about"))
    assert not re.search("would need about [^,]* with plain PyTorch", text)  # whose peak is as low, but only now


def test_the_advice_leaves_room_for_a_wrappers_first_step(no_interpreter):
    model = Net(lambda net, x: net.layer(x).tanh().exp().sin().cos().sigmoid().sum(), layer=nn.Linear(16, 64))
    x = torch.ones(4096, 16)
    lowest = min(row.peak for row in ortlab.estimate(model, x).rows)
    estimate = ortlab.estimate(model, x, within=1.13 * lowest)
    assert lowest < estimate.room and estimate.choice is None
    text = " ".join(each.text for each in estimate.advice)
    assert "2 batches of 2048" in text and re.search("LoRA would need [^,]*, which is still too much", text)


def test_a_meta_model_is_estimated_as_the_real_one(estimate):
    with torch.device("meta"):
        model = Transformer(4, 32).double()
    on_meta = ortlab.estimate(model, (tokens(2, 16, "meta"),), optimizer=torch.optim.AdamW(model.parameters()))
    for setting in "pytorch", "layers":
        assert on_meta.peak(setting, batch=7, length=200) == estimate.peak(setting, batch=7, length=200)


@pytest.mark.parametrize("build", [hub.llama, hub.t5, hub.whisper, hub.mixtral, hub.mixtral_with_a_loop])
def test_hugging_face_models(build, monkeypatch):
    monkeypatch.setattr("ortlab._capture.rehearsal.wrapper.stays_in_pytorch", lambda *args: True)  # spares the trace
    model, batch = build()
    estimate = ortlab.estimate(model.train(), kwargs=batch)
    larger = {name: torch.cat([each] * 16) for name, each in batch.items()}
    assert estimate.length == 8
    assert estimate.peak(batch=48) == pytest.approx(allocated_peak(model, **larger), rel=0.1)


class Odd(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.cell = kind, nn.Linear(4, 32), nn.Linear(32, 32)
        self.lock, self.calls = threading.Lock(), 0

    def forward(self, x):
        self.calls += 1
        h = self.first(x)
        match self.kind:
            case "a loop over the length":
                state = h[:, 0]
                for each in h.unbind(1):
                    state = self.cell(state + each).tanh().sin().sin()
                return state.sum()
            case "a branch on a value":
                return (self.cell(h.sin().sin().sin()) if h.abs().sum() > 0 else h).sum()
            case "a size from a mask":
                return self.cell(h[h[..., 0] > -1e9].sin()).sin().sum()
            case "its own checkpoint":
                return checkpoint(lambda h: self.cell(h.sin().sin()), h, use_reentrant=True).sin().sin().sum()


@pytest.mark.parametrize(
    ("kind", "assumption"),
    [
        ("a loop over the length", "grow in proportion"),
        ("a branch on a value", "that of a real call"),
        ("a size from a mask", "the largest possible"),
        ("its own checkpoint", "only the loss is kept"),
    ],
)
def test_what_depends_on_data_is_named(kind, assumption):
    model = Odd(kind).double()
    estimate = ortlab.estimate(model, torch.randn(8, 10, 4, dtype=torch.float64))
    assert model.calls == 0 and assumption in str(estimate)
    measured = allocated_peak(model, torch.randn(8, 80, 4, dtype=torch.float64))
    assert estimate.peak(length=80) == pytest.approx(measured, rel=0.15 if "loop" in kind else 0.1)


def test_it_leaves_the_model_and_the_generator_as_they_were():
    model, images = ConvNet().double(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    outsider = torch.ones((), dtype=torch.float64, requires_grad=True)
    model.register_forward_hook(lambda module, args, output: output * outsider)
    optimizer = torch.optim.Adagrad(model.parameters())
    model(images).backward()

    def state():
        gradients = [each.grad for each in (*model.parameters(), outsider)]
        return copy.deepcopy((model.state_dict(), gradients, optimizer.state_dict()["state"], torch.get_rng_state()))

    before = state()
    estimate = ortlab.estimate(model, (images,), optimizer=optimizer)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert estimate.rows[0].parts["optimizer"] >= sum(each.nbytes for each in model.parameters())
    with pytest.raises(ValueError, match="this call has no length"):
        estimate.peak(length=16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"args": ()}, "needs a call"),
        ({"args": {"tokens": 1}}, "as kwargs="),
        ({"within": "4"}, "with its unit"),
        ({"within": "50%"}, "with its unit"),
        ({"within": float("nan")}, "above zero"),
        ({"device": "tpu"}, "device must be"),
        ({"weights": "int3"}, "'nf4' or 'int8'"),
        ({"optimizer": "Adamant"}, "or its class"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's weights"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS cannot be rehearsed"),
        ({"args": (tokens(2, 301),)}, "out of range"),
    ],
)
def test_bad_input_names_its_cause(model, options, cause):
    with pytest.raises((TypeError, ValueError, IndexError, ortlab.OrtlabError), match=cause):
        ortlab.estimate(model, **{"args": (tokens(2, 4),)} | options)


@pytest.mark.parametrize(
    ("setting", "sizes", "cause"),
    [
        ("pytorh", {}, "nearest are pytorch"),
        ("Gleu+", {}, "no plan"),
        ("off", {"batch": 0}, "from 1"),
        ("off", {"length": 2.5}, "whole number"),
    ],
)
def test_a_bad_question_names_its_cause(estimate, setting, sizes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        estimate.peak(setting, **sizes)
