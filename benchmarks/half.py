"""Measures how far gradients in bfloat16 are from those in float64, in PyTorch and on each provider.

    python -m benchmarks.half [--only CONTENDER] [--batches N] [--rows N] [--emulate] [JOB ...]

Each cell is the median relative error over batches of random tokens, with its range. Dropout is off, because its masks
differ between dtypes. `python -m benchmarks.speed --half` times the same jobs.
"""

import argparse
import copy
import statistics

import torch
from torch import Tensor, nn

from benchmarks import jobs, stand_ins
from benchmarks.speed import CONTENDERS, machine


def gradient(model: nn.Module, batch: jobs.Batch) -> Tensor:
    model.zero_grad()
    model(**batch).loss.backward()
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.grad is not None])


def with_other_tokens(batch: jobs.Batch) -> jobs.Batch:
    tokens, shift = batch["input_ids"], int(torch.randint(500, ()))
    return {
        key: each.where(each < 1000, each - shift) if each.shape == tokens.shape else each
        for key, each in batch.items()
    }


def measure(name: str, contenders: list[str], batches: int, samples: int | None) -> list[str]:
    plain, first = jobs.build(name)
    exact = copy.deepcopy(plain.eval()).double()
    models = [CONTENDERS[each](copy.deepcopy(plain)) for each in contenders]
    rows = []
    for _ in range(batches):
        batch = with_other_tokens({key: each[:samples] for key, each in first.items()})
        truth = gradient(exact, batch)
        rows.append([float((gradient(model, batch) - truth).norm() / truth.norm()) for model in models])
    return [f"{statistics.median(each):.4f} ({min(each):.4f}–{max(each):.4f})" for each in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=jobs.HALF)
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="default: ortlab")
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument("--rows", type=int, help="of each batch; all by default")
    parser.add_argument("--emulate", action="store_true", help="the numbers of a processor with bfloat16 products")
    options = parser.parse_args()
    contenders = ["eager", *(options.only or ["ortlab"])]
    print(machine(), "\n\n| job |", " | ".join(contenders), "|\n" + "|---" * (1 + len(contenders)) + "|")
    if options.emulate:
        stand_ins.replace_half_products(stand_ins.emulated)
    for name in options.jobs:
        print(f"| {name} |", " | ".join(measure(name, contenders, options.batches, options.rows)), "|", flush=True)


if __name__ == "__main__":
    main()
