"""A session's memory, streams, settings and placement. A dry run shows what ORT is asked; a GPU, what comes of it."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base import ort_internals
from ortlab._engine.providers import cuda
from ortlab._engine.providers.cuda import session
from tests.support import count_ort_runs

from . import stand_ins
from .models import build, step
from .place import PLACE, needs_dry_run, needs_gpu

pytestmark = pytest.mark.skipif(PLACE == "cpu", reason="needs ORTLAB_CUDA=gpu or dry")
SECOND = 2 * 10**9  # of a GPU's clock, or more


class Net(nn.Sequential):
    def __init__(self, width=256):
        super().__init__(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))

    def forward(self, x):
        return super().forward(x).square().mean()


def twins(width=256, rows=64):
    model = Net(width)
    return model, ortlab.wrap(copy.deepcopy(model)), {"x": torch.randn(rows, width)}


def assert_same_step(model, wrapped, batch):
    with count_ort_runs() as runs:
        results = step(wrapped, batch)
    assert runs
    if PLACE == "gpu":
        torch.testing.assert_close(results, step(model, batch), rtol=2e-4, atol=2e-6)


def test_results_are_pytorchs_own_and_ort_keeps_nothing_of_a_step():
    _, wrapped, batch = twins()
    step(wrapped, batch)
    gc.collect()
    held = len(session._allocator.blocks)
    loss, *gradients = step(wrapped, batch)
    assert len(session._allocator.blocks) == held
    assert all(each.untyped_storage().resizable() for each in (loss, *gradients))


def test_running_out_of_memory_is_pytorchs_error_and_loses_nothing(monkeypatch):
    model, wrapped, batch = twins()
    assert_same_step(model, wrapped, batch)
    gc.collect()
    held, storage = len(session._allocator.blocks), session.torch.UntypedStorage
    for given in range(4):
        sizes = iter([None] * given + [1 << 44])

        def allocate(size, device, sizes=sizes):
            if PLACE == "dry" and (asked := next(sizes)):
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {asked}")
            return storage(size if PLACE == "dry" else next(sizes) or size, device=device)

        with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            patch.setattr(session, "torch", stand_ins.TorchWith(session.torch, UntypedStorage=allocate))
            wrapped(**batch)
        assert len(session._allocator.blocks) == held
        assert_same_step(model, wrapped, batch)


@needs_gpu
def test_a_batch_that_does_not_fit():
    class Outer(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return (hidden @ hidden.T).tanh().mean()

    model, small = Outer(8, 8), {"x": torch.randn(16, 8)}
    wrapped = ortlab.wrap(copy.deepcopy(model))
    assert_same_step(model, wrapped, small)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step(wrapped, {"x": torch.randn(20000, 8)})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same_step(model, wrapped, small)


def test_tf32_and_determinism_follow_pytorch(monkeypatch):
    opened, open_session = [], ort_internals.open_session

    def noting(model, options, **providers):
        opened.append((providers[session.CUDA]["use_tf32"], options.use_deterministic_compute))
        return open_session(model, options, **providers)

    model, wrapped, batch = twins()
    monkeypatch.setattr(ort_internals, "open_session", noting)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    assert_same_step(model, wrapped, batch)
    exact = step(wrapped, batch)
    try:
        torch.set_float32_matmul_precision("high")
        rough = step(wrapped, batch)
        torch.use_deterministic_algorithms(True)
        repeats = step(wrapped, batch), step(wrapped, batch)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
    assert list(dict.fromkeys(opened)) == [("0", False), ("1", False), ("1", True)]
    if PLACE == "gpu":
        assert all(map(torch.equal, *repeats))
        assert torch.equal(exact[1], rough[1]) == (torch.cuda.get_device_capability() < (8, 0))


def test_a_node_that_would_run_on_the_cpu_leaves_its_region_to_pytorch(monkeypatch, safety_net):
    def with_sinh(rewriter, node, inputs):
        return inputs[0].apply("Sinh") if node.op == "Tanh" else None

    monkeypatch.setattr(cuda.CudaProvider, "passes", (*cuda.CudaProvider.passes, with_sinh))
    monkeypatch.setattr(stand_ins.CheckSchedule, "is_due", lambda *_: True)
    model, wrapped, batch = twins()
    with pytest.warns(ortlab.OrtlabWarning) as caught:
        torch.testing.assert_close(step(wrapped, batch), step(model, batch))
    assert "would leave Sinh in float32 to the CPU" in str(caught[0].message)


def test_an_input_at_an_odd_address_is_copied():
    model, wrapped, _ = twins()
    assert_same_step(model, wrapped, {"x": torch.randn(64 * 256 + 1)[1:].view(64, 256)})


@needs_dry_run
def test_a_side_stream_and_orts_wait_for_each_other(monkeypatch):
    _, wrapped, batch = twins()
    step(wrapped, batch)
    log = stand_ins.CUDA.log
    assert not log
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: log.append(f"kept for {stream.name}"))
    with stand_ins.CUDA.stream(stand_ins.Stream("side", log)):
        wrapped(**batch)
    assert list(dict.fromkeys(log)) == ["default waits for side", "side waits for default", "kept for side"]
    log.clear()


@needs_gpu
@pytest.mark.parametrize("is_side_slow", [True, False])
def test_a_side_stream(is_side_slow):
    """Whichever stream is held up, the other must not run ahead."""
    model, wrapped, batch = twins(1024, 4096)
    assert_same_step(model, wrapped, batch)
    side, expected = torch.cuda.Stream(), step(model, {"x": batch["x"] * 2})
    torch.cuda.synchronize()
    for _ in range(3):
        with torch.cuda.stream(side if is_side_slow else torch.cuda.default_stream()):
            torch.cuda._sleep(SECOND // 10)
        with torch.cuda.stream(side):
            results = [each.clone() for each in step(wrapped, {"x": batch["x"] * 2})]
        torch.cuda.synchronize()
        torch.testing.assert_close(results, expected, rtol=2e-4, atol=2e-6)


@needs_gpu
@pytest.mark.parametrize("recompute", ["off", "layers"])
@pytest.mark.parametrize("name", ["own", "dense", "llama"])
def test_a_steady_dense_step_is_queued_without_waiting(name, recompute):
    model, batch = build(name, torch.bfloat16)
    wrapped = ortlab.wrap(model, recompute=recompute)
    for _ in range(8):
        step(wrapped, batch)
    torch.cuda._sleep(2 * SECOND)
    asleep = torch.cuda.current_stream().record_event()
    with count_ort_runs() as runs:
        step(wrapped, batch)
    assert runs and not asleep.query()


@needs_gpu
def test_compare_finds_the_allocators_own_peak():
    model, _, batch = twins(1024, 4096)
    step(model, batch)
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(**batch).backward()
    added = torch.cuda.max_memory_allocated() - before
    memory = ortlab.compare(model, kwargs=batch, settings=[{"provider": "cuda"}])._findings.entries[0].memory
    assert memory.peak - memory.weights == pytest.approx(added, rel=0.05)


@needs_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_two_gpus():
    class Split(Net):
        def forward(self, x):
            return self[2](self[1](self[0](x)).to("cuda:1")).square().mean()

    model = Split()
    model[2].to("cuda:1")
    assert_same_step(model, ortlab.wrap(copy.deepcopy(model)), {"x": torch.randn(64, 256)})
    assert torch.cuda.current_device() == 0


@needs_dry_run
def test_a_missing_library_is_named():
    code = "import torch, ortlab; torch.cuda.is_available = lambda: True; "
    code += "torch.cuda.device = __import__('contextlib').nullcontext; torch.cuda.current_device = lambda: 0; "
    code += "ortlab.wrap(torch.nn.Linear(2, 2), provider='cuda')"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert "provider='cuda' cannot run here" in error and "cannot open shared object file" in error.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
def test_a_cuda_graph_captures_pytorchs_kernels(monkeypatch):
    """It comes last, since a capture that fails spoils the generator."""
    model, wrapped, batch = twins()
    with torch.no_grad():
        expected = model(**batch)
        wrapped(**batch)
        if PLACE == "dry":
            monkeypatch.setattr(stand_ins.CUDA, "is_capturing", True)
            result = wrapped(**batch)
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = wrapped(**batch)
            graph.replay()
    torch.testing.assert_close(result, expected)
    assert "a CUDA graph is being captured" in str(ortlab.report(wrapped))
