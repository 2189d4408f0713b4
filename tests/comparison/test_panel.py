"""The panel's behaviour, without a browser. With no event loop, a change is finished when it returns."""

import asyncio
import base64
import copy
import gc
import threading
import weakref

import pytest
import torch

import ortlab
from ortlab._capture.state import state_of
from ortlab._step.units import format_bytes
from ortlab._tools.views.graph.rendering import text_of
from tests.support import count_ort_runs

from .models import fingerprint, stack


def called():
    model, args = stack(width=32, batch=8, length=32, depth=3, dropout=0.1)
    wrapped = ortlab.wrap(model)
    wrapped(*args).backward()
    return wrapped


@pytest.fixture(scope="module")
def shared():
    return called()


@pytest.fixture
def wrapped(shared):
    ortlab.set_recompute(shared, "off")
    return shared


@pytest.fixture
def panel(wrapped):
    opened = ortlab.panel(wrapped)
    yield opened
    opened.close()


def spec_of(wrapped):
    return state_of(wrapped).engine.options.recompute


def flip(panel, **changes):
    panel._answers["mode"](panel.facts["mode"] | changes)


def choose(panel, spec):
    panel._answers["choose"](spec)


def ticked(panel):
    return [plan["name"] for plan in panel.facts["plans"] if plan["enabled"]]


async def measured(panel, points):
    async with asyncio.timeout(60):
        while len(panel._points) < points or panel.status["activity"]:
            await asyncio.sleep(0.05)


def test_mode_toggles_change_the_graph_and_leave_the_model_alone(wrapped, panel):
    before = fingerprint(wrapped), state_of(wrapped).engine.last
    with count_ort_runs() as runs:
        flip(panel, training=False)
        assert not panel._prediction.step.training
        flip(panel, gradients=False)
    assert (
        runs and {node.phase for node in panel._prediction.step.nodes} == {"forward"} and not panel.facts["recomputes"]
    )
    flip(panel, gradients=True)
    with count_ort_runs() as runs:
        flip(panel, ort=False)
    assert not runs and {node.runs_in for node in panel._prediction.step.nodes} == {"torch"}
    labels = ["PyTorch · train", "ORT · train", "ORT · eval", "ORT · eval · no_grad", "ORT · eval", "PyTorch · eval"]
    assert [point.label for point in panel._points] == labels
    assert panel._points[3].memory.kept < panel._points[1].memory.kept / 10
    assert "eval" in str(panel.trail["log"])
    assert (fingerprint(wrapped), state_of(wrapped).engine.last) == before


def test_recompute_controls_apply_to_the_model_and_follow_it(wrapped, panel):
    whole = panel._prediction.step.stashed_bytes
    name = panel.facts["plans"][0]["name"]
    choose(panel, [name])
    assert [plan.name for plan in ortlab.plans(wrapped) if plan.enabled] == [name]
    assert name in panel.facts["code"] and panel.facts["preset"] is None
    assert any(node.recomputed for node in panel._prediction.step.nodes)
    choose(panel, "50%")
    assert spec_of(wrapped) == "50%" and panel._prediction.step.stashed_bytes <= whole / 2
    assert panel._points[-1].memory.kept < 0.6 * panel._points[1].memory.kept
    choose(panel, "off")
    assert spec_of(wrapped) == "off" and panel.facts["budget"] == 100 and not ticked(panel)
    ortlab.set_recompute(wrapped, "layers")
    assert panel.facts["preset"] == "layers" and panel._points[-1].label.endswith("layers")
    assert "ortlab.set_recompute(model, 'layers')" in repr(panel)


def test_a_budget_that_cannot_be_met_shows_why_and_changes_nothing(wrapped, panel):
    choose(panel, "1%")
    assert "smallest" in panel.facts["error"]
    assert (spec_of(wrapped), panel.facts["budget"], len(panel._points)) == ("off", 100, 2)
    choose(panel, "cheap")
    assert not panel.facts["error"]


def test_an_error_in_an_experiment_shows_as_text(wrapped):
    def loss(output):
        if not wrapped.training:
            raise RuntimeError("<b>training only</b>")
        return output

    panel = ortlab.panel(wrapped, loss=loss)
    flip(panel, training=False)
    assert "<b>training only" in panel.facts["error"] and wrapped.training
    flip(panel, training=True)
    assert not panel.facts["error"]
    panel.close()


def test_quick_clicks_from_another_thread_make_one_experiment_between_cells(wrapped):
    async def kernel():
        panel = ortlab.panel(wrapped)
        await measured(panel, 2)

        def click():
            for preset in "cheap", "layers", "off", "cheap":
                choose(panel, preset)

        with count_ort_runs() as runs:
            clicker = threading.Thread(target=click)
            clicker.start()
            clicker.join()
        assert not runs and spec_of(wrapped) == "off"  # this "cell" has not ended
        await measured(panel, 3)
        assert [point.label for point in panel._points[2:]] == ["ORT · train · recompute=cheap"]
        panel.close()

    asyncio.run(kernel())


def test_an_older_panel_follows_without_measuring(wrapped, panel):
    newer = ortlab.panel(wrapped)
    ortlab.set_recompute(wrapped, "cheap")
    assert (panel.facts["preset"], len(panel._points), len(newer._points)) == ("cheap", 2, 3)
    newer.close()


def test_readers_without_a_kernel_get_a_picture_and_text(panel):
    bundle = panel._repr_mimebundle_()
    assert "ortlab-output" in bundle["text/html"]
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert "kept for backward" in bundle["text/plain"] and "2. ORT · train" in bundle["text/plain"]


def test_another_mode_leaves_the_models_own_plans_valid(wrapped, panel):
    own = [plan.name for plan in ortlab.plans(wrapped)]
    flip(panel, training=False)
    assert {plan["name"] for plan in panel.facts["plans"]} <= set(own)
    assert [plan.name for plan in ortlab.set_recompute(wrapped, own) if plan.enabled]


def test_it_covers_every_call_of_the_step():
    wrapped = ortlab.wrap(torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh()))
    (wrapped(torch.randn(512, 64)) * wrapped(torch.randn(512, 64))).sum().backward()
    panel = ortlab.panel(wrapped)
    flip(panel, training=False)
    assert panel._prediction.step.calls == 2 and "call 1 Sequential (one of 2)" in text_of(panel._scene, panel._view)
    one_output = 512 * 256 * 4
    assert panel._points[0].memory.kept >= 2 * one_output, "plain PyTorch holds both"
    assert panel._points[-1].memory.kept >= 2 * one_output
    panel.close()


def test_a_model_that_stays_in_pytorch_has_a_panel_too():
    model, args = stack(width=32, batch=8, length=32, depth=3, dropout=0.1)
    wrapped = ortlab.wrap(model.double())
    with pytest.warns(ortlab.OrtlabWarning):
        wrapped(*(each.double() if each.is_floating_point() else each for each in args)).backward()
    panel = ortlab.panel(wrapped)
    choose(panel, "layers")
    assert panel._points[-1].label == "ortlab · train · recompute=layers"
    assert panel._points[-1].memory.kept < panel._points[1].memory.kept / 2
    panel.close()


def test_closing_lets_go_of_the_model():
    wrapped = called()
    weight, panel = weakref.ref(wrapped.head.weight), ortlab.panel(wrapped)
    panel.close()
    del wrapped
    gc.collect()
    assert weight() is None and repr(panel) == "a closed ortlab panel"


def stash_of_a_real_step(wrapped, batch=8):
    wrapped(*stack(width=32, batch=batch, length=32)[1]).backward()
    return format_bytes(ortlab.plans(wrapped).summary.stash_bytes)


def test_a_budget_is_judged_by_the_panels_batch_and_not_by_a_later_call():
    wrapped = called()
    panel = ortlab.panel(wrapped)
    choose(panel, "1%")
    refusal = panel.facts["error"]
    stash_of_a_real_step(wrapped, batch=24)
    choose(panel, "1%")
    assert panel.facts["error"] == refusal and len(panel._points) == 2
    choose(panel, "cheap")
    assert panel.facts["stash"]["size"] == stash_of_a_real_step(wrapped)
    panel.close()


def test_after_layers_are_frozen_it_says_so_and_starts_again():
    wrapped = called()
    panel = ortlab.panel(wrapped)
    before = panel.facts["stash"]["size"]
    wrapped.blocks[:2].requires_grad_(False)
    panel._check_model()
    assert "has changed" in panel.facts["error"]
    choose(panel, "off")
    assert not panel.facts["error"] and [point.label for point in panel._points] == ["PyTorch · train", "ORT · train"]
    assert before != panel.facts["stash"]["size"] == stash_of_a_real_step(wrapped)
    assert panel._points[1].memory.kept == pytest.approx(panel._prediction.step.stashed_bytes, rel=0.2)
    panel.close()


def test_after_a_failed_call_it_shows_the_last_that_worked(wrapped):
    expected = stash_of_a_real_step(wrapped)
    with pytest.raises(ValueError, match="batch_size"):
        wrapped(torch.randn(8, 32, 32), torch.tensor([0]))
    panel = ortlab.panel(wrapped)
    assert panel.facts["stash"]["size"] == expected and not panel._prediction.step.error
    panel.close()


def test_plans_with_one_title_are_told_apart():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    wrapped = ortlab.wrap(torch.nn.Sequential(layer, copy.deepcopy(layer)))
    wrapped(torch.randn(4, 16, 32))
    panel = ortlab.panel(wrapped)
    rows = [(plan["title"], plan["subtitle"]) for plan in panel.facts["plans"]]
    assert len(dict(rows)) < len(set(rows)) == len(rows)
    panel.close()


def test_it_needs_a_wrapped_model_that_was_called():
    with pytest.raises(TypeError, match="wrapped model"):
        ortlab.panel(torch.nn.Linear(2, 2))
    with pytest.raises(ortlab.OrtlabError, match="call it first"):
        ortlab.panel(ortlab.wrap(torch.nn.Linear(2, 2)))
