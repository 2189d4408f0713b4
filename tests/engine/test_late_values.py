"""Every rule is warmed up on small, mild inputs, and then given large sizes, saturating values and exact cases.

ORTLAB_LATE=SEED   the long hunt: every operator, with more samples, at eight times the size
"""

import os

import pytest
import torch

from .opinfo import catalogue, late
from .opinfo.extras import EXTRAS
from .opinfo.harness import Compiled
from .opinfo.names import IN_ORT

LONG, GRADIENTS = os.environ.get("ORTLAB_LATE"), os.environ.get("ORTLAB_GRADIENTS")
SEED, SAMPLES, ELEMENTS = (int(LONG), 3, 1 << 20) if LONG else (0, 1, 1 << 17)
QUICK = """
    F.adaptive_avg_pool2d F.avg_pool1d F.batch_norm
    F.binary_cross_entropy_with_logits F.conv1d F.cross_entropy F.elu
    F.gelu F.group_norm F.hardsigmoid F.layer_norm F.linear F.logsigmoid F.mish F.mse_loss F.normalize F.rms_norm
    F.silu F.softplus addcdiv addcmul cos cumsum div:no_rounding_mode erf exp expm1 log log10 log1p log2 log_softmax
    logsumexp mean reciprocal rsqrt sigmoid sin softmax sqrt std sum tanh var
""".split()  # noqa: SIM905
ON_INTEGERS = """
    F.pad:constant abs add addcmul cumsum eq gather ge gt index_add le lt masked_fill maximum minimum mul neg outer
    scatter_add select_scatter slice_scatter square sub sum tril where
""".split()  # noqa: SIM905
# They add up fractions, so PyTorch meets a whole result only by the luck of its order of rounding.
ROUNDED = {
    *("addmm", "baddbmm", "F.cosine_similarity", "F.upsample_bilinear"),
    *("F.scaled_dot_product_attention", "grouped attention with dropout and shared queries"),
    *(f"F.interpolate:{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def _hunt(name, samples):
    torch.manual_seed(SEED)
    return sum(late.hunt(compiled, sample, ELEMENTS, name in ROUNDED) for sample, compiled in samples)


def _built(name, dtype=None):
    """With symbolic sizes, unless the operator runs in ORT only at fixed ones."""
    found = catalogue.varied(name, GRADIENTS, SAMPLES, tries=2 * SAMPLES, dtype=dtype, symbolic=True)
    return found or catalogue.varied(name, GRADIENTS, SAMPLES, dtype=dtype)


@pytest.mark.parametrize("name", [name for name in IN_ORT if name != "F.one_hot"] if LONG else QUICK)
def test_an_operator(name):
    assert _hunt(name, _built(name))


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_an_operator_on_integers(name):
    assert _hunt(name, _built(name, torch.int64))


@pytest.mark.parametrize("name", EXTRAS if LONG else ["clamp", "integer clamp", "integer division", "powers"])
def test_an_overload_without_samples(name):
    compiled = Compiled(EXTRAS[name], GRADIENTS, symbolic=True)
    assert _hunt(name, [(EXTRAS[name], Compiled(EXTRAS[name], GRADIENTS) if compiled.program.left_out else compiled)])
