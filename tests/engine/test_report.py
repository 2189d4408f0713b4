import warnings

import pytest
import torch
from torch import nn

import ortlab
from benchmarks import workloads
from ortlab._engine.run import tuning
from ortlab._tools.inspection import describe
from tests.engine.stash import Twins, small_gpt
from tests.support import count_ort_runs

HOSTILE = "<img src=x onerror=alert(1)>"


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


def with_spectrum():
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 64))
    model.add_module(HOSTILE, Spectrum())
    return model


def test_the_report_names_what_was_left_out():
    wrapped = ortlab.wrap(with_spectrum())
    wrapped(torch.randn(8, 64))
    report = ortlab.report(wrapped)
    (entry,) = report.left_out
    assert (entry.op, entry.module, entry.count) == ("fft_fft", HOSTILE, 1)
    assert "test_report.py:" in entry.source and entry.reason in str(report)
    assert report.operators_share == 4 / 5 and 0.95 < report.flops_share < 1


def test_module_names_stay_text_in_html():
    model = nn.Sequential(nn.Linear(64, 64), Spectrum())
    model.add_module(
        HOSTILE, nn.Sequential(nn.Linear(64, 64), Spectrum(), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 4))
    )
    wrapped = ortlab.wrap(model)
    wrapped(torch.randn(8, 64))
    for shown in ortlab.report(wrapped), ortlab.set_recompute(wrapped, f"{HOSTILE}*"):
        assert "<img" not in shown._repr_html_() and "&lt;img" in shown._repr_html_()


def test_the_report_says_when_the_wrapper_was_never_called():
    model = nn.Linear(4, 4)
    wrapped = ortlab.wrap(model)
    model(torch.randn(4))
    assert "never called" in str(ortlab.report(wrapped))


def test_strict_raises_before_anything_runs():
    with count_ort_runs() as runs, pytest.raises(ortlab.StrictError, match=r"fft_fft .*test_report\.py"):
        ortlab.wrap(with_spectrum(), strict=True)(torch.randn(8, 64))
    assert not runs


def test_one_warning_when_most_work_stays_in_pytorch():
    wrapped = ortlab.wrap(nn.Linear(8, 8).double())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in 2, 3, 4:
            wrapped(torch.randn(rows, 8, dtype=torch.float64))
    assert ["100% of this model's work stayed in PyTorch" in str(each.message) for each in caught] == [True]
    assert "float64" in str(ortlab.report(wrapped))


@pytest.mark.parametrize("options", [{"fast": "yes"}, {"strict": 1}, {"gradients": "jax"}])
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ortlab.wrap(nn.Linear(2, 2), **options)


def test_equal_blocks_are_built_once():
    wrapped = Twins(*small_gpt(depth=6)).step().wrapped
    step = describe(wrapped)
    models = {region.onnx("backward") for region in step.regions.values() if region.module.startswith("blocks")}
    assert sum(region.module.startswith("blocks") for region in step.regions.values()) == 6 and len(models) == 1


def test_timing_a_step_leaves_the_generator_alone():
    wrapped = Twins(*small_gpt(dropout=0.1)).step().wrapped
    state = torch.get_rng_state()
    assert all(node.seconds is not None for node in describe(wrapped, timed=True).nodes)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("winner", ["ort", "pytorch"])
def test_fast_follows_its_measurement_and_reports_it(monkeypatch, winner):
    monkeypatch.setattr(tuning, "_seconds", lambda run: 1.0 if run.__name__ == f"in_{winner}" else 2.0)
    wrapped = Twins(*small_gpt(), fast=True).step().wrapped
    report = ortlab.report(wrapped)
    assert report.flops_share == (winner == "ort")
    assert f"{'1.00 s' if winner == 'pytorch' else '2.00 s'} in PyTorch against" in str(report)


def test_fast_masks_are_seeded_and_keep_the_rate(monkeypatch):
    monkeypatch.setattr(tuning, "_seconds", lambda run: 1.0)
    wrapped, x = ortlab.wrap(nn.Dropout(0.3), fast=True), torch.ones(500, 400, requires_grad=True)

    def draw(seed):
        torch.manual_seed(seed)
        return wrapped(x), wrapped(x)

    with count_ort_runs() as runs:
        first, second = draw(0)
    assert runs and torch.equal(first, draw(0)[0])
    assert first.eq(0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert (first.eq(0) & second.eq(0)).float().mean() == pytest.approx(0.09, abs=0.005)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


@pytest.mark.parametrize("name", workloads.NAMES)
@pytest.mark.filterwarnings("ignore::ortlab.OrtlabWarning")
def test_each_workload_matches_pytorch_with_its_flops_in_ort(name):
    model, args = workloads.build(name)
    twins = Twins(
        model, tuple(each[:2, :32] if each.dim() == 2 and not each.is_floating_point() else each[:2] for each in args)
    )
    twins.step()
    assert name == "lstm" or ortlab.report(twins.wrapped).flops_share > 0.99
    for spec in "cheap", "layers", ortlab.plans(twins.wrapped)[:3]:
        ortlab.set_recompute(twins.wrapped, spec)
        twins.step()


@pytest.mark.filterwarnings("ignore::ortlab.OrtlabWarning")
def test_one_cause_is_given_once_with_its_cure():
    model, args = small_gpt(dropout=0.1)
    model = ortlab.wrap(model.double())
    model(*args)
    report = ortlab.report(model)
    for shown in str(report), report._repr_html_():
        assert shown.count("kernels for float64") == shown.count(".float()") == 1
        assert "Left in PyTorch" not in shown
    assert len(report.left_out) > 30


def test_the_report_gives_the_work_inside_python_ops():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x @ x

    class Half(nn.Linear):
        def forward(self, x):
            return Product.apply(super().forward(x))

    model = ortlab.wrap(Half(64, 64))
    model(torch.randn(64, 64))
    assert "50% of FLOPs are inside PythonOps (Product)" in str(ortlab.report(model))


def test_an_operator_of_unknown_cost_is_not_counted_as_free():
    @torch.library.custom_op("ortlab_tests::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x @ x @ x

    cube.register_fake(torch.empty_like)

    class Cubed(nn.Linear):
        def forward(self, x):
            return cube(super().forward(x))

    model = ortlab.wrap(Cubed(64, 64))
    with torch.no_grad():
        model(torch.randn(64, 64))
    assert "at most 99" in str(ortlab.report(model)) and "The cost of cube is unknown" in str(ortlab.report(model))
