"""Custom autograd Functions and checkpoints."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from .harness import WIDTH, Sandwich, Twins, rows


class Product(Function):
    @staticmethod
    def forward(ctx, scale, left, options, right, name):
        assert (options, name) == ({"k": [1, None]}, "product")
        ctx.scale = scale
        ctx.save_for_backward(left, right)
        return scale * left * right

    @staticmethod
    def backward(ctx, grad):
        left, right = ctx.saved_tensors
        return None, ctx.scale * grad * right, None, ctx.scale * grad * left, None


class Quantize(Function):
    @staticmethod
    def forward(x, levels=4):
        return (x * levels).round() / levels

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.levels = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.levels, None


class Foreign(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().cpu().numpy() ** 2).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Fork(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        winner = x.argmax(-1)
        ctx.mark_non_differentiable(winner)
        return x + 1, winner, x - 1

    @staticmethod
    def backward(ctx, first, winner, second):
        assert first is None
        return 5 * second


class Scaled(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return None if ctx.factor is None else ctx.factor * grad, None


class Nested(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            x.sin().backward(grad)
        return x.grad


@torch.compiler.allow_in_graph
class Allowed(Foreign):
    pass


quantize = Quantize.apply
FILLINGS = {
    "mixed arguments": lambda self, h: Product.apply(1.5, h, {"k": [1, None]}, h.cos(), "product"),
    "setup_context": lambda self, h: Quantize.apply(h, 8),
    "alias, used twice": lambda self, h: quantize(h) * quantize(h + 1),
    "numpy": lambda self, h: Foreign.apply(h),
    "allow_in_graph": lambda self, h: Allowed.apply(h),
    "mark_dirty": lambda self, h: Dirty.apply(h) * h,
    "unused outputs": lambda self, h: Fork.apply(h)[2],
    "no gradient": lambda self, h: Scaled.apply(h, None),
    "nested backward": lambda self, h: Nested.apply(h),
}


@pytest.mark.parametrize("name", FILLINGS)
def test_function(name):
    twins = Twins(Sandwich(FILLINGS[name]))
    for count in 4, 4, 7:
        twins.step(rows(count))


def test_an_argument_that_changes_at_every_step():
    twins = Twins(Sandwich(lambda self, h: Scaled.apply(h, self.factor), factor=0.0))
    for step in range(8):
        twins.plain.factor = twins.wrapped.factor = -step / 3
        twins.step(rows())


def test_two_calls_share_one_backward():
    first, second = rows(), rows()
    Twins(Sandwich(FILLINGS["mixed arguments"])).agree(lambda model: (model(first) @ model(second).T).sum().backward())


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_its_exception_reaches_the_user(phase):
    def fail(ctx, value):
        raise KeyError(phase)

    broken = type("Broken", (Foreign,), {phase: staticmethod(fail)})
    twins = Twins(Sandwich(lambda self, h, function: function.apply(h)))
    with pytest.raises(KeyError, match=phase):
        twins.wrapped(rows(), broken).sum().backward()
    twins.step(rows(), Foreign)


def layers(count):
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), nn.Tanh()) for _ in range(count)))


def in_a_loop(self, h, reentrant):
    for layer in self.layers:
        h = h + checkpoint(layer, h, use_reentrant=reentrant)
    return h


def shapes_differ(self, h, reentrant):
    """The second call makes a symbolic trace that also fits the first, before backward runs the first again."""
    return torch.cat([checkpoint(self.layers, part, use_reentrant=reentrant) for part in (h[:2], h, h[1:])])


CHECKPOINTS = {
    "function": lambda self, h, kind: checkpoint(lambda t: dropout(self.bottom(t)), h.tanh(), use_reentrant=kind),
    "loop": in_a_loop,
    "shapes differ": shapes_differ,
    "sequential": lambda self, h, kind: checkpoint_sequential(self.layers, 2, h, use_reentrant=kind),
    "nested": lambda self, h, kind: checkpoint(in_a_loop, self, h, kind, use_reentrant=kind),
    "around a Function": lambda self, h, kind: checkpoint(lambda t: self.layers(quantize(t)), h, use_reentrant=kind),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint(name, reentrant):
    twins = Twins(Sandwich(CHECKPOINTS[name], layers=layers(2)))
    for count in 4, 5:
        twins.step(rows(count), reentrant)
