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

from . import stand_ins

PLACE = os.environ.get("ORTLAB_CUDA", "cpu")
assert PLACE in ("gpu", "dry", "cpu"), __doc__
DEVICE = "cuda" if PLACE == "gpu" else "cpu"
DTYPES = torch.float32, torch.bfloat16, torch.float16

needs_gpu = pytest.mark.skipif(PLACE != "gpu", reason="needs ORTLAB_CUDA=gpu")
needs_dry_run = pytest.mark.skipif(PLACE != "dry", reason="needs ORTLAB_CUDA=dry")
needs_numbers = pytest.mark.skipif(PLACE == "dry", reason="a dry run computes nothing")

NOT_FOR_A_GPU = {
    "an index out of range ends the CUDA context, in plain PyTorch too": [
        "test_an_index_out_of_range",
        "test_errors_of_operators_reach_the_users_handlers",
        "test_an_error_within_a_mode_leaves_none_on",
        "test_a_failing_graph_leaves_what_python_leaves",
        "test_a_program_does_what_plain_python_does",
        "test_every_call_does_what_plain_python_does",
    ],
    "strict=True refuses attention, which is PyTorch's on a GPU": ["test_inference_of_an_encoder_layer"],
    "it is the CPU's autocast; test_steps.py has the GPU's": ["test_autocast"],
    "a traced torch.tensor() does not follow the default device": ["test_operator[index_add]"],
    "the model itself needs the CPU": [
        "test_operator[attention to nothing]",
        "test_filling[a generator]",
        "test_filling[numpy]",
        "test_function[numpy]",
        "test_function[allow_in_graph]",
        "test_its_exception_reaches_the_user",
        "test_recurrent_layers",
        "test_an_argument_that_once_was_a_global",
    ],
}


def pytest_collection_modifyitems(items):
    reasons = {name: reason for reason, names in NOT_FOR_A_GPU.items() for name in names}
    for item in items:
        if reason := reasons.get(item.originalname) or reasons.get(item.name):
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
    with torch.device(DEVICE) if PLACE == "gpu" else contextlib.nullcontext():
        yield
