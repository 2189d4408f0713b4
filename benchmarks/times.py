"""Measures what `record(times=True)` adds to a DistilBERT step with AdamW, and holds its times against torch.profiler.

    python -m benchmarks.times [ROUNDS]

The cost is in processor time, of all threads, with the quartiles of rounds that take turns.
"""

import contextlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.profiler import profile, record_function

import ortlab
from benchmarks import jobs


def step(model: nn.Module, batch: jobs.Batch, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    with record_function("forward"):
        loss = model(**batch).loss
    with record_function("backward"):
        loss.backward()
    with record_function("optimizer"):
        optimizer.step()


def processor_seconds(run: Callable[[], None], block: Any) -> float:
    start = time.process_time()
    with block:
        run()
    return time.process_time() - start


def print_cost(name: str, run: Callable[[], None], rounds: int) -> None:
    for _ in range(2):
        run()
    turns = contextlib.nullcontext, partial(ortlab.record, times=True)
    times = [[processor_seconds(run, block()) for block in turns] for _ in range(rounds)]
    low, middle, high = statistics.quantiles([timed / bare for bare, timed in times], n=4)
    print(f"{name}: a timed step takes {middle:.3f} ({low:.3f}–{high:.3f}) of one that is not recorded")


def print_agreement(run: Callable[[], None], rounds: int) -> None:
    """Each side's quickest round counts, since other programs can only slow one down."""
    ours, theirs = [], []
    for _ in range(rounds):
        with ortlab.record(times=True) as recorded:
            run()
        linear = sum(row["forward_seconds"] for row in recorded.rows if row["type"] == "Linear")
        ours.append({**recorded.seconds, "aten::linear": linear})
        with profile() as profiler:
            run()
        theirs.append(Counter({each.key: each.cpu_time_total / 1e6 for each in profiler.key_averages()}))
    for key in "forward", "backward", "optimizer", "aten::linear":
        found, expected = (min(each[key] for each in side) for side in (ours, theirs))
        print(f"{key}: {found * 1e3:.0f} ms, and by torch.profiler {expected * 1e3:.0f} ms")


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 9
    model, batch = jobs.build("classify")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    print_cost("plain", partial(step, model, batch, optimizer), rounds)
    print_agreement(partial(step, model, batch, optimizer), rounds // 3)
    print_cost("wrapped", partial(step, ortlab.wrap(model), batch, optimizer), rounds)
