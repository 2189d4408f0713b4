"""How values, frozen weights and stopped gradients are drawn."""

import pytest
import torch
from torch import nn

import ortlab
from tests.parity.harness import Sandwich, rows

from .scripted import Outline
from .test_pictures import with_class, words


def test_a_vanishing_gradient_fades_layer_by_layer():
    torch.manual_seed(0)
    net = ortlab.wrap(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(8))))
    x = torch.randn(4, 8)
    with ortlab.record(values=True) as step:
        net(x).sum().backward()
    plain = ortlab.unwrap(net)
    hidden = plain[0](x)
    (expected,) = torch.autograd.grad(plain[1:](hidden).sum(), hidden)
    graph = ortlab.graph(step, module="net", color="gradient")
    cards = [card for card in with_class(graph.svg(), "og-backward") if with_class_in(card, "og-heat-gradient")]
    shades = [float(with_class_in(card, "og-heat-gradient")[0].get("opacity")) for card in cards]
    assert len(shades) >= 8 and shades[-7:] == sorted(shades[-7:]) and max(shades) - min(shades) > 0.8
    second = next(card for card in cards if card.get("data-key").endswith(":net.1"))
    shown = float(with_class_in(second, "og-figure")[0].text)
    assert shown == pytest.approx(expected.square().mean().sqrt().item(), rel=0.06)


def with_class_in(card, name):
    return [element for element in card.iter() if name in element.get("class", "").split()]


def test_the_graph_opens_at_the_first_nan_and_marks_what_gets_no_gradient():
    teacher, student = nn.Linear(4, 4).requires_grad_(False), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    x = torch.randn(2, 4)
    with ortlab.record(values=True) as step:
        (student(x) - student(x).detach() + teacher(x) - 99).sqrt().sum().backward()
    graph = ortlab.graph(step)
    (first,) = with_class(graph.svg(), "og-first-nonfinite")
    assert "sqrt" in words(first) and "first NaN" in words(first)
    assert "teacher" in words(with_class(graph.svg(), "og-frozen")[0])
    assert "gradients stop here" in graph.svg()
    outline = Outline(graph.step)
    assert outline("outline.selected") == f"node:{step.first_nonfinite.id}"
    assert "8 NaN of 8" in outline.details(step.first_nonfinite)


def test_a_folded_repeat_shows_the_range_of_all_its_members():
    net = ortlab.wrap(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(5))))
    for block, scale in zip(net, (1, 100, 0.001, 10, 2), strict=True):  # the extremes lie in the middle
        block[0].weight.data = scale * torch.eye(8)
        block[0].bias.data.zero_()
    with ortlab.record(values=True) as step:
        net(torch.ones(4, 8)).sum().backward()
    outline = Outline(step.describe(), module="net", depth=2)
    figures = "(({ layout, heat }) => layout.cards.map((card) => heat.figure(card)))(new Picture(outline))"
    assert outline(f"(outline.color = 'activation', {figures})").count("100 … 0.1") == 2
    assert "RMS 100 … 0.1" in str(ortlab.graph(step, module="net", depth=1))


def test_a_call_with_frozen_weights_is_frozen_though_it_has_layers_without_any():
    critic = ortlab.wrap(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    x = torch.randn(2, 4, requires_grad=True)
    with ortlab.record() as step:
        critic(x).sum().backward()
        critic.requires_grad_(False)
        critic(x).sum().backward()
    rows = [line for line in str(ortlab.graph(step, depth=1)).splitlines() if "critic Sequential" in line]
    assert [("frozen" in row, f"pass {number}" in row) for number, row in enumerate(rows, 1)] == [
        (False, True),
        (True, True),
    ]


def test_a_gradient_names_the_operator_that_the_user_wrote():
    model = ortlab.wrap(Sandwich(lambda self, hidden: (hidden * 0).sqrt()))
    with ortlab.record(values=True) as step:
        model(rows()).sum().backward()
    details = Outline(ortlab.graph(step).step).details(step.first_nonfinite)
    assert "sqrt" in details.partition("Gradient of")[2].partition("Source")[0]
