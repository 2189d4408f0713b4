import pytest
import torch
import transformers as hub

import ortlab
from tests.engine.comparing import assert_same
from tests.engine.halves import assert_as_close_as_pytorch
from tests.parity.harness import Twins

from . import models
from .models import share_outside_pytorch, training_step


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize("transposed", [False, True])
def test_runs_that_are_empty_or_leave_rows_over(transposed, gradients):
    hub.MixtralForCausalLM  # noqa: B018  (registers the operator)

    def product(x, weights, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights.transpose(1, 2) if transposed else weights, ends)

    weights = torch.randn((4, 5, 8) if transposed else (4, 8, 5), requires_grad=True)
    routings = (9, [2, 2, 7, 9]), (9, [0, 0, 0, 9]), (12, [5, 6, 8, 8]), (3, [0, 0, 0, 0])
    calls = [(torch.randn(rows, 8, requires_grad=True), weights, torch.tensor(ends).int()) for rows, ends in routings]
    assert_same(product, *calls, atol=1e-5, gradients=gradients)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe"])
def test_routing_changes_and_nothing_is_built(name):
    twins = Twins(getattr(models, name)()[0].train())
    for length in 8, 9, 12, 5:
        twins.agree(training_step(models.text(3, length)))
    assert len(ortlab.transitions(twins.wrapped)) == 2
    assert ortlab.report(twins.wrapped).flops_share > 0.95
    assert share_outside_pytorch(twins, training_step(models.text())) > 0.95


def test_experts_in_bfloat16():
    model, batch = models.mixtral(num_local_experts=2)  # every token meets both, so rounding cannot reroute one

    def call(model):
        if model.dtype == torch.float64:  # for which PyTorch has no grouped product
            model.set_experts_implementation("eager")
        output = model(**batch)
        return output.loss, output.logits

    model = assert_as_close_as_pytorch(model.bfloat16(), call, tracks_pytorch=True)
    assert "grouped_mm" not in str(ortlab.report(model))


def test_pytorchs_grouped_product_in_float32():
    def product(x, weights, ends):
        return torch.nn.functional.grouped_mm(x, weights.mT, offs=ends)

    weights = torch.randn(3, 8, 16, requires_grad=True)
    routings = (9, [2, 2, 9]), (12, [5, 6, 12])
    calls = [(torch.randn(rows, 16, requires_grad=True), weights, torch.tensor(ends).int()) for rows, ends in routings]
    assert_same(product, *calls, atol=1e-5)
