"""Small models of the kinds that the GPU benchmark has, each with a batch."""

import peft
import torch
import transformers as hub

from benchmarks.jobs import padded
from tests.estimate.models import ConvNet, Transformer

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def _bert(**batch):
    model = hub.BertForSequenceClassification(hub.BertConfig(**SIZES))
    return model, batch | {"labels": torch.randint(2, (len(batch["input_ids"]),))}


def _llama():
    config = hub.LlamaConfig(vocab_size=300, num_key_value_heads=2, use_cache=False, **SIZES)
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tokens = torch.randint(300, (4, 48))
    return peft.get_peft_model(hub.LlamaForCausalLM(config), adapter), {"input_ids": tokens, "labels": tokens}


MODELS = {
    "padded": lambda: _bert(**padded(8, 32)),
    "dense": lambda: _bert(input_ids=torch.randint(1000, (8, 32))),
    "llama": _llama,
    "own": lambda: (Transformer(2, 32), {"tokens": torch.randint(50, (4, 24))}),
    "image": lambda: (ConvNet(), {"images": torch.randn(4, 3, 8, 8)}),
}


def build(name, dtype=torch.float32):
    model, batch = MODELS[name]()
    return model.to(dtype), {key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()}


def step(model, batch, autocast=None):
    """The loss and the gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=bool(autocast)):
        output = model(**batch)
    loss = getattr(output, "loss", output)
    loss.backward()
    return [loss.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]
