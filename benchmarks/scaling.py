"""Long runs, deep models, large batches and changing lengths (Linux).

python -m benchmarks.scaling
"""

import subprocess
import sys
import time

import torch

import ortlab
from benchmarks import workloads
from benchmarks.memory import status_mib
from benchmarks.speed import step, turn


def loading() -> None:
    script = """
import IPython, time
shell, start = IPython.InteractiveShell.instance(), time.perf_counter()
shell.run_line_magic("load_ext", "ortlab")
print(f"%load_ext ortlab: {time.perf_counter() - start:.2f} s")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def deep_model() -> None:
    model, args = ortlab.wrap(workloads.GPT(depth=48)), workloads.build("gpt")[1]
    print(f"48 blocks: first step {step(model, args):.1f} s, then {step(model, args):.1f} s")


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
    for measure in loading, deep_model, toggles, long_run, large_batch, new_lengths:
        measure()
