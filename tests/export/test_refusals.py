"""What cannot be exported is refused, nothing is fixed in silence, and nothing of the user's changes."""

import copy
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._engine.lower.table import RULES
from ortlab._tools.export import files
from ortlab._tools.export.check import Check
from ortlab._tools.export.example import Example
from ortlab._tools.export.randomness import Draw

from .files import File
from .test_models import Lambda


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, dy: dy * 2)


def line_of(function):
    return f"test_refusals.py:{inspect.getsourcelines(function)[1]}"


@pytest.mark.parametrize(
    ("function", "what", "way_out"),
    [
        (lambda y: Doubling.apply(y), "a custom autograd Function", "Write it with PyTorch's operators"),
        (lambda y: y if y.sum() > 0 else -y, "a branch on a tensor's value", "torch.where"),
        (lambda y: y * y.max().item(), "a tensor's value that is read into Python", "Keep the value in a tensor"),
        (lambda y: y[y > 0], "a shape that depends on a tensor's values", "mask"),
        (lambda y: checkpoint(torch.sin, y, use_reentrant=False), "a checkpoint", 'recompute="layers"'),
        (lambda y: y.cumprod(1), "cumprod", "pass it as an argument"),
    ],
)
def test_a_refusal_names_the_module_the_line_and_a_way_out(function, what, way_out, path):
    model = nn.Sequential(nn.Tanh(), Lambda(function))
    path.write_text("an earlier export")
    with pytest.raises(ortlab.OrtlabError, match=rf"cannot export {what} in 1 \(.*{line_of(function)}\).*{way_out}"):
        ortlab.export(model, path, torch.randn(3, 4), loss=torch.sum, force=True)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "an earlier export"


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(self.calls, 100)


def test_python_state_that_changes_with_each_call_is_refused(path):
    model = Counting(4, 4)
    with pytest.raises(ortlab.OrtlabError, match=r"calls changed from 1 to 2.*register_buffer"):
        ortlab.export(model, path, torch.randn(3, 4))
    assert model.calls == 0


class Remembering(nn.Linear):
    last = torch.zeros(4)

    def forward(self, x):
        y = super().forward(x) + self.last
        self.last = y.detach().mean(0)
        return y


def test_a_tensor_that_is_carried_from_call_to_call_must_be_a_buffer(path):
    with pytest.raises(
        ortlab.OrtlabError, match=r"test_refusals.py:\d+\) that differs from call to call.*register_buffer"
    ):
        ortlab.export(Remembering(4, 4), path, torch.randn(3, 4))


def test_labels_that_cannot_become_an_input_are_refused(path):
    batch = {"labels": torch.randint(4, (3,))}
    with pytest.raises(ortlab.OrtlabError, match=r"tensor of shape \[3\] from outside its arguments"):
        ortlab.export(nn.Linear(4, 4), path, torch.randn(3, 4), loss=lambda y: F.cross_entropy(y, batch["labels"]))


@pytest.mark.parametrize(
    ("function", "said", "good", "bad"),
    [
        (lambda y: y * 2 if y.shape[1] > 6 else y, "length <= 6", (9, 6), (3, 7)),
        (lambda y: y * 2 if len(y) == 1 else y, "batch != 1", (2, 9), (1, 5)),
        (lambda y: y * 2 if len(y) == 1 and y.shape[1] > 50 else y, "batch != 1", (2, 60), (1, 60)),
        (lambda y: sum(y[:, at] for at in range(y.shape[1])), "axis 1 of x is fixed at 5", (1, 5), (3, 6)),
    ],
)
def test_a_branch_on_sizes_is_announced_and_the_file_refuses_its_other_side(function, said, good, bad, path):
    model = Lambda(function)
    with pytest.warns(ortlab.OrtlabWarning, match=rf"{said}.*{line_of(function)}"):
        file = File(ortlab.export(model, path, torch.randn(3, 5, 4)))
    x = torch.randn(*good, 4)
    torch.testing.assert_close(file(x=x)["output"], model(x))
    with pytest.raises(Exception, match=rf"this file needs {said}|Got: 6 Expected: 5"):
        file(x=torch.randn(*bad, 4))


def test_a_batch_of_one_that_takes_a_way_of_its_own_stays_one(path):
    model, x = Lambda(lambda y: y * 2 if len(y) == 1 else y), torch.randn(1, 4)
    with pytest.warns(ortlab.OrtlabWarning, match="axis 0 of x is fixed at 1"):
        file = File(ortlab.export(model, path, x))
    torch.testing.assert_close(file(x=x)["output"], model(x))


def test_the_file_refuses_what_pytorch_refuses(path):
    model = nn.Embedding(10, 3)
    file = File(ortlab.export(model, path, (torch.tensor([1, 2]), torch.tensor([0, 2])), loss=F.cross_entropy))
    file(input=[1, 9], target=[-100, 2])
    for tokens, labels, said in (
        ([1, -1], [0, 2], "out of the range 0 to 9"),
        ([1, 2], [0, 10**9], "out of the range 0 to 2"),
        ([1, 2], [0], "axis 0 of target does not fit"),
        (torch.zeros(0).long(), torch.zeros(0).long(), "needs batch >= 1"),
    ):
        with pytest.raises(Exception, match=said):
            file(input=tokens, target=labels)


def test_a_graph_that_disagrees_with_pytorch_at_the_second_size_is_not_written(path, monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.div.Tensor, lambda g, x, divisor: x / 3)
    model = Lambda(lambda y: y / len(y))
    with pytest.raises(ortlab.OrtlabError, match="disagrees with PyTorch at batch 2: output is off"):
        ortlab.export(model, path, torch.randn(3, 4))
    assert not list(path.parent.iterdir())


def test_a_wrong_gradient_behind_a_weight_of_zeros_is_found(path, monkeypatch):
    def wrong(g, x):
        return x.apply("Tanh").with_gradient((x, lambda dy: dy * 0.5))

    monkeypatch.setitem(RULES, torch.ops.aten.tanh.default, wrong)
    model = nn.Sequential(Lambda(torch.tanh), nn.Linear(4, 4))
    nn.init.zeros_(model[1].weight)
    with pytest.raises(ortlab.OrtlabError, match=r"disagrees with PyTorch .*0\.layer\.weight"):
        ortlab.export(model, path, torch.randn(3, 4), loss=torch.sum, optimizer=torch.optim.SGD(model.parameters(), 0))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_the_optimizer_and_the_generators_stay_as_they_were(fails, path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).square().sum().backward()
    optimizer.step()
    pending = model(x).sum()

    def everything():
        gradients = [each.grad for each in model.parameters()]
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], gradients, x, torch.get_rng_state()])

    before = everything()
    if fails:
        monkeypatch.setattr(files, "write_state", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            ortlab.export(model, path, x, loss=torch.sum, optimizer=optimizer)
    else:
        ortlab.export(model, path, x, loss=torch.sum, optimizer=optimizer)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert sorted(each.name for each in path.parent.iterdir()) == ["model.onnx", "model.safetensors"] * (not fails)
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()
    pending.backward()


@pytest.mark.parametrize(
    ("change", "error", "said"),
    [
        ({"path": "model.pt"}, ortlab.OrtlabError, "must end in .onnx"),
        ({"path": "missing/model.onnx"}, ortlab.OrtlabError, "there is no folder"),
        ({"args": ()}, ortlab.OrtlabError, "no tensor in it"),
        ({"args": torch.zeros(3, 4).double()}, ortlab.OrtlabError, "input is float64"),
        ({"args": torch.zeros(3, 5)}, RuntimeError, "shapes cannot be multiplied"),
        (
            {"model": nn.Linear(4, 4).double()},
            ortlab.OrtlabError,
            r"float64: convert it and its inputs with .float\(\)",
        ),
        ({"loss": F.cross_entropy}, TypeError, "the loss needs 'target'"),
        ({"loss": torch.square}, ortlab.OrtlabError, r"one element, and this one has shape \[3, 4\]"),
        ({"loss": lambda y: y.sum() * torch.nan}, ortlab.OrtlabError, "the loss is nan"),
        ({"optimizer": torch.optim.RMSprop([torch.zeros(1)])}, ortlab.OrtlabError, "cannot export RMSprop"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)]), "loss": torch.sum}, ortlab.OrtlabError, "nothing to train"),
    ],
)
def test_bad_arguments_are_named(change, error, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=said):
        ortlab.export(**{"model": nn.Linear(4, 4), "path": "model.onnx", "args": torch.randn(3, 4)} | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("owner", "name"), [(Draw, "in_pytorch"), (Example, "arguments"), (Check, "_reset_model")])
def test_a_fault_of_ours_at_another_size_is_not_taken_for_the_models(owner, name, path, monkeypatch):
    plain, calls = getattr(owner, name), itertools.count()
    monkeypatch.setattr(owner, name, lambda *args: 1 / 0 if next(calls) == 1 else plain(*args))
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(1, 4)
    monkeypatch.delenv("ORTLAB_DEBUG", raising=False)
    with pytest.raises(ortlab.OrtlabError, match=r"ZeroDivisionError.*a fault in ortlab, not in your model"):
        ortlab.export(model, path, x, loss=torch.sum)
    monkeypatch.setenv("ORTLAB_DEBUG", "1")
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        ortlab.export(model, path, x, loss=torch.sum)


def test_an_argument_that_the_model_changes_stays_as_it_was(path):
    class Logging(nn.Linear):
        def forward(self, x, log):
            log.append("called")
            return super().forward(x) * len(log)

    log = []
    with pytest.raises(ortlab.OrtlabError, match="changes the Python values that it reads"):
        ortlab.export(Logging(4, 4), path, (torch.randn(3, 4), log))
    assert log == []
