"""`ortlab.graph` on what the engine really ran."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.ort_internals import ort

from .models import HOSTILE_NAME, Net
from .scripted import Outline

NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": np.bool_}


def trained(**options):
    model = ortlab.wrap(Net(), **options)
    model(torch.randn(8, 16)).backward()
    return model


@pytest.fixture(scope="module")
def model():
    return trained()


def test_the_whole_step_is_there_with_its_modules(model):
    graph = ortlab.graph(model)
    kinds = {(node.phase, node.runs_in) for node in graph.nodes}
    assert kinds == {(phase, engine) for phase in ("forward", "backward") for engine in ("ort", "pythonop", "torch")}
    backward_modules = {node.module for node in graph.nodes if node.phase == "backward"}
    assert {"blocks.0.norm", "blocks.2.mlp.1", HOSTILE_NAME} <= backward_modules
    assert "Scale [PythonOpGrad]" in str(graph)
    assert "(0.5, float32[8, 16], 'half')" in str(graph)


def test_every_stage_of_every_region_runs_in_a_plain_session(model, tmp_path):
    graph = ortlab.graph(model)
    assert len(graph.regions) >= 4
    for key, region in graph.regions.items():
        assert region.stages == ("exported", "gradient", "optimized", "forward", "backward")
        for stage in region.stages:
            path = graph.save(tmp_path / "region.onnx", region=key, stage=stage)
            session = ort.InferenceSession(str(path), providers=["CPUExecutionProvider"])
            feeds = {value.name: np.ones(value.shape, NUMPY_TYPES[value.type]) for value in session.get_inputs()}
            assert all(np.isfinite(output).all() for output in session.run(None, feeds))


def test_times_come_from_the_profiler(model):
    graph = ortlab.graph(model, color="time")
    assert min(node.seconds for node in graph.nodes if node.op == "Gemm") > 0
    assert "s in ORT</text>" in graph.svg()


def test_recompute_shows_as_marked_nodes_and_a_smaller_stash(model):
    graph = ortlab.graph(trained(recompute="layers"))
    assert "recomputed]" in str(graph)
    assert graph.step.stashed_bytes < ortlab.graph(model).step.stashed_bytes


def test_eval_without_gradients_has_one_side():
    model = ortlab.wrap(Net()).eval()
    with torch.no_grad():
        model(torch.randn(8, 16))
    assert {node.phase for node in ortlab.graph(model).nodes} == {"forward"}


def test_a_graph_does_not_keep_the_weights_alive():
    model = trained()
    graph, weight = ortlab.graph(model), weakref.ref(model.blocks[0].norm.weight)
    del model
    gc.collect()
    assert weight() is None
    assert "Scale" in graph.svg()


def test_a_model_that_was_not_wrapped_or_not_called_is_refused():
    with pytest.raises(TypeError, match="wrap"):
        ortlab.graph(Net())
    with pytest.raises(ortlab.OrtlabError, match="call"):
        ortlab.graph(ortlab.wrap(Net()))


def test_an_old_graph_times_its_own_step_whatever_the_model_has_done_since():
    model = trained()
    graph = ortlab.graph(model)
    before = graph.nodes
    ortlab.set_recompute(model, "layers")
    model(torch.randn(5, 16)).backward()
    del model
    graph._scene_with_times()
    assert tuple(replace(node, seconds=None) for node in graph.nodes) == before
    assert min(node.seconds for node in graph.nodes if node.op == "Gemm") > 0


@pytest.mark.parametrize("prepare", [ortlab.wrap, lambda model: model], ids=["wrapped", "plain"])
@pytest.mark.parametrize(
    ("layer", "settings"),
    [(nn.Dropout, (0.1, 0.2)), (lambda n: nn.Conv1d(4, 4, 3, dilation=n, padding=n), (1, 2))],
    ids=["dropout", "dilation"],
)
def test_blocks_fold_only_if_their_settings_are_equal(prepare, layer, settings):
    net = prepare(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), layer(each)) for each in sorted(settings * 2))))
    with ortlab.record() as step:
        net(torch.randn(2, 4, 8, requires_grad=True)).sum().backward()
    assert Outline(step.describe(), module="net", depth=1).names == ["net.0–1", "net.2–3"]


def test_a_repeat_of_several_layers_is_named_after_all_of_them():
    net = ortlab.wrap(nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(8, 8), nn.Tanh()))))
    net(torch.randn(2, 8, requires_grad=True)).sum().backward()
    assert Outline(ortlab.graph(net).step, depth=1).names == ["0–9"]
    assert ">0–9<" in ortlab.graph(net, depth=2).svg()
