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


def _llama(batch, **options):
    config = hub.LlamaConfig(vocab_size=300, num_key_value_heads=2, **SIZES, **{"use_cache": False} | options)
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(hub.LlamaForCausalLM(config), adapter), batch


def _gpt(batch):
    config = hub.GPT2Config(vocab_size=300, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return hub.GPT2LMHeadModel(config), batch


def text():
    return dict.fromkeys(("input_ids", "labels"), torch.randint(300, (4, 48)))


def dialogues():
    """The loss ignores the padding, and the first third of each."""
    real = padded(6, 48)["attention_mask"]
    tokens = torch.randint(300, real.shape)
    is_answer = real.bool() & (torch.arange(48) >= real.sum(1, keepdim=True) // 3)
    return {"input_ids": tokens, "attention_mask": real, "labels": tokens.where(is_answer, -100)}


MODELS = {
    "padded": lambda: _bert(**padded(8, 32)),
    "dense": lambda: _bert(input_ids=torch.randint(1000, (8, 32))),
    "llama": lambda **options: _llama(text(), **options),
    "chat": lambda: _llama(dialogues()),
    "gpt": lambda: _gpt(text()),
    "padded gpt": lambda: _gpt(dialogues()),
    "own": lambda: (Transformer(2, 32), {"tokens": torch.randint(50, (4, 24))}),
    "image": lambda: (ConvNet(), {"images": torch.randn(4, 3, 8, 8)}),
}


def build(name, dtype=torch.float32, **options):
    model, batch = MODELS[name](**options)
    return model.to(dtype), {key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()}


def step(model, batch, autocast=None, loss_of=lambda output: getattr(output, "loss", output)):
    """The loss and the gradients."""
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=bool(autocast)):
        output = model(**batch)
    loss = loss_of(output)
    loss.backward()
    return [loss.detach(), *(each.grad for each in model.parameters() if each.grad is not None)]
