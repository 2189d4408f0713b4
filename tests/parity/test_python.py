"""Python inside forward keeps its meaning."""

import functools
import logging
import random
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from .harness import WIDTH, Sandwich, Twins, assert_close, rows


def test_a_branch_on_values():
    twins = Twins(Sandwich(lambda self, h, switch: h.exp() if switch.item() else h.sin()))
    for switch in True, False, True:
        twins.step(rows(), torch.tensor(switch))


def test_a_shape_that_depends_on_values():
    twins = Twins(Sandwich(lambda self, h: h[h[:, 1] > h[:, 1].min()].cos()))
    for count in 5, 8, 3:
        twins.step(rows(count))


def test_state_changes_once_a_call():
    def filling(self, h):
        self.count += 1
        self.history.append(h.detach())
        self.average = 0.9 * self.average + 0.1 * h.detach().mean(0)
        return self.count * h - self.average

    model = Sandwich(filling, count=0, history=[])
    model.register_buffer("average", torch.zeros(WIDTH))
    twins = Twins(model)
    for _ in range(6):
        twins.step(rows())
    assert twins.model.count == len(twins.model.history) == 6


def test_a_dict_keeps_the_keys_that_were_not_popped():
    twins = Twins(Sandwich(lambda self, h, options: h * options.pop("gain")))
    for others in {"a": 1}, {"a": 1, "b": 2}, {"c": 3}:
        twins.agree(lambda model, others=others: (model(torch.ones(2, WIDTH), left := {"gain": 2, **others}), left))


def test_prints_logs_and_warnings_happen_once_a_call(capsys, caplog):
    logger = logging.getLogger("a model")

    def filling(self, h):
        logger.warning("logged %d", 1)
        print("printed")
        warnings.warn("warned", stacklevel=1)
        return h.sin()

    twins = Twins(Sandwich(filling))
    with pytest.warns(UserWarning, match="warned") as caught:
        for _ in range(2):
            twins.step(rows())
    assert capsys.readouterr().out.split() == ["printed"] * 4
    assert caplog.messages == ["logged 1"] * 4
    assert len(caught) == 4


def seeded_inside(self, h):
    torch.manual_seed(3)
    return h + torch.rand_like(h)


def hooked_inside(self, h):
    h.register_hook(lambda grad: grad.sign())
    return h.sin()


def failure_is_caught(self, h):
    try:
        return h @ torch.linalg.cholesky(-torch.eye(WIDTH))
    except torch.linalg.LinAlgError:
        return h.cos()


def gradient_inside(self, h):
    (force,) = torch.autograd.grad(self.bottom(h).tanh().sum(), h, create_graph=True)
    return force


def no_grad_inside(self, h):
    with torch.no_grad():
        scale = self.bottom(h)
    return h * scale


def tangent_inside(self, h):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(self.bottom(forward_ad.make_dual(h, h)).sin()).tangent


FILLINGS = {
    "forward-mode": tangent_inside,
    "python's random": lambda self, h: h * random.uniform(1, 2) if random.random() < 0.5 else h,
    "manual_seed": seeded_inside,
    "a generator": lambda self, h: h + torch.randn(h.shape, generator=torch.Generator(h.device).manual_seed(1)),
    "a distribution": lambda self, h: torch.distributions.Normal(h, 1.0).rsample(),
    "numpy": lambda self, h: h * float(h.detach().cpu().numpy().std()),
    "a tensor hook": hooked_inside,
    "a caught failure": failure_is_caught,
    "autograd.grad": gradient_inside,
    "is_compiling": lambda self, h: h.sin() if torch.compiler.is_compiling() else h.cos(),
    "no_grad": no_grad_inside,
    "vmap": lambda self, h: torch.func.vmap(self.bottom)(h).sin(),
    "jacrev": lambda self, h: torch.func.jacrev(self.bottom)(h[0]),
    "torch.cond": lambda self, h: torch.cond(h.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (h,)),
    "a disabled function": lambda self, h: torch.compiler.disable(self.bottom.forward)(h),
}


@pytest.mark.parametrize("name", FILLINGS)
def test_filling(name):
    twins = Twins(Sandwich(FILLINGS[name]))
    twins.step(rows())
    twins.step(rows(), in_ort=FILLINGS[name] is not gradient_inside)  # second derivatives are left to plain PyTorch


def test_a_cached_tensor_is_drawn_once():
    @functools.cache
    def projection():
        return torch.randn(WIDTH, WIDTH)

    projection()
    twins = Twins(Sandwich(lambda self, h: h @ projection()))
    twins.step(rows())


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers(kind):
    def filling(self, h):
        packed = nn.utils.rnn.pack_padded_sequence(torch.stack([h, h], 1), torch.tensor([4, 2], device="cpu"))
        return self.recurrent(h[:, None])[0][:, 0] + self.recurrent(packed)[0].data[:4]

    Twins(Sandwich(filling, recurrent=kind(WIDTH, WIDTH))).step(rows())


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_a_torchscript_layer():
    Twins(Sandwich(lambda self, h: self.scripted(h), scripted=torch.jit.script(nn.Tanh()))).step(rows())


def test_lazy_layers_draw_the_same_weights():
    twins = Twins(nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2)))
    twins.step(rows(), in_ort=False)
    twins.step(rows())
    twins.edit(lambda model: model.append(nn.LazyLinear(3)))
    twins.step(rows())


@pytest.mark.filterwarnings("ignore:.*nested tensor", "ignore:.*stayed in PyTorch")
def test_inference_of_an_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    twins, x = Twins(encoder.eval()), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        assert_close(twins.wrapped(x, src_key_padding_mask=padding), twins.plain(x, src_key_padding_mask=padding))


def test_inference_of_an_encoder_layer():
    twins, x = Twins(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), strict=True), torch.randn(2, 3, 8)
    with torch.no_grad():
        twins.agree(lambda model: model(x))


def test_a_function_that_is_allowed_in_graphs():
    calls = []

    @torch.compiler.allow_in_graph
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(type(x))
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad

    Twins(Sandwich(lambda self, h: Counted.apply(h)), strict=True).step(rows())
    assert calls == [torch.Tensor] * 2
