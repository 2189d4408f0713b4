"""One rank: trains a plain and a wrapped model under DistributedDataParallel. Two ranks may share a GPU."""

import copy
import os

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import ortlab
from tests.estimate.models import Transformer
from tests.support import count_ort_runs

from . import stand_ins
from .place import DEVICE, PLACE


def trained(model, data):
    parallel, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(distributed.get_rank())
    for batch in data:
        optimizer.zero_grad()
        parallel(batch).backward()
        optimizer.step()
    return list(model.parameters())


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if PLACE == "gpu":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    else:
        stand_ins.install(pytest.MonkeyPatch(), is_dry=False)
    distributed.init_process_group("nccl" if PLACE == "gpu" and torch.cuda.device_count() > 1 else "gloo")
    torch.manual_seed(distributed.get_rank())
    plain, data = Transformer(2).to(DEVICE), torch.randint(50, (3, 2, 12)).to(DEVICE)
    wrapped = ortlab.wrap(copy.deepcopy(plain), provider="cuda")
    with count_ort_runs() as runs:
        torch.testing.assert_close(trained(wrapped, data), trained(plain, data), rtol=2e-4, atol=2e-5)
    assert runs
    distributed.destroy_process_group()
    print("agrees")
