"""Estimates for a GPU that is not there. The test in test_cuda.py holds them against one that is."""

import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional

import ortlab
from ortlab._base.torch_internals.as_on_cuda import as_on_cuda

from .models import Net


def operations(estimate):
    return {each.name for each in estimate.predictor.call.plain.tape.operations}


def test_each_operator_gives_the_dtype_that_cudas_autocast_gives():
    calls = {
        "linear": lambda half, full: functional.linear(full, full),
        "einsum": lambda half, full: torch.einsum("ij,ij->ij", full, full),
        "softmax": lambda half, full: half.softmax(0),
        "softmax to a dtype": lambda half, full: half.softmax(0, torch.bfloat16),
        "sum": lambda half, full: half.sum(0),
        "pow": lambda half, full: half**2,
        "layer_norm": lambda half, full: functional.layer_norm(half, [4]),
        "addcmul": lambda half, full: half.addcmul(half, half),
        "addcmul of both": lambda half, full: half.addcmul(half, full),
        "pad": lambda half, full: functional.pad(half, (1, 1), "reflect"),
        "gelu": lambda half, full: functional.gelu(half),
        "mse_loss": lambda half, full: functional.mse_loss(half, half),
    }

    def dtypes(device):
        was_on, before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        with FakeTensorMode():
            operands = [torch.empty(4, 4, dtype=each, device=device) for each in (torch.bfloat16, torch.float32)]
            try:
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, torch.bfloat16)
                return {name: call(*operands).dtype for name, call in calls.items()}
            finally:
                torch.set_autocast_enabled(device, was_on)
                torch.set_autocast_dtype(device, before)

    with as_on_cuda("cpu"):
        standing_in = dtypes("cpu")
    assert standing_in == dtypes("cuda") != dtypes("cpu")


@pytest.mark.parametrize(
    ("dtype", "has_mask", "heads", "kernel"),
    [
        (torch.bfloat16, False, 2, "_scaled_dot_product_flash_attention"),
        (torch.bfloat16, True, 4, "_scaled_dot_product_efficient_attention"),
        (torch.float32, False, 4, "_scaled_dot_product_efficient_attention"),
        (torch.float32, False, 2, "bmm"),
        (torch.float64, False, 4, "bmm"),
    ],
)
def test_the_kernel_of_attention(dtype, has_mask, heads, kernel):
    def body(net, x):
        query = net.layer(x).unflatten(2, (4, 16)).transpose(1, 2)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool) if has_mask else None
        key = query[:, :heads]
        return functional.scaled_dot_product_attention(query, key, key, mask, 0.1, enable_gqa=heads < 4).mean()

    model = Net(body, layer=nn.Linear(64, 64)).to(dtype)
    estimate = ortlab.estimate(model, torch.ones(2, 32, 64, dtype=dtype), device="cuda")
    scores = 2 * 4 * 2048**2 * dtype.itemsize
    assert kernel in operations(estimate) and (estimate.peak(length=2048) > scores) == (kernel == "bmm")
    assert "not been measured on a GPU" in str(estimate)


def test_dropout_keeps_a_byte_and_other_threads_keep_their_kernels():
    def body(net, x):
        thread = threading.Thread(target=lambda: seen.append(functional.dropout(nn.Parameter(torch.ones(1))).grad_fn))
        thread.start()
        thread.join()
        return functional.dropout(net.layer(x)).mean()

    seen = []
    footprint = ortlab.estimate(Net(body, layer=nn.Linear(1, 1024)), torch.ones(128, 1), device="cuda").footprint()
    assert max(footprint.course["activations"]) == 128 * 1024 + 512
    assert {each.name() for each in seen} == {"MulBackward0"}
    assert all(each % 512 == 0 for each in footprint.parts.values())


def test_optimizers_take_their_default_for_a_gpu():
    def scratch(optimizer, **options):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
        estimate = ortlab.estimate(
            model, torch.ones(2, 256), optimizer=optimizer(model.parameters(), **options), device="cuda"
        )
        return estimate.footprint().course["scratch"][-1] / (8 * 256 * 256 * 4)

    assert scratch(torch.optim.AdamW) == pytest.approx(1, abs=0.01)
    assert scratch(torch.optim.AdamW, fused=True) < 0.01 and scratch(torch.optim.Adafactor) < 0.3


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_cudas_autocast_around_a_meta_model_asks_for_a_gpu():
    model, x = Net(lambda net, x: net.layer(x).relu().mean(), layer=nn.Linear(8, 512)).to("meta"), torch.ones(4096, 8)
    with torch.autocast("cuda", torch.bfloat16):
        estimate = ortlab.estimate(model, x, within="24GB")
    assert estimate.device == "cuda" and "autocast to bfloat16" in str(estimate) and estimate.room == 0.9 * 23e9
    assert estimate.peak() == pytest.approx(ortlab.estimate(model, x, device="cuda").peak() / 2, rel=0.03)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_the_models_own_blocks_of_autocast_switch_it_off_and_on():
    @torch.autocast("cuda", enabled=False)
    def decorated(layer, x):
        return layer(x)

    def body(net, x):
        results = [net.layer(x), decorated(net.layer, x)]
        with torch.autocast("cuda", enabled=False):
            results.append(net.layer(x))
            with torch.autocast("cuda", torch.bfloat16):
                results.append(net.layer(x))
        results.append(net.layer(x))
        seen.add(tuple(each.itemsize for each in results))
        return sum(each.mean() for each in results)

    seen = set()
    model = Net(body, layer=nn.Linear(8, 8))
    with torch.autocast("cuda", torch.bfloat16):
        ortlab.estimate(model, torch.ones(2, 8), device="cuda")
    assert seen == {(2, 4, 4, 2, 2)}
    seen.clear()
    ortlab.estimate(model, torch.ones(2, 8), device="cuda")
    assert seen == {(4, 4, 4, 2, 4)} and torch.autocast("cuda", enabled=False).device == "cuda"
