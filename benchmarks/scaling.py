"""First steps, long runs, large batches and changing lengths (Linux).

python -m benchmarks.scaling [NAME ...]
"""

import subprocess
import sys
import time
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

import ortlab
from benchmarks import jobs, workloads
from benchmarks.memory import status_mib
from benchmarks.speed import step, turn
from ortlab._engine.run.lookahead import Lookahead
from ortlab._engine.run.rows import RowSkipper


def loading() -> None:
    script = """
import IPython, time
shell, start = IPython.InteractiveShell.instance(), time.perf_counter()
shell.run_line_magic("load_ext", "ortlab")
print(f"%load_ext ortlab: {time.perf_counter() - start:.2f} s")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def cpu_seconds(model: torch.nn.Module, *args: Any, **kwargs: Any) -> float:
    """Of one step. The processor's time, so that other work on the machine does not count."""
    model.zero_grad()
    start = time.process_time()
    result = model(*args, **kwargs)
    getattr(result, "loss", result).backward()
    return time.process_time() - start


def depths() -> None:
    args = workloads.build("gpt")[1]
    cpu_seconds(ortlab.wrap(workloads.GPT(depth=1)), *args)  # the first trace of a process also imports much
    for depth, length in (2, 256), (32, 255):  # at an equal length, the 32 would be spared their check
        model, args = ortlab.wrap(workloads.GPT(depth=depth)), tuple(each[:, :length].contiguous() for each in args)
        first, later = cpu_seconds(model, *args), cpu_seconds(model, *args)
        print(f"{depth} blocks: first step {first:.2f} s, of which {first - later:.2f} s are not in a later one")


class Recurrence(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        hidden = torch.zeros_like(sequence[0])
        for item in sequence:
            hidden = torch.tanh(self.inner(hidden) + self.outer(item))
        return hidden.square().mean()


def long_loop() -> None:
    plain, sequence = Recurrence(), torch.randn(1000, 16, 64)
    model = ortlab.wrap(plain)
    first, later, eager = (cpu_seconds(each, sequence) for each in (model, model, plain))
    print(f"a loop of 1,000 steps: first step {first:.2f} s, then {later:.2f} s; PyTorch {eager:.2f} s")


def first_steps() -> None:
    for name in (*jobs.PADDED, *jobs.DENSE):
        plain, batch = jobs.build(name)
        model = ortlab.wrap(plain)
        print(f"{name}: the first step adds {cpu_seconds(model, **batch) - cpu_seconds(model, **batch):.1f} s")


def dense_batches() -> None:
    """What it costs to look for rows to skip where there are none. Timing whole steps could not show so little."""
    for name in "mlp", "gpt", "llama":
        plain, args = workloads.build(name)
        model, looks = ortlab.wrap(plain), list[float]()
        turn(model, args)
        with timed(Lookahead, "look", looks), timed(RowSkipper, "is_worthwhile", looks):
            seconds = sum(step(model, args) for _ in range(10))
        print(f"{name}: looking for rows to skip takes {sum(looks) / seconds:.1%} of a step")


def timed(kind: type, name: str, seconds: list[float]) -> AbstractContextManager[object]:
    method = getattr(kind, name)

    def run(*args: Any) -> Any:
        start, result = time.perf_counter(), method(*args)
        seconds.append(time.perf_counter() - start)
        return result

    return mock.patch.object(kind, name, run)


def toggles() -> None:
    model, args = ortlab.wrap(workloads.GPT(depth=12)), workloads.build("gpt")[1]
    step(model, args)
    for spec in "cheap", "50%", "layers":
        start = time.perf_counter()
        ortlab.set_recompute(model, spec)
        solved = time.perf_counter() - start
        step(model, args)
        print(f"12 blocks, to {spec}: {solved + ortlab.transitions(model)[-1].seconds:.2f} s with its new sessions")


def long_run() -> None:
    model = ortlab.wrap(workloads.GPT(depth=2, width=64, dropout=0.1))
    optimizer, resident = torch.optim.AdamW(model.parameters()), []
    for index in range(1, 2201):
        step(model, list(torch.randint(1000, (2, 4, 16 + index % 48))))
        optimizer.step()
        if index in (200, 2200):
            resident.append(status_mib("VmRSS"))
    print(f"2,000 steps of changing length: resident memory changes by {resident[1] - resident[0]:+.1f} MiB")


def large_batch() -> None:
    figures = []
    for scale in 1, 10:
        plain, args = workloads.build("gpt", scale)
        model = ortlab.wrap(plain)
        figures.append((turn(model, args, 3), ortlab.plans(model).summary.stash_bytes))
    print(
        "ten times the batch: {:.1f} times the time, {:.1f} times the stash".format(
            *(b / a for a, b in zip(*figures, strict=True))
        )
    )


def new_lengths() -> None:
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = ortlab.wrap(workloads.HubLoss(DistilBertForSequenceClassification(DistilBertConfig())))
    extras = []
    for length in 16, 20, 24, 28, 32, 36:
        args = torch.randint(30000, (2, length)), torch.ones(2, length, dtype=torch.long), torch.tensor([0, 1])
        extras.append(step(model, args) - step(model, args))
    print("DistilBERT, seconds that each new length adds:", ", ".join(f"{extra:.2f}" for extra in extras))


if __name__ == "__main__":
    measures = loading, depths, long_loop, first_steps, dense_batches, toggles, long_run, large_batch, new_lengths
    for measure in measures:
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure()
