"""Uses of the engine that kill a process when ORT is unguarded. Each prints its name once it has survived."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch._subclasses.fake_tensor import FakeTensorMode

CASES = []


def case(function):
    CASES.append(function.__name__)
    return function


def _wrapped(function):
    from .comparing import wrapped

    return wrapped(function)


def _in_ort(model, *args):
    """Staying in PyTorch would survive anything."""
    from tests.support import count_ort_runs

    with count_ort_runs() as runs:
        result = model(*args)
    assert runs, "ORT did not run"
    return result


def _raises_as_pytorch(function, good, *bad):
    """On the first call of a wrapper, and once it is built. The wrapper works afterwards."""
    model = _wrapped(function)
    for args in bad[0], *bad:
        with pytest.raises((IndexError, RuntimeError)) as expected:
            function(*args)
        with pytest.raises(expected.type) as actual:
            model(*args)
        assert str(actual.value) == str(expected.value)
        torch.testing.assert_close(_in_ort(model, *good), function(*good))


@case
def importing_leaves_seeding_alone():
    torch.compiler.reset()  # importing Dynamo wraps them itself
    seeders = torch.manual_seed, torch.cuda.manual_seed
    _in_ort(_wrapped(torch.relu), torch.ones(2))
    assert (torch.manual_seed, torch.cuda.manual_seed) == seeders
    assert "onnxruntime.training.ortmodule" not in sys.modules


@case
def labels_out_of_range():
    logits = torch.randn(1, 2, requires_grad=True)
    bad = [(logits, tensor([label])) for label in (10**9, 50_000, 2, -1)]
    _raises_as_pytorch(F.cross_entropy, (logits, tensor([1])), *bad)
    other_ignored = lambda x, y: F.nll_loss(x, y + 0, ignore_index=1)  # noqa: E731
    _raises_as_pytorch(other_ignored, (logits, tensor([0])), (logits, tensor([-100])))


@case
def indices_out_of_range():
    table = torch.randn(3, 2, requires_grad=True)
    for function, bad in [
        (lambda x, at: F.embedding(at, x), (-1, 3, 10**9)),
        (lambda x, at: x.gather(0, at[:, None]), (-1, 3)),
        (lambda x, at: x.index_select(0, at), (-1, 3)),
        (lambda x, at: x.scatter(0, at[:, None], 1.0), (-1, 3)),
        (lambda x, at: x.index_add(0, at, x[:1]), (-1, 3)),
        (lambda x, at: x[at], (-4, 3)),
        (lambda x, at: F.one_hot(at, 2) * x, (-1, 2)),
    ]:
        _raises_as_pytorch(function, (table, tensor([1])), *[(table, tensor([at])) for at in bad])


@case
def probabilities_out_of_range():
    _raises_as_pytorch(F.binary_cross_entropy, (tensor([0.5]), tensor([1.0])), (tensor([1.5]), tensor([1.0])))


@case
def integer_division_by_zero():
    for function in torch.floor_divide, torch.remainder:
        between = lambda a, b, divide=function: divide(a + 1, b) * 2  # noqa: E731
        _raises_as_pytorch(between, (tensor([1]), tensor([1])), (tensor([1]), tensor([0])))


@case
def empty_batches():
    from .comparing import assert_same

    labelled = [(torch.randn(n, 2, requires_grad=True), torch.zeros(n, dtype=torch.int64)) for n in (2, 0)]
    _in_ort(assert_same(F.cross_entropy, *labelled, in_ort=False), *labelled[0])
    signals = [(torch.randn(n, 1, 1),) for n in (2, 0)]
    _in_ort(assert_same(nn.Conv1d(1, 1, 1), *signals, in_ort=False), *signals[0])
    shrinking = [(torch.randn(n, 2, requires_grad=True),) for n in (8, 7, 4, 3)]
    _in_ort(assert_same(lambda x: (x[3:] @ x.T).softmax(0).sum(), *shrinking, in_ort=False), *shrinking[0])


@case
def a_large_unused_chunk():
    from .comparing import assert_same

    assert_same(lambda x: x.softmax(-1).chunk(16)[1], (torch.randn(16384, 1024, requires_grad=True),))


@case
def tensors_without_memory():
    from ortlab._base.ort_internals import is_readable

    model, x = _wrapped(lambda x: x * 2), torch.ones(4, requires_grad=True)
    _in_ort(model, x)
    assert model(torch._efficientzerotensor(4).requires_grad_()).sum() == 0
    model(x).backward(torch._efficientzerotensor(4))
    assert x.grad.sum() == 0
    assert model(torch.ones(4, device="meta")).is_meta
    with FakeTensorMode():
        assert model(torch.ones(4)).shape == (4,)
    freed = torch.ones(4, requires_grad=True)
    freed.untyped_storage().resize_(0)
    assert not is_readable(freed)  # PyTorch's own kernels crash on it


def _with_threads():
    """Only sessions of three threads or more kill a child."""
    torch.set_num_threads(4)
    model = _wrapped(nn.Linear(256, 256))
    _in_ort(model, torch.ones(256, 256)).sum().backward()
    torch.set_num_threads(1)
    return model


@case
def a_child_that_drops_a_model():
    model = _with_threads()
    if (child := os.fork()) == 0:
        del model
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@case
def a_child_that_runs_on_threads():
    """It must not try to rest the OpenMP threads of its parent."""
    model, x = _wrapped(nn.Linear(512, 512)), torch.ones(512, 512)
    torch.set_num_threads(2)
    with torch.no_grad():
        expected = (_in_ort(model, x) + 0)[0, 0].item()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(_in_ort(model, x)[0, 0].item() != expected)
    torch.set_num_threads(1)
    assert os.waitpid(child, 0)[1] == 0


@case
def data_loader_workers_that_collect_a_model():
    models = [_with_threads()]

    def collect(worker):
        models.clear()
        gc.collect()

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, worker_init_fn=collect, multiprocessing_context="fork"
    )
    assert sum(loader) == 6


@case
def a_daemon_thread_at_exit():
    model, x = _wrapped(nn.Linear(512, 512)), torch.ones(512, 512)

    def work():
        with torch.no_grad():
            while True:
                model(x)

    with torch.no_grad():
        _in_ort(model, x)
    threading.Thread(target=work, daemon=True).start()
    time.sleep(0.2)


if __name__ == "__main__":
    faulthandler.enable()
    for name in sys.argv[1:] or CASES:
        globals()[name]()
        print(name, flush=True)
