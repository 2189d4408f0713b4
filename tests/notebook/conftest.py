from dataclasses import dataclass

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config

SETUP = """
import torch, ortlab
from torch import nn
torch.manual_seed(0)
model = plain = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2))
x = torch.randn(4, 8)
%load_ext ortlab
"""


@dataclass
class Cell:
    value: object
    error: BaseException | None
    stdout: str
    stderr: str
    shown: list  # a mimebundle for each display


class Notebook:
    def __init__(self, shell):
        self.shell, self.variables = shell, shell.user_ns

    def attempt(self, source):
        with capture_output() as captured:
            result = self.shell.run_cell(source, store_history=True)
        shown = [output.data for output in captured.outputs]
        return Cell(
            result.result, result.error_before_exec or result.error_in_exec, captured.stdout, captured.stderr, shown
        )

    def run(self, source):
        cell = self.attempt(source)
        assert cell.error is None, cell.stdout + cell.stderr
        return cell


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    """A real IPython shell with the extension loaded, a small `model` (also called `plain`) and a batch `x`."""
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=str(tmp_path))
    try:
        opened = Notebook(shell)
        opened.run(SETUP)
        yield opened
    finally:
        shell.cleanup()
        InteractiveShell.clear_instance()
