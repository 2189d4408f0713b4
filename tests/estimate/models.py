"""Small models for estimates and for recompute in PyTorch, and outside measures of their memory."""

import contextlib
import copy
import gc

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import ortlab
from ortlab._base.nested import tensors_in


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        query, key, value = self.attention(self.norm(x)).chunk(3, -1)
        x = x + (query @ key.mT).softmax(-1) @ value
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, depth=3, width=16, dropout=0.1, longest=300):
        super().__init__()
        self.embed, self.position = nn.Embedding(50, width), nn.Embedding(longest, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 50)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(2, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.second = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Dropout(0.2))

    def forward(self, x):
        return x + self.second(self.first(x))


class ConvNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, width, 1), nn.Sequential(Residual(width), Residual(width))

    def forward(self, images):
        return self.blocks(self.stem(images)).square().mean()


class Net(nn.Module):
    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.body(self, x)


def tokens(batch, length, device="cpu"):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(0)).to(device)


def allocated_peak(model, *args, optimizer=None, run=None, **kwargs):
    """By the profiler's record of every allocation in a real step, plus what was there before it."""

    def step():
        output = (run or model)(*args, **kwargs)
        loss = getattr(output, "loss", output)
        del output
        loss.backward()
        if optimizer:
            optimizer.step()

    if optimizer:
        step()
    model.zero_grad()
    with contextlib.ExitStack() as stack:
        stack.callback(gc.enable)
        gc.disable()  # the garbage of earlier steps would count against this one
        profiler = stack.enter_context(profile(activities=[ProfilerActivity.CPU], profile_memory=True))
        step()
    model.zero_grad()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    state = [each for own in optimizer.state.values() for each in own.values()] if optimizer else []
    before = [*model.parameters(), *model.buffers(), *state, *args, *kwargs.values()]
    return int(changes.cumsum(0).max()) + sum(each.nbytes for each in tensors_in(before))


class Twins:
    """A plain model and a wrapped copy, which stays in PyTorch and so must give the very same numbers."""

    def __init__(self, model, *args, **options):
        self.plain, self.args = model, args
        self.wrapped = ortlab.wrap(copy.deepcopy(model), **options)

    def step(self, run=None):
        results = []
        for model in self.plain, self.wrapped:
            model.zero_grad()
            torch.manual_seed(1)
            loss = run(model) if run else model(*self.args)
            loss.backward()
            gradients = {name: each.grad for name, each in model.named_parameters()}
            results.append((loss, gradients, model.state_dict(), torch.rand(3, device=loss.device)))
        tolerance = 1e-11 if loss.dtype == torch.float64 else 1e-5
        torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
        return self
