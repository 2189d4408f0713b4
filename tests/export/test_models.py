"""Inference models, what every file records, and Python that a file must turn into pure functions."""

import json

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from ortlab._tools.export import files
from tests.real import models

from .files import File, assert_state_close


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self.layer(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.register_buffer("offset", torch.randn(8), persistent=False)

    def forward(self, tokens, extra, temperature=1.0):
        hidden = self.encoder(self.embed(tokens) + self.offset, src_key_padding_mask=extra["padding"])
        return {"scores": hidden / temperature, "best": hidden.argmax(-1)}


def test_an_inference_model_holds_its_weights_and_has_named_edges_of_any_size(path):
    model, tokens = Tagger(), torch.randint(20, (1, 5))
    exported = ortlab.export(model, path, (tokens, {"padding": tokens < 0}), {"temperature": 2.0})
    assert model.training
    assert list(path.parent.iterdir()) == [path]
    assert "Fixed: temperature=2.0." in str(exported)
    file = File(exported)
    assert file.inputs == {"tokens": ["batch", "length"], "extra.padding": ["batch", "length"]}
    assert file.outputs == ["scores", "best"]
    for size in (1, 1), (3, 300):  # the second is past the length up to which attention is written out
        tokens, padding = torch.randint(20, size), torch.arange(size[1]).expand(size) > 200
        expected = model.eval()(tokens, {"padding": padding}, 2.0)
        torch.testing.assert_close(file(tokens=tokens, **{"extra.padding": padding}), expected)

    proto = onnx.load(path)
    metadata = {each.key: each.value for each in proto.metadata_props}
    assert (metadata["ortlab.format"], metadata["ortlab.kind"]) == ("2", "inference")
    assert json.loads(metadata["ortlab.conditions"]) == ["batch >= 1", "length >= 1"]
    assert {each.name for each in proto.graph.initializer} > model.state_dict().keys()
    products = {node.name.partition("/")[0] for node in proto.graph.node if node.op_type == "Gemm"}
    assert products == {f"encoder.layers.0.{name}" for name in ("self_attn", "linear1", "linear2")}


def test_large_weights_go_into_a_file_beside_the_model(path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES_INSIDE", 100_000)
    model, x = nn.Sequential(nn.Linear(100, 300), nn.Linear(300, 100)), torch.randn(3, 100)
    exported = ortlab.export(model, path, x)
    assert [each.name for each in exported.files] == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 5000
    onnx.checker.check_model(path, full_check=True)
    torch.testing.assert_close(File(exported)(input=x)["output"], model(x))


def test_half_weights_are_exported_as_float32_and_stay_half(path):
    model, x = nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16()
    model(x).sum().backward()
    file = File(ortlab.export(model, path, x, loss=torch.sum, optimizer=torch.optim.Adam(model.parameters())))
    assert model.weight.dtype == model.weight.grad.dtype == torch.bfloat16
    torch.testing.assert_close(file(input=x.float())["loss"], model.float()(x.float()).sum())


def test_attention_in_tiles_and_a_loss_in_strips_serve_every_size(path):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(300, 8), nn.Linear(8, 300)

        def forward(self, tokens):
            x = self.embed(tokens).unflatten(2, (2, 4)).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).flatten(2)
            return F.cross_entropy(self.head(mixed)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    model = Reader()
    exported = ortlab.export(model, path, torch.randint(300, (2, 260)), loss=lambda loss: loss)
    assert sum(node.op_type == "Scan" for node in onnx.load(path).graph.node) == 4
    for size in (1, 2), (3, 40), (5, 1031):
        tokens = torch.randint(300, size)
        (expected,) = torch.autograd.grad(model(tokens), model.embed.weight)
        torch.testing.assert_close(File(exported)(tokens=tokens)["grad.embed.weight"], expected)


def through_views(y):
    first, flipped = y[:, 0], y.transpose(0, 1)
    y[:, 1] += first
    flipped[0].mul_(2)
    y.view(-1)[::3] = 0.5
    return y * first[:, None]


def through_a_cache(y):
    cache, rows = torch.zeros(y.shape), y.new_ones(len(y), 2, 4)
    cache.copy_(y)
    rows[:, 0] = y[:, -1]
    return cache * rows.sum(1, keepdim=True)


def partly_without_gradients(y):
    with torch.no_grad():
        scale = y.abs().mean(1, keepdim=True)
        scale += 1
    return y / scale


def through_int32(y):
    counts = (y > 0).int()
    return y * (counts.cumsum(1).type_as(counts) * counts)


def with_numbers_from_sizes(y):
    return y.reshape(y.size()[:1] + (-1,))[:, : y.shape[1] * 3] * y.shape[1] ** -0.5


def with_stochastic_depth(y):
    return y * y.new_empty(len(y), 1, 1).bernoulli_(0.6).div_(0.6)


def with_an_unused_metric(y):
    y.topk(2)
    return y


@pytest.mark.parametrize(
    "function",
    [
        through_views,
        through_a_cache,
        partly_without_gradients,
        through_int32,
        with_numbers_from_sizes,
        with_stochastic_depth,
        with_an_unused_metric,
    ],
)
def test_what_training_leaves_to_pytorch_is_written_as_a_pure_function(function, path):
    model, x = Lambda(function), torch.randn(5, 7, 4)
    file = File(ortlab.export(model, path, torch.randn(2, 3, 4), loss=lambda y: y.sin().sum()))
    with file.same_draws():
        (expected,) = torch.autograd.grad(model(x).sin().sum(), model.layer.weight)
    torch.testing.assert_close(file(x=x)["grad.layer.weight"], expected)


def test_autocast_inside_the_model_is_followed(path):
    model, x = Lambda(torch.tanh), torch.randn(5, 4)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    file = File(ortlab.export(model, path, torch.randn(3, 4), loss=lambda y: y.float().sum()))
    (expected,) = torch.autograd.grad(model(x).float().sum(), model.layer.weight)
    torch.testing.assert_close(file(x=x)["grad.layer.weight"], expected, rtol=0.02, atol=0.02)


def test_a_half_result_that_is_only_widened_passes_its_gradient_on(path):
    model, x = Lambda(lambda y: (half := y.bfloat16(), half.float())), torch.randn(5, 4)
    file = File(ortlab.export(model, path, torch.randn(3, 4), loss=lambda ys: ys[1].sum(), outputs=True))
    (expected,) = torch.autograd.grad(model(x)[1].sum(), model.layer.weight)
    torch.testing.assert_close(file(x=x)["grad.layer.weight"], expected)


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        y = super().forward(x) - self.mean
        with torch.no_grad():
            self.mean.mul_(0.9).add_(y.mean(0), alpha=0.1)
        self.calls = self.calls + 1
        return (y * self.calls).square().mean()


def test_buffers_that_the_call_writes_or_replaces_are_fed_back(path):
    model = Averaging()
    file = File(ortlab.export(model, path, torch.randn(3, 4), loss=lambda loss: loss))
    for x in torch.randn(3, 5, 4):
        torch.testing.assert_close(file(x=x)["loss"], model(x))
    assert_state_close(file.state, model)


def test_a_translators_two_lengths_are_apart_though_equal_in_the_example(path):
    model, example = models.t5()
    file = File(ortlab.export(model.eval(), path, kwargs=example | {"use_cache": False}))
    assert file.inputs["attention_mask"] == file.inputs["input_ids"] != file.inputs["labels"]
    batch = models.text(2, 11) | {"labels": torch.randint(3, 60, (2, 2))}
    torch.testing.assert_close(file(**batch)["logits"], model(**batch).logits)
