"""Measures what `record(times=True)` adds to a DistilBERT step with AdamW, and holds its times against torch.profiler.

    python -m benchmarks.times [ROUNDS]

The cost is in processor time, of all threads, with the quartiles of rounds that take turns.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.profiler import profile

import ortlab
from benchmarks import jobs


def step(model: nn.Module, batch: jobs.Batch, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()


def processor_seconds(run: Callable[[], None], block: Any) -> float:
    start = time.process_time()
    with block:
        run()
    return time.process_time() - start


def print_cost(name: str, run: Callable[[], None], rounds: int) -> None:
    for _ in range(2):
        run()
    turns = contextlib.nullcontext, ortlab.record, partial(ortlab.record, times=True)
    times = [[processor_seconds(run, block()) for block in turns] for _ in range(rounds)]
    cells = [f"{statistics.median(row[0] for row in times):.2f} s"]
    for column in 1, 2:
        low, middle, high = statistics.quantiles([row[column] / row[0] for row in times], n=4)
        cells.append(f"{middle:.2f} ({low:.2f}–{high:.2f})")
    print(f"| {name} |", " | ".join(cells), "|", flush=True)


def print_agreement(run: Callable[[], None]) -> None:
    """Both watch the same run. The profiler sees each operator twice, outside the record and within it."""
    with profile() as profiler, ortlab.record(times=True) as recorded:
        run()
    events = profiler.events()
    products = [each for each in events if each.name == "aten::addmm" and each.cpu_parent.name != "aten::linear"]
    pairs = {
        "forward of Linear": (
            sum(row["forward_seconds"] for row in recorded.rows if row["type"] == "Linear"),
            products,
        ),
        "backward": (recorded.seconds.backward, [each for each in events if "evaluate_function" in each.name]),
        "optimizer": (recorded.seconds.optimizer, [each for each in events if "Optimizer.step" in each.name]),
    }
    for name, (ours, theirs) in pairs.items():
        print(f"{name}: {ours * 1e6 / sum(each.cpu_time_total for each in theirs):.3f} of torch.profiler's time")


if __name__ == "__main__":
    rounds = int(sys.argv[1]) if sys.argv[1:] else 9
    model, short = jobs.build("classify")
    long = jobs.padded(16, 128) | {"labels": short["labels"]}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    print("| step | not recorded | record() | record(times=True) |\n|---|--:|--:|--:|")
    print_cost("wrapped, 16 x 48", partial(step, ortlab.wrap(model), short, optimizer), rounds)
    print_cost("plain, 16 x 48", partial(step, model, short, optimizer), rounds)
    print_cost("plain, 16 x 128", partial(step, model, long, optimizer), rounds)
    print_agreement(partial(step, model, short, optimizer))
