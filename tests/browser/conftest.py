import pytest
from playwright.sync_api import expect

from .jupyterlab import PATIENCE_MS, open_lab, serve


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    # Playwright keeps an event loop running, which must be gone before other tests start their own.
    expect.set_options(timeout=PATIENCE_MS / 2)
    with serve(tmp_path_factory.mktemp("jupyterlab")) as running:
        yield running


@pytest.fixture
def lab(server):
    with open_lab(server) as opened:
        yield opened
        assert opened.problems == []
