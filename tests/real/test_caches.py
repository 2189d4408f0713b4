"""Blocks of transformers that fill a KV cache leave the cache that PyTorch leaves."""

import functools

import pytest
import transformers as hub

from tests.parity.harness import Twins

from .models import VOCABULARY, text

SETTINGS = {
    "llama": {"num_key_value_heads": 1},
    "gpt2": {},
    "gemma2": {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 4},  # every other layer has the window
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_cache_that_a_step_leaves(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hub.AutoConfig.for_model(kind, **sizes, **tokens, **SETTINGS[kind])
    twins = Twins(hub.AutoModelForCausalLM.from_config(config).train())

    def step(model, batch):
        output = model(**batch)
        cached = [(layer.keys, layer.values) for layer in output.past_key_values.layers]
        (output.loss + cached[1][0].square().mean()).backward()
        return output.logits, cached

    for length in (8, 11) if kind == "llama" else (8,):  # the second is traced with symbolic sizes
        twins.agree(functools.partial(step, batch=text(length=length)))
