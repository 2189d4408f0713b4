"""The live graph in real JupyterLab. The `lab` fixture fails on any console error or outside request."""

import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.graph.models import HOSTILE_NAME

TRAIN = """
%load_ext ortlab
import torch, ortlab
from tests.graph.models import Net
model = ortlab.wrap(Net())
model(torch.randn(8, 16)).backward()
"""
MADE_UP = """
from ortlab._tools.notebook.graph import StepGraph
from tests.graph.steps import transformer
graph = StepGraph(transformer(48, experts=True), depth=1)
graph
"""


def card(output, phase, label):
    return output.locator(f".og-card.og-{phase}[aria-label^='{label},']").first


def test_from_a_folded_block_down_to_netron(lab):
    _, output = lab.run(TRAIN, "%ort_graph --depth 1 model")
    details = output.locator(".og-details")

    card(output, "forward", HOSTILE_NAME).click()
    expect(details.locator(".og-panel-title")).to_have_text(HOSTILE_NAME)
    expect(output.locator(".ortlab-graph img")).to_have_count(0)

    card(output, "forward", "blocks").click()
    card(output, "forward", "blocks.1–2").click()
    card(output, "forward", "Scale").click()
    expect(details).to_contain_text("2: 'half'")
    expect(output.locator(".og-counterpart")).to_contain_text("PythonOpGrad")

    output.get_by_role("button", name="Time").click()
    expect(output.locator(".og-legend")).to_contain_text("in ORT")

    card(output, "forward", "norm").click()
    card(output, "forward", "LayerNormalization").click()
    output.get_by_role("button", name="Netron").click()
    netron = output.frame_locator("iframe")
    expect(netron.locator(".graph-node.select")).to_contain_text("LayerNormalization")
    for stage in "Exported", "With gradient", "Forward", "Backward":
        output.get_by_role("button", name=stage, exact=True).click()
        expect(output.get_by_role("button", name=stage, exact=True)).to_have_attribute("aria-pressed", "true")
        expect(netron.locator(".graph-node").first).to_be_attached()
    netron.locator(".graph-node .node-item-type", has_text="Gemm").first.click()
    expect(details.locator(".og-panel-title")).to_have_text("Gemm")
    with lab.page.expect_download() as download:
        output.get_by_role("button", name="Save .onnx").click()
    assert b"Gemm" in download.value.path().read_bytes()
    lab.page.keyboard.press("Escape")
    expect(output.locator(".og-backward.og-selected")).to_be_visible()
    expect(output.locator(".og-backward.og-selected")).to_contain_text("Gemm")

    output.get_by_role("searchbox").fill("i0")
    output.get_by_role("searchbox").press("Enter")
    output.get_by_role("button", name="Netron").click()
    expect(output.get_by_role("alert")).to_contain_text("did not run in ORT")

    opened = lab.execute("ortlab.graph(model).netron('forward', 'blocks.1')")
    expect(opened.frame_locator("iframe").locator(".graph-node", has_text="LayerNormalization")).to_be_attached()


def test_keyboard_search_pan_zoom_and_themes(lab):
    (output,) = lab.run(MADE_UP)
    canvas, selected, keyboard = output.locator(".og-canvas"), output.locator(".og-selected"), lab.page.keyboard

    canvas.focus()
    for key, label in [
        ("ArrowDown", "embed, Embedding, forward"),
        ("ArrowDown", "blocks.0–47, Block, forward"),
        ("Enter", "blocks.0, Block, expanded"),
        ("ArrowDown", "norm1, LayerNorm, forward"),
        ("ArrowRight", "norm1, LayerNormalizationGrad, backward"),
    ]:
        keyboard.press(key)
        expect(selected).to_have_attribute("aria-label", re.compile(label))

    output.locator(".og-opened .og-times").click()
    expect(card(output, "forward", "blocks.47")).to_be_attached()
    keyboard.press("/")
    keyboard.type("dispatch")
    expect(output.locator(".og-forward.og-match")).to_have_count(48)
    keyboard.press("Shift+Enter")
    expect(output.locator(".og-details")).to_contain_text("blocks.47.mixer")
    expect(selected).to_be_in_viewport()
    expect(lab.execute("print(graph)"), "the Graph follows its output").to_contain_text("Dispatch [PythonOp]")

    canvas.scroll_into_view_if_needed()
    view, before = canvas.bounding_box(), selected.bounding_box()
    lab.page.mouse.move(view["x"] + 10, view["y"] + 100)
    lab.page.mouse.down()
    lab.page.mouse.move(view["x"] + 10, view["y"] + 160)
    lab.page.mouse.up()
    assert selected.bounding_box()["y"] == pytest.approx(before["y"] + 60, abs=1)
    keyboard.press("+")
    assert selected.bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)
    keyboard.press("f")
    assert canvas.locator("svg > g").bounding_box()["height"] <= view["height"]
    keyboard.press("Escape")
    expect(output.locator(".og-match, .og-selected")).to_have_count(0)
    keyboard.press("r")
    expect(card(output, "forward", "blocks.0–47")).to_be_visible()

    saved_before = lab.path.stat().st_size
    keyboard.press("Control+s")
    lab.wait_until(lambda: lab.path.stat().st_size > saved_before)
    output.locator(".og-canvas").click(position={"x": 3, "y": 3})
    keyboard.press("Shift+Enter")
    expect(lab.page.locator(".jp-InputPrompt").first).to_have_text("[3]:")

    expect(output.locator(".ortlab-graph")).to_have_css("background-color", "rgb(255, 255, 255)")
    lab.set_theme("dark")
    expect(output.locator(".ortlab-graph")).to_have_css("background-color", "rgb(20, 23, 28)")
    lab.set_theme("light")


def test_an_old_output_keeps_its_step_after_more_training(lab):
    _, output = lab.run(TRAIN, "graph = ortlab.graph(model)\ngraph")
    summary = output.locator(".og-summary").inner_text()
    lab.execute("ortlab.set_recompute(model, 'layers')\nfor batch in 8, 5: model(torch.randn(batch, 16)).backward()")
    output.get_by_role("button", name="Time").click()
    expect(output.locator(".og-legend")).to_contain_text("in ORT")
    assert output.locator(".og-summary").inner_text() == summary

    def saved_text():
        lab.command("docmanager:save")
        return nbformat.read(lab.path, 4).cells[1].outputs[0].data["text/plain"]

    lab.wait_until(lambda: "s]" in saved_text().replace("Grad]", ""))
    assert saved_text().splitlines()[0].endswith(summary) and "recomputed" not in saved_text()
