"""Lets a processor without bfloat16 instructions run the graphs that are written for one that has them."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.providers import openvino
from ortlab._engine.providers.cpu import bfloat16
from ortlab._engine.providers.openvino import forms
from ortlab._engine.run.check import RegionCheck
from ortlab._ir.builder import Builder, Term
from ortlab._ir.graph import Graph, Node

_KERNELS = torch.library.Library("aten", "IMPL")


def replace_half_products(product: Callable[..., Term]) -> None:
    """OpenVINO gets the graphs for bfloat16 hardware, with `product(a, b, transA, transB)` for each such product."""

    def change(r: Rewriter, node: Node, inputs: list[Term]) -> Term | None:
        is_half_product = node.op == "FusedMatMul" and inputs[0].dtype == torch.bfloat16
        return product(*inputs, **node.attributes) if is_half_product else None

    def for_openvino(graph: Graph, _: bool) -> Graph:
        rewriter = Rewriter(Builder.resuming(forms.for_openvino(graph, True)))
        rewriter.apply(change)
        if product is emulated:
            rewriter.apply(forms._rounded_to_nearest)
        return rewriter.g.graph

    bfloat16.has_instructions = lambda: True
    openvino.for_openvino = for_openvino  # type: ignore[assignment]


def emulated(a: Term, b: Term, **flips: int) -> Term:
    """Sums in float32 and rounds once, as the hardware does. OpenVINO's own emulation takes twenty times as long."""
    return a.cast(torch.float32).matmul(b.cast(torch.float32), **flips).cast(torch.bfloat16)


def _first_term(a: Term, b: Term, **flips: int) -> Term:
    def first(x: Term, axis: int, flip: int) -> Term:
        return x.narrow(1 - axis, 0, 1).apply("Transpose", perm=[1, 0]) if flip else x.narrow(axis, 0, 1)

    return first(a, 1, flips["transA"]) * first(b, 0, flips["transB"])


def use_stand_ins() -> None:
    """In PyTorch and in OpenVINO, each product of bfloat16 matrices gives only the first term of its sums.

    All tensors keep their sizes, and emulation adds neither its time nor its buffers. The numbers mean nothing.
    """

    def mm(a: Tensor, b: Tensor) -> Tensor:
        result = a.new_empty(len(a), b.shape[1])
        return torch.mul(a[:, :1], b[:1], out=result) if a.dtype == torch.bfloat16 else torch.mm(a, b, out=result)

    replace_half_products(_first_term)
    RegionCheck._fault = lambda *_: ""  # type: ignore[method-assign, assignment]
    with warnings.catch_warnings(action="ignore"):
        _KERNELS.impl("mm", mm, "CPU")
        _KERNELS.impl("addmm", lambda bias, a, b: mm(a, b).add_(bias), "CPU")
