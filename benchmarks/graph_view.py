"""How fast the graph of a 48-block model draws and expands in real JupyterLab: python -m benchmarks.graph_view"""

import statistics
import tempfile
import time

from tests.browser.jupyterlab import open_lab, serve

TRAIN = """
import torch, ortlab
from benchmarks.workloads import GPT
model = ortlab.wrap(GPT(depth=48, width=64))
model(*torch.randint(1000, (2, 2, 32))).backward()
"""
CLICK_TO_PAINT = """async (target) => {
    const changed = new Promise((done) => {
        new MutationObserver(done).observe(target.closest("svg").firstChild, {childList: true});
    });
    const start = performance.now();
    target.dispatchEvent(new MouseEvent("click", {bubbles: true}));
    await changed;
    await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
    return (performance.now() - start) / 1000;
}"""


def measure(lab):
    start = time.perf_counter()
    output = lab.execute("ortlab.graph(model)")
    output.locator(".og-card").first.wait_for()
    yield "draw", time.perf_counter() - start
    yield "list all 48 blocks", output.locator(".og-opened .og-times").evaluate(CLICK_TO_PAINT)
    yield "expand a block", output.locator(".og-forward[aria-label^='blocks.20,']").evaluate(CLICK_TO_PAINT)


def main():
    with tempfile.TemporaryDirectory() as folder, serve(folder) as server, open_lab(server) as lab:
        lab.run(TRAIN)
        rounds = [dict(measure(lab)) for _ in range(5)]
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        print(f"{name:20} first {seconds[0]:.2f} s, median {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
