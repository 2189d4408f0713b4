import contextlib

from ortlab import _ort_internals


@contextlib.contextmanager
def count_ort_runs():
    """Yields a list that grows with each run of an ORT session. Staying in PyTorch would pass any comparison."""
    runs, run = [], _ort_internals.run_session

    def counted(*args):
        runs.append(1)
        return run(*args)

    _ort_internals.run_session = counted
    try:
        yield runs
    finally:
        _ort_internals.run_session = run
