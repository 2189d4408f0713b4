"""Estimates for quantized models, against bitsandbytes' own kernels for the CPU."""

import bitsandbytes
import peft
import pytest
import torch
import transformers
from torch import nn

import ortlab
from ortlab._base.nested import tensors_in

from .models import Net, allocated_peak, tokens

CONFIGS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).save_pretrained(folder)

    def load(weights=None):
        options = {"quantization_config": transformers.BitsAndBytesConfig(**CONFIGS[weights])} if weights else {}
        model = transformers.LlamaForCausalLM.from_pretrained(folder, device_map="cpu", use_cache=False, **options)
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()

    return load


def call(batch, length):
    return {"input_ids": tokens(batch, length), "labels": tokens(batch, length)}


def measured(model, batch, optimizer=None):
    peak = allocated_peak(model, optimizer=optimizer, **batch)
    states = [getattr(each, "quant_state", None) or getattr(each, "state", None) for each in model.modules()]
    scales = [getattr(each, "SCB", each) for each in states]
    return peak + sum(each.nbytes for each in tensors_in(scales, enters_objects=True))


@pytest.mark.parametrize("weights", CONFIGS)
def test_a_model_that_is_or_would_be_quantized(load, weights):
    model = load(weights)
    optimizer = bitsandbytes.optim.AdamW8bit([each for each in model.parameters() if each.requires_grad])
    as_it_is = ortlab.estimate(model, kwargs=call(2, 8), optimizer=optimizer)
    as_if = ortlab.estimate(load().to("meta"), kwargs=call(2, 8), optimizer="adamw_8bit", weights=weights)
    assert not optimizer.state
    for batch, length in (1, 8), (4, 64):
        expected = pytest.approx(measured(model, call(batch, length), optimizer), rel=0.03)
        assert as_it_is.peak(batch=batch, length=length) == expected == as_if.peak(batch=batch, length=length)
    for row in as_it_is.rows[1:]:
        exec(row.code, {"model": (model := load(weights))})
        peak = as_it_is.peak(row.setting, batch=4, length=64) - row.parts["optimizer"]
        assert peak == pytest.approx(measured(model, call(4, 64)), rel=0.1), row.setting


def test_without_adapters_the_linear_layers_are_frozen():
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256, bias=False))
    parts = ortlab.estimate(model, torch.ones(2, 256), optimizer="AdamW", weights="int8").rows[0].parts
    assert parts["weights"] == 256 * 256 + 3 * 4 * 256 and parts["optimizer"] < 5000
    assert model[1].weight.requires_grad
    with pytest.raises(ValueError, match="no linear layer"):
        ortlab.estimate(model[0], torch.ones(2, 256), weights="nf4")


def test_a_quantized_layer_that_is_given_a_single_vector():
    model = Net(lambda net, x: (x + net.layer(x.mean(0))).sum(), layer=nn.Linear(64, 64))
    estimate = ortlab.estimate(model, torch.ones(2, 64), weights="nf4")
    assert max(estimate.footprint().course["gradients"]) == model.layer.bias.nbytes
