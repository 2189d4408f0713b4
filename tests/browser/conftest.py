import pytest

from .jupyterlab import open_lab, serve


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    # Playwright keeps an event loop running, which must be gone before other tests start their own.
    with serve(tmp_path_factory.mktemp("jupyterlab")) as running:
        yield running


@pytest.fixture
def lab(server):
    with open_lab(server) as opened:
        yield opened
        assert opened.problems == []
