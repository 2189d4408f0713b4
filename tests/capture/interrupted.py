"""Sends this process a Ctrl-C at random moments, and prints what became of each.

python -m tests.capture.interrupted first=8 step=100 compare=3
"""

import collections
import copy
import json
import random
import signal
import sys
import threading
import time
import warnings

import torch
from torch import nn

import ortlab
from tests.parity.harness import Sandwich, assert_close, rows
from tests.support import count_ort_runs

from .helpers import Block, Tower


def step(model, x):
    model.zero_grad()
    output = model(x)
    output.sum().backward()
    return output.detach(), [weight.grad for weight in model.parameters()]


def new_model(rng):
    """Its constant makes it unlike any that was traced before."""
    if rng.random() < 0.5:
        return Tower([Block(eps=rng.random())])
    return Sandwich(lambda self, h: self.norm(h).tanh(), norm=nn.LayerNorm(6, rng.random()))


def interrupt(action, delay):
    """Whether a Ctrl-C, sent after `delay` seconds, arrived as a KeyboardInterrupt."""
    go, sent = threading.Lock(), []

    def send():
        with go:
            time.sleep(delay)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            sent.append(True)

    go.acquire()
    sender = threading.Thread(target=send)
    sender.start()
    try:
        go.release()
        action()
        while not sent:
            time.sleep(0.001)
        time.sleep(0.01)
        return "lost"
    except KeyboardInterrupt:
        return "raised"
    except Exception as error:
        return f"became {type(error).__name__}: {error}"
    finally:
        sender.join()


def check_usable(model, x, expected):
    assert torch.is_grad_enabled() and not torch.compiler.is_compiling()
    assert not torch._C._len_torch_dispatch_stack() and not torch._C._len_torch_function_stack()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert all(type(value) is torch.Tensor for value in model.state_dict().values())
    assert_close(step(model, x), expected)


def outcomes_of(kind, count):
    rng, x, outcomes = random.Random(0), rows(), collections.Counter()
    actions = {
        "first": lambda: step(wrapped, x),
        "step": lambda: [step(wrapped, x) for _ in range(5)],
        "compare": lambda: ortlab.compare(wrapped, (x,), loss=torch.sum, rounds=1, repeats=1, progress=False),
    }
    seconds = 0.0
    for index in range(-2, count):  # the first two warm up and time the action
        if kind == "first" or index < 0 or index % 50 == 0:
            model = new_model(rng)
            wrapped, expected = ortlab.wrap(model), step(copy.deepcopy(model), x)
            if kind != "first":
                step(wrapped, x)
        if index < 0:
            start = time.perf_counter()
            actions[kind]()
            seconds = time.perf_counter() - start
            continue
        outcomes[interrupt(actions[kind], rng.uniform(0, seconds))] += 1
        check_usable(model, x, expected)
        if kind != "first" or index % 4 == 0:
            with count_ort_runs() as runs:
                check_usable(wrapped, x, expected)
            assert runs
    return outcomes


if __name__ == "__main__":
    warnings.simplefilter("error", ortlab.OrtlabWarning)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
    sys.setswitchinterval(1e-4)
    counts = dict(each.split("=") for each in sys.argv[1:])
    print(json.dumps({kind: outcomes_of(kind, int(count)) for kind, count in counts.items()}))
