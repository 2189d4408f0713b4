"""One rank: trains a plain and a wrapped model under DistributedDataParallel, each rank on data of its own."""

import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from tests.capture.helpers import Block, Tower
from tests.parity.harness import WIDTH, Sandwich, Twins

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


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo")
    torch.manual_seed(distributed.get_rank())
    check(Sandwich(unused=nn.Linear(2, 2)))
    check(Tower([Block(), Block()]))
    distributed.destroy_process_group()
    print("agrees")
