"""Ctrl-C arrives, whenever it is pressed, and breaks nothing. ORTLAB_LONG_HUNTS=1 presses it 2,000 times."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

import ortlab
from ortlab._capture.state import state_of
from tests.parity.harness import Sandwich, Twins, rows

IS_LONG = os.environ.get("ORTLAB_LONG_HUNTS") == "1"
COUNTS = {"first": 250, "step": 1700, "compare": 50} if IS_LONG else {"first": 8, "step": 100, "compare": 3}

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_at_random_moments():
    command = [
        sys.executable,
        "-m",
        "tests.capture.interrupted",
        *(f"{kind}={count}" for kind, count in COUNTS.items()),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {kind: {"raised": count} for kind, count in COUNTS.items()}, result.stderr


def test_the_engine_is_not_cut_short(ctrl_c, monkeypatch):
    twins, finished = Twins(Sandwich()), []
    compile_graph = state_of(twins.wrapped).engine.compile

    def interrupted(*args):
        if not finished:
            ctrl_c()
        finished.append(True)
        return compile_graph(*args)

    monkeypatch.setattr(state_of(twins.wrapped).engine, "compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        twins.wrapped(rows())
    assert finished
    twins.step(rows())


def test_the_users_own_python_is_cut_short(ctrl_c):
    def filling(self, h):
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
        return h

    reached = []
    with pytest.raises(KeyboardInterrupt):
        ortlab.wrap(Sandwich(filling))(rows())
    assert not reached


def test_the_users_own_handler_is_called(ctrl_c):
    heard = []
    signal.signal(signal.SIGINT, handler := lambda *args: heard.append(True))
    ortlab.wrap(Sandwich(lambda self, h: (signal.raise_signal(signal.SIGINT), h)[1]))(rows())
    assert heard == [True] and signal.getsignal(signal.SIGINT) is handler


def test_a_trace_is_given_up_at_once(monkeypatch, ctrl_c):
    @torch.compiler.assume_constant_result
    def interrupt():
        ctrl_c()

    def filling(self, h):
        interrupt()
        return h.sin()

    wrapped = ortlab.wrap(Sandwich(filling))
    monkeypatch.setattr(state_of(wrapped).engine, "compile", lambda *args: graphs.append(args))
    graphs = []
    with pytest.raises(KeyboardInterrupt):
        wrapped(rows())
    assert not graphs
