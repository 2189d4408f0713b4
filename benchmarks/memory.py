"""Measures activation memory from outside, as a share of eager PyTorch's (Linux).

    python -m benchmarks.memory [WORKLOAD ...]

The figure is how much the process's peak resident memory grows with the batch: fixed costs cancel, and no
allocator can hide anything.
"""

import os
import subprocess
import sys
from pathlib import Path

import ortlab
from benchmarks import workloads
from benchmarks.speed import step

SPECS = "off", "cheap", "50%", "layers"


def status_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def print_peak(name: str, spec: str, scale: str) -> None:
    model, args = workloads.build(name, int(scale))
    model = model if spec == "eager" else ortlab.wrap(model, recompute=spec)
    for _ in range(2):
        step(model, args)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    step(model, args)
    print(status_mib("VmHWM"))


def activation_mib(name: str, spec: str) -> float:
    def peak(scale: int) -> float:
        command = [sys.executable, "-m", __spec__.name, "--peak", name, spec, str(scale)]
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # resident memory then follows live memory
        return float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout.split()[-1])

    return (peak(4) - peak(2)) / 2


def main(names: list[str]) -> None:
    print("| workload | eager, MiB |", " | ".join(SPECS), "|\n" + "|---" * (2 + len(SPECS)) + "|")
    for name in names or ["gpt", "bert"]:
        eager = activation_mib(name, "eager")
        print(
            f"| {name} | {eager:.0f} |", " | ".join(f"{activation_mib(name, spec) / eager:.2f}" for spec in SPECS), "|"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print_peak(*sys.argv[2:])
    else:
        main(sys.argv[1:])
