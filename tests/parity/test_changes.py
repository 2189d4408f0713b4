"""Whatever the user changes between two calls is seen by the second."""

import copy
import dataclasses

import torch
from torch import nn

from .harness import WIDTH, Sandwich, Twins, rows

GAIN = 2.0


def test_sizes_and_rank():
    twins = Twins(Sandwich())
    for leading in (4,), (7,), (1,), (9,), (2, 5), (), (4,):
        twins.step(torch.randn(*leading, WIDTH))
    twins.step(rows(0), in_ort=False)


def test_plain_python_arguments():
    def filling(self, h, negate=False, function="sin", times=1, offset=None):
        for _ in range(times):
            h = getattr(torch, function)(h)
        h = h if offset is None else h + offset
        return -h if negate else h

    twins = Twins(Sandwich(filling))
    for kwargs in {}, {"negate": True}, {"function": "cos"}, {"times": 2}, {"times": 4}, {"offset": rows()}, {}:
        twins.step(rows(), **kwargs)


def test_nested_inputs():
    @dataclasses.dataclass
    class Weighted:
        terms: list
        weight: int

    twins = Twins(Sandwich(lambda self, h, extra: h + sum(extra["a"][1].terms) * extra["a"][1].weight))
    for count in 1, 3:
        twins.step(rows(), {"a": (None, Weighted([rows() for _ in range(count)], count))})


def test_nested_outputs():
    class Talkative(Sandwich):
        def forward(self, x):
            h = self.bottom(x)
            return [self.top(h), {"input": x, "signs": (h < 0, h.argmin(1)), "count": x.shape[0]}]

    x = rows()
    Twins(Talkative()).agree(lambda model: model(x))


def test_freezing():
    twins = Twins(Sandwich())
    for trainable in True, False, True:
        twins.plain.bottom.requires_grad_(trainable)
        twins.wrapped.bottom.requires_grad_(trainable)
        twins.step(rows())


def test_a_new_head():
    twins = Twins(Sandwich())
    twins.step(rows())
    for width in 3, 5:
        twins.plain.top = nn.Linear(WIDTH, width)
        twins.wrapped.top = copy.deepcopy(twins.plain.top)
        twins.step(rows())


def test_weights_tied_and_untied():
    twins = Twins(Sandwich(lambda self, h: self.twin(h), twin=nn.Linear(WIDTH, WIDTH)))
    twins.step(rows())
    twins.edit(lambda model: setattr(model.twin, "weight", model.bottom.weight))
    twins.step(rows())
    twins.edit(lambda model: setattr(model.twin, "weight", nn.Parameter(torch.eye(WIDTH))))
    twins.step(rows())


def test_a_global(monkeypatch):
    twins = Twins(Sandwich(lambda self, h: GAIN * h))
    twins.step(rows())
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    twins.step(rows())


def test_dtype():
    twins = Twins(Sandwich())
    twins.step(rows())
    twins.edit(nn.Module.double)
    twins.step(rows().double(), in_ort=False)
    twins.edit(nn.Module.float)
    twins.step(rows())


def test_hooks_come_and_go():
    twins, handles = Twins(Sandwich()), []
    twins.step(rows())
    for register in (
        lambda model: model.bottom.register_forward_hook(lambda module, args, output: output - 1),
        lambda model: model.register_forward_pre_hook(lambda module, args: (2 * args[0],)),
        lambda model: model.top.register_full_backward_hook(lambda module, inputs, outputs: (3 * inputs[0],)),
    ):
        handles += [register(twins.plain), register(twins.wrapped)]
        twins.step(rows())
    for handle in handles:
        handle.remove()
    twins.step(rows())


def test_one_hook_takes_the_place_of_another():
    twins, x = Twins(Sandwich()), rows()
    for hook in (lambda module, args, output: output + 1), (lambda module, args, output: output * 3):
        with twins.plain.bottom.register_forward_hook(hook), twins.model.bottom.register_forward_hook(hook):
            twins.step(x)


def test_a_global_hook():
    twins = Twins(Sandwich())
    twins.step(rows())
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: output / 2):
        twins.step(rows())


def test_forward_is_redefined():
    class Activation(nn.Module):
        def forward(self, x):
            return x.sin()

    twins = Twins(Sandwich(lambda self, h: self.activation(h), activation=Activation()))
    twins.step(rows())
    Activation.forward = lambda self, x: x.cos()
    twins.step(rows())
    Activation.forward.__code__ = (lambda self, x: x.tanh()).__code__  # as %autoreload does
    twins.step(rows())
    twins.edit(lambda model: setattr(model.activation, "forward", torch.sigmoid))
    twins.step(rows())


def test_a_parametrization_is_added():
    twins = Twins(Sandwich())
    twins.step(rows())
    twins.edit(lambda model: nn.utils.parametrizations.weight_norm(model.bottom))
    twins.step(rows())
