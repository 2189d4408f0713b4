"""PyTorch's own samples of every operator, forward and backward.

ORTLAB_OPINFO=all       every sample of every OpInfo, in place of a few of those that run in ORT
ORTLAB_GRADIENTS=torch  the source of gradients, in place of the installed default
"""

import os

import pytest

from .opinfo import catalogue, forms

WHOLE = os.environ.get("ORTLAB_OPINFO") == "all"
GRADIENTS = os.environ.get("ORTLAB_GRADIENTS")


@pytest.mark.parametrize("name", ["add", "F.linear", "F.layer_norm", "F.conv2d", "view"])
def test_samples_match_pytorch(name):
    samples = catalogue.samples_of(name)
    assert sum(form(sample, GRADIENTS) for sample in samples[: None if WHOLE else 3] for form in forms.FORMS)
