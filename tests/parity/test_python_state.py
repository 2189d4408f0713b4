"""Python that Dynamo by itself would trace wrongly, or would not trace again after a change."""

import collections
import contextlib
import functools
import gc
import importlib
import logging
import os
import random
import sys
import types

import IPython
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import ortlab
from ortlab._capture.state import state_of
from tests.capture.helpers import Double, reasons

from .harness import WIDTH, Sandwich, Twins, assert_close, rows


def steps(twins, count=2):
    for _ in range(count):
        twins.step(rows())


def test_an_attribute_that_shadows_a_layer():
    twins, other = Twins(Sandwich()), nn.Linear(WIDTH, 3).requires_grad_(False)
    steps(twins)
    twins.edit(lambda model: object.__setattr__(model, "top", other))
    steps(twins)
    assert reasons(twins.wrapped)[1] == "top was set"


@pytest.mark.parametrize(
    "read",
    [
        lambda self: vars(self).get("extra", 0),
        lambda self: "extra" in self.__dict__,
        lambda self: len(vars(self)) / 8,
        lambda self: sum(name == "extra" for name in vars(self)),
        lambda self: vars(self).pop("extra", 0),
    ],
)
def test_an_attribute_that_comes_and_goes_in_vars(read):
    twins = Twins(Sandwich(lambda self, h: h + read(self)))
    for change in None, lambda model: setattr(model, "extra", 2), lambda model: vars(model).pop("extra", None):
        twins.edit(change or id)
        steps(twins)
        assert ("extra" in vars(twins.model)) == ("extra" in vars(twins.plain))


@pytest.mark.parametrize("kind", [lambda function: function, staticmethod, classmethod])
def test_a_method_of_an_object_that_the_call_makes(kind):
    class Settings:
        pass

    twins = Twins(Sandwich(lambda self, h: h * len(Settings())))
    for length in 2, 3:

        def __len__(*_, length=length):
            return length

        Settings.__len__ = kind(__len__)
        steps(twins)
    for length in lambda _: 4, lambda _: 5:  # known by another name than its own
        Settings.__len__ = length
        steps(twins)


EDITED = """
import torch
class Model(torch.nn.Linear):
    def finish(self, h):
        return h * 2
    def forward(self, x):
        return self.finish(super().forward(x))
"""


def test_autoreload_of_a_helper_method(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "edited_model", None)
    del sys.modules["edited_model"]
    path = tmp_path / "edited_model.py"
    path.write_text(EDITED)
    twins = Twins(importlib.import_module("edited_model").Model(WIDTH, 2))
    steps(twins)
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_module=types.ModuleType("cells"))
    shell.run_cell("%load_ext autoreload\n%autoreload 1\n%aimport edited_model").raise_error()
    shell.run_cell("pass")
    path.write_text(EDITED.replace("h):", "h, factor=20):").replace("h * 2", "h * factor"))
    os.utime(path, (path.stat().st_mtime + 9,) * 2)
    shell.run_cell("pass")
    assert twins.plain.finish(1) == 20
    steps(twins)
    replaces_forward_too = IPython.version_info < (9,)  # so that it is new code
    expected = (
        "the model took a path that it had not taken before" if replaces_forward_too else "Model.finish was redefined"
    )
    assert reasons(twins.wrapped)[1] == expected


def test_an_activation_that_is_a_method_of_tensors():
    twins = Twins(Sandwich(lambda self, h: self.act(h), act=torch.Tensor.relu))
    steps(twins)
    twins.edit(lambda model: setattr(model, "act", torch.Tensor.tanh))
    steps(twins)


def test_an_environment_variable(monkeypatch):
    twins = Twins(Sandwich(lambda self, h: h + len(os.getenv("ORTLAB_TEST_SWITCH", ""))), strict=True)
    for value in "on", "off":
        steps(twins)
        monkeypatch.setenv("ORTLAB_TEST_SWITCH", value)
    steps(twins)


@pytest.mark.parametrize(
    "factor",
    [
        lambda h: round(h.shape[0], -1) / 10,
        lambda h: 1 + (16 in h.shape),
        lambda h: torch.FloatTensor(h.size()).fill_(0.01).sum(),
        lambda h: torch.Tensor(h.shape[:1]).fill_(0.1).sum(),
    ],
)
def test_python_on_a_changing_size(factor):
    twins = Twins(Sandwich(lambda self, h: h * factor(h)))
    for count in 14, 16, 27:
        twins.step(rows(count))


def counting_scope():
    counts = {"entered": 0}

    class Scope:
        def __enter__(self):
            counts["entered"] += 1

        def __exit__(self, *error):
            pass

    def filling(self, h):
        with Scope():
            return h.tanh()

    return Sandwich(filling), counts


def test_a_local_class_changes_its_closure():
    model, counts = counting_scope()
    wrapped = ortlab.wrap(model, strict=True)
    for _ in range(3):
        wrapped(rows())
    assert counts == {"entered": 3}


def touches_a_mask(self, h):
    self.state.move_to_end(next(iter(self.state)))
    return h * next(iter(self.state.values()))


def fills_a_bank(self, h):
    self.state.append(h.detach())
    return h + sum(self.state)


def clamps_a_weight(self, h):
    self.state.data.clamp_(0, 1.5)
    return h * self.state


def writes_after_use(self, h):
    out = h @ self.state
    self.state.data[:2] *= 0.5
    return out


def assigns_data(self, h):
    self.state.data = self.state.data * 0.5
    return h * self.state


def stops_a_generator(self, h):
    stages = (self.state(h * scale) for scale in range(1, 9))
    for stage in stages:
        if stage.max() > 0:
            break
    return stage


def rebinds_under_a_generator(self, h):
    parts = (h * scale for scale in range(3))
    for _ in range(2):
        h = Double.apply(h)
    return sum(parts)


STATEFUL = {
    "random.Random": (lambda self, h: h * self.state.randint(1, 9), lambda: random.Random(3)),
    "OrderedDict": (touches_a_mask, lambda: collections.OrderedDict(a=rows(), b=rows())),
    "deque": (fills_a_bank, lambda: collections.deque(maxlen=2)),
    "clamped weight": (clamps_a_weight, lambda: nn.Parameter(torch.tensor(2.0))),
    "written after use": (writes_after_use, lambda: nn.Parameter(rows(WIDTH))),
    "assigned data": (assigns_data, lambda: nn.Parameter(rows())),
    "stopped generator": (stops_a_generator, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout())),
    "rebound variable": (rebinds_under_a_generator, lambda: None),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state_that_forward_changes(name):
    filling, make = STATEFUL[name]
    twins, x = Twins(Sandwich(filling, state=make())), rows()
    steps(twins, 3)
    twins.agree(lambda model: (model(x).sum() + model(-x).square().sum()).backward())


def catches(self, h, index):
    try:
        return h.softmax(5)
    except IndexError:
        h = h.sin()
    with contextlib.suppress(IndexError):
        h = h[:, index]
    try:
        return h.gather(1, index[None]).expand(4, -1)
    except (KeyError, RuntimeError):
        return h


def test_errors_of_operators_reach_the_users_handlers():
    twins = Twins(Sandwich(catches))
    for shift in 0, 1, 0:
        twins.step(rows(), torch.arange(WIDTH) + shift)


def test_handlers_that_no_operator_can_reach_break_nothing():
    def filling(self, h):
        try:
            return h.sin() * self.absent
        except AttributeError:
            return h.cos()
        finally:
            h.exp()

    Twins(Sandwich(filling), strict=True).step(rows())


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu", dtype=torch.float16), torch.inference_mode])
def test_an_error_within_a_mode_leaves_none_on(mode):
    def filling(self, h, index):
        with mode():
            picked = self.bottom(h[index])
        return h + picked.float()

    def modes():
        depth = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        return depth, torch.get_autocast_dtype("cpu"), torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    wrapped, before = ortlab.wrap(Sandwich(filling)), modes()
    with pytest.raises(IndexError) as caught:  # a notebook holds on to the traceback too
        wrapped(rows(), torch.tensor([99]))
    assert modes() == before, caught


def test_an_input_becomes_a_view_of_a_buffer_that_is_written():
    def filling(self, h, given):
        before = given * 3
        self.state.add_(1)
        return h + before

    twins, x = Twins(Sandwich(filling, state=nn.Buffer(rows()))), rows()
    twins.step(x, rows())
    twins.agree(lambda model: model(x, model.state[:]))
    assert "share their memory" in reasons(twins.wrapped)[1]


def test_swap_tensors():
    twins, weight = Twins(Sandwich()), rows(WIDTH)
    gc.disable()  # the swap must not wait for a collection
    try:
        steps(twins)
        twins.edit(lambda model: torch.utils.swap_tensors(model.bottom.weight, nn.Parameter(weight.clone())))
    finally:
        gc.enable()
    steps(twins)


def test_attributes_named_like_methods_of_a_module():
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.modules, self.buffers = nn.Linear(WIDTH, WIDTH), [nn.Linear(WIDTH, 2)], [1]

        def forward(self, x):
            return self.modules[0](self.own(x))

        def predict(self, x):
            return self(x)

    twins, x = Twins(Hidden()), rows()
    steps(twins)
    assert_close(twins.wrapped.predict(x), twins.plain(x))
    assert "<svg" in ortlab.graph(twins.wrapped).svg()


class Joining(Sandwich):
    def forward(self, **parts):
        return self.join(**parts)

    def join(self, **parts):
        return super().forward(torch.cat(list(parts.values())))


def test_keyword_arguments_in_another_order():
    twins, first, second = Twins(Joining()), rows(), rows()
    twins.step(first=first, second=second)
    twins.step(second=second, first=first)
    assert reasons(twins.wrapped)[1].endswith("or their order changed")


def takes_a_default(self, h):
    h = h * self.scales["missing"]
    del self.scales["missing"]
    return h


def test_the_factory_of_a_defaultdict():
    twins, settings = Twins(Sandwich(takes_a_default)), types.SimpleNamespace(scale=3.0)
    twins.edit(lambda model: setattr(model, "scales", collections.defaultdict(lambda: 2.0)))
    steps(twins)
    twins.edit(lambda model: setattr(model.scales, "default_factory", lambda: settings.scale))
    steps(twins)
    settings.scale = 0.5
    steps(twins)
    assert reasons(twins.wrapped)[1] == "scales.default_factory was replaced"


TRAINING_SET = rows()


def test_an_argument_that_once_was_a_global():
    twins = Twins(Sandwich(lambda self, h, x: (h @ TRAINING_SET.T).softmax(-1) @ TRAINING_SET + x))
    twins.step(rows(), TRAINING_SET)
    twins.step(rows(), rows())


def test_a_class_that_forward_changes():
    class Base:
        level = 1

    class Settings(Base):
        pass

    def filling(self, h):
        before = Settings.level
        Base.level = before + 1
        h = h * Settings().level
        Base.level = before
        return h

    steps(Twins(Sandwich(filling)))


def two_factors():
    yield 2
    yield 3


@pytest.mark.parametrize("generator", [two_factors, lambda: (each for each in (2, 3))])
def test_a_generator_that_has_not_started(generator):
    twins, x = Twins(Sandwich(lambda self, h, factors: h * next(factors))), rows()
    twins.agree(lambda model: (model(x, factors := generator()), list(factors)))


def test_a_failing_graph_leaves_what_python_leaves(caplog):
    logger = logging.getLogger("a model")

    def filling(self, h, index):
        self.before += 1
        self.total.add_(random.uniform(1, 2))
        logger.warning("before")
        h = self.drop(self.norm(h))[index] * random.uniform(1, 2)
        logger.warning("after")
        self.after += 1
        return self.drop(h)

    def bad_batch(model):
        caplog.clear()
        with pytest.raises(IndexError):
            model(x, torch.tensor([99]))
        assert caplog.messages == ["before"]
        return model.before, model.after

    layers = {"norm": nn.BatchNorm1d(WIDTH), "drop": nn.Dropout(), "total": nn.Buffer(torch.zeros(()))}
    twins, x = Twins(Sandwich(filling, before=0, after=0, **layers)), rows()
    twins.step(x, torch.tensor([1]))
    assert twins.agree(bad_batch, in_ort=False) == (2, 1)
    twins.step(x, torch.tensor([1]))


def test_a_fixed_log_message_breaks_no_graph(caplog):
    logger = logging.getLogger("a model")
    twins = Twins(Sandwich(lambda self, h: logger.warning("logged") or h.sin()))
    twins.step(rows())
    assert caplog.messages == ["logged"] * 2
    assert len(state_of(twins.wrapped).engine.last.events) == 1


def test_a_generator_that_outlives_a_graph():
    def filling(self, h):
        later = (self.drop(h) for _ in range(3))
        first = Double.apply(next(later))
        return first + self.drop(h) * next(later)

    steps(Twins(Sandwich(filling, drop=nn.Dropout())))


def test_a_reset_notebook_stays_silent():
    names = {"nn": nn}
    exec("class Model(nn.Linear):\n  def forward(self, x): return super().forward(x).sin()", names)
    twins = Twins(names["Model"](WIDTH, 2))
    steps(twins, 1)
    names.clear()
    [trace] = state_of(twins.wrapped).tracer._generated
    torch._dynamo.utils.CleanupManager.instance._remove_id(trace)  # as when the trace is collected
    assert not names


def test_a_cached_property_that_has_no_value_yet():
    class Settings:
        scale = functools.cached_property(lambda _: 2)

    steps(Twins(Sandwich(lambda self, h: h * self.settings.scale, settings=Settings())))


def test_a_tensor_of_a_class_is_an_input():
    class Bank:
        pass

    twins = Twins(Sandwich(lambda self, h: h + Bank.mean))
    for Bank.mean in rows(3):
        steps(twins, 1)
    assert len(reasons(twins.wrapped)) == 1
