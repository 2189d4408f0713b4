"""Whole steps on the CUDA provider."""

import copy
import os

import pytest
import torch
from torch import nn

import ortlab
from ortlab._engine import providers
from ortlab._engine.providers import cuda
from ortlab._engine.run.rows import RowPacker
from ortlab._ir.graph import HEAVY
from ortlab._step.step import skipped_share
from ortlab._tools.inspection import describe
from tests.support import count_ort_runs

from . import dry_run
from .models import MODELS, build, step
from .place import needs_dry_run, needs_numbers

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
@pytest.mark.parametrize("name", ["padded", "llama", "own"] if ALL else ["own"])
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


def test_a_dense_batch_is_looked_at_once(monkeypatch):
    model, batch = build("dense")
    wrapped, looks, look = wrapped_copy(model), [], RowPacker._live_flags
    monkeypatch.setattr(RowPacker, "_live_flags", lambda *args: looks.append(1) or look(*args))
    for _ in range(3):
        step(wrapped, batch)
    assert len(looks) == 1 and skipped_share(describe(wrapped).nodes) > 0.2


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
        for length in 24, 16, 16:  # the second makes sizes symbolic
            some = {key: each[:, :length].contiguous() if each.dim() > 1 else each for key, each in batch.items()}
            counts = dry_run.counts_of(lambda: step(wrapped, some, autocast))  # noqa: B023
        nodes = [node for node in describe(wrapped).nodes if node.runs_in == "ort"]

        assert (counts.waits, counts.copies_to_host) == (0, 0) and 0 < counts.launches < len(nodes)


@needs_numbers
def test_a_write_behind_autograds_back_is_raised_by_a_later_call():
    wrapped, x = ortlab.wrap(nn.Sequential(nn.Linear(300, 300), nn.GELU(), nn.Linear(300, 3))), torch.randn(40, 300)
    ortlab.set_recompute(wrapped, "layers")
    for _ in range(2):
        wrapped(x).sum().backward()
    loss = wrapped(x).sum()
    wrapped[0].weight.data.neg_()
    loss.backward()
    providers.for_device(x.device).wait(x.device)
    with pytest.raises(RuntimeError, match=r"an earlier backward pass on the GPU were wrong.*through .data"):
        wrapped(x)
    wrapped(x).sum().backward()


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


@needs_dry_run
def test_measuring_values_opens_on_the_device():
    model, batch = build("own", torch.bfloat16)
    wrapped = wrapped_copy(model)
    for looking in ortlab.record(values=True), ortlab.watch(wrapped, every=1, stop=False):
        with looking, count_ort_runs() as runs:
            step(wrapped, batch)
        assert runs
