"""Measures how far gradients in bfloat16 are from those in float64, in PyTorch and on each provider.

    python -m benchmarks.half [--only CONTENDER] [--batches N] [--rows N] [--emulate] [JOB ...]

Each cell is the median relative error over batches of random tokens, with its range. Dropout is off, because its masks
differ between dtypes. `python -m benchmarks.speed --half` times the same jobs.
"""

import argparse
import copy
import statistics
import warnings

import torch
from torch import Tensor, nn

from benchmarks import jobs
from benchmarks.speed import CONTENDERS, machine
from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.providers.openvino import session
from ortlab._engine.run.check import RegionCheck
from ortlab._ir.builder import Builder, Term
from ortlab._ir.graph import Graph, Node

_KERNELS = torch.library.Library("aten", "IMPL")


class Emulated:
    """Sums in float32 and rounds once, as the hardware does. OpenVINO's own emulation takes forty times as long."""

    def __init__(self, form: session.Form, *_: object) -> None:
        self.form = form

    def run(self, tensors: list[Tensor], _: Tensor) -> list[Tensor]:
        a, b, *bias = (each.float() for each in tensors)
        product = (a.mT if self.form.flips[0] else a) @ (b.mT if self.form.flips[1] else b)
        return [sum(bias, product).to(self.form.dtype)]


def _first_term(r: Rewriter, node: Node, factors: list[Term]) -> Term | None:
    def first(x: Term, axis: int) -> Term:
        flip = r.made_by(x, "Transpose")
        return flip.inputs[0].narrow(1 - axis, 0, 1).apply("Transpose", perm=[1, 0]) if flip else x.narrow(axis, 0, 1)

    is_half_product = node.op == "MatMul" and factors[0].dtype == torch.bfloat16
    return first(factors[0], 1) * first(factors[1], 0) if is_half_product else None


def use_stand_ins() -> None:
    """In PyTorch and in OpenVINO, each product of bfloat16 matrices gives only the first term of its sums.

    All tensors keep their sizes, and emulation adds neither its time nor its buffers. The numbers mean nothing.
    """
    whole = session.graph_of

    def graph_of(form: session.Form) -> Graph:
        rewriter = Rewriter(Builder.resuming(whole(form)))
        rewriter.apply(_first_term)
        return rewriter.g.graph

    def mm(a: Tensor, b: Tensor) -> Tensor:
        result = a.new_empty(len(a), b.shape[1])
        return torch.mul(a[:, :1], b[:1], out=result) if a.dtype == torch.bfloat16 else torch.mm(a, b, out=result)

    bfloat16.has_instructions = lambda: True
    session.graph_of = graph_of
    RegionCheck._fault = lambda *_: ""  # type: ignore[method-assign, assignment]
    with warnings.catch_warnings(action="ignore"):
        _KERNELS.impl("mm", mm, "CPU")
        _KERNELS.impl("addmm", lambda bias, a, b: mm(a, b).add_(bias), "CPU")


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
        bfloat16.has_instructions = lambda: True
        session.OpenVinoSession = Emulated  # type: ignore[assignment, misc]
    for name in options.jobs:
        print(f"| {name} |", " | ".join(measure(name, contenders, options.batches, options.rows)), "|", flush=True)


if __name__ == "__main__":
    main()
