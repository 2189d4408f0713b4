"""The panel's behaviour, without a browser. With no event loop, a change is finished when it returns."""

import asyncio
import base64
import gc
import threading
import weakref

import pytest
import torch

import ortlab
from ortlab._capture.state import state_of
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


async def settled(panel):
    async with asyncio.timeout(60):
        while "op-busy" in panel._status.value:
            await asyncio.sleep(0.05)


def test_mode_toggles_change_the_graph_and_leave_the_model_alone(wrapped, panel):
    before = fingerprint(wrapped), state_of(wrapped).engine.last
    controls = panel._controls
    with count_ort_runs() as runs:
        controls.training.value = False
        assert not panel._graph.step.training
        controls.gradients.value = False
    assert runs and {node.phase for node in panel._graph.step.nodes} == {"forward"} and controls.budget.disabled
    controls.gradients.value = True
    with count_ort_runs() as runs:
        controls.engine.value = False
    assert not runs and {node.runs_in for node in panel._graph.step.nodes} == {"torch"}
    labels = ["PyTorch · train", "ORT · train", "ORT · eval", "ORT · eval · no_grad", "ORT · eval", "PyTorch · eval"]
    assert [point.label for point in panel._trail] == labels
    assert panel._trail[3].memory.kept < panel._trail[1].memory.kept / 10
    assert "eval" in panel._log.value
    assert (fingerprint(wrapped), state_of(wrapped).engine.last) == before


def test_recompute_controls_apply_to_the_model_and_follow_it(wrapped, panel):
    controls, whole = panel._controls, panel._graph.step.stashed_bytes
    name, box = next(iter(controls.checkboxes.items()))
    box.value = True
    assert [plan.name for plan in ortlab.plans(wrapped) if plan.enabled] == [name]
    assert name in panel._code.value and controls.presets.value is None
    assert any(node.recomputed for node in panel._graph.step.nodes)
    controls.budget.value = 50
    assert spec_of(wrapped) == "50%" and panel._graph.step.stashed_bytes <= whole / 2
    assert panel._trail[-1].memory.kept < 0.6 * panel._trail[1].memory.kept
    controls.presets.value = "off"
    assert spec_of(wrapped) == "off" and controls.budget.value == 100 and not box.value
    ortlab.set_recompute(wrapped, "layers")
    assert controls.presets.value == "layers" and panel._trail[-1].label.endswith("layers")
    assert "ortlab.set_recompute(model, 'layers')" in repr(panel)


def test_a_budget_that_cannot_be_met_shows_why_and_changes_nothing(wrapped, panel):
    panel._controls.budget.value = 1
    assert "smallest" in panel._error.value
    assert (spec_of(wrapped), panel._controls.budget.value, len(panel._trail)) == ("off", 100, 2)
    panel._controls.presets.value = "cheap"
    assert not panel._error.value


def test_an_error_in_an_experiment_shows_as_text(wrapped):
    def loss(output):
        if not wrapped.training:
            raise RuntimeError("<b>training only</b>")
        return output

    panel = ortlab.panel(wrapped, loss=loss)
    panel._controls.training.value = False
    assert "&lt;b&gt;training only" in panel._error.value and wrapped.training
    panel._controls.training.value = True
    assert not panel._error.value
    panel.close()


def test_quick_clicks_from_another_thread_make_one_experiment_between_cells(wrapped):
    async def kernel():
        panel = ortlab.panel(wrapped)
        await settled(panel)

        def click():
            for preset in "cheap", "layers", "off", "cheap":
                panel._controls.presets.value = preset

        with count_ort_runs() as runs:
            clicker = threading.Thread(target=click)
            clicker.start()
            clicker.join()
        assert not runs and spec_of(wrapped) == "off"  # this "cell" has not ended
        await settled(panel)
        assert [point.label for point in panel._trail[2:]] == ["ORT · train · recompute=cheap"]
        panel.close()

    asyncio.run(kernel())


def test_an_older_panel_follows_without_measuring(wrapped, panel):
    newer = ortlab.panel(wrapped)
    ortlab.set_recompute(wrapped, "cheap")
    assert (panel._controls.presets.value, len(panel._trail), len(newer._trail)) == ("cheap", 2, 3)
    newer.close()


def test_readers_without_a_kernel_get_a_picture_and_text(panel):
    bundle = panel._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert "kept for backward" in bundle["text/plain"] and "2. ORT · train" in bundle["text/plain"]


def test_closing_lets_go_of_the_model():
    wrapped = called()
    weight, panel = weakref.ref(wrapped.head.weight), ortlab.panel(wrapped)
    panel.close()
    del wrapped
    gc.collect()
    assert weight() is None and repr(panel) == "a closed ortlab panel"


def test_it_needs_a_wrapped_model_that_was_called():
    with pytest.raises(TypeError, match="wrapped model"):
        ortlab.panel(torch.nn.Linear(2, 2))
    with pytest.raises(ortlab.OrtlabError, match="call it first"):
        ortlab.panel(ortlab.wrap(torch.nn.Linear(2, 2)))
