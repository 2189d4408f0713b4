"""Measures what training adds to the peak of a fresh process, first step included (Linux).

    python -m benchmarks.process [--only CONTENDER] [--lengths] [--stand-ins] [JOB ...]

Imports and weights are loaded before the count starts, and the allocator is left as a user has it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import jobs
from benchmarks.memory import status_mib
from benchmarks.speed import CONTENDERS, build, machine, step
from benchmarks.stand_ins import use_stand_ins

COLUMNS = "ortlab", "checkpoint", "layers"
LENGTHS = 20


def print_peaks(name: str, contender: str, lengths: int) -> None:
    """Of each of three steps, and then of all steps on shorter texts together."""
    model, args = build(name)
    model = CONTENDERS[contender](model)
    for weight in model.parameters():
        weight.detach().sum()  # weights are mapped from their file, page by page
    loaded = status_mib("VmRSS")
    for _ in range(3):
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        step(model, args)
        print(status_mib("VmHWM") - loaded)
    if isinstance(args, dict) and "input_ids" in args:
        for cut in (torch.randperm(lengths) + 1).tolist():
            step(model, {key: each[:, :-cut].contiguous() if each.dim() == 2 else each for key, each in args.items()})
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["classify", "chat", "causal_lm", "long", "image"])
    parser.add_argument("--only", action="append", choices=CONTENDERS, help=f"default: {', '.join(COLUMNS)}")
    parser.add_argument("--lengths", action="store_true", help=f"also the peak after {LENGTHS} other lengths")
    parser.add_argument("--stand-ins", action="store_true", help="as if the processor had bfloat16 products")
    options = parser.parse_args()
    columns, lengths = options.only or COLUMNS, str(LENGTHS * options.lengths)
    header = ["job", "eager, MiB", *columns, f"{columns[0]}'s first step against later ones"]
    print(machine(), "\n\n|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name in options.jobs:
        measured = (each for each in ("eager", *columns) if (name, each) != ("image", "checkpoint"))
        peaks = {each: in_new_process("--peaks", name, each, lengths, str(options.stand_ins)) for each in measured}
        first, *later = peaks[columns[0]][:3]
        for label, steps in [(name, 3), (f"{name}, {lengths} lengths", 4)][: 1 + options.lengths]:
            eager = max(peaks["eager"][:steps])
            shares = [f"{max(peaks[each][:steps]) / eager:.2f}" if each in peaks else "" for each in columns]
            print(f"| {label} | {eager:.0f} |", " | ".join(shares), f"| {first / max(later):.2f} |", flush=True)
    if not options.only:
        longest, mixed = in_new_process("--creep")
        print(f"\n60 steps of changing length raise the peak of {longest:.0f} MiB by {mixed - longest:.0f} MiB.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--peaks", name, contender, lengths, stand_ins]:
            if stand_ins == "True":
                use_stand_ins()
            print_peaks(name, contender, int(lengths))
        case ["--creep"]:
            print_creep()
        case _:
            main()
