"""Fine-tuning jobs on pretrained models, loaded and batched as their users do it.

`build(name)` returns the model itself and keyword arguments. A step is `model(**batch).loss.backward()`, so the caller
can see the logits. They need transformers and peft, and download five models from Hugging Face.
"""

from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
PADDED = ("classify", "masked_lm", "chat")
DENSE = ("causal_lm", "long", "image", "speech")
HALF = ("chat_as_loaded", "classify_half", "causal_lm_half")  # in bfloat16
NAMES = (*PADDED, *DENSE, *HALF)
IGNORED = -100
_BERT, _CHAT = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"


def padded(count: int, length: int, pad: int = 0) -> Batch:
    """Lengths run evenly from an eighth of the longest up to it, so about 56% of the tokens are real."""
    lengths = torch.linspace(length // 8, length, count).long()[torch.randperm(count)]
    is_real = torch.arange(length) < lengths[:, None]
    tokens = torch.randint(1000, 30000, (count, length))
    return {"input_ids": tokens.masked_fill(~is_real, pad), "attention_mask": is_real.long()}


def _dense(count: int, length: int, vocabulary: int) -> Batch:
    return dict.fromkeys(("input_ids", "labels"), torch.randint(vocabulary, (count, length)))


def _chat(scale: int, **loading: Any) -> tuple[nn.Module, Batch]:
    """LoRA on dialogues. The first third of each is a prompt, which the loss ignores."""
    import peft
    import transformers as hub

    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(hub.AutoModelForCausalLM.from_pretrained(_CHAT, **loading), adapter)
    batch = padded(4 * scale, 64, pad=2)
    lengths, places = batch["attention_mask"].sum(1, keepdim=True), torch.arange(64)
    is_answer = (places >= lengths // 3) & (places < lengths)
    return model, batch | {"labels": batch["input_ids"].where(is_answer, IGNORED)}


def _job(name: str, scale: int) -> tuple[nn.Module, Batch]:
    import transformers as hub

    hub.logging.set_verbosity_error()
    hub.logging.disable_progress_bar()
    match name:
        case "classify":
            model = hub.AutoModelForSequenceClassification.from_pretrained(_BERT)
            return model, padded(16 * scale, 48) | {"labels": torch.randint(2, (16 * scale,))}
        case "masked_lm":
            batch = padded(8 * scale, 64)
            is_asked = (torch.rand(8 * scale, 64) <= 0.15) & batch["attention_mask"].bool()
            labels = batch["input_ids"].where(is_asked, IGNORED)
            return hub.AutoModelForMaskedLM.from_pretrained(_BERT), batch | {"labels": labels}
        case "chat":
            return _chat(scale, dtype=torch.float32)
        case "chat_as_loaded":  # in bfloat16
            return _chat(scale)
        case "classify_half" | "causal_lm_half":
            model, batch = _job(name.removesuffix("_half"), scale)
            return model.bfloat16(), batch
        case "causal_lm":
            return hub.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), _dense(scale, 512, 50000)
        case "long":
            sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 2, "num_attention_heads": 8}
            config = hub.LlamaConfig(vocab_size=1000, max_position_embeddings=32768, use_cache=False, **sizes)
            return hub.LlamaForCausalLM(config), _dense(1, 4096 * scale, 1000)
        case "image":
            model = hub.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
            images = torch.randn(4 * scale, 3, 224, 224)
            return model, {"pixel_values": images, "labels": torch.randint(1000, (4 * scale,))}
        case "speech":
            model = hub.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
            return model, {"input_features": torch.randn(scale, 80, 3000), "labels": torch.randint(50000, (scale, 32))}
    raise ValueError(f"unknown job {name!r}; choose from {', '.join(NAMES)}")


def build(name: str, scale: int = 1) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    model, batch = _job(name, scale)
    return model.train(), batch
