import functools
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from benchmarks import workloads
from ortlab._engine.providers.cpu import costs
from ortlab._tools.inspection import describe
from tests.engine.stash import Twins, held_bytes, small_cnn, small_gpt
from tests.support import count_ort_runs

MODELS = {
    "gpt": small_gpt,
    "gpt_dropout": functools.partial(small_gpt, dropout=0.1),
    "moe": functools.partial(small_gpt, mixer=workloads.Experts),
    "cnn": small_cnn,
}


@pytest.fixture
def gpt():
    return Twins(*small_gpt()).step()


def stash(wrapped):
    return ortlab.plans(wrapped).summary.stash_bytes


def traces(wrapped):
    return sum("trace" in need for transition in ortlab.transitions(wrapped) for need in transition.needed)


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_spec_keeps_the_numbers_and_predicts_the_stash(name):
    twins = Twins(*MODELS[name]()).step()
    names, traced = [plan.name for plan in ortlab.plans(twins.wrapped)], traces(twins.wrapped)
    off = stash(twins.wrapped)
    for spec in "off", "cheap", "layers", "60%", f"{off * 0.8:.0f}B", names, names[:1], ["*.1", "*.2"]:
        table = ortlab.set_recompute(twins.wrapped, spec)
        twins.step()
        step = describe(twins.wrapped)
        assert step.stashed_bytes == table.summary.stash_bytes + table.summary.out_of_reach_bytes
        assert any(node.recomputed for node in step.nodes) == (table.summary.stash_bytes < off) == (spec != "off")
        assert held_bytes(twins.wrapped, twins.args) == pytest.approx(step.stashed_bytes, rel=0.02)
        twins.plain.load_state_dict(twins.wrapped.state_dict())
    assert traces(twins.wrapped) == traced


@pytest.mark.parametrize("spec", ["cheap", "layers", "50%", "200kB", ["Gelu+:1:2"], ["blocks.*.mixer"]])
def test_a_spec_given_to_wrap_applies_from_the_first_call(spec):
    twins = Twins(*small_gpt(), recompute=spec).step()
    assert any(node.recomputed for node in describe(twins.wrapped).nodes)
    twins.step()
    assert describe(twins.wrapped).stashed_bytes == stash(twins.wrapped)


@pytest.mark.parametrize("name", ["gpt", "gpt_dropout", "cnn"])
def test_off_holds_no_more_than_pytorch(name):
    twins = Twins(*MODELS[name]()).step()
    assert held_bytes(twins.wrapped, twins.args) <= 1.01 * held_bytes(twins.plain, twins.args)


def test_a_plan_has_its_name_count_modules_and_formula(gpt):
    plans = {plan.name: plan for plan in ortlab.plans(gpt.wrapped)}
    gelu = plans["Gelu+"]
    assert (gelu.count, gelu.saved_bytes, gelu.enabled) == (3, 3 * 3 * 20 * 128 * 4, False)
    assert gelu.modules == tuple(f"blocks.{index}.mixer.1" for index in range(3))
    assert gelu.formula == "1536 × batch × length"
    assert gelu.extra_seconds > 0
    assert plans["FusedMatMul+Add+Softmax+"].formula == "48 × batch × length²"
    assert {"Gemm+", "LayerNormalization+"} <= plans.keys()


def test_convolutions_norms_and_relus_have_plans():
    names = " ".join(plan.name for plan in ortlab.plans(Twins(*small_cnn()).step().wrapped))
    assert "Conv+" in names and "Relu+" in names


def test_a_selection_states_its_true_saving():
    class Fork(nn.Linear):
        def forward(self, x):
            h = x * 2
            return (h.exp() * self.bias).sum() + (h.tanh() * self.weight.sum(0)).sum()

    twins = Twins(Fork(64, 64), (torch.randn(50, 64, requires_grad=True),)).step()
    off = stash(twins.wrapped)
    assert all(plan.saved_bytes < off / 10 for plan in ortlab.plans(twins.wrapped)), (
        "either alone would stash the input in its place"
    )
    both = ortlab.set_recompute(twins.wrapped, "cheap").summary.stash_bytes
    assert [both, held_bytes(twins.wrapped, twins.args)] == pytest.approx([off / 2] * 2, rel=0.02)


def test_a_compromise_keeps_the_narrow_side_of_a_cast():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.value = nn.Linear(16, 256), nn.Parameter(torch.randn(256))

        def forward(self, x):
            return (((self.gate(x) > 0).float()) * self.value).sum()

    twins = Twins(Gate(), (torch.randn(40, 16),)).step()
    plan = next(plan for plan in ortlab.plans(twins.wrapped) if plan.name == "Cast+")
    assert plan.compromise and plan.saved_bytes == 3 * 40 * 256
    ortlab.set_recompute(twins.wrapped, ["Cast+:2:-1"])
    twins.step()


def test_dropout_masks_take_one_byte_an_element():
    model = workloads.Classifier(nn.Linear(8, 200), nn.Dropout(0.5))
    wrapped = Twins(model, (torch.randn(20, 8), torch.randint(10, (20,)))).step().wrapped
    assert sum(node.stashed_bytes for node in describe(wrapped).nodes if node.module == "net.1") == 20 * 200


def test_cheap_repeats_no_product_and_layers_keeps_only_block_inputs(gpt):
    ortlab.set_recompute(gpt.wrapped, "cheap")
    repeated = {node.op for node in describe(gpt.step().wrapped).nodes if node.recomputed}
    assert "Gelu" in repeated and not any("Gemm" in op or "MatMul" in op for op in repeated)
    holders = ortlab.set_recompute(gpt.wrapped, "layers").summary.holders
    assert {path: size for path, size in holders.items() if "blocks" in path} == {
        f"blocks.{index}.norm1": 3 * 20 * 32 * 4 for index in range(3)
    }


def test_a_count_and_a_pattern_pick_their_blocks(gpt):
    for spec, modules in (
        (["Gelu+:1:2"], {"blocks.0.mixer.1", "blocks.1.mixer.1"}),
        ("blocks.2.mixer", {"blocks.2.mixer.0", "blocks.2.mixer.1"}),
    ):
        ortlab.set_recompute(gpt.wrapped, spec)
        assert {node.module for node in describe(gpt.step().wrapped).nodes if node.recomputed} == modules


def test_a_budget_is_at_least_as_cheap_as_any_set_of_plans_that_fits(gpt):
    names = [plan.name for plan in ortlab.plans(gpt.wrapped)][:5]
    subsets = [list(subset) for size in (1, 2, 3) for subset in itertools.combinations(names, size)]
    for subset in subsets[::3]:
        listed = ortlab.set_recompute(gpt.wrapped, subset).summary
        solved = ortlab.set_recompute(gpt.wrapped, f"{listed.stash_bytes}B").summary
        assert solved.stash_bytes <= listed.stash_bytes
        assert solved.extra_seconds <= listed.extra_seconds * 1.002


def test_a_budget_that_cannot_be_met_names_the_smallest_and_changes_nothing(gpt):
    ortlab.set_recompute(gpt.wrapped, "cheap")
    before = stash(gpt.wrapped)
    with pytest.raises(ValueError, match="the smallest stash is") as error:
        ortlab.set_recompute(gpt.wrapped, "1kB")
    assert stash(gpt.wrapped) == before
    smallest, share = re.search(r"\((\d+B)\), or (\d+%)", str(error.value)).groups()
    assert f"{ortlab.set_recompute(gpt.wrapped, smallest).summary.stash_bytes}B" == smallest
    ortlab.set_recompute(gpt.wrapped, share)


def test_a_spec_that_turns_out_wrong_at_the_first_call_warns():
    with pytest.warns(ortlab.OrtlabWarning, match="no plan 'Gleu\\+'; the nearest are Gelu\\+"):
        Twins(*small_gpt(), recompute=["Gleu+"]).step()


def test_a_budget_in_bytes_holds_when_the_batch_grows(gpt):
    budget = stash(gpt.wrapped)
    ortlab.set_recompute(gpt.wrapped, f"{budget}B")
    larger = tuple(each.repeat(3, 1) for each in gpt.args)
    for _ in range(2):
        assert describe(gpt.step(larger).wrapped).stashed_bytes <= budget


def test_the_curve_falls_in_memory_as_it_rises_in_time(gpt):
    curve = ortlab.plans(gpt.wrapped).curve
    assert curve[0].spec == "off" and len(curve) > 5
    assert all(
        a.stash_bytes > b.stash_bytes and a.extra_seconds < b.extra_seconds for a, b in itertools.pairwise(curve)
    )
    assert ortlab.set_recompute(gpt.wrapped, curve[3].spec).summary.stash_bytes <= curve[3].stash_bytes


def test_a_toggle_between_forward_and_backward_is_safe():
    twins = Twins(*small_gpt(dropout=0.1)).step()
    for spec in "layers", "off", "50%":
        twins.step(between=functools.partial(ortlab.set_recompute, twins.wrapped, spec))


def test_going_back_to_a_spec_builds_nothing(gpt):
    for spec in "layers", "off":
        ortlab.set_recompute(gpt.wrapped, spec)
        gpt.step()
    count = len(ortlab.transitions(gpt.wrapped))
    ortlab.set_recompute(gpt.wrapped, "layers")
    assert len(ortlab.transitions(gpt.step().wrapped)) == count == 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_it_combines_with_the_users_own_checkpoints(reentrant):
    class Checkpointed(workloads.GPT):
        def forward(self, tokens, targets):
            x = self.embed(tokens)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())

    twins = Twins(Checkpointed(2, 32, dropout=0.1), small_gpt()[1]).step()
    ortlab.set_recompute(twins.wrapped, "cheap")
    twins.step().step(between=lambda: ortlab.set_recompute(twins.wrapped, "layers")).step()


def test_gradients_of_gradients_work_under_recompute():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Tanh(), nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 1))
    x = torch.randn(5, 8, requires_grad=True)

    def penalty(model):
        (slope,) = torch.autograd.grad(model(x * 2).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, plain[1].weight])

    for spec in "off", "cheap", "layers":
        wrapped = ortlab.wrap(plain, recompute=spec)
        torch.testing.assert_close(penalty(wrapped), penalty(plain), rtol=2e-4, atol=2e-5)
        assert {node.runs_in for node in describe(wrapped).nodes if node.phase == "forward"} == {"ort"}


def test_the_table_says_what_python_ops_keep_out_of_reach():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    class Squaring(nn.Linear):
        def forward(self, x):
            return Square.apply(super().forward(x)).sum()

    table = ortlab.plans(Twins(Squaring(4, 10), (torch.randn(3, 4),)).step().wrapped)
    assert table.summary.out_of_reach_bytes == 3 * 10 * 4
    assert "no plan can free" in str(table)


def test_there_are_no_plans_before_a_step_or_without_gradients():
    model, args = small_gpt(1)
    wrapped = ortlab.wrap(model)
    assert ortlab.plans(wrapped) == [] and "not been called" in str(ortlab.plans(wrapped))
    with torch.no_grad():
        wrapped(*args)
    assert ortlab.plans(wrapped) == [] and describe(wrapped).stashed_bytes == 0


def test_a_backward_pass_in_two_stages_keeps_the_numbers_and_a_retained_graph():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16), nn.Tanh())
    wrapped = ortlab.wrap(model)
    for rows in 512, 600, 700:
        x = torch.randn(rows, 16, requires_grad=True)
        expected, loss = torch.autograd.grad(model(x).mean(), [x, *model.parameters()]), wrapped(x).mean()
        for retain in True, False:
            with count_ort_runs() as runs:
                torch.testing.assert_close(
                    torch.autograd.grad(loss, [x, *model.parameters()], retain_graph=retain), expected
                )
            assert len(runs) == 2


def test_times_come_from_rates_that_are_measured_here(gpt, monkeypatch):
    assert all(0 < costs.seconds(op, 1000) < 1 for op in costs._SAMPLES)
    before = ortlab.set_recompute(gpt.wrapped, "layers").summary.extra_seconds
    measure, per_node = costs._time_in_ort, costs._seconds_a_node()
    monkeypatch.setattr(costs, "_time_in_ort", lambda *sample: 3 * measure(*sample))
    monkeypatch.setattr(costs, "_seconds_a_node", lambda: 3 * per_node)
    assert ortlab.plans(gpt.wrapped).summary.extra_seconds == pytest.approx(3 * before)
