"""The two sources of gradients: both give PyTorch's numbers, and PyTorch's needs nothing of the training build."""

import os
import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from ortlab._base.errors import OrtlabError
from ortlab._base.ort_internals import HAS_TRAINING, ort
from ortlab._engine.gradient.formulas import FORMULAS
from ortlab._tools.inspection import describe
from tests.parity.harness import Sandwich, Twins, rows

both_sources = pytest.mark.skipif(not HAS_TRAINING, reason="only the training build has both sources")


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 8), nn.LayerNorm(8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 5, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        q, k, v = (part.unflatten(2, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).split(8, 2))
        mixed = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True)  # one key head for all
        logits = self.head(F.gelu(x + mixed.transpose(1, 2).flatten(2)))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()) + logits[:, ::2].mean()

    @staticmethod
    def batch(count, length):
        return torch.randint(5, (count, length))


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4)
        self.second = nn.Conv2d(4, 4, (2, 3), padding="same", groups=2)

    def forward(self, x):
        return F.max_pool2d(self.second(self.norm(self.first(x)).relu()), 3, 1, 1).mean((2, 3))

    @staticmethod
    def batch(count, length):
        return torch.randn(count, 2, length, length + 3, requires_grad=True)


class Formulas(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4))

    def forward(self, x):
        x = x @ self.weight
        size = x.abs() + 1
        x = F.silu(x) - size.log() * size.sqrt() + size.reciprocal() + size**1.5 / 3 - (-size).exp()
        x = x.sin() * x.cos().erf() + x.tanh() + x.sigmoid() + F.gelu(x, approximate="tanh")
        picked = x.log_softmax(1).gather(2, x.argmax(2, keepdim=True)).expand_as(x)
        return picked.sum(1) / 50 + x.flatten().repeat(1000).sum() / 5e5  # so long a sum is taken in parts

    @staticmethod
    def batch(count, length):
        return torch.randn(count, length, 3)


MODELS = Text, Image, Formulas
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def stepped(kind, source):
    torch.manual_seed(0)
    twins = Twins(kind(), gradients=source, strict=True)
    twins.step(kind.batch(3, 6))
    return twins


def operators(wrapped, stage):
    models = [region.onnx(stage) for region in describe(wrapped).regions.values()]
    return [node.op_type for model in models for node in onnx.load_from_string(model).graph.node]


@pytest.fixture(scope="module")
def trained():
    return {kind: stepped(kind, "torch") for kind in MODELS}


@pytest.mark.parametrize("kind", MODELS)
def test_every_stage_loads_without_training_operators(trained, kind):
    regions = describe(trained[kind].wrapped).regions.values()
    assert {"gradient", "optimized", "backward"} <= {stage for region in regions for stage in region.stages}
    for region in regions:
        for model in map(region.onnx, region.stages):
            assert not [node.op_type for node in onnx.load_from_string(model).graph.node if "Grad" in node.op_type]
            ort.InferenceSession(model, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("kind", MODELS)
def test_backward_nodes_name_what_they_differentiate_and_repeat_nothing(trained, kind):
    nodes = {node.id: node for node in describe(trained[kind].wrapped).nodes}
    backward = [node for node in nodes.values() if node.phase == "backward"]
    assert backward
    assert all(nodes[node.counterpart].phase == "forward" and not node.recomputed for node in backward)


@both_sources
@pytest.mark.parametrize("kind", MODELS)
def test_sources_share_the_forward_graph_and_stash_alike(trained, kind):
    ours, theirs = trained[kind].wrapped, stepped(kind, "ort").wrapped
    assert operators(ours, "exported") == operators(theirs, "exported")
    assert 0 < describe(ours).stashed_bytes <= describe(theirs).stashed_bytes


@pytest.mark.parametrize("kind", MODELS)
def test_a_symbolic_graph_is_right_at_other_sizes(kind):
    twins = stepped(kind, "torch")
    twins.step(kind.batch(4, 9))
    built = len(ortlab.transitions(twins.wrapped))
    for sizes in (2, 7), (7, 8), (5, 5), (6, 12):
        twins.step(kind.batch(*sizes))
    assert len(ortlab.transitions(twins.wrapped)) == built


def test_the_models_here_reach_every_formula(monkeypatch):
    reached = set()
    for op, formula in FORMULAS.items():
        monkeypatch.setitem(FORMULAS, op, lambda *args, op=op, call=formula: reached.add(op) or call(*args))
    for kind in MODELS:
        stepped(kind, "torch")
    assert reached == set(FORMULAS)


def test_repeated_indices_add_up_on_several_threads():
    twins, threads = Twins(nn.Embedding(2, 64), gradients="torch"), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        twins.agree(lambda model: model(torch.arange(1 << 14) % 2).sum().backward())
    finally:
        torch.set_num_threads(threads)


def test_deriving_is_hidden_from_the_users_hooks():
    def step(model):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
            model(rows()).sum().backward()

    def pack(tensor):
        assert type(tensor) in (torch.Tensor, nn.Parameter)
        return tensor.clone()

    Twins(Sandwich(), gradients="torch").agree(step)


@both_sources
def test_a_live_wrapper_switches_its_source():
    twins = Twins(Sandwich())
    for source, words, kernels in (None, "ORT", 1), ("torch", "PyTorch", 0), ("ort", "ORT", 1):
        assert ortlab.wrap(twins.wrapped, gradients=source) is twins.wrapped
        twins.step(rows())
        assert f"gradients from {words}" in str(ortlab.report(twins.wrapped))
        assert operators(twins.wrapped, "gradient").count("TanhGrad") == kernels


def test_without_the_training_build_pytorch_is_the_only_source(monkeypatch):
    monkeypatch.setattr("ortlab._engine.options.HAS_TRAINING", False)
    twins = Twins(Sandwich())
    twins.step(rows())
    assert "gradients from PyTorch" in str(ortlab.report(twins.wrapped))
    with pytest.raises(OrtlabError, match="training build"):
        ortlab.wrap(twins.wrapped, gradients="ort")


def test_telemetry_is_off_and_a_forked_child_exits_cleanly():
    script = """
import os
from ortlab._base.ort_internals import ort
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
ort.SessionOptions()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=60)
