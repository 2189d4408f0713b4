"""The timeline and the table of a timed record, where no kernel helps: reopened, and published."""

import re

from playwright.sync_api import expect

from ortlab.__main__ import main

SETUP = """
%load_ext ortlab
import time, torch
from torch import nn
class Slow(nn.Linear):
    def forward(self, x):
        time.sleep(0.5)
        return super().forward(x)
model = nn.ModuleDict({"wide": nn.Linear(8, 64), "<b>slow": Slow(64, 2)})
"""
CELL = """%%ort_record --times
time.sleep(0.2)
model["<b>slow"](model["wide"](torch.ones(4, 8))).sum().backward()
"""


def explore(page):
    bar = page.locator(".ot-bars").get_by_role("button", name="<b>slow").first
    bar.click()
    expect(page.locator(".og-panel-title")).to_contain_text("<b>slow")
    box = bar.bounding_box()
    page.mouse.move(box["x"] + 20, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 120, box["y"] + 5)
    page.mouse.up()
    assert bar.bounding_box()["width"] > box["width"]
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("button", name=re.compile("^Peak")).click()
    expect(page.locator(".og-panel-title")).to_contain_text("wide")

    table = page.locator(".ortlab-sortable")
    expect(table.locator("td").first).to_have_text("model.<b>slow")
    table.get_by_role("button", name="parameters").click()
    expect(table.locator("td").first).to_have_text("model.wide")


def test_a_bar_selects_its_module_and_the_table_sorts(lab, tmp_path):
    lab.run(SETUP, CELL)
    lab.command("docmanager:save")
    lab.session("shutdown()")
    lab.open(lab.path)
    explore(lab.page)
    assert main(["publish", str(lab.path), f"-o{tmp_path / 'page.html'}"]) == 0
    lab.page.goto((tmp_path / "page.html").as_uri())
    explore(lab.page)
