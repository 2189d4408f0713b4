"""A real JupyterLab on loopback, driven through headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import sync_playwright

REPOSITORY = Path(__file__).parents[2]
LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 844}
PATIENCE_MS = 120_000
QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # keeps off-screen outputs in the DOM
}
_RUN_NEW_CELL = """async (source) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const index = notebook.widgets.length - 1;
    notebook.model.sharedModel.insertCell(index, {cell_type: "code", source});
    notebook.activeCellIndex = index;
    await jupyterapp.commands.execute("notebook:run-cell");
    const error = notebook.widgets[index].model.outputs.toJSON().find((o) => o.output_type === "error");
    return [index, error ? error.traceback.join("\\n") : null];
}"""


@dataclass
class Server:
    url: str
    token: str
    notebooks: Path
    browser: object


@contextmanager
def serve(folder):
    """Start JupyterLab and Chromium, with all their files under `folder`."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        raise RuntimeError("The browser tests need chromium on PATH.")
    folder, token = Path(folder), secrets.token_hex()
    (folder / "notebooks").mkdir(parents=True)
    for plugin, values in SETTINGS.items():
        path = folder / "config/lab/user-settings/@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_TOKEN": token,
        "PYTHONPATH": str(REPOSITORY),
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    options.append("--JupyterNotebookApp.expose_app_in_browser=True")
    offline = ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    with (folder / "server.log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options, *offline]
        process = subprocess.Popen(command, cwd=folder / "notebooks", env=environment, stdout=log, stderr=log)
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)
            yield Server(_address(process, folder), token, folder / "notebooks", browser)
    finally:
        process.terminate()
        process.wait(30)


def _address(process, folder):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while process.poll() is None and time.monotonic() < deadline:
        for path in (folder / "runtime").glob("jpserver-*.json"):
            if (text := path.read_text()).endswith("}"):
                return f"http://127.0.0.1:{json.loads(text)['port']}"
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'server.log').read_text()}")


@contextmanager
def open_lab(server, **context_options):
    """A fresh page, whose kernels are shut down at the end."""
    context = server.browser.new_context(**{"viewport": LAPTOP, **context_options})
    context.set_default_timeout(PATIENCE_MS)
    lab = Lab(server, context)
    try:
        yield lab
    finally:
        lab.page.close()
        headers = {"Authorization": f"token {server.token}"}
        for session in context.request.get(f"{server.url}/api/sessions", headers=headers).json():
            context.request.delete(f"{server.url}/api/sessions/{session['id']}", headers=headers)
        context.close()


class Lab:
    """One notebook in one page. `problems` lists console errors and requests aimed off loopback."""

    def __init__(self, server, context):
        self.server, self.page, self.problems = server, context.new_page(), []
        context.route(_is_outside, self._block)
        self.page.on("pageerror", lambda error: self.problems.append(f"page error: {error}"))
        self.page.on("console", self._note_console)

    def run(self, *sources, front_end="lab"):
        """Open a new notebook, run these cells, and return the output area of each."""
        name = f"test-{secrets.token_hex(3)}"
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.server.notebooks / f"{name}.ipynb")
        self.path = self.server.notebooks / f"{name}.ipynb"
        self.open(self.path, front_end)
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        return [self.execute(source) for source in sources]

    def open(self, path, front_end="lab"):
        """Load the page anew with this notebook: in "lab", beside the file browser, or in "notebook", version 7."""
        route = f"lab/workspaces/{secrets.token_hex(3)}/tree" if front_end == "lab" else "notebooks"
        self.page.goto(f"{self.server.url}/{route}/{path.name}?token={self.server.token}")
        self.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.isReady")

    def output(self, index):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not condition():
            assert time.monotonic() < deadline
            self.page.wait_for_timeout(200)

    def command(self, name):
        self.page.evaluate("async (name) => { await jupyterapp.commands.execute(name); }", name)

    def session(self, call):
        """Such as "shutdown()" or "restartKernel()"."""
        self.page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{call}; }}")

    @contextmanager
    def busy(self):
        """A cell runs for as long as this lasts."""
        started, release = (self.server.notebooks / secrets.token_hex(3) for _ in range(2))
        source = (
            f"import os, time\nos.mkdir({str(started)!r})\nwhile os.path.exists({str(release)!r}): time.sleep(0.05)"
        )
        release.touch()
        self.page.evaluate(f"() => {{ window.running = ({_RUN_NEW_CELL})({json.dumps(source)}); }}")
        self.wait_until(started.exists)
        yield
        release.unlink()
        self.page.evaluate("window.running")

    def run_again(self, index, source):
        """Run a cell once more, with another source."""
        edit = """([index, source]) => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.widgets[index].model.sharedModel.setSource(source);
            notebook.activeCellIndex = index;
        }"""
        self.page.evaluate(edit, [index, source])
        self.command("notebook:run-cell")

    def execute(self, source):
        """Run one more cell to its end, and return its output area."""
        index, error = self.page.evaluate(_RUN_NEW_CELL, source)
        assert error is None, error
        return self.output(index)

    def set_theme(self, theme):
        name = f"JupyterLab {theme.title()}"
        self.page.evaluate("(theme) => jupyterapp.commands.execute('apputils:change-theme', {theme})", name)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _block(self, route):
        self.problems.append(f"request off loopback: {route.request.url}")
        route.abort()

    def _note_console(self, message):
        if message.type == "error":
            self.problems.append(f"console error: {message.text} ({message.location['url'][:200]})")


def _is_outside(url):
    parts = urlsplit(url)
    return parts.scheme in ("http", "https") and parts.hostname != "127.0.0.1"
