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
from ortlab._engine.providers import cuda
from ortlab._engine.providers.base import Provider
from tests.parity.notebooks import Notebook
from tests.parity.programs import Program

from . import stand_ins

PLACE = os.environ.get("ORTLAB_CUDA", "cpu")
assert PLACE in ("gpu", "dry", "cpu"), __doc__
DEVICE = "cuda" if PLACE == "gpu" else "cpu"
DTYPES = torch.float32, torch.bfloat16, torch.float16

needs_gpu = pytest.mark.skipif(PLACE != "gpu", reason="needs ORTLAB_CUDA=gpu")
needs_dry_run = pytest.mark.skipif(PLACE != "dry", reason="needs ORTLAB_CUDA=dry")
needs_numbers = pytest.mark.skipif(PLACE == "dry", reason="a dry run computes nothing")

OUT_OF_RANGE = {
    "test_an_index_out_of_range",
    "test_errors_of_operators_reach_the_users_handlers",
    "test_an_error_within_a_mode_leaves_none_on",
    "test_a_failing_graph_leaves_what_python_leaves",
}


def reason_to_skip(item):
    name = item.originalname
    if name == "test_autocast":
        return "it expects the CPU's products, which skip autocast's rounding; test_steps.py has the GPU's"
    is_out_of_range = name in OUT_OF_RANGE
    if name == "test_a_program_does_what_plain_python_does":
        is_out_of_range = "IndexError" in Program(item.callspec.params["seed"]).forward
    elif name == "test_every_call_does_what_plain_python_does":
        is_out_of_range = any("IDS + 3" in cell for cell in Notebook(item.callspec.params["seed"]).cells)
    return "an index out of range ends the CUDA context, in plain PyTorch too" if is_out_of_range else None


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch, request):
    """New tensors are on the device, and every wrapper takes the provider."""
    check_options = engine.check_options
    monkeypatch.setattr(engine, "check_options", lambda **given: check_options(**given | {"provider": "cuda"}))
    if not request.path.match("cuda/test_steps.py"):  # so that every rule is tried in ORT, also without a product
        monkeypatch.setattr(cuda.CudaProvider, "handicap", Provider.handicap)
    if PLACE != "gpu":
        stand_ins.install(monkeypatch, is_dry=PLACE == "dry")
    for name, value in list(vars(request.module).items()):
        if isinstance(value, torch.Tensor):
            monkeypatch.setattr(request.module, name, value.to(DEVICE))
    with torch.device(DEVICE) if PLACE == "gpu" else contextlib.nullcontext():
        yield
