"""Whole steps on the CUDA provider."""

import copy
import functools
import os

import pytest
import torch
import transformers
from torch import nn
from transformers.masking_utils import create_causal_mask

import ortlab
from ortlab._engine import engine, options, providers
from ortlab._engine.lower.pure import MaskFormula
from ortlab._engine.providers import cuda
from ortlab._engine.rows.liveness import seen_on_a_gpu
from ortlab._engine.run.lookahead import Lookahead
from ortlab._ir.graph import HEAVY
from ortlab._step.step import skipped_share
from ortlab._tools.comparison.measure import memory
from ortlab._tools.inspection import describe
from tests.support import count_ort_runs

from . import dry_run
from .models import MODELS, build, dialogues, step
from .place import PLACE, needs_dry_run, needs_numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
ALL = "ORTLAB_CUDA" in os.environ
HALVES = [
    (torch.bfloat16, None),
    (torch.float16, None),
    (torch.float32, torch.bfloat16),
    (torch.float32, torch.float16),
]


def wrapped_copy(model, **options):
    return ortlab.wrap(copy.deepcopy(model), **options)


@pytest.fixture
def opened(monkeypatch):
    """The graphs that are made ready for the device."""
    graphs, narrowed = [], cuda.narrowed
    monkeypatch.setattr(cuda, "narrowed", lambda *args: graphs.append(narrowed(*args)) or graphs[-1])
    return graphs


@pytest.fixture
def waits(monkeypatch):
    """An entry for each time that a call fetches flags from the device."""
    entries, fetch = [], Lookahead._fetch
    monkeypatch.setattr(Lookahead, "_fetch", lambda *args: entries.append(1) or fetch(*args))
    return entries


@needs_numbers
@pytest.mark.parametrize("name", MODELS if ALL else ["padded", "image"])
def test_a_step_is_pytorchs_with_its_dropout_masks_and_with_recompute(name):
    model, batch = build(name)
    wrapped, expected = wrapped_copy(model), step(model, batch)
    draw = torch.rand(3)
    for spec in "off", "cheap", "layers":
        ortlab.set_recompute(wrapped, spec)
        with count_ort_runs() as runs:
            torch.testing.assert_close(step(wrapped, batch), expected, rtol=2e-4, atol=2e-5)
        assert runs and torch.equal(torch.rand(3), draw)
    assert any(node.recomputed for node in describe(wrapped).nodes)
    assert ortlab.report(wrapped).provider == "cuda" and "not been run on a real GPU" in str(ortlab.report(wrapped))


@needs_numbers
@pytest.mark.parametrize(("dtype", "autocast"), HALVES if ALL else HALVES[::3], ids=str)
@pytest.mark.parametrize("name", ["padded", "chat", "own"] if ALL else ["own"])
def test_half_precision_is_native_and_about_as_close_to_float64_as_pytorch(name, dtype, autocast, opened):
    model, batch = build(name, dtype)
    model.eval()  # a GPU draws other masks in each dtype

    def error(results):
        return torch.cat([(a.double() - b).flatten() for a, b in zip(results, exact, strict=True)]).norm()

    exact = step(copy.deepcopy(model).double(), batch)
    assert error(step(wrapped_copy(model), batch, autocast)) <= 1.5 * error(step(model, batch, autocast))
    products = [graph.types[node.outputs[0]] for graph in opened for node in graph.nodes if node.op == "Gemm"]
    assert {each.dtype for each in products} == {autocast or dtype}


def test_padding_is_packed_for_whole_blocks_around_pytorchs_attention(opened):
    model, batch = build("padded", torch.bfloat16)
    wrapped = wrapped_copy(model)
    step(wrapped, batch)
    nodes = [node for node in describe(wrapped).nodes if node.phase == "forward" and "encoder" in node.module]
    products = [node for node in nodes if node.op in HEAVY]
    assert len(products) == 12 and all(skipped_share([node]) > 0.35 for node in products)
    assert {node.op for node in nodes if node.runs_in == "torch"} == {"scaled_dot_product_attention", "gelu", "dropout"}


@pytest.mark.parametrize("name", ["dense", "llama"] if ALL else ["dense"])
def test_a_dense_batch_is_looked_at_once(name, waits):
    model, batch = build(name)
    wrapped = wrapped_copy(model)
    for _ in range(3):
        step(wrapped, batch)
    assert len(waits) == 1 and (skipped_share(describe(wrapped).nodes) > 0.2) == (name == "dense")


def test_labels_of_which_none_is_ignored_are_looked_at_ever_more_rarely(waits):
    class Head(nn.Linear):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    wrapped, batch = ortlab.wrap(Head(256, 256)), {"x": torch.randn(256, 256), "labels": torch.randint(256, (256,))}
    for _ in range(63):
        step(wrapped, batch)
    assert len(waits) == 3
    batch["labels"][::2] = -100
    for _ in range(2):
        step(wrapped, batch)
    assert len(waits) == 5 and skipped_share(describe(wrapped).nodes) > 0.4


@pytest.mark.parametrize("name", ["chat", "padded gpt"] if ALL and PLACE != "dry" else ["chat"])
def test_backward_skips_the_padding_of_a_model_that_returns_its_logits(name, waits):
    model, batch = build(name, torch.bfloat16 if PLACE == "dry" else torch.float32)
    wrapped = wrapped_copy(model)
    for spec, length in ("off", 48), ("layers", 48), ("off", 44):  # the last makes sizes symbolic
        ortlab.set_recompute(wrapped, spec)
        batch = {key: each[:, :length].contiguous() for key, each in batch.items()}
        waits.clear()
        results = step(wrapped, batch)
        assert len(waits) == 1 and skipped_share(describe(wrapped).nodes, "backward") > 0.3
        if PLACE == "dry":
            assert dry_run.counts_of(functools.partial(step, wrapped, batch))[1:] == (0, 0)
        else:
            torch.testing.assert_close(results, step(model, batch), rtol=2e-4, atol=2e-5)


@needs_numbers
def test_a_gradient_through_the_logits_reaches_every_row():
    def hooked(output):
        output.logits.register_hook(lambda gradient: gradient + 1e-3)
        return output.loss

    def hooked_in_place(output):
        output.logits.register_hook(lambda gradient: gradient.add_(1e-3))
        return output.loss

    def hooked_through_data(output):
        def hook(gradient):
            gradient.data.add_(1e-3)

        output.logits.register_hook(hook)
        return output.loss

    def hooked_at_its_node(output):
        output.logits.grad_fn.register_prehook(lambda gradients: (gradients[0] + 1e-3, *gradients[1:]))
        return output.loss

    def hooked_after_a_write(output):
        output.logits.mul_(2).register_hook(lambda gradient: gradient + 1e-3)
        return output.logits.square().mean()

    def with_its_gradient(output):
        return (
            output.loss + (torch.autograd.grad(output.loss, output.logits, retain_graph=True)[0] * output.logits).sum()
        )

    def after_the_loss(output):
        output.loss.backward(retain_graph=True)
        return output.logits.square().mean()

    model, batch = build("chat")
    wrapped = wrapped_copy(model)
    for loss_of in (
        lambda output: output.loss + output.logits.square().mean(),
        lambda output: output.logits.square().mean(),
        *(hooked, hooked_in_place, hooked_through_data, hooked_at_its_node, hooked_after_a_write),
        *(with_its_gradient, after_the_loss),
    ):
        torch.testing.assert_close(
            step(wrapped, batch, loss_of=loss_of), step(model, batch, loss_of=loss_of), rtol=2e-4, atol=2e-5
        )


@needs_numbers
@pytest.mark.skipif(not ALL, reason="needs ORTLAB_CUDA")
def test_a_gradient_from_a_later_call_through_the_cache_reaches_every_row():
    def continued(model):
        def loss_of(output):
            return output.loss + model(input_ids=more, labels=more, past_key_values=output.past_key_values).loss

        return step(model, batch, loss_of=loss_of)

    model, batch = build("llama", use_cache=True)
    batch, more = dialogues(), torch.randint(300, (6, 5))
    torch.testing.assert_close(continued(wrapped_copy(model)), continued(model), rtol=2e-4, atol=2e-5)


@needs_numbers
def test_a_query_that_may_see_no_key_keeps_all_keys():
    """cuDNN's kernel lets it see them all."""
    live, mask = torch.zeros(2, 3, dtype=torch.bool), torch.ones(2, 1, 3, 3, dtype=torch.bool).tril()
    mask[0, ..., 0] = mask[1, ..., 2] = False
    seen_on_a_gpu(live, MaskFormula(), mask)
    assert live.tolist() == [[True, True, True], [True, True, False]]


def attention_calls(model, batch):
    """The shapes of the tensors, and the options, of each call of PyTorch's attention in a steady step."""
    step(model, batch)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step(model, batch)
    events = (each for each in profile.events() if each.name == "aten::scaled_dot_product_attention")
    calls = [(each.input_shapes, each.concrete_inputs) for each in events]
    assert calls
    return calls


@needs_numbers
@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize("name", ["llama", "padded"] if ALL else ["llama"])
def test_attention_gets_a_mask_only_where_it_does_in_pytorch(name, is_named, monkeypatch):
    """On a GPU the mask decides which kernel runs, and so which dropout masks are drawn."""
    if not is_named:
        monkeypatch.setattr(engine, "check_options", options.check_options)
    model, batch = build(name)
    wrapped, ones = wrapped_copy(model), torch.ones_like(batch["input_ids"])
    one_padded = ones.clone()
    one_padded[0, -1] = 0
    batch.pop("attention_mask", None)
    for given in {}, {"attention_mask": ones}, {"attention_mask": one_padded}:
        assert attention_calls(wrapped, batch | given) == attention_calls(model, batch | given)


@needs_numbers
def test_a_mask_that_the_user_was_told_of_outlives_a_graph_break():
    class Attending(nn.Linear):
        def forward(self, x, real):
            mask = create_causal_mask(config, x, real, None)
            is_causal = mask is None
            h = super().forward(x)[:, None]
            torch._dynamo.graph_break()
            return nn.functional.scaled_dot_product_attention(h, h, h, mask, is_causal=is_causal).square().sum()

    config = transformers.LlamaConfig(attn_implementation="sdpa")
    model, batch = Attending(16, 16), {"x": torch.randn(2, 9, 16), "real": torch.ones(2, 9, dtype=torch.int64)}
    torch.testing.assert_close(step(wrapped_copy(model), batch), step(model, batch), rtol=2e-4, atol=2e-5)


@needs_numbers
@pytest.mark.skipif(not ALL, reason="needs ORTLAB_CUDA")
def test_checkpointed_blocks_get_a_mask_only_where_they_do_in_pytorch():
    model, batch = build("llama")
    model.gradient_checkpointing_enable()
    assert attention_calls(wrapped_copy(model), batch) == attention_calls(model, batch)


@needs_numbers
@pytest.mark.skipif(not ALL, reason="needs ORTLAB_CUDA")
def test_dropout_masks_are_pytorchs_in_half_precision_too():
    model, batch = build("gpt", torch.bfloat16)
    for ours, theirs in zip(step(wrapped_copy(model), batch), step(model, batch), strict=True):
        assert (ours - theirs).float().norm() < 0.05 * theirs.float().norm()


def test_strict_accepts_what_the_provider_hands_over_by_choice():
    model, batch = build("dense")
    wrapped = wrapped_copy(model, strict=True)
    step(wrapped, batch)
    assert "scaled_dot_product_attention" in {each.op for each in ortlab.report(wrapped).left_out}


def test_a_region_without_a_product_stays_in_pytorch():
    model, batch = build("image")
    wrapped = wrapped_copy(model)
    step(wrapped, batch)
    assert any(each.op == "silu" and "no matrix product" in each.reason for each in ortlab.report(wrapped).left_out)


@needs_dry_run
@pytest.mark.parametrize(
    ("name", "dtype", "autocast"),
    [("padded", torch.bfloat16, None), ("own", torch.float32, torch.float16)],
    ids=str,
)
def test_no_run_waits_and_a_node_is_about_one_launch(name, dtype, autocast):
    model, batch = build(name, dtype)
    wrapped = wrapped_copy(model)
    for spec in "off", "layers":
        ortlab.set_recompute(wrapped, spec)
        for length in 24, 16, 16, 16:  # the second makes sizes symbolic, and the third has recompute solved for them
            some = {key: each[:, :length].contiguous() if each.dim() > 1 else each for key, each in batch.items()}
            counts = dry_run.counts_of(lambda: step(wrapped, some, autocast))  # noqa: B023
        nodes = [node for node in describe(wrapped).nodes if node.runs_in == "ort"]

        assert (counts.waits, counts.copies_to_host) == (0, 0) and 0 < counts.launches < len(nodes)


@needs_numbers
def test_a_write_behind_autograds_back_is_raised_at_once_in_a_first_step_and_later_gives_nan():
    wrapped, x = ortlab.wrap(nn.Sequential(nn.Linear(300, 300), nn.GELU(), nn.Linear(300, 3))), torch.randn(40, 300)
    ortlab.set_recompute(wrapped, "layers")

    def step_with_write():
        loss = wrapped(x).sum()
        wrapped[0].weight.data.neg_()
        loss.backward()

    with pytest.raises(RuntimeError, match=r"has been changed since, through \.data"):
        step_with_write()
    for _ in range(3):
        wrapped(x).sum().backward()
    step_with_write()
    assert all(each.grad.isnan().all() for each in wrapped.parameters())
    providers.for_device(x.device).wait(x.device)
    with pytest.raises(RuntimeError, match=r"an earlier backward pass on the GPU are NaN.*through .data"):
        wrapped(x)
    wrapped(x).sum().backward()


@needs_numbers
def test_under_autocast_a_write_to_a_weight_is_as_harmless_as_in_pytorch():
    def gradient(model):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = model(x).float().square().sum()
        model[1].weight.data.neg_()
        return torch.autograd.grad(loss, model[0].weight)

    model, x = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)), torch.randn(40, 300)
    torch.testing.assert_close(gradient(wrapped_copy(model, strict=True)), gradient(model), rtol=0.02, atol=0.1)


@needs_numbers
@pytest.mark.parametrize(
    ("dropout", "is_taken"),
    [
        (lambda h: nn.functional.dropout(h, 0.5), True),
        (lambda h: nn.functional.dropout(h.mT, 0.5), True),
        (lambda h: nn.functional.dropout(h[:, 1:], 0.5), False),
        (lambda h: nn.functional.dropout(h, 0.5, inplace=True), False),
    ],
)
def test_dropout_stays_in_pytorch_where_its_kernel_would_draw_otherwise(dropout, is_taken):
    class Dropping(nn.Linear):
        def forward(self, x):
            return dropout(super().forward(x)).square().sum()

    model, batch = Dropping(8, 16), {"x": torch.randn(12, 8)}
    wrapped = wrapped_copy(model)
    torch.testing.assert_close(step(wrapped, batch), step(model, batch), rtol=2e-4, atol=2e-5)
    assert any(node.op == "dropout" and bool(node.region) for node in describe(wrapped).nodes) == is_taken


@needs_numbers
def test_the_tools_work():
    model, batch = build("own")
    wrapped = wrapped_copy(model)
    with ortlab.record(values=True) as recorded:
        step(wrapped, batch)
    assert any(node.values for node in describe(recorded).nodes if node.runs_in == "ort")
    comparison = ortlab.compare(model, (batch["tokens"],), settings=[{"provider": "cuda", "recompute": "cheap"}])
    assert "provider=cuda" in str(comparison)


def test_compare_keeps_a_peak_that_falls_between_two_readings():
    peaks = iter([900, 700])  # the first is from before the step
    sampler = memory._Sampler(memory.Gauge(lambda: 100, "", interval=60, read_peak=lambda: next(peaks)))
    with sampler.running(nn.Identity()):
        pass
    assert sampler.memory(weights=0).peak == 600


@needs_dry_run
def test_measuring_values_opens_on_the_device():
    model, batch = build("own", torch.bfloat16)
    wrapped = wrapped_copy(model)
    for looking in ortlab.record(values=True), ortlab.watch(wrapped, every=1, stop=False):
        with looking, count_ort_runs() as runs:
            step(wrapped, batch)
        assert runs
