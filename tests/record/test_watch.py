"""`ortlab.watch`: what it measures, where it stops, and that it changes nothing else."""

import contextlib
import copy
import gc
import math
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers

import ortlab
from ortlab._base.torch_internals import dispatch

from .models import Square, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
both_ways = pytest.mark.parametrize("wrap", [ortlab.wrap, lambda model: model], ids=["wrapped", "plain"])


class Net(nn.Module):
    """Its root fails on a row of zeros in backward, and on a negative first feature in forward."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.gain, self.last = nn.Linear(1, 1, bias=False), nn.Linear(16, 3)
        nn.init.ones_(self.gain.weight)

    def forward(self, x):
        root = self.gain(x[:, :1]).sqrt()
        return self.last(self.drop(self.norm(self.first(x) + root).relu()))


ROOT_LINE = f"tests/record/test_watch.py:{Net.forward.__code__.co_firstlineno + 1}"


def batches(count, **spoiled):
    generator = torch.Generator().manual_seed(1)
    made = [(torch.rand(8, 6, generator=generator) + 0.5, torch.rand(8, 3, generator=generator)) for _ in range(count)]
    if spoiled:
        made[spoiled["at"]][0][2, 0] = spoiled["value"]
    return made


def train(model, optimizer, data, accumulate=1):
    for at, (x, y) in enumerate(data, 1):
        (F.mse_loss(model(x), y) / accumulate).backward()
        if at % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def fresh(wrap, kind=Net):
    torch.manual_seed(0)
    model = wrap(kind())
    return model, torch.optim.Adam(model.parameters(), 1e-3)


def rms(*tensors):
    return float(torch.cat([each.detach().flatten() for each in tensors]).double().square().mean().sqrt())


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_nothing_is_left(model):
    assert not (optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks)
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
    assert torch.amp.GradScaler.scale.__module__.startswith("torch") and not dispatch.is_watching()
    assert not any("_compiled_call_impl" in vars(each) for each in model.modules())


@both_ways
def test_the_figures_are_right_and_no_number_changes(wrap):
    unwatched, optimizer = fresh(wrap)
    train(unwatched, optimizer, batches(7))
    generator = torch.get_rng_state()

    model, optimizer = fresh(wrap)
    train(model, optimizer, batches(1))
    with ortlab.watch(model, every=5) as run:
        train(model, optimizer, batches(7)[1:])
    assert_same_state(model, unwatched)
    assert torch.equal(torch.get_rng_state(), generator) and run.stopped_at is None
    assert_nothing_is_left(model)
    if wrap is ortlab.wrap:
        assert len(ortlab.transitions(model)) == 1 and ortlab.report(model).flops_share > 0.9
        assert not any(node.values for node in ortlab.graph(model).nodes)

    plain, optimizer = fresh(lambda model: model)
    train(plain, optimizer, batches(6))
    outputs, before = {}, copy.deepcopy(plain)
    for layer in plain.children():
        layer.register_forward_hook(lambda layer, _, output: outputs.update({layer: output}))
    x, y = batches(7)[-1]
    F.mse_loss(plain(x), y).backward()
    optimizer.step()
    assert [(row["step"], row["module"]) for row in run.rows] == [
        (step, name) for step in (0, 5) for name in ("first", "norm", "gain", "last")
    ]
    for row in run.rows[4:]:
        layer, old = plain.get_submodule(row["module"]), list(before.get_submodule(row["module"]).parameters())
        changes = [new - each for new, each in zip(layer.parameters(), old, strict=True)]
        expected = rms(outputs[layer]), rms(*(each.grad for each in layer.parameters())), rms(*changes) / rms(*old)
        assert (row["activation_rms"], row["gradient_rms"], row["update_ratio"]) == pytest.approx(expected, rel=2e-2)


@both_ways
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_it_stops_before_the_update_and_training_goes_on(wrap, value, phase, accumulate):
    data = batches(9, at=4, value=value)
    start = 4 - 4 % accumulate
    expected, optimizer = fresh(wrap)
    train(expected, optimizer, data[:start], accumulate)
    model, optimizer = fresh(wrap)
    with pytest.raises(ortlab.OrtlabError, match="sqrt") as caught, ortlab.watch(model) as run:
        train(model, optimizer, data, accumulate)
    found = run.first_nonfinite
    assert (run.stopped_at, found.op, found.phase, found.source) == (4 // accumulate, "sqrt", phase, ROOT_LINE)
    assert ROOT_LINE in str(caught.value) and "first" in repr(ortlab.graph(run.replay))
    torch.testing.assert_close((run.batch, run.targets), ((data[4][0],), [data[4][1]]))
    assert_same_state(model, expected)
    assert all(each.grad is None for each in model.parameters())
    assert_nothing_is_left(model)
    assert wrap is not ortlab.wrap or len(ortlab.transitions(model)) == 1
    train(model, optimizer, data[6:], accumulate)
    assert all(each.isfinite().all() for each in model.state_dict().values())


@both_ways
def test_the_replay_draws_the_same_numbers_and_runs_the_loss(wrap):
    model, optimizer = fresh(wrap, lambda: nn.Sequential(nn.Linear(6, 3), nn.Sigmoid(), nn.Dropout(0.001)))
    with pytest.raises(ortlab.OrtlabError, match="the loss is inf"), ortlab.watch(model) as run:
        for step, (x, y) in enumerate(batches(999)):  # noqa: B007
            output = model(x)
            generator = torch.get_rng_state()
            loss_of(output, y).backward()
            optimizer.step()
    found = run.first_nonfinite
    assert run.stopped_at == step > 0 and torch.equal(torch.get_rng_state(), generator)
    assert (found.op, found.values.nonfinite) == ("log", int((output == 0).sum()))
    assert found.source == f"tests/record/test_watch.py:{loss_of.__code__.co_firstlineno + 1}"


def loss_of(output, y):
    return -(y * Square.apply(output, torch.ones(3), 2).log()).mean()


def test_the_replay_has_the_models_counters_and_follows_writes():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / (self.calls - 6)

    model, optimizer = fresh(lambda model: model, Counting)
    with pytest.raises(ortlab.OrtlabError), ortlab.watch(model) as run:
        for x, _ in batches(4):
            outputs = torch.zeros(2, 8, 3)
            for at in range(2):
                outputs[at] = model(x)
            outputs.square().mean().backward()
            optimizer.step()
    assert (run.stopped_at, run.first_nonfinite.op, model.calls) == (2, "div", 6)


def test_a_bad_label_is_blamed_on_the_input_and_the_loop_may_catch_the_stop():
    model, optimizer = fresh(lambda model: model)
    data, stops = batches(6), []
    data[1][1][0, 0] = data[4][1][0, 0] = math.nan
    with ortlab.watch(model) as run:
        for batch in data:
            try:
                train(model, optimizer, [batch])
            except ortlab.OrtlabError:
                stops.append((run.stopped_at, run.first_nonfinite.op, run.first_nonfinite.given_nonfinite))
    assert stops == [(1, "mse_loss", "an input"), (4, "mse_loss", "an input")]
    assert all(each.isfinite().all() for each in model.state_dict().values())


def test_without_stop_the_loop_runs_as_it_would():
    models = []
    for watch in contextlib.nullcontext, lambda model: ortlab.watch(model, stop=False):
        model, optimizer = fresh(lambda model: model)
        with watch(model) as run:
            train(model, optimizer, batches(12, at=2, value=0.0))
        models.append((model.state_dict(), torch.get_rng_state(), random.getstate()[1]))
    torch.testing.assert_close(*models, rtol=0, atol=0, equal_nan=True)
    assert run.stopped_at is None and run.first_nonfinite.op == "sqrt" and "In step 2 " in repr(run)


@pytest.mark.parametrize("fused", [False, True])
def test_overflows_that_a_grad_scaler_skips_are_no_reason_to_stop(fused):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with pytest.raises(ortlab.OrtlabError, match="sqrt"), ortlab.watch(model, every=1) as run:
        for x, y in batches(14, at=13, value=-1.0):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert run.stopped_at == 13 and scaler.get_scale() < 2.0**20
    assert 0 < run.rows[0]["step"] < 13 and all(row["gradient_rms"] < 10 for row in run.rows)


def test_two_optimizers_make_one_step_and_neither_runs_on_a_bad_one():
    model = Net()
    both = torch.optim.SGD(model.last.parameters(), 0.01), torch.optim.Adam(model.gain.parameters())
    with pytest.raises(ortlab.OrtlabError), ortlab.watch(model, every=2) as run:
        for x, y in batches(9, at=5, value=0.0):
            before = copy.deepcopy(model)
            model.zero_grad()
            F.mse_loss(model(x), y).backward()
            for optimizer in both:
                optimizer.step()
    assert run.stopped_at == 5
    assert_same_state(model, before)
    assert_nothing_is_left(before)
    assert [row["module"] for row in run.rows if row["step"] == 4 and row["update_ratio"]] == ["gain", "last"]
    assert "Learning has stopped in first, norm" in repr(run)


def test_a_generator_is_replayed_through_its_critic():
    maker, critic = Net(), mlp(3, 8, 1)
    for_maker, for_critic = (torch.optim.SGD(each.parameters(), 0.01) for each in (maker, critic))
    with pytest.raises(ortlab.OrtlabError), ortlab.watch(nn.ModuleDict({"maker": maker, "critic": critic})) as run:
        for x, real in batches(6, at=3, value=0.0):
            fake = maker(x)
            for_critic.zero_grad()
            critic(real).mean().backward()
            (-critic(fake.detach()).mean()).backward()
            for_critic.step()
            for_maker.zero_grad()
            critic(fake).mean().backward()
            for_maker.step()
    assert (run.stopped_at, run.first_nonfinite.op, run.first_nonfinite.module) == (3, "sqrt", "model.maker")


def test_a_closure_and_an_update_by_hand():
    model = Net()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3)
    with pytest.raises(ortlab.OrtlabError, match="step 2,"), ortlab.watch(model):
        for x, y in batches(4, at=2, value=0.0):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                (loss := F.mse_loss(model(x), y)).backward()
                return loss

            optimizer.step(closure)
    with pytest.raises(ortlab.OrtlabError, match="step 3,"), ortlab.watch(model, every=2) as run:
        for x, y in batches(4, at=3, value=0.0):
            F.mse_loss(model(x), y).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
                    weight.grad.zero_()
    assert all(each.isfinite().all() for each in model.parameters())
    assert run.rows[-1]["step"] == 2 and run.rows[-1]["gradient_rms"] > 0


def test_a_wrapper_that_the_watch_was_not_given_does_not_trace_again():
    plain, optimizer = fresh(lambda model: model)
    wrapped = ortlab.wrap(plain)
    train(wrapped, optimizer, batches(1))
    for model, called in (plain, wrapped), [nn.Sequential(wrapped, nn.Linear(3, 3))] * 2:
        with ortlab.watch(model, every=1) as run:
            train(called, optimizer, batches(2))
        assert all(row["activation_rms"] for row in run.rows) and len(ortlab.transitions(wrapped)) == 1


def test_layers_in_trouble_are_named():
    def sentences(model, rate=0.01):
        with ortlab.watch(model, every=1) as run:
            train(model, torch.optim.SGD(model.parameters(), rate), batches(4))
        return repr(run)

    assert "No layer vanishes" in sentences(mlp(6, 16, 3))
    assert "Gradients vanish in model.0, model.2, model.4" in sentences(mlp(6, *[16] * 14, 3, activation=nn.Sigmoid))
    dead = mlp(6, 16, 3, activation=nn.ReLU)
    nn.init.constant_(dead[0].bias, -99)
    assert "Learning has stopped in model.0, where the gradient is 0." in sentences(dead)
    assert "Activations explode in model.2" in sentences(mlp(6, 16, 3, activation=nn.Identity), rate=1.5)


def test_an_interrupt_leaves_nothing_and_neither_does_a_copy():
    model = nn.Sequential(nn.Linear(6, 6), nn.GRU(6, 3))
    with pytest.raises(KeyboardInterrupt), ortlab.watch(model) as run:
        model(torch.randn(4, 6))[0].sum().backward()
        assert b"ortlab" not in pickle.dumps(model)
        held = model(torch.randn(4, 6))
        raise KeyboardInterrupt
    assert_nothing_is_left(model)
    assert all(row["activation_rms"] for row in run.rows)
    alive = weakref.ref(model)
    del model, held
    gc.collect()
    assert alive() is None


def test_a_long_run_keeps_few_steps_and_no_batch():
    model = nn.Linear(6, 3)
    with ortlab.watch(model, every=1) as run:
        train(model, torch.optim.SGD(model.parameters(), 0.01), batches(1) * 1100)
        assert not [each for each in gc.get_objects() if type(each).__name__ == "KeptBatch" and each.step > 99]
    steps = [row["step"] for row in run.rows]
    assert steps[:3] == [0, 4, 8] and steps[-1] == 1099 and len(steps) < 500


def test_mistakes():
    model = nn.Linear(2, 2)
    for arguments, error in ((3,), TypeError), ((model, 0), ValueError), ((model, 1, "no"), TypeError):
        with pytest.raises(error):
            ortlab.watch(*arguments)
    with ortlab.watch(model), pytest.raises(ortlab.OrtlabError, match="ModuleDict"), ortlab.watch(model):
        pass
    with ortlab.record(), pytest.raises(ortlab.OrtlabError, match="within a record"), ortlab.watch(model):
        pass
    with ortlab.watch(model), pytest.raises(ortlab.OrtlabError, match="a watch"), ortlab.record():
        pass
    assert_nothing_is_left(model)


def test_layers_that_share_a_weight_have_the_same_update():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False), nn.Linear(6, 3))
    model[1].weight = model[0].weight
    before = model[0].weight.clone()
    with ortlab.watch(model) as run:
        train(model, torch.optim.SGD(model.parameters(), 0.1), batches(1))
    expected = rms(model[0].weight - before) / rms(before)
    assert [row["update_ratio"] for row in run.rows[:2]] == pytest.approx([expected] * 2, rel=1e-5)
