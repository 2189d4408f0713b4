"""One rank: trains a plain and a wrapped model under DistributedDataParallel and FSDP2, on data of its own."""

import copy
import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ortlab
from ortlab._tools.inspection import describe
from tests.capture.helpers import Block, Tower
from tests.estimate.models import Transformer
from tests.parity.harness import WIDTH, Sandwich, Twins
from tests.support import count_ort_runs

from .models import share_outside_pytorch


def check(model):
    twins, data = Twins(model), torch.randn(3, 8 + distributed.get_rank(), WIDTH)
    parallel = {
        id(side): DistributedDataParallel(side, find_unused_parameters=True) for side in (twins.plain, twins.wrapped)
    }

    def train(side):
        optimizer = torch.optim.SGD(side.parameters(), 0.1)
        for x in data:
            optimizer.zero_grad()
            with parallel[id(side)].no_sync():
                parallel[id(side)](x).mean().backward()
            parallel[id(side)](x).square().mean().backward()
            optimizer.step()

    twins.agree(train)
    weights = nn.utils.parameters_to_vector(twins.model.parameters()).detach()
    everyones = [torch.empty_like(weights) for _ in range(2)]
    distributed.all_gather(everyones, weights)
    assert torch.equal(*everyones)
    assert share_outside_pytorch(twins, train) > 0.9


def sharded(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    for part in *model.blocks, model:
        fully_shard(part, mesh=mesh)
    return model


def check_sharding(dtype):
    data = torch.randint(50, (3, 2, 12))

    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
        torch.manual_seed(distributed.get_rank())
        for batch in data:
            optimizer.zero_grad()
            losses.append(model(batch))
            losses[-1].backward()
            optimizer.step()
        return losses, [each.full_tensor() for each in model.parameters()]

    torch.manual_seed(0)
    model = Transformer(2).to(dtype)
    expected = train(sharded(copy.deepcopy(model)))
    wrapped_last = ortlab.wrap(sharded(copy.deepcopy(model)), recompute="layers")
    sharded_last = sharded(ortlab.wrap(copy.deepcopy(model), recompute="60%"))
    for wrapped in wrapped_last, sharded_last:
        with count_ort_runs() as runs:
            torch.testing.assert_close(train(wrapped), expected, rtol=2e-4, atol=2e-5)
        assert any(node.recomputed for node in describe(wrapped).nodes)
        assert (bool(runs) and ortlab.report(wrapped).flops_share > 0.9) == (dtype == torch.float32)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    check(Sandwich(unused=nn.Linear(2, 2)))
    check(Tower([Block(), Block()]))
    check_sharding(torch.float32)
    check_sharding(torch.float64)  # as on a GPU, PyTorch then does the recompute
    distributed.destroy_process_group()
    print("agrees")
