"""An error in ortlab's own code is reported as ortlab's, and PyTorch does the work."""

import warnings

import pytest
from torch._dynamo.variables.tensor import TensorVariable

import ortlab
from ortlab._base.errors import OwnFaultWarning, report_own_fault
from ortlab._capture.dynamo.patches import adjustments
from ortlab._capture.state import state_of
from tests.parity.harness import Sandwich, Twins, rows

from .helpers import notes

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")


def test_each_kind_of_fault_is_warned_of_once(own_faults_warn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in "ab":
            try:
                getattr(1, name)
            except AttributeError as error:
                reason = report_own_fault(error, "counting")
    assert reason == "ortlab failed while counting (AttributeError: 'int' object has no attribute 'b')"
    [warning] = caught
    assert "not in your model" in str(warning.message) and "ORTLAB_DEBUG=1" in str(warning.message)


def test_a_moved_name_of_dynamo_shows_at_wrap(own_faults_warn, monkeypatch):
    monkeypatch.delattr(TensorVariable, "_method_register_hook")
    with pytest.warns(OwnFaultWarning, match="_method_register_hook"):
        twins = Twins(Sandwich())
    twins.step(rows(), in_ort=False)
    assert "ortlab failed while" in notes(twins.wrapped)


def break_a_patch(twins, monkeypatch):
    monkeypatch.delattr(adjustments, "users_frame")


def break_the_engine(twins, monkeypatch):
    monkeypatch.setattr(state_of(twins.wrapped).engine, "compile", lambda *args: unknown_name)  # noqa: F821


@pytest.mark.parametrize("damage", [break_a_patch, break_the_engine])
def test_a_fault_while_tracing(damage, own_faults_warn, monkeypatch):
    twins = Twins(Sandwich())
    damage(twins, monkeypatch)
    with pytest.warns(OwnFaultWarning, match="NameError"):
        twins.step(rows(), in_ort=False)
    assert "ortlab failed while tracing" in str(ortlab.report(twins.wrapped))


def test_the_switch_raises_with_the_traceback(monkeypatch):
    twins = Twins(Sandwich())
    break_a_patch(twins, monkeypatch)
    with pytest.raises(NameError) as caught:
        twins.wrapped(rows())
    assert caught.traceback[-1].name == "locate_node"
