"""`ortlab.graph` on what the engine really ran."""

import gc
import weakref

import numpy as np
import pytest
import torch

import ortlab
from ortlab._base.ort_internals import ort

from .models import HOSTILE_NAME, Net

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
