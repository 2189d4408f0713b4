import warnings

import pytest

import ortlab


@pytest.fixture(autouse=True)
def _without_warnings():
    with warnings.catch_warnings(action="error", category=ortlab.OrtlabWarning):
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
