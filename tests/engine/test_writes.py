"""Writes between forward and backward give PyTorch's gradients, or an error. They never give other numbers.

ORTLAB_LONG_HUNTS=1   runs many seeds in place of a few
"""

import contextlib
import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from tests.support import count_ort_runs

from . import comparing

WIDTH = 6
SPECS = "off", "cheap", "60%", "layers"
LAYERS = {
    "scaled buffer in a product": lambda block, h: h @ (block.table * 2),
    "buffer in a product": lambda block, h: h @ block.table,
    "transposed weight": lambda block, h: h @ block.linear.weight.t(),
    "linear": lambda block, h: block.linear(h),
    "centre": lambda block, h: F.gelu(h - block.centre),
    "gate": lambda block, h: h * block.centre.sigmoid(),
    "divisor": lambda block, h: h / (block.centre.square() + 1),
    "shift": lambda block, h: (h + block.shift).sin(),
    "gain": lambda block, h: h * block.shift,
    "layer norm": lambda block, h: block.norm(h + block.centre),
    "batch norm in eval": lambda block, h: block.batch_norm(h),
    "mask": lambda block, h: h.masked_fill(block.centre > 0, 0.5).tanh(),
    "lookup": lambda block, h: h * block.table[block.order[:4]],
}


class Block(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        self.linear, self.norm, self.batch_norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.table, self.centre = nn.Buffer(torch.randn(WIDTH, WIDTH) / 2), nn.Buffer(torch.randn(WIDTH))
        self.shift, self.order = nn.Parameter(torch.randn(WIDTH)), nn.Buffer(torch.randperm(WIDTH))

    def forward(self, h):
        for name in self.layers:
            h = LAYERS[name](self, h)
        return h


def outcome(model, x, write, checkpointed=False):
    """The gradients, or None if backward refuses."""
    x = x.clone().requires_grad_()
    model.zero_grad()
    result = checkpoint(model, x, use_reentrant=False) if checkpointed else model(x)
    write(model, x)
    try:
        result.square().sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error) or "has been changed since" in str(error)
        return None
    return [x.grad, *(weight.grad for weight in model.parameters())]


def writing(name, through_data):
    def write(model, x):
        tensor = x if name == "input" else model.state_dict(keep_vars=True)[name]
        with torch.no_grad():
            target = tensor.data if through_data else tensor
            target.mul_(0.5).add_(0.25) if target.is_floating_point() else target.copy_(target.roll(1))

    return write


def both(plain, wrapped, x, write, checkpointed=False):
    state = copy.deepcopy(plain.state_dict())
    with count_ort_runs() as runs:
        outcomes = [outcome(model, x, write, checkpointed) for model in (wrapped, plain)]
    assert runs
    for model in wrapped, plain:
        model.load_state_dict(state)
    return outcomes


def twins(layers, spec):
    plain = nn.Sequential(Block(layers), Block(layers)).eval()
    return plain, ortlab.wrap(copy.deepcopy(plain), recompute=spec)


@pytest.mark.filterwarnings("ignore:ortlab recomputes what it can")
@pytest.mark.parametrize("seed", range(120 if os.environ.get("ORTLAB_LONG_HUNTS") else 8))
def test_any_write_gives_pytorchs_gradients_or_an_error(seed):
    torch.manual_seed(seed)
    plain, wrapped = twins(random.Random(seed).sample(list(LAYERS), 4), SPECS[seed % len(SPECS)])
    x = torch.randn(4, WIDTH)
    untouched = both(plain, wrapped, x, lambda model, x: None)[1]
    for name in "input", *(name for name in plain.state_dict() if "num_batches" not in name):
        for through_data in False, True:
            for checkpointed in False, True:
                ours, theirs = both(plain, wrapped, x, writing(name, through_data), checkpointed)
                if ours is not None:  # where PyTorch refuses, the gradient of the forward pass that ran is right too
                    case = name, through_data, checkpointed, plain[0].layers
                    expected = untouched if theirs is None else theirs
                    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3, msg=f"{case}")


@pytest.mark.parametrize("spec", ["off", "cheap", "layers"])
@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize(("layer", "name"), [("scaled buffer in a product", "1.table"), ("centre", "0.centre")])
def test_a_buffer_that_pytorch_does_not_save_may_change(layer, name, through_data, spec):
    plain, wrapped = twins(["linear", layer, "linear"], spec)
    ours, theirs = both(plain, wrapped, torch.randn(4, WIDTH), writing(name, through_data))
    assert theirs is not None
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def test_batch_norm_in_eval_and_then_in_train():
    def train_too(model, x):
        model.train()(x * 3 + 1)
        model.eval()

    plain, wrapped = twins(["linear", "batch norm in eval"], "off")
    torch.testing.assert_close(*both(plain, wrapped, torch.randn(4, WIDTH), train_too), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_one_changed_entry_of_a_large_weight_is_refused_under_recompute(hooks):
    model = ortlab.wrap(nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 1)), recompute="layers")
    with hooks():
        loss = model(torch.randn(8, 512)).sum()
    model[0].weight.data[300, 7] = 0
    with pytest.raises(RuntimeError, match=r'\[512, 512\].*recompute="off"'):
        loss.backward()
    assert model[0].weight.grad is None


class Classifier(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten()), logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reach", [torch.Tensor.detach, lambda logits: logits.data], ids=["in place", "data"])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("classes", [7, 700])
def test_returned_logits_may_be_edited_before_backward(reach, dtype, create_graph, classes):
    plain, x, labels = (
        Classifier(8, classes, dtype=dtype),
        torch.randn(4, 9, 8, dtype=dtype),
        torch.randint(classes, (4, 9)),
    )

    def gradient(model):
        loss, logits = model(x, labels)
        reach(logits)[0, 0, 1] = 30
        (first,) = torch.autograd.grad(loss, plain.weight, create_graph=create_graph)
        return first, *(torch.autograd.grad(first.square().sum(), plain.bias) if create_graph else ())

    with count_ort_runs() as runs:
        ours = gradient(ortlab.wrap(plain, recompute="layers" if classes > 256 and not create_graph else "off"))
    assert runs
    torch.testing.assert_close(ours, gradient(plain), **{"rtol": 0.02, "atol": 1e-3} if dtype.itemsize == 2 else {})


@pytest.mark.parametrize("function", [lambda x, w: x @ w, lambda x, w: x.transpose(1, 2).reshape(4, 40, 40) @ w[0]])
def test_an_input_of_which_pytorch_saves_a_copy_is_guarded(function):
    x, weight = torch.randn(4, 1, 40, 40).transpose(2, 3), torch.randn(2, 40, 8, requires_grad=True)
    result = comparing.wrapped(function, strict=True)(x, weight)
    x.numpy()[0, 0, 1, 2] = 5
    with pytest.raises(RuntimeError, match="has been changed since"):
        result.sum().backward()


@pytest.mark.parametrize("activation", [torch.tanh, torch.sigmoid, torch.exp, torch.relu, lambda x: x.softmax(-1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_an_activation_through_data(activation, dtype):
    def straight_through(x):
        y = activation(x * 2)
        y.data.round_()
        return y * 3

    x = torch.randn(4, WIDTH, dtype=dtype, requires_grad=True)
    with count_ort_runs() as runs:
        ours = comparing.step(comparing.wrapped(straight_through), (x,))
    assert runs
    theirs = comparing.step(comparing.Function(straight_through), (x,))
    torch.testing.assert_close(ours, theirs, **{"rtol": 0.02, "atol": 0.05} if dtype.itemsize == 2 else {})


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize(
    "after",
    [
        lambda h, count: F.dropout(h),
        lambda h, count: h + torch.randn(4),
        lambda h, count: h * torch.empty(4).bernoulli_(0.5),
        lambda h, count: h * count.add_(1),
    ],
    ids=["dropout", "noise", "draw in place", "counter"],
)
def test_nothing_after_a_bad_index_happens(after):
    def function(ids, table, count):
        return after(F.embedding(ids, F.dropout(table)).tanh(), count).sum()

    def state_after(model):
        table, count = torch.ones(5, 4, requires_grad=True), torch.zeros(())
        torch.manual_seed(0)
        model(torch.tensor([1]), table, count)
        with pytest.raises(IndexError):
            model(torch.tensor([9]), table, count)
        return torch.get_rng_state(), count

    with count_ort_runs() as runs:
        torch.testing.assert_close(state_after(comparing.wrapped(function)), state_after(function))
    assert runs


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
def test_a_changed_weight_is_refused_under_pytorchs_checkpoints_too():
    model = ortlab.wrap(nn.Sequential(Block(["linear", "shift"]), Block(["linear"])).double(), recompute="layers")
    x = torch.randn(4, WIDTH, dtype=torch.float64)
    model(x).sum().backward()
    loss = model(x).sum()
    model[0].shift.data[1] = 0
    with pytest.raises(RuntimeError, match="has been changed since"):
        loss.backward()


def test_reading_data_stops_the_gradient_within_a_region():
    comparing.assert_same(lambda x: x * (x * 2).data.tanh(), (torch.randn(4, WIDTH, requires_grad=True),))
