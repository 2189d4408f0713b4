"""`ortlab.record` takes whatever a block does."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import ortlab
from ortlab._capture import step_recorder
from ortlab._tools.inspection import describe
from tests.parity.harness import rows
from tests.support import count_ort_runs

from .models import mlp, saved_bytes, slope_of


def gan_step(maker, critic, optimizers):
    real, noise = rows(8), torch.randn(8, 3)
    fake = maker(noise)
    loss = critic(fake.detach()).mean() - critic(real).mean()
    loss = loss + (slope_of(critic, (real + fake) / 2).norm(dim=1) - 1).square().mean()
    optimizers[1].zero_grad()
    loss.backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    (-critic(fake).mean()).backward()
    optimizers[0].step()


def trained_gan(wrap, record, steps=3):
    torch.manual_seed(0)
    maker, critic = wrap(mlp(3, 16, 6).append(nn.Dropout(0.1))), wrap(mlp(6, 16, 1))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (maker, critic)]
    for _ in range(steps):
        with record() as step:
            gan_step(maker, critic, optimizers)
    return step, [maker.state_dict(), critic.state_dict(), torch.rand(1)]


@pytest.mark.parametrize("values", [False, True])
def test_a_gan_with_a_gradient_penalty(values):
    with count_ort_runs() as runs:
        step, recorded = trained_gan(ortlab.wrap, lambda: ortlab.record(values))
    assert runs
    torch.testing.assert_close(recorded, trained_gan(ortlab.wrap, torch.enable_grad)[1], rtol=0, atol=0)
    torch.testing.assert_close(recorded, trained_gan(lambda model: model, torch.enable_grad)[1])

    described = describe(step)
    nodes, by_id = described.nodes, {node.id: node for node in described.nodes}
    assert (described.model, described.calls) == ("maker, critic", 5)
    assert len(by_id) == len(nodes) and all(name in by_id for node in nodes for name in node.inputs)
    assert [node.op for node in nodes if node.is_update] == ["SGD", "SGD"]
    passes = {
        name: {node.backward_pass for node in nodes if node.module.startswith(name)} for name in ("maker", "critic")
    }
    assert passes == {"maker": {0, 3}, "critic": {0, 1, 2, 3}}
    detach = next(node for node in nodes if node.gradient == "stops")
    assert by_id[detach.inputs[0]].module.startswith("maker")
    assert any(detach.id in node.inputs and node.module == "critic.0" for node in nodes)
    assert any(node.derivative == 2 and node.module == "critic.1" for node in nodes)
    assert any(node.values for node in nodes) == values
    assert "3 backward passes" in repr(step) and "maker" in str(ortlab.graph(step))


def test_a_teacher_and_a_student():
    teacher, student, x = (
        mlp(6, 32, 4).requires_grad_(False),
        ortlab.wrap(mlp(6, 8, 8, 4, activation=nn.GELU)),
        rows(64),
    )

    def loss_of():
        return nn.functional.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean")

    with ortlab.record() as step:
        loss_of().backward()
    described, report = describe(step), ortlab.report(step)
    of = {
        name: [node for node in described.nodes if node.module.partition(".")[0] == name]
        for name in ("teacher", "student", "")
    }
    assert {(node.phase, node.runs_in, node.gradient) for node in of["teacher"]} == {("forward", "torch", "none")}
    assert "teacher" in described.frozen and {node.module for node in of["teacher"] if node.is_frozen} == {
        "teacher.0",
        "teacher.2",
    }
    assert {(node.phase, node.runs_in) for node in of["student"]} == {("forward", "ort"), ("backward", "ort")}
    assert {node.phase for node in of[""] if "log_softmax" in node.op} == {"forward", "backward"}
    assert described.stashed_bytes == pytest.approx(saved_bytes(loss_of, teacher, student)[0], abs=8)
    assert "No gradient reaches teacher" in repr(report) and "teacher is not wrapped" in repr(report)
    assert all(module.startswith("student.") for plan in ortlab.plans(step) for module in plan.modules)
    assert ortlab.plans(step).summary.out_of_reach_bytes > 0 and len(ortlab.plans(step)) > 0


def test_without_a_backward_pass_it_is_drawn_as_it_would_run():
    first, second = ortlab.wrap(mlp(6, 6)), ortlab.wrap(mlp(6, 1))
    for cut, reached in (torch.Tensor.detach, {"second.0"}), (torch.relu, {"first.0", "second.0", ""}):
        with ortlab.record() as step:
            second(cut(first(rows())))
        assert {node.module for node in describe(step).nodes if node.phase == "backward"} == reached
        assert "No backward pass ran" in repr(step)


def test_the_closure_of_an_optimizer_and_the_parts_of_a_plain_model():
    system = nn.ModuleDict({"body": ortlab.wrap(mlp(6, 4)), "head": nn.Linear(4, 1)})
    optimizer, x = torch.optim.LBFGS(system.parameters(), max_iter=2), rows()

    def closure():
        optimizer.zero_grad()
        loss = system["head"](system["body"](x)).square().mean()
        loss.backward()
        return loss

    with ortlab.record() as step:
        optimizer.step(closure)
    nodes = describe(step).nodes
    assert {node.module for node in nodes} == {"system.body.0", "system.head", ""}
    assert {node.op for node in nodes if not node.module} == {"pow", "mean", "LBFGS"}


def test_an_error_ends_it_cleanly_and_it_keeps_no_model_alive():
    model = ortlab.wrap(mlp(6, 3))
    with pytest.raises(RuntimeError, match="must match"), ortlab.record(values=True) as step:
        model(rows()) + rows()
    assert "RuntimeError at tests/record/test_record.py" in describe(step).error
    assert [node.op for node in describe(step).nodes if "raised" in node.reason] == ["add"]
    with count_ort_runs() as runs:
        copy.deepcopy(model)(rows())
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert runs and weight() is None and "model.0" in {node.module for node in describe(step).nodes}


def test_misuse_is_named():
    with pytest.raises(TypeError, match="takes no model"):
        ortlab.record(mlp(2, 2))
    with ortlab.record() as step:
        with pytest.raises(ortlab.OrtlabError, match="not finished"):
            ortlab.report(step)
        with pytest.raises(ortlab.OrtlabError, match="within another record"), ortlab.record():
            pass
    with pytest.raises(ortlab.OrtlabError, match="values=True"):
        _ = step.first_nonfinite
    with pytest.raises(ortlab.OrtlabError, match="serves one block"), step:
        pass
    assert "No tensor work" in repr(ortlab.report(step))


@pytest.mark.parametrize("bad_step", [None, 20])
def test_a_long_loop_keeps_its_last_steps_or_its_first_nan(bad_step, monkeypatch):
    monkeypatch.setattr(step_recorder, "MAX_OPERATORS", 80)
    model = ortlab.wrap(mlp(6, 4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ortlab.record(values=True) as step:
        for number in range(60):
            (model(rows()).square() + (-9 if number == bad_step else 1)).log().mean().backward()
            optimizer.step()
    assert 2 <= describe(step).calls < 20 and "earliest steps were dropped" in repr(step)
    assert (step.first_nonfinite and step.first_nonfinite.op) == ("log" if bad_step else None)


def test_optimizers_are_told_apart_and_one_without_gradients_changes_nothing():
    maker, critic = mlp(4, 4, 4), mlp(4, 4, 1)
    for_maker, for_critic = torch.optim.SGD(maker[2].parameters()), torch.optim.SGD(critic.parameters())
    with ortlab.record() as step:
        critic(maker(torch.randn(2, 4)).detach()).sum().backward()
        for_critic.step()
        for_maker.step()
    text = repr(ortlab.graph(step))
    assert "for_critic updates critic" in text and "for_maker has no gradient for maker.2" in text
    assert "Updated by SGD (for_critic)." in repr(step)


@pytest.mark.parametrize("classes", [-1, 5])
def test_one_hot_is_one_operator(classes):
    labels = torch.tensor([0, 4, 2])
    with ortlab.record() as step:
        for _ in range(2):
            torch.nn.functional.one_hot(labels, classes).sum()
    nodes = ortlab.graph(step).nodes
    assert [node.op for node in nodes] == ["one_hot", "sum"] * 2 and nodes[1].inputs == (nodes[0].id,)
