"""How nodes become rows."""

import random

import pytest

from ortlab._step.step import Node
from ortlab._tools.views.graph.captions import name_of
from ortlab._tools.views.graph.layout import lay_out
from ortlab._tools.views.graph.outline import MOST_CARDS, Outline, TooManyCards
from ortlab._tools.views.graph.search import search

from .steps import StepBuilder, transformer


def names(outline):
    return [name_of(row.item, row.within) for row in outline.visible()]


def key_of(outline, name):
    return next(row.item.key for row in outline.visible() if name_of(row.item, row.within) == name)


def expand_all(outline):
    outline.opened = {way[-1].key for way in outline.root.walk()}
    return outline


def test_equal_blocks_fold_and_keep_their_whole_stash():
    step = transformer(12)
    outline = Outline(step, depth=1)
    assert names(outline) == ["embed", "blocks.0–11", "head", "2 operators"]
    assert sum(row.item.stashed_bytes for row in outline.rows()) == step.stashed_bytes


def test_a_repeat_opens_as_one_block_or_as_all_of_them():
    outline = Outline(transformer(3), depth=1)
    repeat = key_of(outline, "blocks.0–2")
    outline.toggle(repeat)
    assert names(outline)[1:4] == ["blocks.0", "norm1", "attention"]
    assert "blocks.1" not in names(outline)
    outline.toggle_members(repeat)
    assert names(outline)[2:5] == ["blocks.0", "blocks.1", "blocks.2"]
    outline.toggle_members(repeat)
    assert names(outline) == ["embed", "blocks.0–2", "head", "2 operators"]


def test_blocks_that_differ_are_not_folded():
    net, x = StepBuilder(), ()
    for index, (op, runs_in) in enumerate([("Relu", "ort"), ("Relu", "ort"), ("Relu", "torch"), ("Tanh", "torch")]):
        x = (net.add(op, f"layers.{index}", *x, runs_in=runs_in),)
    assert names(Outline(net.step(), depth=1)) == ["layers.0–1", "layers.2", "layers.3"]


def test_plain_containers_get_no_frame_and_numbers_keep_their_list():
    net = StepBuilder()
    net.modules |= {"stage": "Stage", "stage.layers": "Sequential", "heads": "ModuleList"}
    x = net.add("Relu", "stage.layers.1", net.linear("stage.layers.0", net.add("Cast", "")))
    net.add("Tanh", "heads.1", net.linear("heads.0", x))
    assert names(Outline(net.step())) == ["Cast", "stage", "layers.0", "layers.1", "heads.0", "heads.1"]
    assert names(Outline(net.step(), module="heads")) == ["heads.0", "heads.1"]


def test_a_loop_over_several_modules_folds():
    net = StepBuilder()
    x = net.linear("start", net.add("Cast", "start"))
    for _ in range(30):
        x = net.add("Tanh", "gate", net.linear("cell", x))
    outline = Outline(net.step(), depth=1)
    assert names(outline) == ["start", "cell–gate"]
    assert len(outline.rows()[1].item.children) == 30


def test_interleaved_nodes_stay_in_one_call_but_a_second_call_gets_its_own_row():
    net = StepBuilder()
    hoisted = net.add("Transpose", "second")
    x = net.add("Relu", "act", net.add("Conv", "first"))
    net.add("Relu", "act", net.add("Gemm", "second", x, hoisted))
    assert names(Outline(net.step(), depth=1)) == ["first", "act", "second", "act"]


def test_the_first_view_leads_to_the_python_op_and_fits_a_laptop():
    outline = Outline(transformer(48, experts=True))
    assert "Dispatch" in names(outline)
    assert lay_out(outline).height < 680


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_shows_each_node_once_with_forward_flowing_down(seed):
    rng, net, made = random.Random(seed), StepBuilder(), []
    for _ in range(60):
        module = ".".join(rng.choices("01a", k=rng.randrange(4)))
        inputs = rng.sample(made[-8:], min(len(made), rng.randrange(3)))
        made.append(net.add(rng.choice(["Gemm", "Add", "Relu"]), module, *inputs))
    step = net.step(recompute=("Relu",))
    layout = lay_out(expand_all(Outline(step)))
    card_of = {card.nodes[0].id: card for card in layout.cards}
    assert sorted(node.id for card in layout.cards for node in card.nodes) == sorted(node.id for node in step.nodes)
    drawn = {(wire.source.nodes[0].id, wire.target.nodes[0].id) for wire in layout.wires}
    assert drawn == {(source, node.id) for node in step.nodes for source in node.inputs}
    assert all(wire.source.y < wire.target.y for wire in layout.wires if wire.source.phase == "forward")
    assert all(card_of[node.id].row is card_of[node.counterpart].row for node in step.nodes if node.counterpart)


def test_the_block_that_stands_for_a_repeat_is_wired_to_what_follows_the_last():
    layout = lay_out(Outline(transformer(3), depth=2))
    links = {(wire.source.row.item.module, wire.target.row.item.module) for wire in layout.wires}
    assert ("blocks.0", "head") in links
    assert all(wire.source.y < wire.target.y for wire in layout.wires if wire.source.phase == "forward")


def test_a_backward_node_with_no_counterpart_is_shown_in_its_module():
    net = StepBuilder()
    net.linear("second", net.linear("first", net.add("Cast", "")))
    net.forward.append(Node("lone", "Identity", "backward", "ort", "first", region="r0"))
    layout = lay_out(Outline(net.step(backward=False), depth=1))
    assert [card.row.item.module for card in layout.cards if card.phase == "backward"] == ["first"]


def test_past_the_limit_it_asks_to_collapse_and_changes_nothing():
    outline = Outline(transformer(120), depth=1)
    outline.toggle_members(key_of(outline, "blocks.0–119"))
    keys = [way[-1].key for way in outline.root.walk() if way[-1].kind == "module"]
    outline.opened |= set(keys[:250])
    with pytest.raises(TooManyCards, match=r"limit is 2,000\. Collapse"):
        for key in keys[250:]:
            before = set(outline.opened)
            outline.toggle(key)
    assert outline.opened == before
    assert len(lay_out(outline).cards) <= MOST_CARDS


def test_a_flat_model_of_any_length_can_be_drawn_and_a_depth_too_great_says_so():
    rng, net = random.Random(0), StepBuilder()
    x = net.add("Cast", "")
    for _ in range(3000):
        x = net.add(f"Op{rng.randrange(1000)}", "", x)
    outline = Outline(net.step(), depth=9)
    assert "Not expanded to depth 9" in outline.notice
    assert 0 < len(lay_out(outline).cards) <= MOST_CARDS


def test_search_reveals_a_node_inside_a_later_block():
    outline = Outline(transformer(4), depth=1)
    matches = search(outline, " softmaxgrad")
    assert [(node.op, node.module) for _, node in matches] == [
        ("SoftmaxGrad", f"blocks.{i}.attention") for i in range(4)
    ]
    assert [item.module for item, _ in search(outline, "blocks.1.att")] == ["blocks.1.attention"]
    outline.reveal(matches[2].item)
    assert matches[2].item in [row.item for row in outline.visible()]


def test_another_step_keeps_what_is_expanded():
    outline = Outline(transformer(), depth=2)
    outline.toggle(key_of(outline, "attention"))
    before = names(outline)
    outline.show(transformer(recompute=("Gelu",)))
    assert names(outline) == before
    outline.show(transformer(backward=False))
    assert names(outline) == before
