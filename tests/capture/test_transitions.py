"""What makes a model trace again, how that is put into words, and where it ends."""

import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.torch_internals import frames
from ortlab._capture import tracer, transitions
from ortlab._capture.state import state_of
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import Block, Tower, notes, reasons
from .test_python_ops import Project

SHIFT = 1.0


def filling(self, h, flag=False):
    return self.drop(h) + SHIFT + self.offset + flag


def model():
    return Sandwich(filling, drop=nn.Dropout(), offset=0.5)


def without_gradients(model):
    with torch.no_grad():
        model(rows())


CHANGES = {
    "the size of x in dimension 0 changed from 4 to 9": lambda model: model(rows(9)),
    "the number of dimensions of x changed from 2 to 3": lambda model: model(rows()[None]),
    "the dtype of x changed from float32 to float64": lambda model: model.double()(rows().double()),
    "x now needs gradients": lambda model: model(rows().requires_grad_()),
    "the model switched to eval mode": lambda model: model.eval()(rows()),
    "drop switched to eval mode": lambda model: (model.drop.eval(), model(rows())),
    "gradients were switched off": without_gradients,
    "top.bias no longer needs gradients": lambda model: (model.top.bias.requires_grad_(False), model(rows())),
    "drop was replaced": lambda model: (model.add_module("drop", nn.Tanh()), model(rows())),
    "the hooks of top changed": lambda model: (model.top.register_forward_hook(lambda *_: None), model(rows())),
    "offset changed from 0.5 to 2.0": lambda model: (setattr(model, "offset", 2.0), model(rows())),
    "the keyword arguments changed": lambda model: model(rows(), flag=True),
}


@pytest.mark.filterwarnings("ignore::ortlab.OrtlabWarning")
@pytest.mark.parametrize("reason", CHANGES)
def test_the_reason_is_in_plain_words(reason):
    wrapped = ortlab.wrap(model())
    wrapped(rows())
    CHANGES[reason](wrapped)
    assert reasons(wrapped) == ["first call", reason]


def test_a_global_is_named(monkeypatch):
    wrapped = ortlab.wrap(model())
    wrapped(rows())
    monkeypatch.setitem(globals(), "SHIFT", 3.0)
    wrapped(rows())
    assert reasons(wrapped)[1] == "the global SHIFT changed from 1.0 to 3.0"


def test_the_nearest_trace_explains_a_new_one():
    wrapped = ortlab.wrap(model())
    wrapped(rows(64))
    wrapped(rows(1))
    wrapped.drop.p = 0.25
    wrapped(rows(64))
    assert reasons(wrapped)[2] == "drop.p changed from 0.5 to 0.25"


def test_a_redefined_forward_is_named(monkeypatch):
    wrapped = ortlab.wrap(model())
    wrapped(rows())
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, h: h)
    wrapped(rows())
    assert reasons(wrapped)[1] == "Dropout.forward was redefined"


def test_a_transition_says_what_it_needed():
    wrapped = ortlab.wrap(Tower([Block(), Block()]))
    wrapped(rows())
    [first] = ortlab.transitions(wrapped)
    assert first.needed[:2] == ("trace", "gradient graph")
    assert first.seconds > 0 and str(first).startswith("first call: new trace, gradient graph")


def test_going_back_builds_nothing():
    wrapped = ortlab.wrap(model())

    def tour():
        for training in True, False:
            wrapped.train(training)(rows())
            without_gradients(wrapped)

    tour()
    before = ortlab.transitions(wrapped)
    tour()
    assert len(before) == 4 and ortlab.transitions(wrapped) == before


@pytest.mark.parametrize("make", [Sandwich, lambda: Tower([Block(), Block()])])
def test_sizes_settle(make):
    twins = Twins(make())
    for size in range(2, 12):
        twins.step(torch.randn(size, 14 - size, WIDTH))
    assert len(reasons(twins.wrapped)) == 2


@pytest.mark.parametrize("schedule", [lambda step: 0.9**step, lambda step: step + 2], ids=["float", "int"])
def test_a_number_that_keeps_changing_settles(schedule):
    twins = Twins(Sandwich(lambda self, h: h.tanh() * self.factor))
    for step in range(12):
        twins.plain.factor = twins.wrapped.factor = schedule(step)
        twins.step(rows())
    assert len(reasons(twins.wrapped)) <= 4


def test_a_dropout_rate_that_keeps_changing_settles():
    twins = Twins(Sandwich(lambda self, h: self.drop(h), drop=nn.Dropout()))
    for step in range(20):
        twins.plain.drop.p = twins.model.drop.p = 0.5 - step / 50
        twins.step(rows())
    assert len(reasons(twins.wrapped)) <= 14 and "bound" in notes(twins.wrapped)


def test_numbers_that_differ_between_layers_stay_constants():
    twins = Twins(Tower([Block(eps=10.0**-power) for power in range(1, 6)]))
    for size in 4, 4, 5, 6:
        twins.step(rows(size))
    for training in False, True:
        without_gradients(twins.wrapped.train(training))
    twins.step(rows().requires_grad_())
    in_torch = {node.op for node in ortlab.graph(twins.wrapped).nodes if node.runs_in == "torch"}
    assert not any("norm" in op for op in in_torch)
    assert not any("eps" in reason for reason in reasons(twins.wrapped))


def test_hooks_on_saved_tensors_are_not_traced():
    wrapped = ortlab.wrap(Sandwich(lambda self, h: Project.apply("a", h, self.bottom.weight)))
    for _ in range(3):
        addresses = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: addresses.add(t.data_ptr()) or t, lambda t: t):  # noqa: B023
            wrapped(rows()).sum().backward()
    assert addresses and reasons(wrapped) == ["first call"]


def test_the_bound_on_traces_is_reported_and_the_layers_stay_in_ort(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_TRACING_CALLS", 3)
    twins = Twins(Sandwich(lambda self, h, label: h * len(label)))
    for length in range(1, 9):
        twins.step(rows(), "x" * length)
    assert "Sandwich.forward (tests/parity/harness.py" in notes(twins.wrapped) and "traced 3 times" in notes(
        twins.wrapped
    )
    count = len(reasons(twins.wrapped))
    twins.step(rows(), "yet another")
    assert len(reasons(twins.wrapped)) == count


def test_the_bound_on_traces_of_one_function(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_TRACES", 3)
    twins = Twins(Tower([Block(eps=10.0**-power) for power in range(1, 7)]))
    twins.step(rows())
    assert "Block.forward" in notes(twins.wrapped) and "traced 3 times" in notes(twins.wrapped)
    assert len(frames.cache_entries(Block.forward.__code__, state_of(twins.wrapped).tracer.cache)) == 3


def test_only_the_latest_transitions_are_kept(monkeypatch):
    monkeypatch.setattr(transitions, "MAX_ENTRIES", 2)
    wrapped = ortlab.wrap(model())
    wrapped(rows())
    wrapped(rows(9))
    wrapped.eval()(rows(9))
    assert reasons(wrapped) == ["the size of x in dimension 0 changed from 4 to 9", "the model switched to eval mode"]


def test_hooks_that_pile_up_cause_one_trace():
    twins = Twins(model().eval())
    for _ in range(6):
        for each in twins.plain, twins.model:
            each.top.register_forward_hook(lambda module, args, result: result * 1.5)
        twins.step(rows())
    assert len(reasons(twins.wrapped)) == 2


def test_the_user_is_told_once_of_a_model_that_keeps_being_traced(recwarn):
    wrapped = ortlab.wrap(Sandwich(lambda self, h: h * len(self.label), label=""))
    for _ in range(7):
        wrapped.label += "a"
        wrapped(rows())
    (told,) = [str(each.message) for each in recwarn if each.category is ortlab.OrtlabWarning]
    assert "because label changed from 'aaaa' to 'aaaaa'. Keep that value fixed" in told
