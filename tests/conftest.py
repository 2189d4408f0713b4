import gc
import os

import pytest
import torch

from ortlab._base import errors
from ortlab._engine import providers
from ortlab._engine.fallback import Fallback
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.run import check

# So that other processes, such as a notebook's kernel, run bfloat16 in ORT on every processor too.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_VNNI")


@pytest.fixture(autouse=True)
def _seed():
    """A test draws the same numbers whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_safety_net(request, monkeypatch):
    """A region that fails its first check falls back to PyTorch. No test may pass because of that."""
    if "safety_net" not in request.fixturenames:
        monkeypatch.setattr(Fallback, "rejected", lambda reason: pytest.fail(f"a region fell back: {reason}"))
        monkeypatch.setattr(providers, "instead_of", lambda *_: None)


@pytest.fixture(autouse=True)
def _same_providers_on_every_processor(monkeypatch):
    """ORTLAB_PROVIDER names the one that takes all it can, as if each wrapper had asked for it."""
    monkeypatch.setattr(bfloat16, "has_instructions", lambda: False)
    if name := os.environ.get("ORTLAB_PROVIDER"):
        providers.check_name(name)
        place = providers.place
        monkeypatch.setattr(providers, "place", lambda fragment, chosen: place(fragment, chosen or name))


@pytest.fixture
def safety_net():
    """For the tests of the fallback itself."""


@pytest.fixture(autouse=True)
def _own_faults_raise(monkeypatch):
    """No test may pass because PyTorch covered for an error in ortlab's own code."""
    monkeypatch.setenv(errors.DEBUG_SWITCH, "1")


@pytest.fixture
def own_faults_warn(_own_faults_raise, monkeypatch):
    """For the tests of what users see of such an error."""
    monkeypatch.delenv(errors.DEBUG_SWITCH)
    monkeypatch.setattr(errors, "_reported_faults", set())


@pytest.fixture(autouse=True)
def _every_test_is_checked(monkeypatch):
    """A graph that an earlier test has checked would not run beside PyTorch again."""
    monkeypatch.setattr(check, "_passed", {})


def pytest_collection_modifyitems(items):
    # A tutorial takes up to a minute, and at the end the other workers would wait for it.
    items.sort(key=lambda item: item.path.name != "test_tutorials.py")
    # This test reads what the samples before it have found, and is slow if it has to find that itself.
    items.sort(key=lambda item: item.name == "test_every_rule_is_reached")


def pytest_collection_finish():
    """Without this, each collection walks through all that torch and transformers have imported."""
    gc.freeze()
