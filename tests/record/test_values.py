"""The values of each node, the first NaN, and the check of a PythonOp's backward."""

import math
import random

import pytest
import torch
from torch import nn

import ortlab
from ortlab._tools.inspection import describe
from tests.parity.harness import Sandwich, rows

from .models import Square, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
both_ways = pytest.mark.parametrize("wrap", [ortlab.wrap, lambda model: model], ids=["wrapped", "plain"])


def recorded(model, x, loss=torch.sum):
    with ortlab.record(values=True) as step:
        loss(model(x)).backward()
    return step


def rms(tensor):
    return float(tensor.double().square().mean().sqrt())


@both_ways
def test_gradients_vanish_in_twenty_sigmoid_layers(wrap):
    plain, x = mlp(*[16] * 22, activation=nn.Sigmoid), torch.randn(32, 16)
    outputs = [x]
    for layer in plain:
        outputs.append(layer(outputs[-1]))
    gradients = torch.autograd.grad(outputs[-1].sum(), outputs[1:])
    model = wrap(plain)
    step = recorded(model, x)
    nodes = describe(step).nodes
    assert step.first_nonfinite is None and any(node.runs_in == "ort" for node in nodes) == (model is not plain)
    for at in range(1, 40, 2):
        last = {node.phase: node.values for node in nodes if node.module.endswith(f".{at}")}
        forward, backward = last["forward"], last["backward"]
        output = outputs[at + 1].detach()
        assert (forward.low, forward.high, forward.rms) == pytest.approx(
            (*map(float, output.aminmax()), rms(output)), 1e-4
        )
        assert backward.rms == pytest.approx(rms(gradients[at - 1]), rel=1e-3, abs=0)
    assert rms(gradients[0]) < 1e-12


MAKERS = {
    "log": (lambda self, h: (h - 9).log(), "log", "forward"),
    "overflow": (lambda self, h: (h + 200).exp().softmax(1), "exp", "forward"),
    "in PyTorch": (lambda self, h: (h + 9).acos(), "acos", "forward"),
    "loose": (lambda self, h: h / h[h > 99].sum(), "div", "forward"),
    "all masked": (lambda self, h: h.masked_fill(h < 99, -math.inf).softmax(1), "softmax", "forward"),
    "root": (lambda self, h: (h * 0).sqrt(), "sqrt", "backward"),
    "mask": (lambda self, h: (h + h.new_full((4, 6), -math.inf).triu(1)).softmax(1), None, None),
    "log of a mask": (lambda self, h: (h + torch.ones_like(h).tril().log()).softmax(1), None, None),
    "mask in a buffer": (lambda self, h: (h + self.mask).log_softmax(1).exp(), None, None),
}


@both_ways
@pytest.mark.parametrize("name", MAKERS)
def test_the_first_nonfinite_value(name, wrap):
    filling, operator, phase = MAKERS[name]
    inner = Sandwich(filling, mask=torch.full((4, 6), -math.inf).triu(1))
    model = wrap(nn.Sequential(nn.Tanh(), inner))
    found = recorded(model, rows()).first_nonfinite
    if operator is None:
        assert found is None
    else:
        assert (found.op.strip("_"), found.phase, found.module.partition(".")[2]) == (operator, phase, "1")
        assert found.source == f"tests/record/test_values.py:{filling.__code__.co_firstlineno}"
        assert found.values.nonfinite and operator in repr(found) and phase in repr(found)


@both_ways
def test_a_nan_that_was_given_is_told_from_one_that_was_made(wrap):
    model, x = wrap(Sandwich()), rows()
    x[1, 2] = math.nan
    assert "given an input that already held NaN" in repr(recorded(model, x).first_nonfinite)
    model.top.weight.data[0, 0] = math.inf
    found = recorded(model, rows()).first_nonfinite
    assert found.module.endswith("top") and "given a weight" in repr(found)


def test_a_nan_in_the_loss_or_the_update():
    model = ortlab.wrap(Sandwich())
    found = recorded(model, rows(), lambda out: (out - 9).sqrt().sum()).first_nonfinite
    assert (found.op, found.module) == ("sqrt", "")
    model.zero_grad()
    with ortlab.record(values=True) as step:
        (model(rows()) * 0).sum().backward()
        torch.optim.Adam(model.parameters(), eps=0).step()
    assert step.first_nonfinite.op == "Adam" and "weights" in repr(step.first_nonfinite)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("live", [0, 40])
def test_values_change_no_number_where_rows_are_skipped_and_recomputed(dtype, live):
    model, x = (
        ortlab.wrap(mlp(64, 256, 256, 64, activation=nn.GELU).to(dtype), recompute="layers"),
        torch.randn(256, 64),
    )
    weights = (torch.arange(256) < live)[:, None]
    gradients = []
    for record in torch.enable_grad, torch.enable_grad, lambda: ortlab.record(values=True):
        model.zero_grad()
        with record() as step:
            (model(x.to(dtype)) * weights).sum().backward()
        gradients.append([each.grad for each in model.parameters()])
    torch.testing.assert_close(gradients[2], gradients[1], rtol=0, atol=0)
    assert step.first_nonfinite is None and any(node.skipped_flops for node in describe(step).nodes)


@both_ways
@pytest.mark.parametrize("slope", [2, 3])
def test_the_backward_of_a_python_op_is_checked(slope, wrap):
    model = wrap(Sandwich(lambda self, h: Square.apply(h, self.scale, slope), scale=nn.Parameter(torch.rand(6) + 1)))
    step = recorded(model, rows())
    assert [(node.op, node.phase) for node in describe(step).nodes if node.runs_in == "pythonop"] == [
        ("Square", "forward"),
        ("Square", "backward"),
    ]
    before = torch.get_rng_state(), model.scale.grad.clone()
    checks = step.check_python_ops()
    assert [(check.function, check.argument) for check in checks] == [("Square", "x"), ("Square", "scale")]
    assert [check.ratio for check in checks] == pytest.approx([slope / 2, 1], 1e-3)
    assert ("Square, for x: backward gives 1.5 times the true gradient" in repr(checks)) == (slope == 3)
    torch.testing.assert_close((torch.get_rng_state(), model.scale.grad), before)


class Rerun(torch.autograd.Function):
    """A checkpoint written by hand, with a factor from Python's generator."""

    @staticmethod
    def forward(ctx, x, module):
        ctx.x, ctx.module, ctx.factor = x, module, random.uniform(1, 2)
        return module(x) * ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(x).backward(gradient * ctx.factor)
        return x.grad, None


def test_the_check_leaves_alone_the_modules_and_generators_that_a_function_uses():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    step = recorded(lambda x: Rerun.apply(x, module).sin(), torch.randn(5, 4, requires_grad=True))

    def state():
        return [each.clone() for each in (*module.buffers(), *(weight.grad for weight in module.parameters()))]

    before, generator = state(), random.getstate()
    assert [check.problem for check in step.check_python_ops()] == [""]
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == generator


def test_a_backward_pass_after_the_block_can_still_make_the_first_infinity():
    with ortlab.record(values=True) as step:
        loss = torch.zeros(3, requires_grad=True).sqrt().sum()
    assert step.first_nonfinite is None
    loss.backward()
    assert (step.first_nonfinite.op, step.first_nonfinite.phase) == ("sqrt", "backward")


def test_an_update_is_the_whole_of_the_outermost_step_and_ends_if_that_raises():
    class Diverging(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].detach().div_(0)

    model = nn.Linear(4, 4)
    torch.optim.SGD(model.parameters())  # from now on the step of the base class has hooks too
    with ortlab.record(values=True) as step:
        with pytest.raises(TypeError, match="closure"):
            torch.optim.LBFGS(model.parameters()).step()
        model(torch.randn(2, 4)).sum().backward()
        Diverging(model.parameters()).step()
    assert "addmm" in {node.op for node in describe(step).nodes}
    assert step.first_nonfinite.op == "Diverging"


@both_ways
@pytest.mark.parametrize("activation", [nn.GELU, nn.Sigmoid, nn.SiLU, nn.Softplus, nn.ELU])
def test_no_inner_value_of_a_formula_is_shown(wrap, activation):
    model = wrap(mlp(8, 8, 8, activation=activation))
    with ortlab.record(values=True) as step:
        model(torch.randn(16, 8) * 300).mean().backward()
    described = describe(step)
    values = [node.values for node in described.nodes if node.values]
    assert len(values) >= 8 and described.finding == "Every value of the step is finite."
    assert not any(each.nonfinite for each in values) and max(each.high for each in values) < 2000


BLAMED = {
    "under a where": (lambda self, h: (h.log().where(h > 0, 0).detach() + h - 99).sqrt(), "sqrt", "forward", ["log"]),
    "only harmless": (lambda self, h: h.log().where(h > 0, 0), None, None, ["log"]),
    "only compared": (lambda self, h: h.where(h.log() > -1, 0), None, None, ["log"]),
    "saved for backward": (lambda self, h: (h * h.log()).where(h > 0, 0), "log", "forward", []),
    "its own result": (lambda self, h: h.sqrt().where(h > 0, 0), "sqrt", "forward", []),
    "stopped by a relu": (lambda self, h: h.relu().sqrt(), None, None, ["sqrt"]),
    "beside a mask": (
        lambda self, h: (torch.ones_like(h).tril().log() + h.sqrt()).softmax(1),
        "sqrt",
        "forward",
        ["log"],
    ),
}


@both_ways
@pytest.mark.parametrize("name", BLAMED)
def test_only_what_reaches_the_loss_or_a_gradient_is_blamed(name, wrap):
    filling, operator, phase, harmless = BLAMED[name]
    model = wrap(Sandwich(filling))
    step = recorded(model, rows())
    found = step.first_nonfinite
    assert (found is None) == all(each.grad.isfinite().all() for each in model.parameters())
    assert ((found.op, found.phase) if found else (None, None)) == (operator, phase)
    assert [node.op for node in step.harmless_nonfinite] == harmless
    assert ("Harmless" in describe(step).finding) == bool(harmless)


@both_ways
@pytest.mark.parametrize(
    "first", [lambda x: x, lambda x: nn.functional.pad(x, (0, 0, 1, 1)), lambda x: x.where(x < 3, 3)]
)
def test_minus_infinity_in_an_input_is_blamed_on_the_input(wrap, first):
    class Model(Sandwich):
        def forward(self, x):
            return super().forward(first(x))

    x = rows()
    x[1] = -math.inf
    assert recorded(wrap(Model()), x).first_nonfinite.given_nonfinite == "an input"


@both_ways
def test_the_sentence_has_the_step_and_the_users_line(wrap):
    model = wrap(nn.Sequential(nn.Linear(4, 4)))
    nn.init.ones_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with ortlab.record(values=True) as step:
        for at in range(5):
            model(torch.full((2, 4), 3e38 if at == 3 else 1.0)).sum().backward()
            optimizer.step()
    found = step.first_nonfinite
    assert found.step == 3 and "in step 3 " in repr(found) and found.source.startswith("tests/record/test_values.py")


class Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype, slope):
        ctx.x, ctx.slope = x.to(dtype), slope
        return ctx.x.sin().to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (ctx.slope * ctx.x.cos() * grad.to(ctx.x.dtype)).to(grad.dtype), None, None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_call_is_checked_in_its_own_precision(dtype):
    with ortlab.record(values=True) as step:
        for at in range(12):
            Narrow.apply(torch.randn(3 + at, 5, requires_grad=True), dtype, 1.2 if at == 8 else 1)
    assert [at for at, check in enumerate(step.check_python_ops()) if check.problem] == [8]


def test_the_check_says_how_many_calls_it_left_out(monkeypatch):
    monkeypatch.setattr("ortlab._engine.call_log._MOST_SAMPLES", 2)
    with ortlab.record(values=True) as step:
        for _ in range(5):
            Narrow.apply(torch.randn(3, requires_grad=True), torch.float32, 1)
    checks = step.check_python_ops()
    assert len(checks) == 2 and checks.unchecked == 3 and "3 were not checked" in repr(checks)
