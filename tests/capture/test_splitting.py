"""A function whose loop holds a graph break is traced in parts, and means what it meant."""

import traceback
import types

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import ortlab
from ortlab._engine.call_log import EagerOp, PythonOpCall
from tests.parity.harness import WIDTH, Sandwich, Twins, rows

from .helpers import Double, events


def residual(self, h):
    h = h + 1
    for index in range(3):
        update = Double.apply(h) @ self.bottom.weight
        h = h + update.tanh() / (index + 1)
    return h * update


def control_flow(self, h, *more, limit=4, **named):
    steps: int = 0
    total = torch.zeros_like(h)
    while True:
        steps += 1
        if steps == 2:
            continue
        with torch.no_grad():
            scale = Double.apply(h).abs()
            if steps > limit:
                break
        total = total + h * scale
    for part in ():
        total = total + part
    else:
        total = total - 1
    for index in range(9):
        total = total.sin()
        if index == 1:
            return total + sum(h * k for k in range(steps)) + len(more) + len(named)
    return None


def closures(self, h):
    later = []
    for index in range(2):
        shift = Double.apply(h) + index
        later.append(lambda: shift)  # noqa: B023 - both must see the last value
    doubled = [2 * h for h in (later[0](), later[1]())]
    return doubled[0] * doubled[1] + h


def carried(self, h):
    for index in range(3):
        if index > 0:
            h = h + previous  # noqa: F821
        previous = Double.apply(h).cos()  # noqa: F841
    return h


@pytest.mark.parametrize("filling", [residual, control_flow, closures, carried])
def test_nothing_is_left_between_the_parts(filling):
    twins = Twins(Sandwich(filling))
    for count in 4, 4, 5:
        twins.step(rows(count))
        assert not events(twins.wrapped, EagerOp)


def test_super_private_names_and_closures_of_a_method():
    offset = 0.5

    class Stack(nn.Linear):
        __depth = 2

        def forward(self, x):
            x = super().forward(x)
            for _ in range(self.__depth):
                x = Double.apply(x) * self.__depth + offset
            return x

    twins = Twins(Stack(WIDTH, WIDTH))
    twins.step(rows())
    assert not events(twins.wrapped, EagerOp)


def test_an_error_points_at_its_line():
    def filling(self, h, other):
        for _ in range(2):
            h = Double.apply(h)
            h = h @ other
        return h

    twins = Twins(Sandwich(filling))
    twins.step(rows(), rows(WIDTH))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        twins.wrapped(rows(), rows(1))
    assert [each.line for each in traceback.extract_tb(caught.tb) if each.filename == __file__][-1] == "h = h @ other"


CELL = """
import torch
from tests.capture.helpers import Double

def filling(self, h):
    for _ in range(2):
        h = torch.sin(Double.apply(h))
    return h
"""


def test_a_function_from_a_notebook_cell(monkeypatch, tmp_path):
    shell = InteractiveShell(ipython_dir=str(tmp_path), user_module=types.ModuleType("cells"))
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    shell.run_cell(CELL, store_history=True).raise_error()
    twins = Twins(Sandwich(shell.user_ns["filling"]), strict=True)
    twins.step(rows())
    assert events(twins.wrapped, PythonOpCall)[0].source == "In[1]:6"


def test_a_file_edited_since_its_import_is_not_trusted(tmp_path):
    path, namespace = tmp_path / "edited.py", {}
    path.write_text(CELL.replace("sin", "cos"))
    exec(compile(CELL, str(path), "exec"), namespace)
    twins = Twins(Sandwich(namespace["filling"]))
    twins.step(rows())
    assert [event.name for event in events(twins.wrapped, EagerOp)] == ["sin", "sin"]
    with pytest.raises(ortlab.StrictError, match="custom autograd Function"):
        ortlab.wrap(twins.wrapped, strict=True)(rows())
