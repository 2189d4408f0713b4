"""Times ortlab beside eager PyTorch and torch.compile, taking turns, and prints a Markdown table.

    python -m benchmarks.speed [--eval] [--only CONTENDER] [--baseline CONTENDER] [WORKLOAD ...]

Each cell is the median speed-up over the baseline, by default eager PyTorch, with its quartiles.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import ortlab
from benchmarks import workloads
from ortlab._ort_internals import ort

CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "ortlab": ortlab.wrap,
    "fast": lambda model: ortlab.wrap(model, fast=True),
    "gradients=torch": lambda model: ortlab.wrap(model, gradients="torch"),
    "torch.compile": torch.compile,  # type: ignore[dict-item]
    "cheap": lambda model: ortlab.wrap(model, recompute="cheap"),
    "50%": lambda model: ortlab.wrap(model, recompute="50%"),
    "layers": lambda model: ortlab.wrap(model, recompute="layers"),
}
DEFAULT = ["ortlab", "fast", "torch.compile"]
TURN_SECONDS = 0.1


def step(model: nn.Module, args: Sequence[Tensor]) -> float:
    model.zero_grad()
    start = time.perf_counter()
    with torch.set_grad_enabled(model.training):
        loss = model(*args)
    if model.training:
        loss.backward()
    return time.perf_counter() - start


def turn(model: nn.Module, args: Sequence[Tensor], repeats: int = 1) -> float:
    time.sleep(0.05)  # the other side's threads stop spinning
    step(model, args)
    return statistics.median(step(model, args) for _ in range(repeats))


def matrix_rate() -> float:
    """The best FLOP/s that either engine reaches on one large product."""
    layer, x = nn.Linear(2048, 2048, bias=False).eval(), torch.randn(2048, 2048)
    return 2 * 2048**3 / min(turn(each, [x]) for each in (layer, ortlab.wrap(layer)) for _ in range(5))


def product_flops(model: nn.Module, args: Sequence[Tensor]) -> int:
    """Of matrix products and convolutions, by PyTorch's count, with attention and LSTMs written out."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with (
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        FlopCounterMode(display=False) as counter,
    ):
        step(model, args)
    return counter.get_total_flops()


def measure(name: str, contenders: Sequence[str], options: argparse.Namespace, rate: float) -> dict[str, float]:
    plain, args = workloads.build(name)
    baseline = CONTENDERS[options.baseline](plain.train(not options.eval))
    models = {each: CONTENDERS[each](copy.deepcopy(plain)) for each in contenders}
    first = {each: step(model, args) for each, model in models.items()}
    repeats = max(1, round(TURN_SECONDS / turn(baseline, args)))
    times = [[turn(model, args, repeats) for model in (baseline, *models.values())] for _ in range(options.rounds)]
    seconds, floor = statistics.median(row[0] for row in times), product_flops(plain, args) / rate
    cells, medians = [name, f"{seconds * 1e3:.3g}", f"{floor * 1e3:.3g}"], {}
    for column, each in enumerate(contenders, 1):
        low, medians[each], high = statistics.quantiles([row[0] / row[column] for row in times], n=4)
        cells.append(f"**{medians[each]:.2f}** ({low:.2f}–{high:.2f})")
    print("|", " | ".join([*cells, " / ".join(f"{each:.1f}" for each in first.values())]), "|", flush=True)
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=workloads.NAMES)
    parser.add_argument("--only", action="append", choices=CONTENDERS, help=f"default: {', '.join(DEFAULT)}")
    parser.add_argument("--baseline", choices=CONTENDERS, default="eager")
    parser.add_argument("--eval", action="store_true", help="eval mode under no_grad")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    contenders, rate = options.only or DEFAULT, matrix_rate()
    warnings.simplefilter("ignore")
    versions = f"torch {torch.__version__}, ORT {ort.__version__}"
    print(f"{versions}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s\n")
    header = ["workload", f"{options.baseline}, ms", "floor, ms", *contenders, "first step, s"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    rows = [measure(name, contenders, options, rate) for name in options.workloads]
    means = [f"**{statistics.geometric_mean(row[each] for row in rows):.2f}**" for each in contenders]
    print("| geometric mean | | |", " | ".join(means), "| |")


if __name__ == "__main__":
    main()
