"""The quicker forms of products, lookups, masks, GELU and shared heads give PyTorch's numbers, and are really taken."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ortlab
from ortlab._engine.providers import draw_mask, session
from ortlab._engine.providers.cpu import products
from tests.engine.comparing import assert_same, wrapped


@pytest.fixture
def opened(monkeypatch):
    """The operators of all sessions that open."""
    operators, plain = [], session.to_model
    monkeypatch.setattr(session, "to_model", lambda graph: operators.extend(graph.nodes) or plain(graph))
    return operators


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize(("ins", "outs", "bias"), [(64, 64, True), (24, 1536, False), (1152, 50, True)])
def test_large_products_at_changing_sizes(opened, threads, ins, outs, bias):
    layers = nn.Sequential(nn.Linear(ins, outs, bias), nn.Tanh())
    calls = [(torch.randn(rows, ins, requires_grad=True),) for rows in (1536, 1152, 1031, 7)]
    assert_same(layers, *calls, atol=2e-4)
    assert any(node.name.startswith("Gemm") and node.op == "FusedMatMul" for node in opened)
    assert not any(node.op == "Gemm" and node.attributes.get("transA") for node in opened)


def test_a_vast_gradient_is_transposed_in_strips(opened, monkeypatch):
    monkeypatch.setattr(products, "_LARGEST_COPY", 1 << 14)
    assert_same(nn.Linear(40, 3 * 307), (torch.randn(64, 40),), atol=1e-4)
    assert "Scan" in [node.op for node in opened]


def test_large_products_on_live_rows(opened, threads):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(128, 768), nn.GELU(), nn.Linear(768, 128))

        def forward(self, x, weights):
            return (self.layers(x) * weights).sum(0)

    calls = [(torch.randn(800, 128), (torch.rand(800, 1) < share).float()) for share in (0.5, 0.0, 0.1)]
    assert_same(Masked(), *calls, atol=2e-4)
    assert "NonZero" in [node.op for node in opened]


@pytest.mark.parametrize("gradients", [None, "torch"])
@pytest.mark.parametrize(
    ("shape", "look_up"),
    [
        ((40_000, 130), lambda table, index: F.embedding(index.abs(), table, padding_idx=3)),
        ((600_000, 8), lambda table, index: table[index]),
        ((2, 300_000, 8), lambda table, index: table.index_select(1, index.abs().flatten())),
    ],
)
def test_a_vast_table_is_never_scattered_whole(opened, threads, gradients, shape, look_up):
    table = torch.randn(shape, requires_grad=True)
    calls = [(table, torch.randint(-30, 30, (rows, 50)) * step) for rows, step in ((12, 1), (19, 1001), (2, 0))]
    assert_same(look_up, *calls, gradients=gradients)
    parts = {node.op for node in opened if node.place.stands_for == "GatherGrad"}
    assert "Gather" in parts and "GatherGrad" not in {node.op for node in opened}


def test_the_tail_of_gelus_gradient_has_no_tiny_values():
    """They would be denormals in the next product, which Intel's processors then take ten times as long for."""
    x = torch.linspace(-30, 6, 20_000, requires_grad=True)
    model = assert_same(nn.GELU(), (x,), atol=2e-6)
    (slopes,) = torch.autograd.grad(model(x).sum(), x)
    assert slopes[slopes != 0].abs().min() > 1e-9


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("p", [0.1, 0.5, 1e-9])
def test_a_large_mask_is_pytorchs_own(order, p):
    torch.manual_seed(3)
    own, after = draw_mask((7, 101, 103), order, p, torch.device("cpu")), torch.rand(3)
    torch.manual_seed(3)
    expected = F.dropout(torch.empty_permuted((7, 101, 103), order).fill_(1), p) > 0
    assert torch.equal(own.bool(), expected) and torch.equal(after, torch.rand(3))


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))), "FastGelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "FastGelu"),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "Gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7979 * (x + 0.044715 * x**3))), None),
        (lambda x: 0.5 * x.detach() * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), None),
    ],
)
def test_a_written_out_gelu_is_one_operator(opened, function, fused):
    assert_same(lambda x: function(x * 2), (torch.linspace(-6, 6, 5000).requires_grad_(),), atol=2e-5)
    assert {node.op for node in opened} & {"Gelu", "FastGelu"} == ({fused} if fused else set())


@pytest.mark.parametrize("detaches", [False, True])
def test_shared_heads_are_not_copied(opened, detaches):
    def shared(x):
        copies = x[:, :, None].expand(2, 2, 3, 10, 4).reshape(2, 6, 10, 4)
        return copies.detach() if detaches else copies

    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, shared(key), shared(value), mask)

    operands = [torch.randn(2, heads, 10, 4, requires_grad=True) for heads in (6, 2, 2)]
    mask = torch.rand(2, 1, 10, 10) < 0.5
    mask[0, :, 3] = False
    assert_same(attend, (*operands, mask), atol=1e-5)
    assert ("Expand" in [node.op for node in opened]) == detaches


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(20, 12, 3, padding=1), nn.Conv2d(12, 36, (3, 2), stride=2)), (20, 17, 15)),
        (lambda: nn.Sequential(nn.Conv2d(3, 32, 5), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 5, 3)), (3, 30, 30)),
        (lambda: nn.Sequential(nn.Conv1d(20, 36, 3, padding=1), nn.Conv1d(36, 20, 4, stride=2, dilation=2)), (20, 200)),
    ],
)
def test_convolutions_with_odd_channels_at_changing_batches(make, shape):
    calls = [(torch.randn(batch, *shape, requires_grad=True),) for batch in (3, 9)]
    assert_same(make(), *calls, atol=2e-3)


def test_a_plan_for_the_arithmetic_of_a_gelu_still_frees_its_result():
    def layer(x, weight):
        return (0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))) @ weight

    model, operands = wrapped(layer), [torch.randn(32, 32, requires_grad=True) for _ in range(2)]

    def stash_under(spec):
        ortlab.set_recompute(model, spec)
        model(*operands).sum().backward()
        return ortlab.plans(model).summary.stash_bytes

    assert stash_under("off") > stash_under(["Tanh+Add+Mul+"]) == stash_under(["FastGelu+"])
