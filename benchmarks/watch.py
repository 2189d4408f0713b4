"""Measures what `ortlab.watch` adds to a DistilBERT step, and whether memory grows over a long run (Linux).

    python -m benchmarks.watch [time] [memory]

Times are processor time. Unwatched, checked and measured steps take turns, and one step in ten is a measured one.
Each figure is a median, with its quartiles.
"""

import statistics
import sys
import time

import torch
from torch import nn

import ortlab
from benchmarks import jobs
from benchmarks.memory import status_mib

ROUNDS = 9
STEPS = 100_000


def print_times(wraps: bool) -> None:
    model, batch = jobs.build("classify")
    model = ortlab.wrap(model) if wraps else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> float:
        start = time.process_time()
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    step()
    rounds = []
    for _ in range(ROUNDS):
        with ortlab.watch(model, every=2):
            _, checked, measured = step(), step(), step()
        rounds.append((step(), checked, measured))
    unwatched = statistics.median(each[0] for each in rounds)
    extras = [
        (checked / own - 1, measured / own - 1, (9 * checked + measured) / own / 10 - 1)
        for own, checked, measured in rounds
    ]
    quartiles = (statistics.quantiles(each) for each in zip(*extras, strict=True))
    shares = (f"{median:+.1%} ({low:+.1%} to {high:+.1%})" for low, median, high in quartiles)
    print(f"| {'wrapped' if wraps else 'plain'} | {unwatched:.2f} |", " | ".join(shares), "|", flush=True)


def print_memory() -> None:
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ortlab.watch(model) as run:
        for step in range(1, STEPS + 1):
            x = torch.randn(32, 8)
            nn.functional.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % (STEPS // 5) == 0 or step == 1000:
                print(f"{status_mib('VmRSS'):.1f} MiB after {step:,} steps", flush=True)
    print(f"{len(run.rows):,} rows, and {len(run._repr_html_()) / 1000:.0f} kB of output")


def main(parts: list[str]) -> None:
    if "memory" in parts:  # first, since memory that a large model has freed would hide growth
        print_memory()
    if "time" in parts:
        print("| model | step, s | a checked step | a measured step | by default |\n|---|---|---|---|---|")
        print_times(wraps=False)
        print_times(wraps=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["time", "memory"])
