"""The JavaScript loop of docs/export.md trains the digits in three builds of onnxruntime-web, and Netron opens it."""

import functools
import http.server
import json
import re
import shutil
import subprocess
import threading
from pathlib import Path
from urllib.parse import urljoin

import pytest
import torch
import torch.nn.functional as F
from playwright.sync_api import sync_playwright

import ortlab
from notebooks.course import DigitTransformer, load_digits
from ortlab._tools.export.randomness import seeded_draws
from ortlab._tools.notebook import netron
from tests.browser.jupyterlab import PATIENCE_MS, QUIET_CHROMIUM

from .files import File

VERSION = "1.31.1"
BUILDS = "wasm", "webgpu", "jspi"
TRAIN = """async (arrays) => {
    const [ort, { train }] = await Promise.all([import("onnxruntime-web"), import("./train.js")]);
    const batches = arrays.map(([images, labels]) => ({
        images: new ort.Tensor("float32", images, [labels.length, 8, 8]),
        target: new ort.Tensor("int64", labels.map(BigInt), [labels.length]),
    }));
    const losses = [];
    const state = await train(batches, (loss) => losses.push(loss));
    return [losses, [...state["head.weight"].data]];
}"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def page(tmp_path):
    """On a server on loopback, which serves `tmp_path`. There `BUILD.html` imports that build of the runtime."""
    for build in BUILDS:
        imports = {"imports": {"onnxruntime-web": f"./dist/ort.{build}.min.mjs"}}
        (tmp_path / f"{build}.html").write_text(f'<script type="importmap">{json.dumps(imports)}</script>')
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
    with server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM).new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        yield page
        server.shutdown()


def installed_runtime(cache):
    folder = cache.mkdir(f"onnxruntime-web-{VERSION}")
    dist = folder / "node_modules/onnxruntime-web/dist"
    if not dist.is_dir():
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *options, f"onnxruntime-web@{VERSION}"], check=True)
    return dist


def test_the_digits_train_in_a_browser_and_netron_opens_their_step(page, tmp_path, cache, monkeypatch):
    images, labels = load_digits()
    model = DigitTransformer()
    for name in "bool", "uint8", "int32":  # the loop must read each
        model.register_buffer(f"spare_{name}", torch.ones(3, dtype=getattr(torch, name)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003, eps=1e-5)
    exported = ortlab.export(
        model,
        tmp_path / "step.onnx",
        (images[:8], labels[:8]),
        loss=F.cross_entropy,
        optimizer=optimizer,
        grad_norm=True,
        outputs=True,
    )
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    (tmp_path / "train.js").write_text(re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "dist").symlink_to(installed_runtime(cache))

    batches = [torch.randint(len(images), (size,)) for size in (64, 17, 40, 90, 33) * 4]
    runs = []
    for build in BUILDS:
        page.goto(urljoin(page.url, f"{build}.html"))
        runs.append(page.evaluate(TRAIN, [(images[at].flatten().tolist(), labels[at].tolist()) for at in batches]))
    losses, heads = (torch.tensor(each) for each in zip(*runs, strict=True))
    for seed, (at, loss) in enumerate(zip(batches, losses.T, strict=True), int(File(exported).state["seed"][0])):
        with seeded_draws(seed):
            expected = F.cross_entropy(model(images[at]), labels[at])
        assert loss.tolist() == pytest.approx([expected.item()] * len(BUILDS), rel=1e-3)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
    torch.testing.assert_close(heads, model.head.weight.detach().flatten().expand_as(heads), rtol=0, atol=1e-4)
    assert (losses[:, -1] < 0.8 * losses[:, 0]).all()

    assert repr(exported.netron()).endswith(f"step.onnx: {len(exported.outline.graph.node):,} nodes")
    with pytest.raises(ValueError, match=r"'block' is no module with nodes in the file; try blocks\.\d"):
        exported.netron("block")
    monkeypatch.setattr(netron, "MOST_NODES", 400)
    page.set_content(exported.netron()._repr_html_())
    assert re.match(r"blocks\.\d in step.onnx: \d+ of", page.inner_text("body"))
    page.frame_locator("iframe").locator(".graph-node", has_text="Gelu").first.wait_for(state="attached")
