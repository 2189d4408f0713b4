"""The parts of a training step: optimizers, what is fed, tied weights, random draws and recompute."""

from collections import UserDict

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW

import ortlab
from ortlab._base.ort_internals import ort

from .files import File, assert_state_close


def small():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(size=5):
    return {"input": torch.randn(size, 6), "target": torch.randint(3, (size,))}


def step(model, optimizer, given, max_norm=None):
    optimizer.zero_grad()
    F.cross_entropy(model(given["input"]), given["target"]).backward()
    if max_norm:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SGD, {}),
        (SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        (SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        (Adam, {"weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
        (AdamW, {"weight_decay": 0.3, "maximize": True}),
    ],
)
def test_an_optimizer_goes_on_from_its_present_state_with_fed_rates_and_clipping(kind, options, path):
    model = small()
    optimizer = kind(
        [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.03}], 0.01, **options
    )
    model[2].bias.requires_grad_(False)  # so it has no state yet, and a step count of its own
    for _ in range(3):
        step(model, optimizer, batch())
    model[2].bias.requires_grad_(True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    file = File(ortlab.export(model, path, kwargs=batch(), loss=F.cross_entropy, optimizer=optimizer))
    for max_norm in None, 0.05, 100.0, 0.2, None:
        given = batch()
        file.state["max_grad_norm"][:] = max_norm or np.inf
        file(**given)
        file.state["lr"] *= 0.8
        step(model, optimizer, given, max_norm)
        schedule.step()
    assert_state_close(file.state, model, atol=1e-6)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.frozen(self.embed(tokens))), tokens)


def test_tied_weights_are_trained_once_and_frozen_or_unused_ones_not_at_all(path):
    model, tokens = Tied(), torch.randint(9, (6,))
    optimizer = AdamW(model.parameters(), 0.1)
    file = File(ortlab.export(model, path, tokens, optimizer=optimizer))
    assert [name for name in file.outputs if "optimizer" not in name] == [
        "loss",
        "next.embed.weight",
        "next.head.weight",
    ]
    for _ in range(3):
        file(tokens=tokens)
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    assert_state_close(file.state, model)


@pytest.mark.parametrize("kind", [None, SGD])
def test_a_step_also_gives_the_norm_before_clipping_and_the_models_output(kind, path):
    class Named(Tied):
        def forward(self, tokens):
            return {"loss": super().forward(tokens), "tokens": self.head(self.embed(tokens)).argmax(1)}

    model, tokens = Named(), torch.randint(9, (6,))
    options = {"optimizer": kind(model.parameters())} if kind else {"loss": lambda output: output["loss"]}
    exported = ortlab.export(model, path, tokens[:3], grad_norm=True, outputs=True, **options)
    assert "grad_norm " in str(exported) and "output.tokens" in str(exported)
    file = File(exported)
    file.state.get("max_grad_norm", np.ones(1))[:] = 0.01
    results, expected = file(tokens=tokens), model(tokens)
    expected["loss"].backward()
    torch.testing.assert_close(results["grad_norm"], nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    torch.testing.assert_close({key: results[f"output.{key}"] for key in expected}, expected)


def test_without_an_optimizer_the_file_gives_gradients_and_new_statistics(path):
    model, given = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, bias=False)), batch(7)
    file = File(ortlab.export(model, path, kwargs=batch(), loss=nn.CrossEntropyLoss()))
    results = file(**given)
    F.cross_entropy(model(given["input"]), given["target"]).backward()
    for key, weight in model.named_parameters():
        torch.testing.assert_close(results[f"grad.{key}"], weight.grad)
    assert_state_close(file.state, model)
    with pytest.raises(Exception, match="this file needs batch"):  # and PyTorch refuses one value a channel too
        file(**batch(1))


LABELS = torch.randint(3, (5,))


def loss_with_a_closure():
    labels = LABELS
    return lambda logits: F.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("more", "loss", "name"),
    [
        ((LABELS,), F.cross_entropy, "target"),
        ((), lambda logits: F.cross_entropy(logits, LABELS), "LABELS"),
        ((), loss_with_a_closure(), "labels"),
        ((), lambda logits, y=LABELS: F.cross_entropy(logits, y), "y"),
    ],
)
def test_labels_become_an_input_however_the_loss_gets_them(more, loss, name, path):
    model, given = small(), batch(9)
    file = File(ortlab.export(model, path, (torch.randn(5, 6), *more), loss=loss))
    actual = file(input=given["input"], **{name: given["target"]})["loss"]
    torch.testing.assert_close(actual, F.cross_entropy(model(given["input"]), given["target"]))


class Draws(nn.Module):
    """The gradient of each weight is one random tensor."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(200, 100) for _ in range(4))

    def forward(self, x):
        a, b, c, d = self.weights
        return (
            x.sum()
            * (F.dropout(a, 0.25) + F.dropout(b, 0.25) + c * torch.rand(200, 100) + d * torch.randn_like(d)).sum()
        )


def test_draws_follow_from_the_seed_and_are_independent(path):
    file = File(ortlab.export(Draws(), path, torch.ones(2), loss=lambda total: total))
    start = dict(file.state)
    steps = [[each for name, each in file(x=torch.ones(1)).items() if name.startswith("grad")] for _ in range(3)]
    file.state = start
    assert torch.equal(file(x=torch.ones(1))["grad.weights.0"], steps[0][0])
    mask, _, uniform, normal = steps[0]
    assert mask.unique().tolist() == pytest.approx([0, 4 / 3])
    assert uniform.min() > 0 and uniform.max() < 1
    moments = [(float(each.mean()), float(each.var())) for each in (mask, uniform, normal)]
    assert moments == [pytest.approx(each, abs=0.03) for each in ((1, 1 / 3), (0.5, 1 / 12), (0, 1))]
    neighbours = [mask.roll(1, 0), mask.roll(1, 1), mask.roll((1, 1), (0, 1))]
    table = torch.stack([each.flatten() for each in (*neighbours, *(each for step in steps for each in step))])
    assert (table.corrcoef() - torch.eye(len(table))).abs().max() < 0.03  # four standard deviations


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(8), nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8))


def operators_after_optimization(exported):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(exported.path.with_name("optimized.onnx")), 4
    ort.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


def test_recompute_repeats_nodes_that_orts_optimizer_leaves_alone(tmp_path):
    model, x = ortlab.wrap(nn.Sequential(Block(), Block(), Block())), torch.randn(4, 8)
    model(x)
    results, gelus = {}, {}
    for spec in "off", "layers", "1", "60%":
        ortlab.set_recompute(model, spec)
        exported = ortlab.export(model, tmp_path / "step.onnx", loss=lambda y: y.square().mean())
        results[spec] = File(exported)(input=x)
        gelus[spec] = sum("Gelu" in op for op in operators_after_optimization(exported))
        repeated = {node.name[0] for node in onnx.load(exported.path).graph.node if "/recompute/" in node.name}
        assert repeated == {"off": set(), "1": {"1"}}.get(spec, {"0", "1", "2"})
        torch.testing.assert_close(results[spec], results["off"])
    assert (gelus["off"], gelus["layers"], gelus["1"]) == (3, 6, 4)


class Denoiser(nn.Linear):
    def forward(self, batch):
        return F.mse_loss(super().forward(batch["noisy"]), batch["clean"])


def test_one_tensor_under_two_keys_is_two_inputs(path):
    model, x = Denoiser(4, 4), torch.randn(3, 4)
    file = File(ortlab.export(model, path, ({"noisy": x, "clean": x},), loss=lambda loss: loss))
    noisy, clean = torch.randn(2, 5, 4)
    actual = file(**{"batch.noisy": noisy, "batch.clean": clean})["loss"]
    torch.testing.assert_close(actual, model({"noisy": noisy, "clean": clean}))
    with pytest.raises(ortlab.OrtlabError, match=r"batch.noisy and batch.clean are one tensor"):
        ortlab.export(model, path, (UserDict(noisy=x, clean=x),), loss=lambda loss: loss)


def test_class_weights_that_are_as_long_as_the_batch_stay_a_constant(path):
    model, example, weight = small(), batch(3), torch.rand(3)
    labels = example["target"]
    file = File(ortlab.export(model, path, example["input"], loss=lambda y: F.cross_entropy(y, labels, weight)))
    given = batch(7)
    actual = file(input=given["input"], labels=given["target"])["loss"]
    torch.testing.assert_close(actual, F.cross_entropy(model(given["input"]), given["target"], weight))


def test_a_constant_never_takes_the_place_of_a_weight_and_no_line_of_ortlabs_is_in_the_file(path):
    model, scale = nn.Sequential(), torch.rand(4)
    model.constant = nn.ParameterList(torch.rand(4) for _ in range(8))  # whose keys are constant.0 and so on
    model.forward = lambda x: scale * x * sum(model.constant)
    exported = ortlab.export(model, path, torch.randn(3, 4), loss=torch.sum)
    x = torch.randn(5, 4)
    torch.testing.assert_close(File(exported)(x=x)["grad.constant.0"], x.sum(0) * scale)
    lines = {node.doc_string.partition(":")[0].rpartition("/")[2] for node in exported.outline.graph.node}
    assert lines == {"", "test_steps.py"}


def test_extra_state_is_stored_and_is_not_taken_for_a_new_buffer(path):
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return torch.tensor([3])

    file = File(ortlab.export(Versioned(4, 4), path, torch.randn(3, 4), loss=torch.sum))
    assert file.state["_extra_state"].tolist() == [3]
