"""Every control of the panel, flipped in real JupyterLab."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from ortlab._engine.recompute.spec import parse_size

from .jupyterlab import PATIENCE_MS

SETUP = """
import ortlab
from tests.comparison.models import stack
model, args = stack(width=32, batch=8, length=32, depth=3, dropout=0.1)
model = ortlab.wrap(model)
model(*args).backward()
"""


class PanelPage:
    def __init__(self, output):
        self.root, self.points = output.locator(".ortlab-panel"), 2
        self.wait_for(".op-status", "point 2:")

    def wait_for(self, selector, text):
        expect(self.root.locator(selector).first).to_contain_text(text, timeout=PATIENCE_MS)

    def count(self, selector):
        return self.root.locator(selector).count()

    def press(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def drag_budget(self, fraction):
        self.root.get_by_role("slider").fill(str(round(100 * fraction)))

    def looks(self):
        graph, stash, plot = (self.root.locator(each) for each in (".ortlab-graph", ".op-stash", ".op-plot"))
        return graph.inner_html(), stash.inner_text(), plot.get_attribute("src")

    @contextmanager
    def changing(self):
        """The graph, the predicted memory and the plot all change, and one point is added."""
        before = self.looks()
        yield
        self.points += 1
        self.wait_for(".op-status", f"point {self.points}:")
        assert [old != new for old, new in zip(before, self.looks(), strict=True)] == [True] * 3


def test_every_control_changes_the_graph_and_the_figures(lab):
    _, output = lab.run(SETUP, "%load_ext ortlab\n%ort_panel model")
    panel = PanelPage(output)
    panel.root.locator(".og-card").first.wait_for()

    panel.root.evaluate("(panel) => panel.scrollIntoView()")
    for part in ".op-modes", ".op-side", ".ortlab-graph":
        expect(panel.root.locator(part)).to_be_in_viewport(ratio=0.98)

    with panel.changing():
        panel.root.locator(".op-plans input").first.check()
    assert panel.count(".og-recomputed")
    with panel.changing(), lab.busy():
        panel.press("layers")
        panel.wait_for(".op-status", "when the running cell")
        panel.root.get_by_role("searchbox").fill("recomputed")
        panel.root.get_by_role("searchbox").press("Enter")
        expect(panel.root.locator(".og-selected.og-rebuilt"), "the graph needs no kernel").to_be_visible()
    panel.wait_for(".op-code", "ortlab.set_recompute(model, 'layers')")
    with panel.changing():
        panel.drag_budget(0.6)
    panel.wait_for(".op-code", "%')")
    with panel.changing():
        lab.execute("ortlab.set_recompute(model, 'off');")
    assert not panel.count(".og-recomputed") and not panel.count(".op-plans input:checked")

    panel.drag_budget(0.01)
    panel.wait_for(".op-error", "smallest")

    with panel.changing():
        panel.press("eval")
    with panel.changing():
        panel.press("PyTorch")
    assert panel.count(".og-backward")
    with panel.changing():
        panel.press("no_grad")
    assert not panel.count(".og-backward")

    panel.root.get_by_text("Transitions").click()
    panel.wait_for(".op-log", "eval")
    expect(lab.execute("print(all(module.training for module in model.modules()))")).to_have_text("True")

    lab.execute("learner = type('Learner', (), {})()\nlearner.net = model\ndel model")
    panel.wait_for(".op-code", "ortlab.set_recompute(learner.net, 'off')")
    lab.execute("import weakref\nweight = weakref.ref(learner.net.head.weight)\ndel learner")
    panel.wait_for(".op-code", "no variable holds")
    lab.run_again(1, "pass")
    expect(lab.execute("import gc; gc.collect(); print(weight())"), "the old panel lets go").to_have_text("None")


README = """
import torch
from tests.comparison.models import stack
net, args = stack(width=64, batch=16, length=64, depth=3, dropout=0.1)
%load_ext ortlab
%ort_wrap net
"""
WATCH_FOR_UNTICKING = """(list) => {
    const ticked = new Set();
    window.unticked = [];
    setInterval(() => list.querySelectorAll("input").forEach(({ checked, value }) => {
        if (checked) ticked.add(value);
        else if (ticked.has(value)) unticked.push(value);
    }), 5);
}"""


def test_the_newest_click_wins_and_predictions_are_what_is_then_measured(lab):
    _, output = lab.run(README, "%ort_panel net(*args)")
    panel = PanelPage(output)

    def check_prediction(point):
        panel.wait_for(".op-status", f"point {point}:")
        predicted = panel.root.locator(".op-stash b").inner_text()
        kept = panel.root.locator(".op-points tr:last-child td").nth(3).text_content()
        assert parse_size(kept, "kept") == pytest.approx(parse_size(predicted, "predicted"), abs=250_000)
        lab.execute(panel.root.locator(".op-code code").inner_text() + ";")
        expect(lab.execute("net(*args).backward()\nprint(ortlab.report(net))")).to_contain_text(f"{predicted} stashed")

    panel.root.locator(".op-plans").evaluate(WATCH_FOR_UNTICKING)
    for index, pause in enumerate((60, 100, 0)):  # each click meets the answer to the one before
        panel.root.locator(".op-plans input").nth(index).evaluate("(box) => box.click()")
        lab.page.wait_for_timeout(pause)
    check_prediction(3)
    assert panel.count(".op-plans input:checked") == 3 and lab.page.evaluate("unticked") == []

    lab.execute("net(args[0].repeat(3, 1, 1), args[1].repeat(3)).backward()")
    panel.drag_budget(0.7)
    check_prediction(4)

    lab.execute("net.blocks[:2].requires_grad_(False);")
    panel.wait_for(".op-error", "The model has changed")
    panel.press("off")
    check_prediction(2)
