"""What a live graph asks its kernel for."""

import base64
import gzip
import json
from dataclasses import replace

import pytest

import ortlab
from ortlab._tools.notebook import netron
from ortlab._tools.notebook.graph import StepGraph

from .steps import transformer


def unpacked(packed):
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def with_times(step):
    return replace(step, nodes=tuple(replace(node, seconds=0.002) for node in step.nodes))


def test_times_are_taken_once_and_those_of_another_step_are_refused():
    graph = StepGraph(transformer(), timed=iter([with_times(transformer())]).__next__)
    assert "ms]" not in str(graph)
    for _ in range(2):
        assert set(unpacked(graph._scene_with_times())["columns"]["seconds"]) == {0.002}
    assert "ms]" in str(graph)
    with pytest.raises(ortlab.OrtlabError, match="no longer this one"):
        StepGraph(transformer(), timed=lambda: with_times(transformer(2)))._scene_with_times()


def test_netron_gets_the_region_and_only_the_manual_that_it_needs():
    step = transformer(onnx=lambda stage: f"{stage} Softmax".encode())
    pack = unpacked(netron.pack_of_region(step, "head", "optimized"))
    assert base64.b64decode(pack["models"][pack["places"]["head"]["optimized"]]) == b"optimized Softmax"
    assert {entry["name"] for entry in json.loads(pack["files"]["onnx-metadata.json"])} == {"Softmax"}


def test_a_region_too_large_for_netron_is_refused(monkeypatch):
    monkeypatch.setattr(netron, "MOST_NODES", 5)
    with pytest.raises(ValueError, match=r"Save it as \.onnx"):
        netron.pack_of_region(transformer(), "r1", "forward")


def test_netron_is_in_a_page_only_on_request(tmp_path):
    graph = StepGraph(transformer())
    sizes = [graph.save(tmp_path / "step.html", netron=netron).stat().st_size for netron in (False, True)]
    assert sizes[0] < 200_000 < sizes[1]
