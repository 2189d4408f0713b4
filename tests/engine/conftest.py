import pytest

from ortlab._engine.run import check_schedule


@pytest.fixture(autouse=True)
def _every_test_is_checked(monkeypatch):
    """A graph that an earlier test has checked would not run beside PyTorch again."""
    monkeypatch.setattr(check_schedule, "_passed", {})
