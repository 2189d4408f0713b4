import pytest

from ortlab._run import region


@pytest.fixture(autouse=True)
def _no_safety_net(request, monkeypatch):
    """A region that fails its first check falls back to PyTorch. No test may pass because of that."""
    if "safety_net" not in request.fixturenames:
        monkeypatch.setattr(region, "_failed", lambda reason, recording: pytest.fail(f"a region fell back: {reason}"))


@pytest.fixture
def safety_net():
    """For the tests of the fallback itself."""
