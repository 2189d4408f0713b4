"""Seeded random models that mix arithmetic with views, writes in place, stopped gradients and dropout."""

import random

import torch
from torch import nn

WIDTH = 4

# Each takes and gives [batch, WIDTH, WIDTH]. `{a}` and `{b}` are earlier values.
_FRESH = [
    *("{a} + {b}", "{a} * {b}", "{a} - 0.5 * {b}", "{a} / (1 + {b} * {b})", "{a} @ {b} / 4", "{a} * self.scale"),
    *("{a}.relu()", "{a}.tanh()", "{a}.sigmoid()", "F.gelu({a})", "F.silu({a})", "{a}.softmax(1)", "{a}.clone()"),
    *("self.linear({a})", "self.frozen({a})", "self.norm({a})", "self.batch_norm({a} + x)", "self.conv({a})"),
    *("F.dropout({a}, 0.3)", "F.dropout({a}.mT, 0.5)", "F.dropout1d({a}, 0.25)", "{a} + torch.randn_like({b})"),
    *("torch.cat([{a}[:, 2:], {b}[:, :2]], 1)", "torch.cat({a}.chunk(2, -1)[::-1], -1)", "{a}[:, self.order]"),
    *("torch.where({a} > 0.1, {a}, {b}[:, :1])", "{a} - {b}.mean(0)", "{a} * {b}.detach()", "{a}.sort(-1).values"),
    *("{a}.mT.contiguous()", "{a}.flip(1)", "{a}.cumsum(2) / {b}.shape[0]", "{a}.double().sin().float()"),
    "F.scaled_dot_product_attention({a}, {b}, {a}, dropout_p=0.2, is_causal=True)",
    "F.scaled_dot_product_attention(*[{a}.unflatten(2, (2, 2)).transpose(1, 2)] * 3).transpose(1, 2).flatten(2)",
]
_ALIASES = ["{a}", "{a}.mT", "{a}[:]", "{a}.detach()", "{a}.contiguous()", "{a}.flatten(1).unflatten(1, (4, 4))"]
_WRITES = [
    *("{a}.mul_(0.5)", "{a}.relu_()", "{a} += {b}.tanh()", "{a}.masked_fill_({b} > 0.3, 0.1)", "{a}.clamp_(-0.7, 0.7)"),
    *("{a}[:, 0] = 1.5", "{a}[..., 1::2] = {b}[..., :2].sin()", "{a}[:, 1:3, -1] = self.scale[:2]"),
    *("{a}[{b} > 0.2] = 0.25", "{a}[:, 1] += 1", "{a}[0].zero_()", "{a}.copy_({b}.cos())", "self.count += 1"),
    *("{a} += self.count", "F.dropout({a}, 0.2, inplace=True)"),
]
_OUTPUTS = ["{a}", "{a}", "{a}.sum()", "{a}[:, 1]", "{a}.argsort(stable=True).shape[0] * {b}"]


def source(seed):
    chance, names, lines = random.Random(seed), ["x", "y"], []

    def filled(patterns):
        return chance.choice(patterns).format(a=chance.choice(names[-2:]), b=chance.choice(names))

    for at in range(chance.randint(5, 14)):
        roll = chance.random()
        writes = roll < 0.25 and at > 1
        line = filled(_WRITES) if writes else f"v{at} = {filled(_ALIASES if roll > 0.85 else _FRESH)}"
        lines.append(f"with torch.no_grad(): {line}" if chance.random() < 0.08 else line)
        names += [] if writes else [f"v{at}"]
    extra = [chance.choice(_OUTPUTS).format(a=chance.choice(names), b=names[-1]) for _ in range(chance.randint(0, 2))]
    lines.append(f"return {', '.join([f'self.linear({names[-1]})', *extra])},")
    return "def forward(self, x, y):\n" + "".join(f"    {line}\n" for line in lines)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.frozen = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.norm, self.batch_norm = nn.LayerNorm(WIDTH, eps=0.1), nn.BatchNorm1d(WIDTH, eps=0.1)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.register_buffer("order", torch.tensor([3, 0, 0, -2]))
        self.register_buffer("count", torch.zeros(()))


def build(seed):
    namespace = {"torch": torch, "F": nn.functional, "__name__": __name__}
    exec(compile(source(seed), f"<random graph {seed}>", "exec"), namespace)
    torch.manual_seed(seed)
    return type("RandomGraph", (Layers,), {"forward": namespace["forward"]})()
