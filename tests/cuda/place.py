"""Where the CUDA provider's tests run. As a plugin, `-p tests.cuda.place` puts any other tests there too.

ORTLAB_CUDA=gpu   on a GPU
ORTLAB_CUDA=dry   on onnxruntime-gpu over libraries that do nothing, so that no number is compared
ORTLAB_CUDA=cpu   the same graphs on the CPU's kernels; the default
"""

import contextlib
import os

import pytest
import torch

from ortlab._engine import engine

from . import stand_ins

PLACE = os.environ.get("ORTLAB_CUDA", "cpu")
assert PLACE in ("gpu", "dry", "cpu"), __doc__
DEVICE = "cuda" if PLACE == "gpu" else "cpu"
DTYPES = torch.float32, torch.bfloat16, torch.float16

needs_gpu = pytest.mark.skipif(PLACE != "gpu", reason="needs ORTLAB_CUDA=gpu")
needs_dry_run = pytest.mark.skipif(PLACE != "dry", reason="needs ORTLAB_CUDA=dry")
needs_numbers = pytest.mark.skipif(PLACE == "dry", reason="a dry run computes nothing")


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch):
    """New tensors are on the device, and every wrapper takes the provider."""
    check_options = engine.check_options
    monkeypatch.setattr(engine, "check_options", lambda **given: check_options(**given | {"provider": "cuda"}))
    if PLACE != "gpu":
        stand_ins.install(monkeypatch, is_dry=PLACE == "dry")
    with torch.device(DEVICE) if PLACE == "gpu" else contextlib.nullcontext():
        yield
