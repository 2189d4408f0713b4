import contextlib

import torch

from ortlab._base import ort_internals


@contextlib.contextmanager
def count_ort_runs():
    """Yields a list that grows with each run of an ORT session. Staying in PyTorch would pass any comparison."""
    runs, run = [], ort_internals.run_session

    def counted(*args):
        runs.append(1)
        return run(*args)

    ort_internals.run_session = counted
    try:
        yield runs
    finally:
        ort_internals.run_session = run


def set_processor(monkeypatch, **capabilities):
    found = {**torch.cpu.get_capabilities(), **capabilities}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
