"""Measures what training adds to the peak of a fresh process, first step included (Linux).

    python -m benchmarks.process [JOB ...]

Imports and weights are loaded before the count starts, and the allocator is left as a user has it.
"""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import jobs
from benchmarks.memory import status_mib
from benchmarks.speed import CONTENDERS, build, step

COLUMNS = "ortlab", "checkpoint", "layers"


def print_peaks(name: str, contender: str) -> None:
    model, args = build(name)
    model = CONTENDERS[contender](model)
    for weight in model.parameters():
        weight.detach().sum()  # weights are mapped from their file, page by page
    loaded = status_mib("VmRSS")
    for _ in range(3):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        step(model, args)
        print(status_mib("VmHWM") - loaded)


def print_creep() -> None:
    """After a step at the longest length, shorter ones in any order should need no more."""
    model, _ = jobs.build("classify")
    model = CONTENDERS["ortlab"](model)
    for lengths in [127, 128, 128], torch.randint(16, 129, (60,)).tolist():
        for length in lengths:
            step(model, jobs.padded(8, length) | {"labels": torch.randint(2, (8,))})
        print(status_mib("VmHWM"))


def in_new_process(*words: str) -> list[float]:
    command = [sys.executable, "-m", __spec__.name, *words]
    return [float(line) for line in subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()]


def main(names: list[str]) -> None:
    header = ["job", "eager, MiB", *COLUMNS, "ortlab's first step against later ones"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name in names or ["classify", "chat", "causal_lm", "long", "image"]:
        eager = max(in_new_process("--peaks", name, "eager"))
        peaks = {
            each: in_new_process("--peaks", name, each) for each in COLUMNS if (name, each) != ("image", "checkpoint")
        }
        shares = [f"{max(peaks[each]) / eager:.2f}" if each in peaks else "" for each in COLUMNS]
        first, *later = peaks["ortlab"]
        print(f"| {name} | {eager:.0f} |", " | ".join(shares), f"| {first / max(later):.2f} |", flush=True)
    longest, mixed = in_new_process("--creep")
    print(f"\n60 steps of changing length raise the peak of {longest:.0f} MiB by {mixed - longest:.0f} MiB.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--peaks", name, contender]:
            print_peaks(name, contender)
        case ["--creep"]:
            print_creep()
        case names:
            main(names)
