"""Each check of a time rests on a sleep, or on a second clock for the same run, so a busy machine cannot fail it."""

import copy
import gc
import json
import threading
import time

import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ortlab

NAP = 0.2
MOST_OF_IT = 0.8 * NAP
either_way = pytest.mark.parametrize("prepare", [lambda model: model, ortlab.wrap], ids=["plain", "wrapped"])


class Sleepy(nn.Module):
    def forward(self, x):
        time.sleep(NAP)
        return x


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        time.sleep(NAP)
        return grad * 2


class SleepyInBackward(nn.Module):
    def forward(self, x):
        return SlowGradient.apply(x)


class SleepyOptimizer(torch.optim.SGD):
    def step(self, closure=lambda: None):
        closure()
        time.sleep(NAP)
        super().step()


class SlowRows:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(NAP / 4)
        return torch.ones(8)


def mlp(*middle, width=32):
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), *middle, nn.Linear(width, 2))


def recorded(model, batch=4, times=True):
    x = torch.ones(batch, 8)
    model(x).sum().backward()
    with ortlab.record(times=times) as step:
        model(x).sum().backward()
    return step


def by_module(rows):
    return {row["module"]: row for row in rows}


@either_way
def test_each_sleep_is_found_where_it_is_and_the_parts_add_up(prepare):
    model = prepare(mlp(Sleepy(), SleepyInBackward()))
    optimizer = SleepyOptimizer(model.parameters(), 0.1)
    model(torch.ones(4, 8)).sum().backward()
    before = time.perf_counter()
    with ortlab.record(times=True) as step:
        start = time.perf_counter()
        for x in DataLoader(SlowRows(), 4):
            model(x).sum().backward()
            optimizer.step()
        inside = time.perf_counter() - start
    assert inside <= sum(step.seconds.values()) <= time.perf_counter() - before
    assert list(step.seconds) == ["forward", "backward", "optimizer", "other"]
    assert min(*step.seconds.values(), step.seconds.causes["data loader"]) > MOST_OF_IT
    assert "data loader (tests/record/test_times.py:" in repr(step)
    rows = by_module(step.rows)
    assert {row["module"] for row in step.rows[:2]} == {"model.2", "model.3"}
    assert min(rows["model.2"]["forward_seconds"], rows["model.3"]["backward_seconds"]) > MOST_OF_IT
    assert rows["model.0"]["runs_in"] == ("ort" if prepare is ortlab.wrap else "torch")
    frame = pd.DataFrame(step.rows)
    assert frame.parameters.sum() == sum(each.numel() for each in model.parameters())
    assert frame.forward_seconds.sum() == pytest.approx(step.seconds.forward)
    assert frame.backward_seconds.sum() == pytest.approx(step.seconds.backward)


def test_times_and_memory_agree_with_the_profiler():
    model = nn.Sequential(nn.Linear(1024, 2048), nn.Tanh(), nn.Linear(2048, 256))
    x = torch.randn(2048, 1024)
    with profile(profile_memory=True) as profiler, ortlab.record(times=True) as step:
        loss = model(x).sum()
        with record_function("backward"):
            loss.backward()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    product = min(event.cpu_time_total for event in [each for each in events if each.name == "aten::addmm"][:2])
    backward = next(event.cpu_time_total for event in events if event.name == "backward")
    ours = step.seconds.causes.get("recording", 0) + step.seconds.causes.get("garbage collection", 0)
    assert product / 1e6 <= by_module(step.rows)["model.0"]["forward_seconds"] <= step.seconds.forward
    assert backward / 1e6 - step.seconds.other <= step.seconds.backward <= backward / 1e6 + ours

    model.zero_grad()
    with profile(profile_memory=True) as profiler:
        model(x).sum().backward()
    changes = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = torch.tensor([each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())]).cumsum(0).max()
    found = ortlab.graph(step).step.times.peak
    assert found.nbytes == pytest.approx(peak.item(), rel=0.02)
    assert (found.activity.module, found.activity.part) == ("model.1", "backward")


@either_way
def test_timing_changes_no_number_and_leaves_nothing_behind(prepare):
    model = mlp(nn.Dropout(0.5))
    twins = [prepare(copy.deepcopy(model)) for _ in range(2)]
    threads, callbacks = threading.enumerate(), list(gc.callbacks)

    def train(twin):
        torch.manual_seed(0)
        twin(torch.randn(4, 8)).square().sum().backward()
        torch.optim.Adam(twin.parameters()).step()
        return [*twin.parameters(), torch.rand(1)]

    with pytest.raises(KeyboardInterrupt), ortlab.record(times=True) as step:
        timed = train(twins[0])
        raise KeyboardInterrupt
    assert all(map(torch.equal, timed, train(twins[1])))
    assert set(threading.enumerate()) <= set(threads) and gc.callbacks == callbacks
    assert step.seconds.optimizer > 0


def test_a_first_step_shows_its_building_apart():
    model = ortlab.wrap(mlp())
    with ortlab.record(times=True) as step:
        model(torch.ones(4, 8)).sum().backward()
    assert step.seconds.other >= step.seconds.causes["tracing and building"]
    assert step.seconds.causes["tracing and building"] >= 0.8 * ortlab.transitions(model)[0].seconds
    assert "tracing and building" not in recorded(model).seconds.causes


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoints_second_run_is_marked(is_reentrant):
    model = mlp(Sleepy())
    with ortlab.record(times=True) as step:
        checkpoint(model, torch.ones(4, 8, requires_grad=True), use_reentrant=is_reentrant).sum().backward()
    row = by_module(step.rows)["model.2"]
    assert row["backward_seconds"] >= row["recomputed_seconds"] > MOST_OF_IT
    assert step.seconds.recomputed > MOST_OF_IT


def test_what_ort_recomputes_is_marked():
    rows = by_module(recorded(ortlab.wrap(mlp(), recompute=["Gelu+"]), batch=256).rows)
    assert rows["model.1"]["recomputed_seconds"] > 0 == rows["model.2"]["recomputed_seconds"]


def test_the_trace_nests_and_replaces_only_its_own_file(tmp_path):
    step = recorded(ortlab.wrap(mlp(Sleepy())))
    for _ in range(2):
        events = json.loads(step.save_trace(tmp_path / "step.json").read_text())["traceEvents"]
    bars = [(each["ts"], each["ts"] + each["dur"]) for each in events if each["ph"] == "X"]
    assert not any(a < c < b < d for a, b in bars for c, d in bars)
    assert max(each["dur"] for each in events if each["name"] == "model.2") > MOST_OF_IT * 1e6
    assert max(each["args"]["bytes"] for each in events if each["ph"] == "C") > 0
    (tmp_path / "mine.json").write_text("{}")
    with pytest.raises(ortlab.OrtlabError, match="did not write it"):
        step.save_trace(tmp_path / "mine.json")


def test_regions_have_their_modules_names_in_torch_profiler():
    model = ortlab.wrap(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))))
    with profile() as profiler:
        model(torch.ones(4, 8)).sum().backward()
    names = {event.name for event in profiler.events() if event.name.startswith("ortlab")}
    assert names == {"ortlab: 0", "ortlab: 1", "ortlab: 0 backward", "ortlab: 1 backward"}


def test_a_record_without_times_has_rows_and_says_what_it_lacks():
    step = recorded(mlp(), times=False)
    assert (step.rows[0]["module"], step.rows[0]["forward_seconds"]) == ("model.0", None)
    with pytest.raises(ortlab.OrtlabError, match="times=True"):
        _ = step.seconds
    with pytest.raises(TypeError, match="times must be True or False"):
        ortlab.record(times=3)


def test_diff_finds_the_edit():
    before = recorded(mlp())
    assert ortlab.diff(before, before).rows == [] and "No module differs" in repr(ortlab.diff(before, before))
    slower = recorded(mlp(Sleepy()))
    first, *others = ortlab.diff(before, slower).rows
    assert (first["module"], first["change"]) == ("model.2", "added") and first["forward_seconds"] > MOST_OF_IT
    assert {row["change"] for row in others} <= {"time"}, "the last layer has only moved"
    assert ortlab.diff(slower, before).rows[0]["change"] == "removed"

    wider = ortlab.diff(before, recorded(mlp(width=64), times=False))
    assert (wider.rows[0]["module"], wider.rows[0]["parameters"]) == ("model.0", 32 * 9)
    assert by_module(wider.rows)["model.1"]["change"] == "shape, stash"
    assert "record both steps with times=True" in repr(wider)
    assert by_module(ortlab.diff(before, recorded(ortlab.wrap(mlp()))).rows)["model.0"]["detail"] == "torch → ort"


def test_diff_answers_plainly_where_there_is_nothing_to_compare():
    step = recorded(mlp())
    with ortlab.record(times=True) as empty:
        pass
    assert empty.rows == [] and "No tensor work" in repr(empty)
    assert "The first record holds no tensor work" in repr(ortlab.diff(empty, step))
    assert "unrelated" in repr(ortlab.diff(step, recorded(nn.Sequential(nn.LayerNorm(8), nn.PReLU()))))
    with pytest.raises(TypeError, match="after must be a recorded step, not a Sequential"):
        ortlab.diff(step, mlp())


def test_a_layer_made_on_the_spot_counts_for_its_caller():
    class Head(nn.Linear):
        def forward(self, x):
            return Sleepy()(super().forward(x)).relu()

    [row, _] = recorded(Head(8, 2)).rows
    assert row["module"] == "model" and row["forward_seconds"] > MOST_OF_IT


def test_a_closure_is_not_the_optimizers_time():
    model = mlp(Sleepy())
    with ortlab.record(times=True) as step:
        SleepyOptimizer(model.parameters()).step(lambda: model(torch.ones(4, 8)).backward(torch.ones(4, 2)))
    assert min(step.seconds.forward, step.seconds.optimizer) > MOST_OF_IT
    assert by_module(step.rows)["model.3"]["backward_seconds"] > 0


def test_a_collection_is_booked_apart_and_not_blamed_for_the_peak():
    class Collecting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            large = torch.ones(1000, 1000)
            gc.collect()
            return large[0] * grad

    garbage = [[] for _ in range(200_000)]
    with ortlab.record(times=True) as step:
        Collecting.apply(torch.ones(1000, requires_grad=True)).backward()
    assert garbage and step.seconds.causes["garbage collection"] > 0
    assert "Peak 4.0 MB, in backward" in repr(step.seconds)
