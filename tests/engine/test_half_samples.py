"""PyTorch's own samples of every rule, in half precision.

ORTLAB_OPINFO=all   runs every rule in both dtypes, in place of a few
"""

import os

import pytest
import torch

from .opinfo import catalogue
from .opinfo.extras import EXTRAS
from .opinfo.harness import Compiled, GraphBreak, in_pytorch, outcome
from .opinfo.names import IN_ORT

HALVES = torch.bfloat16, torch.float16
CASES = [(name, dtype) for name in (*IN_ORT, *EXTRAS) for dtype in HALVES]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def converted(sample, dtype):
    return sample.map(lambda each: each.to(dtype) if each.is_floating_point() else each)


def error(actual, exact):
    return (
        (actual.double() - exact).where(exact.isfinite(), 0).nan_to_num(torch.inf).abs().max() if exact.numel() else 0
    )


def assert_as_close_to_float64(sample, dtype):
    theirs, exact = in_pytorch(sample), in_pytorch(converted(sample, torch.float64))
    if theirs is None or exact is None:  # PyTorch has no kernel for this dtype
        return
    try:
        ours = outcome(Compiled(sample), sample)
    except GraphBreak:
        return
    assert ours.keys() == theirs.keys()
    for part, plain in theirs.items():
        own, truth, where = ours[part], exact[part], f"{part} of {sample}"
        assert (own is None) == (plain is None), where
        if plain is not None:
            assert (own.dtype, own.shape) == (plain.dtype, plain.shape), where
            if plain.is_floating_point():  # with so few elements, one rounding either way is luck
                rounding = torch.finfo(dtype).eps * error(torch.zeros_like(truth), truth.double())
                assert error(own, truth.double()) <= 2 * error(plain, truth.double()) + rounding + 1e-6, where
            else:
                assert torch.equal(own, plain) or torch.equal(own, truth), where


@pytest.mark.parametrize(("name", "dtype"), CASES if os.environ.get("ORTLAB_OPINFO") else CASES[::11], ids=str)
def test_a_rule_is_as_close_to_float64_as_pytorch(name, dtype):
    samples = [EXTRAS[name]] if name in EXTRAS else [sample for sample, _ in catalogue.varied(name, None)]
    assert samples
    for sample in samples:
        assert_as_close_to_float64(converted(sample, dtype), dtype)
