import html
import re

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture.state import state_of

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def wrapped():
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2)))
    return ortlab.wrap(model, recompute="cheap")


def test_the_page_is_whole_offline_and_its_line_reproduces_the_wrapper(wrapped, tmp_path):
    wrapped(torch.randn(4, 8)).sum().backward()
    measured = ortlab.compare(wrapped, settings=["off"], rounds=2, repeats=1, memory=False, progress=False)
    page = ortlab.save_page(wrapped, tmp_path / "model.html", comparison=measured).read_text(encoding="utf-8")

    for part in ortlab.report(wrapped), ortlab.plans(wrapped), measured:
        assert part._repr_html_() in page
    assert "ortlab-output" in page
    assert torch.__version__.partition("+")[0] in page
    assert not any(word in page for word in (HOSTILE, 'src="http', "<link"))

    names = {"ortlab": ortlab, "model": ortlab.unwrap(wrapped)}
    exec(html.unescape(re.search(r"<pre>(model = ortlab.*)</pre>", page)[1]), names)
    assert state_of(names["model"]).engine.options == state_of(wrapped).engine.options


def test_the_page_is_about_one_step_whatever_happened_since(wrapped, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    wrapped(torch.randn(4, 8)).sum().backward()
    plans = ortlab.plans(wrapped)._repr_html_()
    ortlab.set_recompute(wrapped, "off")
    assert "ran with recompute cheap" in str(ortlab.graph(wrapped))
    page = html.unescape(ortlab.save_page(wrapped, "~/model.html", comparison=False).read_text(encoding="utf-8"))
    assert "recompute='cheap'" in page and html.unescape(plans) in page

    with torch.no_grad():
        wrapped.eval()(torch.randn(4, 8))
    page = ortlab.save_page(wrapped.train(), tmp_path / "model.html").read_text(encoding="utf-8")
    assert "eval, no_grad" in page.partition("Against plain PyTorch")[2] and wrapped.training


def test_a_recorded_step_has_a_page(wrapped, tmp_path):
    with ortlab.record(values=True) as step:
        wrapped(torch.randn(4, 8)).square().mean().backward()
    page = ortlab.save_page(step, tmp_path / "step.html").read_text(encoding="utf-8")
    assert "ortlab-output" in page and ortlab.report(step)._repr_html_() in page


def test_a_model_that_never_ran_leaves_the_earlier_page(wrapped, tmp_path):
    (tmp_path / "model.html").write_text("earlier")
    with pytest.raises(ortlab.OrtlabError, match="call"):
        ortlab.save_page(wrapped, tmp_path / "model.html")
    assert (tmp_path / "model.html").read_text() == "earlier"
