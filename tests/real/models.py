"""Small Hugging Face models with random weights, and the share of their work that leaves PyTorch."""

import torch
import transformers as hub

VOCABULARY = 60
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text(batch=3, length=8):
    tokens = torch.randint(3, VOCABULARY, (batch, length))
    mask = torch.ones_like(tokens)
    mask[0, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def distilbert():
    config = hub.DistilBertConfig(
        vocab_size=VOCABULARY, dim=16, hidden_dim=32, n_layers=2, n_heads=2, problem_type="single_label_classification"
    )
    return hub.DistilBertForSequenceClassification(config), text() | {"labels": torch.tensor([0, 1, 1])}


def llama():
    return hub.LlamaForCausalLM(hub.LlamaConfig(num_key_value_heads=1, **_SIZES, **_TOKENS)), text()


def t5():
    config = hub.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **_TOKENS)
    return hub.T5ForConditionalGeneration(config), text()


def mixtral(**options):
    config = hub.MixtralConfig(num_key_value_heads=1, **{"num_local_experts": 4} | options, **_SIZES, **_TOKENS)
    return hub.MixtralForCausalLM(config), text()


def mixtral_with_a_loop():
    return mixtral(experts_implementation="eager")


def qwen3_moe():
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config = hub.Qwen3MoeConfig(num_key_value_heads=1, **experts, **_SIZES, **_TOKENS)
    return hub.Qwen3MoeForCausalLM(config), text()


def _images():
    return {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([1, 0])}


def vit():
    return hub.ViTForImageClassification(hub.ViTConfig(image_size=16, patch_size=4, **_SIZES)), _images()


def resnet():
    config = hub.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hub.ResNetForImageClassification(config), _images() | {"pixel_values": torch.randn(2, 3, 32, 32)}


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    halves = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = hub.WhisperConfig(
        d_model=16, num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1, **halves, **_TOKENS
    )
    batch = {"input_features": torch.randn(3, 8, 20), "labels": text()["labels"]}
    return hub.WhisperForConditionalGeneration(config), batch


def share_outside_pytorch(twins, action):
    """Measured by PyTorch's profiler, not by ortlab. Call it last: it runs `action` on both sides."""

    def flops(model):
        with torch.profiler.profile(with_flops=True) as profile:
            action(model)
        return sum(event.flops for event in profile.events())

    action(twins.wrapped)  # a build checks itself against PyTorch
    return 1 - flops(twins.wrapped) / flops(twins.plain)


def training_step(batch):
    def step(model):
        model.zero_grad()
        output = model(**batch)
        output.loss.backward()
        return output.loss, output.logits

    return step
