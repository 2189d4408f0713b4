"""What the tutorials share: the digits, a small transformer that reads them, and ways to weigh and cap memory."""

import contextlib
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.nn.functional as F
from torch import nn

DATA = Path(__file__).resolve().parents[1] / "data"


def load_digits():
    """1,797 handwritten digits as 8 x 8 images between 0 and 1, and their labels. The credit is in data/README.md."""
    table = torch.from_numpy(np.loadtxt(DATA / "digits.csv", delimiter=",", dtype=np.int64))
    return (table[:, :64] / 16).view(-1, 8, 8), table[:, 64].clone()


class Attention(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in self.qkv(x).split(width, 2))
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.out(mixed.transpose(1, 2).reshape(batch, length, width))


def feed_forward(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    def __init__(self, width, dropout, mlp):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width)
        self.norm2, self.mlp = nn.LayerNorm(width), mlp(width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.mlp(self.norm2(x)))


class DigitTransformer(nn.Module):
    """Reads an image as a sequence of its eight rows, and returns a score for each digit."""

    def __init__(self, width=64, depth=2, dropout=0.1, mlp=feed_forward):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.position = nn.Parameter(torch.randn(8, width) / 2)
        self.blocks = nn.ModuleList(Block(width, dropout, mlp) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.embed(images) + self.position
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x).mean(1))


def bytes_kept_for_backward(model, images):
    """Calls the model, and adds up the memory that autograd is given to keep, weights and inputs aside."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    for tensor in images, *model.parameters():
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values())


def run_under_memory_cap(source, cap):
    """Runs Python source in a new process, and kills it if it passes `cap` bytes, as a container or a cluster would."""
    peak = 0
    with psutil.Popen([sys.executable, "-c", source], cwd=Path(__file__).parent) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, job.memory_info().rss)
            if peak > cap:
                job.kill()
                return f"Killed: the job passed its cap of {cap / 1e9:.2f} GB."
            time.sleep(0.005)
    return f"{'Failed' if job.returncode else 'Finished'}, with a peak of {peak / 1e9:.2f} GB."
