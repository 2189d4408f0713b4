"""The ten training workloads of the benchmark.

`build(name)` returns a model in training mode and its arguments; calling the model gives a scalar loss.
`scale` multiplies the batch size. The last three need `transformers` and use random weights.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = ("tiny", "mlp", "gpt", "gpt_dropout", "moe", "cnn", "lstm", "bert", "gpt2", "llama")


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.net(x), y)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (t.view(batch, length, self.heads, -1).transpose(1, 2) for t in self.qkv(x).split(width, 2))
        if self.dropout:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout if self.training else 0)
        else:
            future = torch.full((length, length), -1e9).triu(1)
            y = (q @ k.transpose(-1, -2) / math.sqrt(width // self.heads) + future).softmax(-1) @ v
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Dispatch(torch.autograd.Function):
    """Sends tokens to expert slots; its tensors sit between non-tensor arguments."""

    @staticmethod
    def forward(ctx: Any, slots: int, tokens: Tensor, slot_of_token: Tensor, label: str) -> Tensor:
        ctx.save_for_backward(slot_of_token)
        return tokens.new_zeros(slots, tokens.shape[1]).index_add(0, slot_of_token, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad[ctx.saved_tensors[0]], None, None


class Experts(nn.Module):
    """Top-1 routing with a fixed capacity; tokens past it share one slot that is thrown away."""

    def __init__(self, width: int, count: int = 4) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(feed_forward(width) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        tokens, count = x.flatten(0, 1), len(self.experts)
        capacity = tokens.shape[0] // count
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        place = F.one_hot(choice, count).cumsum(0).gather(1, choice[:, None]).squeeze(1) - 1
        slot = torch.where(place < capacity, choice * capacity + place, count * capacity)
        routed = Dispatch.apply(count * capacity + 1, tokens, slot, "top1")
        parts = [expert(routed[i * capacity : (i + 1) * capacity]) for i, expert in enumerate(self.experts)]
        return (F.pad(torch.cat(parts), (0, 0, 0, 1))[slot] * gate[:, None]).view_as(x)


class Block(nn.Module):
    def __init__(self, width: int, dropout: float, mixer: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width, 4, dropout)
        self.norm2, self.mixer, self.drop = nn.LayerNorm(width), mixer(width), nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.mixer(self.norm2(x)))


class GPT(nn.Module):
    def __init__(
        self, depth: int = 6, width: int = 256, dropout: float = 0.0, mixer: Callable[[int], nn.Module] = feed_forward
    ) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(1000, width), nn.Parameter(torch.zeros(256, width))
        self.blocks = nn.ModuleList(Block(width, dropout, mixer) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()

        def conv_norm() -> tuple[nn.Module, nn.Module]:
            return nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)

        self.body = nn.Sequential(*conv_norm(), nn.ReLU(), *conv_norm())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


class LastState(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 256, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0][:, -1]


class HubLoss(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def _hub(name: str, scale: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    import transformers as hub

    if name == "bert":
        config = hub.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
        tokens = torch.randint(30000, (8 * scale, 128))
        model, labels = hub.BertForSequenceClassification(config), torch.randint(2, (8 * scale,))
    else:
        tokens = torch.randint(5000, (4 * scale, 256))
        common = {"vocab_size": 5000, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
        if name == "gpt2":
            model = hub.GPT2LMHeadModel(hub.GPT2Config(n_embd=384, n_layer=4, n_head=6, **common))
        else:
            sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
            model = hub.LlamaForCausalLM(hub.LlamaConfig(num_key_value_heads=2, **sizes, **common))
        labels = tokens.clone()
    return HubLoss(model).train(), (tokens, torch.ones_like(tokens), labels)


def build(name: str, scale: int = 1) -> tuple[nn.Module, tuple[Tensor, ...]]:
    torch.manual_seed(0)

    def labelled(batch: int, *shape: int) -> tuple[Tensor, Tensor]:
        return torch.randn(batch * scale, *shape), torch.randint(10, (batch * scale,))

    def text() -> tuple[Tensor, Tensor]:
        return torch.randint(1000, (4 * scale, 256)), torch.randint(1000, (4 * scale, 256))

    match name:
        case "tiny":
            layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
            return Classifier(*layers), labelled(32, 64)
        case "mlp":
            layers = nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10)
            return Classifier(*layers), labelled(256, 784)
        case "gpt":
            return GPT(), text()
        case "gpt_dropout":
            return GPT(dropout=0.1), text()
        case "moe":
            return GPT(depth=4, mixer=Experts), text()
        case "cnn":
            stem = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), Residual(32), nn.MaxPool2d(2)
            head = nn.Conv2d(32, 64, 3, padding=1), Residual(64), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            return Classifier(*stem, *head, nn.Linear(64, 10)), labelled(32, 3, 32, 32)
        case "lstm":
            return Classifier(LastState(), nn.Linear(256, 10)), labelled(32, 64, 64)
        case "bert" | "gpt2" | "llama":
            return _hub(name, scale)
    raise ValueError(f"unknown workload {name!r}; choose from {', '.join(NAMES)}")
