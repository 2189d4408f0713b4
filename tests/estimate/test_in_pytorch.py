"""Plans and recompute for models that ORT cannot run."""

import copy
import itertools
import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._tools.inspection import describe
from tests.engine.stash import held_bytes

from .models import ConvNet, Transformer, Twins, allocated_peak, tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")


def transformer(**options):
    torch.manual_seed(0)
    return Twins(Transformer().double(), tokens(3, 20), **options)


def conv_net(**options):
    torch.manual_seed(0)
    return Twins(ConvNet().double(), torch.randn(4, 3, 8, 8, dtype=torch.float64), **options)


@pytest.fixture(scope="module")
def shared():
    return transformer().step()


def alive_after_forward(model, args):
    """By the profiler, since a selective checkpoint keeps tensors that no saved-tensor hook sees."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        loss = model(*args)
    events = profiler.profiler.kineto_results.events()
    loss.backward()
    # A checkpoint also keeps the state of the generator.
    sizes = (each.nbytes() for each in events if each.name() == "[memory]")
    return sum(size for size in sizes if abs(size) != torch.get_rng_state().nbytes) + args[0].nbytes


@pytest.mark.parametrize("build", [transformer, conv_net])
def test_every_kind_of_spec_keeps_gradients_masks_and_statistics_and_states_its_stash(build):
    twins = build().step()
    table, traces = ortlab.plans(twins.wrapped), len(ortlab.transitions(twins.wrapped))
    off = table.summary.stash_bytes
    assert off == pytest.approx(held_bytes(copy.deepcopy(twins.plain), twins.args), rel=0.01)
    for spec in "off", "cheap", "layers", "70%", f"{off * 0.8:.0f}B", "blocks.1", *(plan.name for plan in table):
        summary = ortlab.set_recompute(twins.wrapped, spec).summary
        step = describe(twins.step().step().wrapped)
        assert step.stashed_bytes == summary.stash_bytes, spec
        assert any(node.recomputed for node in step.nodes) == (summary.stash_bytes < off) == (spec != "off"), spec
        assert ("PyTorch ran the recompute" in str(ortlab.report(twins.wrapped))) == (spec != "off")
        assert alive_after_forward(twins.wrapped, twins.args) == pytest.approx(summary.stash_bytes, rel=0.03), spec
        twins.plain.load_state_dict(twins.wrapped.state_dict())
    assert len(ortlab.transitions(twins.wrapped)) == traces


@pytest.mark.parametrize("spec", ["cheap", "layers", "50%", "150kB", "blocks.*.mlp", "Gelu+"])
def test_a_spec_given_to_wrap_applies_from_the_first_call(spec):
    twins = transformer(recompute=spec).step()
    summary = ortlab.plans(twins.wrapped).summary
    assert describe(twins.wrapped).stashed_bytes <= summary.stash_bytes < summary.stash_bytes_off
    assert describe(twins.step().wrapped).stashed_bytes == summary.stash_bytes


def test_the_table_leads_with_modules_and_pytorchs_names():
    table = ortlab.plans(conv_net().step().wrapped)
    plan = next(plan for plan in table if plan.name == "blocks.*.first")
    assert (plan.title, plan.count) == ("blocks.*.first: GroupNorm, SiLU", 2)
    assert plan.saved_bytes == pytest.approx(2 * 2 * 4 * 4 * 8 * 8 * 8, rel=0.01)
    assert re.search(r"modules +rebuilds +count", str(table)) and "PyTorch's own checkpointing" in str(table)


def test_cheap_repeats_no_product(shared):
    ortlab.set_recompute(shared.wrapped, "cheap")
    repeated = {node.op for node in describe(shared.step().wrapped).nodes if node.recomputed}
    assert "gelu" in repeated and not repeated & {"linear", "matmul"}

    def products(model):
        with torch.profiler.profile(with_flops=True) as profiler:
            model(*shared.args).backward()
        # A selective checkpoint answers the call of a kept product, which then starts no kernel.
        callers = [each.cpu_parent for each in profiler.events() if each.name == "aten::resolve_conj"]
        return sum(caller is not None and caller.name.endswith("mm") for caller in callers)

    assert products(shared.wrapped) == products(shared.plain) > 0


def test_budgets_fall_with_time_and_one_that_cannot_be_met_changes_nothing(shared):
    table = ortlab.set_recompute(shared.wrapped, "layers")
    curve = table.curve
    assert curve[0].spec == "off" and len(curve) > 3
    assert all(
        a.stash_bytes > b.stash_bytes and a.extra_seconds < b.extra_seconds for a, b in itertools.pairwise(curve)
    )
    for spec, cause in ("1kB", "the smallest stash is"), ("Gleu+", r"no plan 'Gleu\+'; the nearest are GELU\+"):
        with pytest.raises(ValueError, match=cause):
            ortlab.set_recompute(shared.wrapped, spec)
    assert ortlab.plans(shared.wrapped).summary == table.summary


def test_a_budget_holds_for_the_calls_of_a_step_together_and_for_larger_ones():
    twins = transformer().step()
    budget = ortlab.plans(twins.wrapped).summary.stash_bytes
    ortlab.set_recompute(twins.wrapped, f"{budget}B")
    for run in lambda model: model(tokens(6, 20)), lambda model: model(tokens(3, 20)) + model(tokens(3, 20)):
        step = describe(twins.step(run).step(run).wrapped)
        assert 0.7 * budget < step.stashed_bytes <= budget


@pytest.mark.parametrize("build", [transformer, conv_net])
@pytest.mark.parametrize("spec", ["layers", "cheap", "60%"])
def test_the_copied_code_needs_no_ortlab_and_does_the_same(build, spec):
    twins = build().step()
    table = ortlab.set_recompute(twins.wrapped, spec)
    assert "ortlab" not in table.code
    twins.wrapped = copy.deepcopy(twins.plain)
    exec(table.code, {"model": twins.wrapped})
    twins.step()
    assert alive_after_forward(twins.wrapped, twins.args) == pytest.approx(table.summary.stash_bytes, rel=0.03)


def test_a_choice_in_ort_has_code_too(tmp_path):
    twins = Twins(Transformer(2), tokens(3, 20)).step()
    table = ortlab.set_recompute(twins.wrapped, "Gelu+")
    assert next(plan.title for plan in table if plan.enabled) == "blocks.*.mlp.1: GELU"
    twins.wrapped = copy.deepcopy(twins.plain)
    exec(table.save(tmp_path / "choice.py").read_text(), {"model": twins.wrapped})
    freed = alive_after_forward(twins.plain, twins.args) - alive_after_forward(twins.step().wrapped, twins.args)
    assert freed == 2 * 3 * 20 * (64 - 16) * 4  # a selective checkpoint keeps the result of the last product too


def test_on_the_meta_device_the_stash_is_that_of_the_real_model(shared):
    with torch.device("meta"):
        wrapped = ortlab.wrap(Transformer().double())
    for spec in "off", "layers", "50%":
        wrapped(tokens(3, 20, "meta")).backward()
        expected = ortlab.set_recompute(shared.wrapped, spec).summary.stash_bytes
        assert ortlab.set_recompute(wrapped, spec).summary.stash_bytes == expected
        wrapped(tokens(3, 20, "meta")).backward()
        assert describe(wrapped).stashed_bytes == expected


class Awkward(nn.Module):
    """Each of these would give a wrong gradient, or an error, under a plain checkpoint."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer, self.generator = kind, nn.Linear(8, 8), torch.Generator()
        if kind == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.layer)

    def forward(self, x):
        if self.kind == "overwrites its input":
            x = x.mul_(2)
        if self.kind == "own generator":
            x = x * torch.rand(x.shape, generator=self.generator, dtype=x.dtype)
        if self.kind == "no_grad":
            with torch.no_grad():
                scale = x.abs().mean()
            x = x / scale
        if self.kind == "graph break" and x.sin().sum() > -1e9:
            x = x.sin()
        result = self.layer(x * 3).sin()
        if self.kind == "adds to its input":
            x += result
            return x
        return result + 1


@pytest.mark.parametrize(
    "kind", ["overwrites its input", "adds to its input", "own generator", "no_grad", "graph break", "spectral norm"]
)
def test_awkward_blocks_keep_their_numbers(kind):
    model = nn.Sequential(nn.Linear(8, 8), Awkward(kind), Awkward(kind)).double()
    x = torch.randn(5, 8, dtype=torch.float64)
    twins = Twins(model, recompute="layers").step(lambda model: model(x).sum()).step(lambda model: model(x).sum())
    assert any(node.recomputed for node in describe(twins.wrapped).nodes)


def test_a_language_model_with_a_cache_and_float32_norms():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).double()
    twins, batch = Twins(model), {"input_ids": tokens(2, 12), "labels": tokens(2, 12)}
    twins.step(lambda model: model(**batch).loss)
    for spec in "layers", "cheap":
        summary = ortlab.set_recompute(twins.wrapped, spec).summary
        assert describe(twins.step(lambda model: model(**batch).loss).wrapped).stashed_bytes == summary.stash_bytes
        assert summary.stash_bytes < 0.8 * summary.stash_bytes_off


def test_a_meta_model_that_makes_a_tensor_is_one_graph():
    class Caching(nn.Linear):
        def forward(self, x):
            return torch.cat([torch.tensor([], device=x.device), super().forward(x).sin()])

    wrapped = ortlab.wrap(Caching(4, 4, device="meta"))
    wrapped(torch.ones(3, 4, device="meta"))
    assert not any("plain Python" in entry.reason for entry in ortlab.report(wrapped).left_out)


def test_it_combines_with_a_checkpoint_around_the_wrapper_and_with_a_retained_graph():
    twins = transformer(recompute="50%")
    for _ in range(2):
        twins.step(lambda model: checkpoint(model, *twins.args, use_reentrant=False))

    def twice(model):
        loss = model(*twins.args)
        loss.backward(retain_graph=True)
        return loss

    ortlab.set_recompute(twins.wrapped, "layers")
    twins.step(twice)


def test_a_model_that_leaves_ort_after_it_was_wrapped():
    twins = Twins(Transformer(2), tokens(3, 20), recompute="layers").step()
    twins.plain.double(), twins.wrapped.double()
    assert "PyTorch ran the recompute" in str(ortlab.report(twins.step().wrapped))


def test_a_peak_is_met_by_the_whole_step_with_its_optimizer():
    wrapped, batch = ortlab.wrap(Transformer(4, 32).double()), tokens(8, 64)
    optimizer = torch.optim.AdamW(wrapped.parameters())
    off = allocated_peak(wrapped, batch, optimizer=optimizer)
    for share in 1.1, 0.8, 0.55:
        ortlab.set_recompute(wrapped, f"peak:{share * off:.0f}B")
        assert min(share, 1) - 0.15 < allocated_peak(wrapped, batch, optimizer=optimizer) / off <= share
    assert allocated_peak(wrapped, tokens(10, 64), optimizer=optimizer) <= 0.55 * off
    with pytest.raises(ValueError, match="the lowest peak is"):
        ortlab.set_recompute(wrapped, "peak:1MB")


class WithMethods(Transformer):
    def training_step(self, batch):
        return 2 * self(batch)

    def encode(self, batch):
        return self.blocks[0](self.embed(batch)).sum()


def test_a_peak_holds_in_a_method_that_calls_the_model_and_any_other_method_is_warned():
    model, batch = WithMethods(4, 32).double(), tokens(8, 64)
    limit = 0.7 * allocated_peak(model, batch)
    wrapped = ortlab.wrap(model, recompute=f"peak:{limit:.0f}B")
    wrapped.training_step(batch).backward()
    assert 0.8 * limit < allocated_peak(wrapped, batch, run=wrapped.training_step) <= limit
    assert "peak is predicted at" in str(ortlab.report(wrapped))
    with pytest.warns(ortlab.OrtlabWarning, match='calls the model.s layers.*"layers" stands in'):
        wrapped.encode(batch).backward()
    assert any(node.recomputed for node in describe(wrapped).nodes) and "stands in" in str(ortlab.report(wrapped))


def test_compare_measures_its_settings():
    model, x = Transformer(2).double(), tokens(8, 64)
    result = ortlab.compare(model, (x,), settings=[{"recompute": "layers"}], rounds=2, repeats=1, progress=False)
    plain, rebuilding = (entry.memory.kept for entry in result._findings.entries)
    assert rebuilding < 0.4 * plain
