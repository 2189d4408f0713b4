"""Operators with awkward gradients, and every way of asking autograd for them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from .harness import WIDTH, Sandwich, Twins, rows

FIRST_ROW_SEES_NOTHING = torch.arange(4)[:, None] > torch.arange(4)


def zeros_like(h):
    return h - h.detach()


OPERATORS = {
    "no gradient rule in ORT": lambda self, h: h.atan() + h.round() + h.cumsum(0),
    "straight-through": lambda self, h: h + (h.sign() - h).detach(),
    "stop gradient": lambda self, h: h.detach() * h,
    "nearest neighbour": lambda self, h: h / torch.cdist(h, 1 - h).min(0).values[:, None],
    "tied maxima": lambda self, h: h + h.clamp(max=-0.1).amax(0),
    "kinks": lambda self, h: zeros_like(h).relu() + zeros_like(h).abs() + zeros_like(h).clamp(-1, 0),
    "sort": lambda self, h: h.sort(0).values,
    "complex": lambda self, h: torch.fft.fft(h).imag,
    "writes through a view": lambda self, h: (h[1:].mul_(3), h.tanh_())[1],
    "repeated and negative indices": lambda self, h: h[torch.tensor([2, -1, 2])],
    "softmax with -inf": lambda self, h: h.masked_fill(torch.arange(WIDTH) < 2, -torch.inf).softmax(1),
    "interpolate": lambda self, h: functional.interpolate(h[None, None], (9, WIDTH), mode="bilinear")[0, 0],
    "shared layer": lambda self, h: self.bottom(h.sin()),
    "small epsilon": lambda self, h: h + (zeros_like(h).detach() + 1e-9).log(),
    "unused chunk": lambda self, h: h * h.chunk(3, 1)[2].repeat(1, 3),
    "where broadcasts": lambda self, h: torch.where(h < 0, 1.0, h[:, :1]),
    "index_add": lambda self, h: h.index_add(0, torch.tensor([1, 1, 3, 1]), h.cos()),
    "saturated logsigmoid": lambda self, h: functional.logsigmoid(h - 25),
    "dropout of a transpose": lambda self, h: functional.dropout(h.T.sin()).T * torch.rand_like(h),
    "attention to nothing": lambda self, h: functional.scaled_dot_product_attention(
        h[None, None], h[None, None], h[None, None], FIRST_ROW_SEES_NOTHING
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    Twins(Sandwich(OPERATORS[name])).step(rows())


def with_table(**options):
    return Twins(Sandwich(lambda self, h, ids: h * self.table(ids), table=nn.Embedding(5, WIDTH, **options)))


def test_the_padding_row_does_not_learn():
    with_table(padding_idx=2).step(rows(), torch.tensor([2, 4, 4, 2]))


@pytest.mark.parametrize("index", [-1, 5])
def test_an_index_out_of_range(index):
    twins = with_table()
    twins.step(rows(), torch.arange(4))
    with pytest.raises(IndexError):
        twins.wrapped(rows(), torch.tensor([0, 1, index, 2]))


def test_every_option_of_cross_entropy():
    class Scored(Sandwich):
        def forward(self, x, labels):
            return self.loss(super().forward(x), labels)

    loss = nn.CrossEntropyLoss(torch.tensor([0.5, 1.0, 2.0]), ignore_index=1, label_smoothing=0.2)
    Twins(Scored(loss=loss)).step(rows(), torch.tensor([2, 1, 0, 2]))


class ThreeHeads(Sandwich):
    def __init__(self):
        super().__init__(side=nn.Linear(WIDTH, 2), idle=nn.Linear(1, 1))

    def forward(self, x):
        h = self.bottom(x)
        return self.top(h), self.side(x), h.log()  # NaN where h is negative


@pytest.mark.parametrize("heads", [1, 2])
def test_only_the_heads_in_use_give_gradients(heads):
    x = rows()
    Twins(ThreeHeads()).agree(lambda model: [head.sum().backward() for head in model(x)[:heads]])


def test_the_gradient_of_a_hooked_activation():
    def gradient(model):
        kept = []
        with model.bottom.register_forward_hook(lambda module, args, output: kept.append(output)):
            return torch.autograd.grad(model(x).square().sum(), kept)

    x = rows()
    Twins(Sandwich()).agree(gradient)


def test_outputs_that_share_memory():
    class Sliced(Sandwich):
        def forward(self, x):
            h = self.bottom(x)
            return h[1:], h

    def write_to_the_view(model):
        view, base = model(x)
        view.detach().fill_(9)
        return base

    x = rows()
    Twins(Sliced()).agree(write_to_the_view)


def test_a_strided_input():
    Twins(Sandwich()).step(torch.randn(WIDTH, 12).T[::3])


def test_accumulation_into_weights_with_equal_gradients():
    twins = Twins(Sandwich(lambda self, h: self.p + self.q + h, p=nn.Parameter(rows()), q=nn.Parameter(rows())))
    batches = rows(), rows(), rows()
    twins.agree(lambda model: [model(x).square().sum().backward() for x in batches])


def test_backward_twice_with_retain_graph():
    def twice(model):
        output = model(x)
        output.mean().backward(retain_graph=True)
        output.exp().sum().backward()

    x = rows()
    Twins(Sandwich()).agree(twice)


def test_second_derivatives():
    x = rows().requires_grad_()
    Twins(Sandwich()).agree(
        lambda model: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm().backward()
    )


def test_a_weight_edited_between_forward_and_backward():
    twins = Twins(Sandwich())
    twins.step(rows())
    loss = twins.wrapped(rows()).sum()
    nn.init.ones_(twins.model.top.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
