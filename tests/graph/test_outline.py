"""How nodes become rows."""

import random

import pytest
import quickjs

from ortlab._step.step import PythonOpInfo, StepNode, TensorInfo
from ortlab._step.units import format_bytes, format_seconds
from ortlab._tools.views.graph.scene import scene_of

from .scripted import Outline
from .steps import HIDDEN, StepBuilder, transformer

MOST_CARDS = 2000


def test_equal_blocks_fold_and_keep_their_whole_stash():
    step = transformer(12)
    outline = Outline(step, depth=1)
    assert outline.names == ["embed", "blocks.0–11", "head", "2 operators"]
    assert outline("sum(outline.rows(), (row) => stashOf(row.item.nodes))") == step.stashed_bytes


def test_a_repeat_opens_as_one_block_or_as_all_of_them():
    outline = Outline(transformer(3), depth=1)
    repeat = outline.key_of("blocks.0–2")
    outline("outline.toggle(key)", key=repeat)
    assert outline.names[1:4] == ["blocks.0", "norm1", "attention"]
    assert "blocks.1" not in outline.names
    outline("outline.toggleMembers(key)", key=repeat)
    assert outline.names[2:5] == ["blocks.0", "blocks.1", "blocks.2"]
    outline("outline.toggleMembers(key)", key=repeat)
    assert outline.names == ["embed", "blocks.0–2", "head", "2 operators"]


def test_blocks_that_differ_are_not_folded():
    net, x = StepBuilder(), ()
    for index, (op, runs_in) in enumerate([("Relu", "ort"), ("Relu", "ort"), ("Relu", "torch"), ("Tanh", "torch")]):
        x = (net.add(op, f"layers.{index}", *x, runs_in=runs_in),)
    assert Outline(net.step(), depth=1).names == ["layers.0–1", "layers.2", "layers.3"]


def test_plain_containers_get_no_frame_and_numbers_keep_their_list():
    net = StepBuilder()
    net.modules |= {"stage": "Stage", "stage.layers": "Sequential", "heads": "ModuleList"}
    x = net.add("Relu", "stage.layers.1", net.linear("stage.layers.0", net.add("Cast", "")))
    net.add("Tanh", "heads.1", net.linear("heads.0", x))
    assert Outline(net.step()).names == ["Cast", "stage", "layers.0", "layers.1", "heads.0", "heads.1"]
    assert Outline(net.step(), module="heads").names == ["heads.0", "heads.1"]


def test_a_loop_over_several_modules_folds():
    net = StepBuilder()
    x = net.linear("start", net.add("Cast", "start"))
    for _ in range(30):
        x = net.add("Tanh", "gate", net.linear("cell", x))
    outline = Outline(net.step(), depth=1)
    assert outline.names == ["start", "cell–gate"]
    assert outline("outline.rows()[1].item.children.length") == 30


def test_interleaved_nodes_stay_in_one_call_but_a_second_call_gets_its_own_row():
    net = StepBuilder()
    hoisted = net.add("Transpose", "second")
    x = net.add("Relu", "act", net.add("Conv", "first"))
    net.add("Relu", "act", net.add("Gemm", "second", x, hoisted))
    assert Outline(net.step(), depth=1).names == ["first", "act", "second", "act"]


def test_the_first_view_leads_to_the_python_op_and_fits_a_laptop():
    outline = Outline(transformer(48, experts=True))
    assert "Dispatch" in outline.names
    assert outline.layout()[0] < 680


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_shows_each_node_once_with_forward_flowing_down(seed):
    rng, net, made = random.Random(seed), StepBuilder(), []
    for _ in range(60):
        module = ".".join(rng.choices("01a", k=rng.randrange(4)))
        inputs = rng.sample(made[-8:], min(len(made), rng.randrange(3)))
        made.append(net.add(rng.choice(["Gemm", "Add", "Relu"]), module, *inputs))
    step = net.step(recompute=("Relu",))
    outline = Outline(step)
    outline("outline.change(outline.tree.items.keys())")
    _, cards, wires = outline.layout(room=rng.choice([340, 700, 2000]))
    assert sorted(cards) == sorted(f"node:{node.id}" for node in step.nodes)
    drawn = {(source["id"], target["id"]) for source, target in wires}
    assert drawn == {(f"node:{source}", f"node:{node.id}") for node in step.nodes for source in node.inputs}
    assert all(source["y"] < target["y"] for source, target in wires if source["phase"] == "forward")
    rows = {name.removeprefix("node:"): card["key"] for name, card in cards.items()}
    assert all(rows[node.id] == rows[node.counterpart] for node in step.nodes if node.counterpart)


def test_the_block_that_stands_for_a_repeat_is_wired_to_what_follows_the_last():
    *_, wires = Outline(transformer(3), depth=2).layout()
    assert ("blocks.0", "head") in {(source["module"], target["module"]) for source, target in wires}
    assert all(source["y"] < target["y"] for source, target in wires if source["phase"] == "forward")


def test_a_backward_node_with_no_counterpart_is_shown_in_its_module():
    net = StepBuilder()
    net.linear("second", net.linear("first", net.add("Cast", "")))
    net.forward.append(StepNode("lone", "Identity", "backward", "ort", "first", region="r0"))
    _, cards, _ = Outline(net.step(backward=False), depth=1).layout()
    assert [card["module"] for card in cards.values() if card["phase"] == "backward"] == ["first"]


def test_past_the_limit_it_asks_to_collapse_and_changes_nothing():
    outline = Outline(transformer(120), depth=1)
    with pytest.raises(quickjs.JSException, match=r"limit is 2,000\. Collapse"):
        outline("outline.change(outline.tree.items.keys())")
    assert outline("(outline.attempt(outline.tree.items.keys()), outline.opened.size)") == 0


def test_layers_of_unequal_widths_and_functions_with_unequal_arguments_are_not_folded():
    net, x = StepBuilder(), ()
    for index, width in enumerate([1024, 32, 32, 32]):
        shapes = [TensorInfo(shape, "float32", 4) for shape in ((8, width), (32, width), (8, 32))]
        x = (net.add("Gemm", f"layers.{index}", *x, input_shapes=tuple(shapes[:2]), shapes=(shapes[2],)),)
    for index, factor in enumerate(["1.0", "2.0", "2.0"]):
        info = PythonOpInfo("Scale", (HIDDEN, factor), (), 0, 0)
        x = (net.add("Scale", f"scales.{index}", *x, runs_in="pythonop", python_op=info),)
    assert Outline(net.step(), depth=2).names == [
        "layers", "layers.0", "layers.1–3", "scales", "scales.0", "scales.1–2",
    ]  # fmt: skip


def test_the_scripts_write_sizes_and_times_as_python_does():
    sizes, times = [0, 999, 1000, 524_288, 2.5e6, 7.77e9], [4e-6, 0.00123, 0.9, 1.234, 12.34]
    written = Outline(transformer(1))("[sizes.map(formatBytes), times.map(formatSeconds)]", sizes=sizes, times=times)
    assert written == [list(map(format_bytes, sizes)), list(map(format_seconds, times))]


def test_a_flat_model_of_any_length_can_be_drawn_and_a_depth_too_great_says_so():
    rng, net = random.Random(0), StepBuilder()
    x = net.add("Cast", "")
    for _ in range(3000):
        x = net.add(f"Op{rng.randrange(1000)}", "", x)
    outline = Outline(net.step(), depth=9)
    assert "Not expanded to depth 9" in outline("outline.notices[0].words")
    assert 0 < len(outline.layout()[1]) <= MOST_CARDS


def test_search_reveals_a_node_inside_a_later_block():
    outline = Outline(transformer(4), depth=1)
    found = "search(outline.tree, query).map(({ item, node }) => [node?.op, item.module])"
    assert outline(found, query=" softmaxgrad") == [["SoftmaxGrad", f"blocks.{i}.attention"] for i in range(4)]
    assert outline(found, query="blocks.1.att") == [[None, "blocks.1.attention"]]
    outline("outline.goTo(search(outline.tree, 'softmaxgrad')[2])")
    assert outline.layout()[1][outline.view["selected"]]["module"] == "blocks.2.attention"


def test_a_selected_node_shows_its_shapes_source_and_reason():
    step = transformer(experts=True)
    details = Outline(step).details(next(node for node in step.nodes if node.op == "aten.cumsum"))
    for fact in "float32[4, 128, 256]", "net.py:7", "ORT has no int64 cumsum", "blocks.0.mixer":
        assert fact in details


def test_another_step_keeps_what_is_expanded():
    outline = Outline(transformer(), depth=2)
    outline("outline.toggle(key)", key=outline.key_of("attention"))
    before = outline.names
    outline("outline.show(next)", next=scene_of(transformer(recompute=("Gelu",))))
    outline.scene = scene_of(transformer(recompute=("Gelu",)))
    assert outline.names == before
    outline("outline.show(next)", next=scene_of(transformer(backward=False)))
    outline.scene = scene_of(transformer(backward=False))
    assert outline.names == before
