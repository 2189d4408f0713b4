"""Sets the peaks that `ortlab.estimate` predicts from a small call beside those measured at 8 times its size (Linux).

    python -m benchmarks.estimate [JOB ...]
    python -m benchmarks.estimate --qlora    what an estimate for an 8B model on a GPU costs

Each peak is measured in a fresh process: the most resident memory during a later step, less what the process
holds without the step, plus the weights.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import ortlab
from benchmarks import jobs
from benchmarks.memory import status_mib
from benchmarks.speed import step
from ortlab._engine.providers.cpu import arena
from ortlab._tools.estimate.peaks import code_for

GROWTH = 8
SETTINGS = "pytorch", "checkpoint", "off", "layers"
# For each job: the axis that grows, and the part of its batch that is traced.
TRACED = {
    "classify": ("batch", (slice(4), slice(None))),
    "masked_lm": ("batch", (slice(2), slice(None))),
    "chat": ("batch", (slice(2), slice(None, None, 2))),
    "chat_as_loaded": ("batch", (slice(1), slice(None, None, 4))),  # PyTorch's bfloat16 may be very slow
    "causal_lm": ("length", (slice(1), slice(128))),
    "long": ("length", (slice(1), slice(1024))),
    "image": ("batch", (slice(1),)),
    "speech": ("batch", (slice(1),)),
}


def small_job(name: str) -> tuple[nn.Module, jobs.Batch]:
    model, batch = jobs.build(name)
    return model, {key: value[TRACED[name][1][: value.dim()]].clone() for key, value in batch.items()}


def grown(name: str, batch: jobs.Batch) -> jobs.Batch:
    return {key: torch.cat([value] * GROWTH, int(TRACED[name][0] == "length")) for key, value in batch.items()}


def print_measured(name: str, setting: str) -> None:
    model, small = small_job(name)
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    for weight in model.parameters():
        weight.detach().sum()  # weights are mapped from their file, page by page
    large = grown(name, small)
    if setting in ("pytorch", "checkpoint"):
        if setting == "checkpoint":  # by the lines that an estimate gives for it
            exec(code_for(setting, model, "model", is_wrapped=False), {"model": model})
        step(model, small)
    else:
        model = ortlab.wrap(model, recompute=setting)
        step(model, large)
    model.zero_grad()
    arena.release()  # of what the check has filled, as the second call is about to do
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    step(model, large)
    peak = status_mib("VmHWM")
    model.zero_grad()
    arena.release()
    arena.trim_heap()
    print((peak - status_mib("VmRSS")) * 2**20 + weights)


def measured(name: str, setting: str) -> float:
    command = [sys.executable, "-m", __spec__.name, "--measure", name, setting]
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # resident memory then follows live memory
    return float(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def print_qlora() -> None:
    """Llama 3.1 8B from its configuration, with LoRA on every linear layer."""
    import peft
    import transformers

    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes)).bfloat16()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tokens = torch.ones(1, 2048, dtype=torch.long)
    options = {"device": "cuda", "weights": "nf4", "optimizer": "adamw_8bit", "within": "24GiB"}
    start = time.process_time()
    estimate = ortlab.estimate(model, kwargs={"input_ids": tokens, "labels": tokens}, **options)
    estimate._repr_html_()
    print(estimate)
    print(
        f"With its plots: {time.process_time() - start:.0f} s of processor time, {status_mib('VmHWM'):.0f} MiB at most"
    )


def main(names: list[str]) -> None:
    print("| job | traced | measured at |", " | ".join(SETTINGS), "|\n" + "|---" * (3 + len(SETTINGS)) + "|")
    for name in names or TRACED:
        model, batch = small_job(name)
        estimate, axis = ortlab.estimate(model, kwargs=batch), TRACED[name][0]
        size, cells = getattr(estimate, axis), []
        for setting in SETTINGS:
            predicted, actual = estimate.peak(setting, **{axis: GROWTH * size}), measured(name, setting)
            cells.append(f"{predicted / 1e6:,.0f} / {actual / 1e6:,.0f} ({predicted / actual - 1:+.0%})")
        print(f"| {name} | {axis} {size} | {GROWTH * size} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print_measured(*sys.argv[2:])
    elif sys.argv[1:] == ["--qlora"]:
        print_qlora()
    else:
        main(sys.argv[1:])
