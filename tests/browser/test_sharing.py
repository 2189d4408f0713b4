"""One notebook's life: written in JupyterLab, saved, reopened without its kernel, and published."""

import re
import shutil

import nbformat
import pytest
import torch
from playwright.sync_api import expect

import ortlab
from ortlab.__main__ import main

from .jupyterlab import PHONE, REPOSITORY, open_lab
from .test_graph import card
from .test_panel import SETUP, PanelPage

OTHER_WIDGETS = """
import ipywidgets
from IPython.display import Markdown
from tqdm.notebook import tqdm
for _ in tqdm(range(7)): pass
display(key := ipywidgets.Text(description="key"), ipywidgets.Password("hunter" + "2"))
Markdown(r"$\\frac{a}{b}$")
"""
SMALLEST_TEXT = """(root) => Math.min(...[...root.querySelectorAll("*")]
    .filter((element) => element.checkVisibility() && [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim()))
    .map((element) => parseFloat(getComputedStyle(element).fontSize) * (element.getScreenCTM?.().a ?? 1)))"""  # noqa: E501
STALL = "setInterval(function stall() { if (!window.hasStalled && document.querySelector('.ortlab-output')) { window.hasStalled = true; for (const end = Date.now() + 2500; Date.now() < end; ); } }, 1)"  # noqa: E501


def stored(lab, index):
    """The output as the notebook would be saved now."""
    outputs = "(index) => jupyterapp.shell.currentWidget.content.widgets[index].model.outputs.toJSON()"
    return str(lab.page.evaluate(outputs, index))


@pytest.fixture(scope="module")
def saved(server):
    with open_lab(server) as lab:
        lab.run(SETUP)
        lab.page.evaluate(STALL)
        graph = lab.execute("ortlab.graph(model, depth=1)")
        graph.locator(".og-forward:has(.og-times)").click(position={"x": 30, "y": 10})
        graph.get_by_role("button", name="Time").click()
        lab.wait_until(lambda: '"color":"time"' in stored(lab, 1))
        assert lab.page.evaluate("window.hasStalled"), "the graph survived a slow load"

        panel = PanelPage(lab.execute("ortlab.panel(model)"))
        with panel.changing():
            panel.press("cheap")
        lab.wait_until(lambda: "3. ORT · train · recompute=cheap" in stored(lab, 2))
        assert min(part.evaluate(SMALLEST_TEXT) for part in (graph, panel.root)) >= 11

        lab.execute(OTHER_WIDGETS).get_by_label("key").fill("sk-typed")
        lab.execute("import time; time.sleep(1); assert len(key.value) == 8")
        lab.command("docmanager:save")

        lab.session("restartKernel()")
        panel.wait_for(".op-status", "run this cell again")
        assert lab.problems == []
        return lab.path


def explore(graph, panel, cure="run this cell again"):
    """All that a reader can do without a kernel."""
    expect(graph.locator(".og-opened").first, "as the author left it").to_contain_text("Block")
    expect(graph.get_by_role("button", name="Time")).to_have_attribute("aria-pressed", "true")
    graph.get_by_role("button", name="Stash").click()
    expect(graph.locator(".og-heat-stash").first).to_be_attached()
    graph.get_by_role("searchbox").fill("gemm")
    graph.get_by_role("searchbox").press("Enter")
    expect(graph.locator(".og-details")).to_contain_text("float32[")
    expect(card(graph, "forward", "Gemm")).to_be_in_viewport()
    graph.get_by_role("button", name="Netron").click()
    expect(graph.get_by_role("alert")).to_contain_text(cure)

    expect(panel.locator(".op-points summary")).to_have_text("Measured points (3)")
    expect(panel.locator(".op-plot")).to_be_visible()
    stash = panel.locator(".op-stash b").inner_text()
    expect(panel.locator(".og-summary")).to_contain_text("recomputed")
    panel.get_by_role("button", name="off", exact=True).click()
    expect(panel.locator(".op-stash b")).not_to_have_text(stash)
    expect(panel.locator(".og-summary")).not_to_contain_text("recomputed")
    panel.get_by_role("button", name="eval").click()
    expect(panel.locator(".op-error")).to_contain_text(cure)


def test_reopened_it_is_interactive_if_trusted_and_a_picture_if_not(saved, lab):
    lab.open(saved)
    explore(lab.output(1), lab.output(2))
    expect(lab.output(3).get_by_text("Error displaying widget"), "those of other libraries").to_have_count(3)
    expect(lab.page.get_by_text("Error displaying widget")).to_have_count(3)
    lab.problems[:] = [problem for problem in lab.problems if "widget model not found" not in problem]

    notebook = nbformat.read(saved, 4)
    del notebook.cells[3:]  # which also breaks its signature
    nbformat.write(notebook, stranger := saved.with_name("from-a-stranger.ipynb"))
    lab.open(stranger)
    for output in lab.output(1), lab.output(2):
        expect(output.locator("img")).to_be_visible()
        assert output.locator("img").evaluate("(image) => image.naturalWidth") > 500
        assert output.inner_text().strip(" \n[]:0123456789") == ""


@pytest.mark.parametrize(("viewport", "scheme"), [(None, "light"), (PHONE, "dark")])
def test_published_it_works_offline(saved, server, tmp_path, viewport, scheme):
    page = tmp_path / "lesson.html"
    assert main(["publish", str(saved), "-o", str(page)]) == 0
    assert not any(secret in file.read_text("utf-8") for secret in ("hunter2", "sk-typed") for file in (saved, page))
    options = {"viewport": viewport} if viewport else {}
    with open_lab(server, color_scheme=scheme, **options) as reader:
        reader.page.on(
            "request", lambda request: request.url.startswith("http") and reader.problems.append(request.url)
        )
        reader.page.goto(page.as_uri())
        graph, panel = reader.page.locator(".ortlab-output").all()
        explore(graph, panel, "run the code that made this copy")
        expect(reader.page.get_by_text("run this cell")).to_have_count(0)
        expect(graph.locator(".ortlab-stage")).to_have_class(re.compile(f"og-{scheme}"))
        expect(reader.output(3)).to_contain_text("state was not saved")
        expect(reader.page.locator("svg [data-mml-node=mfrac]")).to_be_visible()
        assert reader.page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert min(part.evaluate(SMALLEST_TEXT) for part in (graph, panel)) >= 11
        assert reader.problems == []


def test_a_notebook_of_the_last_release_opens_explores_and_publishes(lab, server, tmp_path):
    def explore_old(graph, panel):
        graph.get_by_role("searchbox").fill("gelu")
        graph.get_by_role("searchbox").press("Enter")
        expect(graph.locator(".og-details")).to_contain_text("float32[16, 64]")
        expect(panel.locator(".op-stash b")).to_have_text("8.7 kB")
        panel.get_by_role("button", name="cheap", exact=True).click()
        expect(panel.locator(".op-stash b")).to_have_text("4.6 kB")

    lesson = server.notebooks / "lesson.ipynb"
    shutil.copyfile(REPOSITORY / "tests/released_731846a/lesson.ipynb", lesson)
    lab.open(lesson)
    lab.page.evaluate("() => { jupyterapp.commands.execute('notebook:trust'); }")
    lab.page.get_by_role("button", name="Confirm Trusting this notebook").click()
    explore_old(lab.output(1), lab.output(2))

    assert main(["publish", str(lesson), "-o", str(tmp_path / "lesson.html")]) == 0
    lab.page.goto((tmp_path / "lesson.html").as_uri())
    explore_old(*lab.page.locator(".ortlab-output").all())


def test_on_a_phone_a_saved_page_shows_every_cell_of_its_tables(server, tmp_path):
    model = torch.nn.Sequential()
    model.feed_forward_network = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.GELU(), torch.nn.Linear(64, 2))
    wrapped = ortlab.wrap(model)
    wrapped(torch.randn(64, 8)).sum().backward()
    comparison = ortlab.Comparison.load(REPOSITORY / "tests/released_731846a/comparison.json")
    with open_lab(server, viewport=PHONE) as reader:
        reader.page.goto(ortlab.save_page(wrapped, tmp_path / "step.html", comparison=comparison).as_uri())
        expect(reader.page.locator("td[data-column=saves]").first).to_contain_text("kB")
        scrolling = "(tables) => tables.filter((table) => table.parentNode.scrollWidth > table.parentNode.clientWidth)"
        assert reader.page.locator("table:visible").evaluate_all(scrolling) == []


def test_jupyter_notebook_shows_the_graph_the_panel_and_netron(lab):
    lab.run(SETUP, front_end="notebook")
    lab.problems.clear()  # Notebook logs errors of its own while it starts
    graph, output = lab.execute("ortlab.graph(model)"), lab.execute("ortlab.panel(model)")
    panel = PanelPage(output)
    with panel.changing():
        panel.press("layers")
    graph.get_by_role("button", name="Netron").click()
    expect(graph.frame_locator("iframe").locator(".graph-node").first).to_be_attached()
