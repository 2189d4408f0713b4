"""Random small graphs against plain PyTorch. ORTLAB_GRAPHS=1000 runs more of them."""

import contextlib
import itertools
import os
import random

import pytest
import torch

import ortlab
from ortlab._capture.second_derivatives import SecondDerivatives
from ortlab._capture.state import state_of
from tests.support import count_ort_runs

from . import random_graphs

SEEDS = range(int(os.environ.get("ORTLAB_GRAPHS", "24")))
pytestmark = pytest.mark.filterwarnings("ignore:.*stayed in PyTorch", "ignore:.*create_graph")


def observe(model, seed, batch):
    """Everything that a user could see of one step."""
    chance = random.Random(seed)
    torch.manual_seed(seed + batch)
    model.zero_grad()
    leaves = [torch.randn(batch, 4, 4, requires_grad=chance.random() < 0.7) for _ in range(2)]
    inputs = [leaves[0].clone(), leaves[1].clone().mT if chance.random() < 0.3 else leaves[1].clone()]
    outputs = model(*inputs)
    visible = [*inputs, *outputs]
    seen = {
        "values": [each.detach().clone() for each in visible],
        "requires_grad": [each.requires_grad for each in visible],
        "shared memory": [_shares_memory(*pair) for pair in itertools.combinations(visible, 2)],
        "contiguous": [each.is_contiguous() for each in outputs],
        "next random number": torch.rand(()),
        "buffers": dict(model.named_buffers()),
    }
    used = [each for at, each in enumerate(outputs) if each.requires_grad and (at == 0 or chance.random() < 0.7)]
    loss = sum((each * torch.randn(each.shape)).sum() for each in used)
    wanted = [each for each in (*leaves, *model.parameters()) if each.requires_grad]
    if seed % 3 == 0:
        first = torch.autograd.grad(loss, wanted, create_graph=True, allow_unused=True)
        loss = loss + sum(each.square().mean() for each in first if each is not None) / 10
    loss.backward()
    return seen | {"gradients": {at: each.grad for at, each in enumerate(wanted)}}


def _shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def valid_seed(seed):
    """PyTorch refuses some graphs, such as those that overwrite what backward needs."""
    for candidate in range(seed * 99 + seed % 3, (seed + 1) * 99, 3):
        with contextlib.suppress(RuntimeError):
            observe(random_graphs.build(candidate), candidate, 3)
            return candidate
    raise AssertionError("PyTorch refused every candidate")


@pytest.mark.parametrize("number", SEEDS)
def test_a_random_graph_behaves_as_in_pytorch(number):
    seed = valid_seed(number)
    print(random_graphs.source(seed))
    plain = random_graphs.build(seed)
    recompute = ["off", "cheap", "off", "layers"][number % 4]
    wrapped = ortlab.wrap(random_graphs.build(seed), recompute=recompute, gradients=os.environ.get("ORTLAB_GRADIENTS"))
    for batch in (3, 3, 5, 2) if number % 5 == 0 else (3, 3):
        # Or a line that has asked for second derivatives would run as plain PyTorch.
        state_of(wrapped).second_derivatives = SecondDerivatives()
        with count_ort_runs() as runs:
            actual = observe(wrapped, seed, batch)
        expected = observe(plain, seed, batch)
        scale = max(each.abs().max().item() for each in expected["gradients"].values() if each is not None)
        torch.testing.assert_close(actual.pop("gradients"), expected.pop("gradients"), rtol=1e-4, atol=1e-5 * scale)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert runs
