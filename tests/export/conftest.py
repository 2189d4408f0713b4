import warnings

import pytest
import torch

import ortlab


@pytest.fixture(autouse=True)
def _seeded_and_without_warnings():
    torch.manual_seed(0)
    with warnings.catch_warnings(action="error", category=ortlab.OrtlabWarning):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
