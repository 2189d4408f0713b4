"""Rows that change nothing are skipped, and nobody can tell from the numbers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortlab
from ortlab._step.step import skipped_share
from ortlab._tools.inspection import describe
from tests.parity.harness import Twins

from .comparing import assert_same
from .halves import assert_as_close_as_pytorch
from .stash import held_bytes

WIDTH, HEADS, WORDS = 64, 2, 50


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))
        self.drop = nn.Dropout(0.1)

    def forward(self, x, real):
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, real[:, None, None], dropout_p=0.1 * self.training)
        x = self.norm(x + self.drop(self.out(mixed.transpose(1, 2).flatten(2))))
        return x + self.mlp(x)


def masked_loss(model, hidden, tokens, real):
    labels = tokens.masked_fill(~real | (tokens % 2 == 0), -100)
    return F.cross_entropy(model.head(hidden).flatten(0, 1), labels.flatten())


READERS = {
    "first token": lambda model, hidden, tokens, real: model.head(hidden[:, 0]),
    "last real token": lambda model, hidden, tokens, real: model.head(hidden)[torch.arange(len(real)), real.sum(1) - 1],
    "masked mean": lambda model, hidden, tokens, real: (
        (hidden * real[..., None].float()).sum(1) / real.sum(1, keepdim=True)
    ),
    "masked maximum": lambda model, hidden, tokens, real: hidden.masked_fill(~real[..., None], -9.0).amax(1),
    "ignored labels": masked_loss,
}


def logits(model, hidden, tokens, real):
    return model.head(hidden)


class Encoder(nn.Module):
    def __init__(self, read=logits):
        super().__init__()
        self.embed, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Layer() for _ in range(3))
        self.head, self.read = nn.Linear(WIDTH, WORDS), read

    def forward(self, tokens, real):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, real)
        return self.read(self, x, tokens, real)


def batch(lengths=(24, 3, 9, 12, 20, 1), side="right"):
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(WORDS, real.shape), real if side == "right" else real.flip(1)


def step(tokens, real, loss=lambda output, real: output.sin().mean()):
    def run(model):
        model.zero_grad()
        output = model(tokens, real)
        loss(output, real).backward()
        return output

    return run


def at_real_places(output, real):
    return output[real].sin().mean()


def skipped(twins, phase):
    return skipped_share(describe(twins.wrapped).nodes, phase)


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_backward_skips_what_the_users_own_loss_leaves_out(side, gradients):
    twins = Twins(Encoder(), gradients=gradients)
    twins.agree(step(*batch(side=side), at_real_places))
    assert skipped(twins, "forward") == 0
    assert 0.4 < skipped(twins, "backward") < 0.53  # 48% of the positions are real


def test_backward_skips_from_the_first_step_where_forward_packs_only_the_keys():
    class Separate(Layer):
        def forward(self, x, real):
            q, k, v = (each(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in self.qkv)
            mixed = F.scaled_dot_product_attention(q, k, v, real[:, None, None])
            return self.mlp(x + mixed.transpose(1, 2).flatten(2))

    plain, (tokens, real) = Separate(), batch((96, 3, 9, 12, 80, 4))
    plain.qkv = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
    twins, x = Twins(plain), torch.randn(*tokens.shape, WIDTH)
    for loss in at_real_places, lambda output, real: output.sin().mean(), at_real_places:
        twins.agree(step(x, real, loss))
        assert skipped(twins, "forward") > 0.05
        assert (skipped(twins, "backward") > 0.4) == (loss is at_real_places)


def test_a_loss_that_reads_padding_gets_its_full_gradient():
    twins, (tokens, real) = Twins(Encoder()), batch()
    twins.agree(step(tokens, real, at_real_places))
    twins.agree(step(tokens, real))
    assert skipped(twins, "backward") == 0
    twins.agree(step(tokens, real, lambda output, real: output[real].sum() / 999 + output[1, -1, 1].sin()))
    assert skipped(twins, "backward") > 0.4
    twins.agree(step(tokens, real, lambda output, real: output.sum() * 0))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("reader", READERS)
def test_forward_skips_what_nothing_visible_depends_on(reader, side):
    twins = Twins(Encoder(READERS[reader]))
    twins.agree(step(*batch(side=side)))
    assert skipped(twins, "forward") > 0.35 and skipped(twins, "backward") > 0.35
    assert "were skipped" in str(ortlab.report(twins.wrapped))
    assert "of FLOPs skipped" in str(ortlab.graph(twins.wrapped))


def test_forward_still_skips_once_sizes_are_symbolic():
    twins = Twins(Encoder(lambda model, hidden, tokens, real: model.head(hidden[:, 0, :])))
    for lengths in (24, 3, 9, 12, 20, 1), (30, 3, 9, 12, 2):
        twins.agree(step(*batch(lengths)))
        assert skipped(twins, "forward") > 0.35


def test_the_stash_shrinks_and_is_counted_truly():
    tokens, real = batch()
    padded, dense = (ortlab.wrap(Encoder(masked_loss)) for _ in range(2))
    held = held_bytes(padded, (tokens, real))
    assert held < 0.75 * held_bytes(dense, (tokens | 1, torch.ones_like(real)))
    assert held == pytest.approx(ortlab.plans(padded).summary.stash_bytes, rel=0.02)
    assert not any(node.skipped_flops for node in describe(dense).nodes)


def test_a_hook_sees_every_row():
    twins, seen = Twins(Encoder(READERS["first token"])), []
    twins.edit(lambda model: model.layers[1].register_forward_hook(lambda module, args, out: seen.append(out)))
    twins.agree(lambda model: (step(*batch())(model), seen.pop()))
    spared = {
        node.module.split(".mlp")[0]
        for node in describe(twins.wrapped).nodes
        if node.skipped_flops and node.phase == "forward"
    }
    assert "layers.2" in spared and "layers.1" not in spared


def test_a_new_pattern_of_padding_builds_nothing():
    twins = Twins(Encoder(masked_loss))
    for lengths in (24, 3, 9, 12, 20, 1), (24, 24, 24, 5, 5, 5), (1, 1, 1, 1, 1, 24), (24,) * 6:
        twins.agree(step(*batch(lengths)))
    assert len(ortlab.transitions(twins.wrapped)) == 1
    for lengths in (30, 2, 7, 7, 19), (21, 3, 4, 5, 6, 7, 8), (40, 1, 1, 9):
        twins.agree(step(*batch(lengths)))
    assert len(ortlab.transitions(twins.wrapped)) == 2


@pytest.mark.parametrize("spec", ["cheap", "50%", "layers"])
@pytest.mark.parametrize(("read", "loss"), [(logits, at_real_places), (masked_loss, lambda loss, real: loss)])
def test_with_recompute(spec, read, loss):
    twins = Twins(Encoder(read), recompute=spec)
    for _ in range(2):
        twins.agree(step(*batch(), loss))
    nodes = describe(twins.wrapped, timed=True).nodes
    assert any(node.recomputed and node.skipped_flops for node in nodes)
    assert [node.onnx_name for node in nodes if node.seconds is None] == []


@pytest.mark.parametrize("read", [logits, READERS["first token"]])
def test_in_half_precision(read):
    tokens, real = batch((24, 3, 9, 12, 20, 1) * 16)  # over a few first tokens, either side is the closer by luck

    def call(model):
        output = model(tokens, real)
        return (output[real] if read is logits else output).float().sin().mean(), output

    model = assert_as_close_as_pytorch(Encoder(read).bfloat16(), call)
    assert skipped_share(describe(model).nodes, "backward") > 0.35


def test_under_a_checkpoint_and_with_second_derivatives():
    twins, padded, dense = Twins(Encoder(masked_loss).eval()), batch(), batch((24,) * 6)
    dense = dense[0] | 1, dense[1]

    def two_calls(model):
        sum(checkpoint(model, *each, use_reentrant=False) for each in (dense, padded)).backward()

    def curvature(model):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            (slope,) = torch.autograd.grad(model(*padded), model.layers[0].out.weight, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), model.embed.weight)

    twins.agree(two_calls)
    twins.agree(curvature)


def test_as_many_rows_as_columns():
    """A bias or a weight is then as long as the rows are many."""
    plain = nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.Softmax(-1)
    )
    twins, x = Twins(copy.deepcopy(plain)), torch.randn(WIDTH, WIDTH)
    twins.agree(lambda model: model(x)[::3].square().sum().backward())
    assert skipped(twins, "backward") > 0.5


def test_rows_are_found_behind_a_scalar_loss():
    class Weighted(nn.Linear):
        def forward(self, x, weights):
            return (super().forward(x).tanh().square().mean(1) * weights).sum()

    twins, x = Twins(Weighted(WIDTH, WIDTH)), torch.randn(40, WIDTH)
    twins.agree(lambda model: model(x, (torch.arange(40.0) - 29).relu()).backward())
    assert skipped(twins, "backward") > 0.6


def test_compare_says_what_was_skipped():
    comparison = ortlab.compare(Encoder(masked_loss), batch(), rounds=2, repeats=1, memory=False, progress=False)
    assert "were skipped" in str(comparison) and "layers.*" in str(comparison)


@pytest.mark.parametrize("bias_shape", [(48, 400), (4, 48, 400), (1, 400)])
def test_a_bias_with_more_axes_is_not_packed(bias_shape):
    def pooled(x, first, second, bias, mask):
        return (F.linear(F.linear(x, first), second, bias) * mask[..., None]).sum(1)

    floats = [torch.randn(shape) / 8 for shape in ((4, 48, 128), (128, 128), (400, 128), bias_shape)]
    mask = torch.arange(48) < torch.tensor([[48], [12], [5], [25]])
    assert_same(pooled, (*(each.requires_grad_() for each in floats), mask), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*stayed in PyTorch")
def test_positions_that_pytorch_computes_in_int32_still_pack():
    def last(x, weight, mask):
        positions = (torch.arange(48, dtype=torch.int32) * mask.to(torch.int32)).argmax(-1)
        return F.linear(x, weight).tanh()[torch.arange(4), positions]

    x, weight = torch.randn(4, 48, 256, requires_grad=True), torch.randn(256, 256) / 16
    mask = torch.arange(48) < torch.tensor([[48], [12], [5], [25]])
    model = assert_same(last, (x, weight, mask), in_ort=False, atol=1e-5)
    assert "% of forward" in str(ortlab.report(model))
