"""Settings of the whole process that ortlab must live with. Each case needs a new process: name one to run it."""

import functools
import os
import sys

import numpy as np
import onnx.parser
import psutil
import pytest
import torch
from torch import nn

import ortlab
from ortlab._base.ort_internals import ort

from .comparing import assert_same

_NEGATION = '<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'


def _register_allocator():
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))


def _run_own_session():
    session = ort.InferenceSession(onnx.parser.parse_model(_NEGATION).SerializeToString())
    assert session.run(None, {"x": np.ones(1, np.float32)})[0] == -1


def _train_on_threads(width=256):
    return assert_same(nn.Linear(width, width), (torch.randn(width, width),), atol=1e-3)


def _threads():
    return {thread.id for thread in psutil.Process().threads()}


def things_that_came_first():
    """An allocator and a session of the user's, whose arena must not hide a step's memory."""
    _register_allocator()
    _run_own_session()
    model, x = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 8, 1)), torch.randn(8, 8, 64, 64)
    assert_same(model, (x,), atol=1e-2)
    plain, wrapped = ortlab.compare(model, (x,), settings=["off"], rounds=1, repeats=1, progress=False).rows
    assert wrapped["kept_bytes"] > plain["kept_bytes"] / 2


def things_that_come_later():
    """Also under OMP_PROC_BIND, and with denormals flushed."""
    flushes, bound = torch.set_flush_denormal(True), os.sched_getaffinity(0)
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    model = _train_on_threads()
    assert (torch.tensor(1e-30) * 1e-10 == 0) == flushes
    assert os.sched_getaffinity(0) == bound
    assert os.sched_getaffinity(os.getppid()) in map(os.sched_getaffinity, _threads())
    _register_allocator()
    _run_own_session()
    _train_on_threads(200)
    ortlab.set_recompute(model, "off")


def running_out_of_memory():
    import resource

    from ortlab._engine import providers
    from ortlab._ir.builder import Builder

    g = Builder()
    g.graph.outputs = [g.input("x", torch.float32, (1,)).expand([1 << 32]).name]
    open_session = functools.partial(providers.default().open, g.graph, torch.device("cpu"))
    session, limits = open_session(threads=1), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (4 << 20), limits[1]))
    for action in lambda: session.run([torch.ones(1)], None), lambda: open_session(threads=64):
        with pytest.raises(torch.OutOfMemoryError, match="DefaultCPUAllocator: can't allocate memory"):
            action()
    resource.setrlimit(resource.RLIMIT_AS, limits)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
