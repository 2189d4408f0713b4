"""Times ortlab beside eager PyTorch and torch.compile, taking turns, and prints a Markdown table.

    python -m benchmarks.speed [--eval] [--only CONTENDER] [--baseline CONTENDER] [--jobs | --half | NAME ...]

Each cell is the median speed-up over the baseline, by default eager PyTorch, with its quartiles. For ortlab the level
speed-up follows, which holds on other processors too: see benchmarks/level.py. The contender "ortlab" takes
the default provider, and "cpu" and "openvino" name one.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ortlab
from benchmarks import jobs, workloads
from benchmarks.level import level_factor, product_lead
from benchmarks.stand_ins import use_stand_ins
from ortlab._base.ort_internals import ort
from ortlab._engine.providers.cpu import bfloat16

Arguments = Sequence[Tensor] | jobs.Batch


def checkpointed(model: Any) -> nn.Module:
    model.gradient_checkpointing_enable({"use_reentrant": False})  # transformers' own
    return model


CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "ortlab": ortlab.wrap,
    "cpu": lambda model: ortlab.wrap(model, provider="cpu"),
    "openvino": lambda model: ortlab.wrap(model, provider="openvino"),
    "fast": lambda model: ortlab.wrap(model, fast=True),
    "gradients=torch": lambda model: ortlab.wrap(model, gradients="torch"),
    "torch.compile": torch.compile,  # type: ignore[dict-item]
    "checkpoint": checkpointed,
    "cheap": lambda model: ortlab.wrap(model, recompute="cheap"),
    "50%": lambda model: ortlab.wrap(model, recompute="50%"),
    "layers": lambda model: ortlab.wrap(model, recompute="layers"),
}
DEFAULT = ["ortlab", "fast", "torch.compile"]
TURN_SECONDS = 0.1
COLD_CACHES_MATTER_BELOW = 0.25  # seconds a step


def build(name: str) -> tuple[nn.Module, Arguments]:
    return workloads.build(name) if name in workloads.NAMES else jobs.build(name)


def step(model: nn.Module, args: Arguments) -> float:
    model.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(model.training):
        loss = model(**args).loss if isinstance(args, dict) else model(*args)
    if model.training:
        loss.backward()
    return time.perf_counter() - start


def turn(model: nn.Module, args: Arguments, repeats: int = 1) -> float:
    time.sleep(0.05)  # the other side's threads stop spinning
    if (first := step(model, args)) > COLD_CACHES_MATTER_BELOW:
        return first
    return statistics.median(step(model, args) for _ in range(repeats))


def measure(name: str, contenders: Sequence[str], options: argparse.Namespace) -> dict[str, float]:
    plain, args = build(name)
    models = {each: CONTENDERS[each](copy.deepcopy(plain.train(not options.eval))) for each in contenders}
    baseline = CONTENDERS[options.baseline](plain)
    first = {each: step(model, args) for each, model in models.items()}
    step(baseline, args)
    repeats = max(1, round(TURN_SECONDS / turn(baseline, args)))
    times = [[turn(model, args, repeats) for model in (baseline, *models.values())] for _ in range(options.rounds)]
    cells, medians = [name, f"{statistics.median(row[0] for row in times) * 1e3:.4g}"], {}
    for column, (each, model) in enumerate(models.items(), 1):
        low, medians[each], high = statistics.quantiles([row[0] / row[column] for row in times], n=4)
        cells.append(f"{medians[each]:.2f} ({low:.2f}–{high:.2f})")
        if each == "ortlab":
            cells[-1] += f" on {ortlab.report(model).provider or 'PyTorch'}"
        if has_level(each, options):
            factor = level_factor(partial(step, baseline, args), partial(step, model, args))
            medians[f"{each}, level"] = medians[each] * factor
            cells.append(f"**{medians[each] * factor:.2f}**")
    print("|", " | ".join([*cells, " / ".join(f"{each:.1f}" for each in first.values())]), "|", flush=True)
    return medians


def has_level(contender: str, options: argparse.Namespace) -> bool:
    """ORT's lead is measured in float32, on the default provider."""
    is_comparable = options.baseline == "eager" and not options.half
    return is_comparable and contender not in ("eager", "checkpoint", "torch.compile", "openvino")


def machine() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name")
    products = "with" if bfloat16.has_instructions() else "without"
    versions = f"torch {torch.__version__}, ORT {ort.__version__}"
    return f"{name}, {products} bfloat16 products; {versions}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=workloads.NAMES)
    parser.add_argument("--jobs", action="store_true", help="the pretrained models of benchmarks/jobs.py")
    parser.add_argument("--half", action="store_true", help="those of them that are in bfloat16")
    parser.add_argument("--only", action="append", choices=CONTENDERS, help=f"default: {', '.join(DEFAULT)}")
    parser.add_argument("--baseline", choices=CONTENDERS, default="eager")
    parser.add_argument("--eval", action="store_true", help="eval mode under no_grad")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--stand-ins", action="store_true", help="bfloat16 products take no time on either side")
    options = parser.parse_args()
    if options.stand_ins:
        use_stand_ins()
    contenders = options.only or DEFAULT
    warnings.simplefilter("ignore")
    print(f"{machine()}; ORT's products are {product_lead():.2f} times as quick\n")
    columns = [column for each in contenders for column in ([each, "level"] if has_level(each, options) else [each])]
    header = ["workload", f"{options.baseline}, ms", *columns, "first step, s"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    names = (*jobs.PADDED, *jobs.DENSE) if options.jobs else jobs.HALF if options.half else options.workloads
    rows = [measure(name, contenders, options) for name in names]
    means = [f"**{statistics.geometric_mean(row[each] for row in rows):.2f}**" for each in rows[0]]
    print("| geometric mean | |", " | ".join(means), "| |")


if __name__ == "__main__":
    main()
