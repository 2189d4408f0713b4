"""PyTorch's own samples of every rule, in three dtypes. Without ORTLAB_CUDA, those of a few."""

import contextlib
import os
from dataclasses import replace

import pytest
import torch

from tests.engine.opinfo import catalogue, forms
from tests.engine.opinfo.extras import EXTRAS
from tests.engine.opinfo.harness import Compiled, GraphBreak, check, in_pytorch, outcome
from tests.engine.opinfo.names import IN_ORT
from tests.engine.test_half_samples import assert_as_close_to_float64, converted

from . import dry_run
from .place import DEVICE, DTYPES, PLACE, needs_dry_run, needs_numbers

IN_PYTORCH = """
    F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d F.adaptive_max_pool3d F.avg_pool1d
    F.avg_pool2d F.avg_pool3d F.batch_norm F.binary_cross_entropy F.conv1d F.conv2d F.conv3d F.conv_transpose1d
    F.conv_transpose2d F.conv_transpose3d F.cross_entropy F.embedding F.group_norm F.instance_norm
    F.interpolate:area F.interpolate:bicubic F.interpolate:bilinear F.interpolate:linear F.interpolate:nearest
    F.interpolate:trilinear F.linear_cross_entropy F.linear_cross_entropy:chunked
    F.linear_cross_entropy:chunked_none F.local_response_norm F.max_pool1d F.max_pool2d F.max_pool3d F.nll_loss
    F.one_hot F.scaled_dot_product_attention F.upsample_bilinear F.upsample_nearest __getitem__ cumsum gather
    index_add index_select logsumexp max:reduction_no_dim max:reduction_with_dim min:reduction_no_dim
    min:reduction_with_dim scatter scatter_add select_scatter slice_scatter take_along_dim F.adaptive_max_pool1d
""".split()  # noqa: SIM905
IN_PYTORCH += [
    "same padding",
    "nll_loss",
    "scatter of a number",
    "nearest",
    "grouped attention with dropout and shared queries",
    "assignment",
    "ceil_mode",
]
CASES = [(name, dtype) for name in (*IN_ORT, *EXTRAS) for dtype in DTYPES[: 1 if name in IN_PYTORCH else None]]
every_rule = pytest.mark.parametrize(("name", "dtype"), CASES if "ORTLAB_CUDA" in os.environ else CASES[::13], ids=str)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compiled_samples(name, dtype, count):
    """Those that reach ORT. An operator that the provider leaves to PyTorch has none, and must be listed."""
    if name in EXTRAS:
        samples = [EXTRAS[name].map(lambda each: each.to(DEVICE))]
    elif name not in catalogue.opinfos():
        pytest.skip("this release of torch does not have it")
    else:
        samples = [sample for sample, _ in catalogue.varied(name, None, count)]
    found = []
    for sample in (converted(each, dtype) for each in samples):
        with contextlib.suppress(GraphBreak):
            found += [(sample, compiled)] if (compiled := Compiled(sample)).targets else []
    assert dtype != torch.float32 or bool(found) != (name in IN_PYTORCH)
    return found


@needs_numbers
@every_rule
def test_a_rule_gives_pytorchs_numbers(name, dtype):
    for at, (sample, compiled) in enumerate(compiled_samples(name, dtype, count=3)):
        if dtype != torch.float32:
            assert_as_close_to_float64(sample, dtype)
        elif at or compiled.program.left_out:
            check(compiled, sample)
        else:
            sample = replace(
                sample, spared=frozenset(["large mean"] if PLACE == "cpu" and "layer_norm" in name else [])
            )
            for form in forms.FORMS if PLACE == "gpu" else forms.FORMS[:1]:
                form(sample, None)


@needs_dry_run
@every_rule
def test_a_rule_opens_on_the_device_and_never_waits(name, dtype):
    for sample, compiled in compiled_samples(name, dtype, count=1):
        if in_pytorch(sample) is None:  # PyTorch has no kernel for this dtype
            continue
        if dtype == torch.float32 and forms.sizes_in(sample):  # so that sizes are inputs
            with contextlib.suppress(GraphBreak):
                sample = sample.map(torch.Tensor.contiguous)
                compiled = Compiled(sample, symbolic=True)
        outcome(compiled, sample)
        counts = dry_run.counts_of(lambda: outcome(compiled, sample))  # noqa: B023
        assert (counts.waits, counts.copies_to_host) == (0, 0)
