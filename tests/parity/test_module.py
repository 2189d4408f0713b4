"""A wrapper is still the user's module."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture.state import is_wrapped, state_of
from tests.support import count_ort_runs

from .harness import WIDTH, Twins, assert_close, rows


class Scorer(nn.Module):
    """Scores rows."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, 3)

    def forward(self, x, *, temperature=1.0):
        return self.linear(x) / temperature

    def best(self, x):
        return self(x).argmax(1)

    def raw(self, x):
        return self.linear(x)


def test_class_name_and_signature():
    wrapped = ortlab.wrap(Scorer())
    assert isinstance(wrapped, Scorer)
    assert (type(wrapped).__name__, wrapped.__doc__, repr(wrapped)) == ("Scorer", "Scores rows.", repr(Scorer()))
    assert inspect.signature(wrapped.forward) == inspect.signature(Scorer().forward)


@pytest.mark.parametrize("method", ["forward", "best", "raw"])
def test_methods_run_in_ort(method):
    x = rows()
    Twins(Scorer()).agree(lambda model: getattr(model, method)(x))


def test_the_model_itself_stays_plain():
    twins = Twins(Scorer())
    twins.wrapped.raw(rows())
    assert type(twins.model) is Scorer
    assert vars(twins.model).keys() == vars(twins.plain).keys()
    assert vars(twins.model.linear).keys() == vars(twins.plain.linear).keys()
    assert ortlab.unwrap(twins.wrapped) is twins.model is ortlab.unwrap(twins.model)
    with count_ort_runs() as runs:
        twins.model(rows()), twins.model.raw(rows())
    assert not runs


def test_a_sequential_can_be_sliced():
    x = rows()
    twins = Twins(nn.Sequential(nn.Linear(WIDTH, 5), nn.GELU(), nn.Linear(5, 1)))
    twins.agree(lambda model: (model(x), model[:-1](x), len(model)))


def test_state_dicts_go_both_ways():
    wrapped, other, file, x = ortlab.wrap(Scorer()), Scorer(), io.BytesIO(), rows()
    torch.save(nn.ModuleDict({"part": wrapped}).state_dict(), file)
    nn.ModuleDict({"part": other}).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_close(wrapped(x), other(x))
    other = Scorer()
    wrapped.load_state_dict(other.state_dict())
    assert_close(wrapped(x), other(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_an_independent_wrapper(duplicate):
    twins, x = Twins(Scorer(), strict=True), rows()
    twins.step(x)
    twins.model.trainer = {"model": twins.wrapped}
    clone = duplicate(twins.wrapped)
    assert is_wrapped(clone) and state_of(clone).engine.options.strict
    assert clone.trainer["model"] is clone
    assert_close(clone(x), twins.plain(x))
    nn.init.zeros_(clone.linear.weight)
    twins.step(x)


def test_a_shallow_copy_shares_weights_only():
    wrapped = ortlab.wrap(Scorer())
    clone = copy.copy(wrapped).eval()
    assert is_wrapped(clone) and clone.linear is wrapped.linear and wrapped.training
