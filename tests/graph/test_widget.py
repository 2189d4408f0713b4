"""The kernel's half of the widget."""

import json
from dataclasses import replace

import pytest

from ortlab._tools.notebook import graph_widget
from ortlab._tools.notebook.graph_widget import GraphWidget

from .steps import transformer


@pytest.fixture
def sent(monkeypatch):
    messages = []
    monkeypatch.setattr(GraphWidget, "send", lambda _, message, buffers=None: messages.append((message, buffers)))
    return messages


def ask(widget, action, *arguments):
    widget._handle_custom_msg({"action": action, "arguments": arguments, "time": 0}, [])


def select(widget, op, phase="forward"):
    node = next(node for node in widget.step.nodes if (node.op, node.phase) == (op, phase))
    ask(widget, "select", f"node:{node.id}")
    return widget.selection["details"].replace("<wbr>", "")


def with_times(step):
    return replace(step, nodes=tuple(replace(node, seconds=0.002) for node in step.nodes))


def test_a_selected_node_shows_its_shapes_source_and_reason():
    details = select(GraphWidget(transformer(experts=True)), "aten.cumsum")
    for fact in "float32[4, 128, 256]", "net.py:7", "ORT has no int64 cumsum", "blocks.0.mixer":
        assert fact in details


def test_search_steps_through_matches_and_wraps_around():
    widget = GraphWidget(transformer(3))
    visited = []
    for move in 1, 1, 1, 1, -1:
        ask(widget, "search", "GeluGrad", move)
        assert f'data-id="{widget.selection["id"]}"' in widget.picture["svg"]
        visited.append(widget.found["index"])
    assert visited == [0, 1, 2, 0, 2]


def test_a_new_step_keeps_expansion_and_colouring():
    widget = GraphWidget(transformer(), timed=lambda: with_times(widget.step))
    ask(widget, "search", "GeluGrad", 1)
    ask(widget, "color", "time")
    widget.show(transformer(recompute=("Gelu",)))
    assert "Gelu, recomputed, backward" in widget.picture["svg"]
    assert "2.0 ms" in widget.picture["svg"]


def test_times_of_another_step_are_refused(sent):
    widget = GraphWidget(transformer(), timed=lambda: with_times(transformer(2)))
    ask(widget, "color", "time")
    assert "no longer this one" in sent[0][0]["text"]
    assert widget.picture["color"] == "engine"


def test_netron_gets_the_selected_region_and_only_the_manual_that_it_needs(sent):
    widget = GraphWidget(transformer(onnx=lambda stage: f"{stage} Softmax".encode()))
    select(widget, "SoftmaxCrossEntropyLossGrad", "backward")
    ask(widget, "netron", None, None)
    message, (files, model) = sent[-2]
    assert (message["region"], model) == ("head", b"optimized Softmax")
    assert {entry["name"] for entry in json.loads(json.loads(files)["onnx-metadata.json"])} == {"Softmax"}


def test_a_region_too_large_for_netron_is_refused(sent, monkeypatch):
    monkeypatch.setattr(graph_widget, "MOST_NODES", 5)
    ask(GraphWidget(transformer()), "netron", "r1", "forward")
    assert "Save it as .onnx" in sent[0][0]["text"]
