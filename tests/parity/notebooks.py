"""Writes seeded notebooks: a small random model of blocks, and cells that edit it between its calls."""

import random

from .programs import Source

PRELUDE = """
import dataclasses, enum, math, threading
import torch
import torch.nn.functional as F
from torch import nn

DATA, IDS = torch.randn(5, 4), torch.tensor([0, 1, 2, 3, 0])

@dataclasses.dataclass
class Config:
    scale: float = 1.0

CONFIG = Config()

class Mode(enum.Enum):
    single, double = 1, 2

class Scaler:
    factor = 2
    def scale(self, h):
        return h / 2

class SubScaler(Scaler):
    def scale(self, h):
        return super().scale(h) * super().factor

class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.linear, self.other = nn.Linear(4, 4), nn.Linear(4, 4)
        self.conv, self.table = nn.Conv1d(1, 1, 3, padding=1), nn.Embedding(4, 4)
        self.norm = nn.BatchNorm1d(4, eps=0.1)
        self.config, self.mode, self.local = config, Mode.single, threading.local()
        self.sizes, self.zero, self.calls, self.log, self.notes = (2,), 0.0, 0, [], []
    def activate(self, h):
        return h.tanh()
    def forward(self, x, ids):
        return work(self, self.linear(x), x, ids)

class Special(Block):
    def activate(self, h):
        return super().activate(h) * 2

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blocks = nn.ModuleList(Block(config) for _ in range(3))
    def forward(self, x, ids):
        for block in self.blocks:
            x = block.activate(block(x, ids))
        return x

def build(config=CONFIG):
    global model, BLOCKS, CHOSEN, GAINS, MASKS
    model = Model(config)
    BLOCKS = list(model.blocks)
    CHOSEN, MASKS = {BLOCKS[1]}, {BLOCKS[2].linear.weight: torch.eye(4)}
    GAINS = {id(block): 1 + at / 2 for at, block in enumerate(BLOCKS)}

def tripled(function):
    return lambda *args, **kwargs: 3 * function(*args, **kwargs)

def state():
    return [(block.calls, block.log, block.notes) for block in BLOCKS], torch.rand(()).item()

build()
"""

# For each topic: lines of a block's forward, and cells that may follow a call. `block` is one of the model's.
TOPICS = {
    "identity": (
        ["h = h if self is BLOCKS[-1] else h.sin()", "h = h * 2 if self in CHOSEN else h", "h = h * GAINS[id(self)]"],
        ["BLOCKS.reverse()", "CHOSEN ^= {block}", "GAINS[id(block)] += 1", "model.blocks[0] = block"],
    ),
    "table of weights": (
        ["h = h @ MASKS[self.linear.weight] / 2 if self.linear.weight in MASKS else h"],
        ["MASKS[block.linear.weight] = torch.ones(4, 4)", "block.linear.weight = BLOCKS[2].linear.weight"],
    ),
    "tied modules": (
        ["h = self.other(h) * (2 if self.other is self.linear else 1)"],
        ["block.other = block.linear", "block.other = nn.Linear(4, 4)"],
    ),
    "tied weights": (
        ["h = self.other(h) * (2 if self.other.weight is self.linear.weight else 1)"],
        ["block.other.weight = block.linear.weight", "block.other.weight = nn.Parameter(torch.randn(4, 4))"],
    ),
    "shared lists": (
        ["self.log[:] = [len(self.log) % 2] * 2; h = h + len(self.notes); self.log.pop()"],
        ["block.notes = block.log", "block.notes = list(block.notes)"],
    ),
    "global data": (["h = (h @ DATA.T).softmax(-1) @ DATA + x"], ["build(); x = DATA", "x = DATA", "DATA = DATA + 1"]),
    "global config": (
        ["h = h * self.config.scale + CONFIG.scale", "h = h * CONFIG.scale * (1 if self.config == Config() else 3)"],
        ["block.config = Config(3.0)", "block.config = CONFIG", "CONFIG.scale += 1", "build(Config(0.5))"],
    ),
    "hooks": (
        ["h = self.other(h)"],
        [
            "block.other.register_forward_hook(lambda module, args, out: out * 2)",
            "block.register_forward_pre_hook(lambda module, args: (args[0] + 1, args[1]))",
            "hook_all(lambda module, args, out, target=block.other: out * 3 if module is target else None)",
        ],
    ),
    "subclasses": (
        ["h = SubScaler().scale(h)", "h = self.activate(h)"],
        [
            "Scaler.scale = lambda self, h: h.sin()",
            "Scaler.factor += 1",
            "block.__class__ = Special",
            "Block.activate = lambda self, h: h.cos()",
        ],
    ),
    "patched torch": (
        ["h = self.conv(h[:, None])[:, 0]", "h = F.normalize(self.conv(h[None, :1])[0] + h, eps=0.5)"],
        [
            "patch(nn.Conv1d, '_conv_forward', tripled(nn.Conv1d._conv_forward))",
            "patch(nn.Linear, '__call__', tripled(nn.Linear.__call__))",
            "patch(F, 'conv1d', tripled(F.conv1d))",
            "patch(torch.Tensor, 'norm', tripled(torch.Tensor.norm))",
            "patch(torch.Tensor, 'tanh', torch.Tensor.sin)",
            "block.conv._conv_forward = tripled(block.conv._conv_forward)",
        ],
    ),
    "equal constants": (
        ["h = h * (2 if isinstance(self.sizes[0], int) else 3)", "h = h * math.copysign(1, self.zero)"],
        ["block.sizes, block.zero = (2.0,), -0.0", "block.sizes, block.zero = (2,), 0.0"],
    ),
    "ordinary objects": (
        ["h = h * self.mode.value", "h = h * getattr(self.local, 'scale', 1.0)"],
        ["block.mode, block.local.scale = Mode.double, 2.0", "block.mode, block.local.scale = Mode.single, 0.5"],
    ),
    "bad batches": (
        ["self.calls += 1; h = F.dropout(self.norm(h)) + self.table(ids); self.log = [self.calls % 2]"],
        ["ids = IDS + 3"],
    ),
}
ANY_TIME = ["model.train(not model.training)", "block.requires_grad_(False)", "build()", "x = torch.randn(5, 4) * 2"]


class Notebook(Source):
    """`cells[k]` is run before call k, which is `model(x, ids)`."""

    def __init__(self, seed):
        rng, topics = random.Random(seed), list(TOPICS.values())
        first, *others = topics[seed % len(topics)], *rng.sample(topics, seed // len(topics) % 3)
        lines = [*first[0], *(rng.choice(each[0]) for each in others), "return h"]
        self.work = "def work(self, h, x, ids):\n" + "".join(f"    {line}\n" for line in lines)
        super().__init__(seed, PRELUDE + self.work)
        own = rng.sample(first[1], min(4, len(first[1])))
        more = [rng.choice([*ANY_TIME, *each[1]]) for each in others]
        edits = [f"block = BLOCKS[{rng.randrange(3)}]; {edit}" for edit in rng.sample(own + more, len(own + more))]
        self.cells = ["", *(cell for edit in edits for cell in (edit, ""))]

    def __str__(self):
        return f"seed {self.seed}\n{self.work}" + "\n".join(self.cells)
