"""Stands in for the quantized layers of bitsandbytes: what they store, and what they allocate to compute."""

import math
from collections import Counter
from typing import Any

import torch
from torch import nn

from ortlab._base.torch_internals import fakes

FORMATS = "nf4", "int8"
_BLOCK = 64  # 4-bit weights that share a scale
_SCALES_A_BLOCK = 256  # with double quantization, scales of a byte that share one of four


def quantized_layers(model: nn.Module, weights: str | None) -> dict[nn.Module, str]:
    """Those that are quantized, or that `weights` would quantize, with their formats.

    As in transformers, the head and tied weights stay as they are. So do adapters, which train beside frozen layers.
    """
    modules: list[Any] = list(model.modules())
    plain = [each for each in modules if weights and (type(each) is nn.Linear or type(each).__name__ == "Conv1D")]
    owners = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    has_head = plain and hasattr(model, "get_output_embeddings")
    head = (modules[0].get_output_embeddings() or plain[-1]) if has_head else None
    layers = [each for each in plain if owners[id(each.weight)] == 1 and each is not head]
    found = dict.fromkeys([each for each in layers if not each.weight.requires_grad] or layers, weights or "")
    for layer in (each for each in modules if isinstance(each, nn.Linear)):
        kind = {"Params4bit": "nf4", "Int8Params": "int8"}.get(type(layer.weight).__name__)
        if kind and not getattr(layer.weight, "has_fp16_weights", False):
            found[layer] = kind
    return found


class PackedLinear(nn.Module):
    """Its fake weight has as many bytes as the real one with its scales."""

    def __init__(self, layer: Any, kind: str, bias: Any, faker: fakes.Faker, host: torch.device, on_gpu: bool) -> None:
        super().__init__()
        is_linear = isinstance(layer, nn.Linear)  # or else the Conv1D of transformers
        self.shape = (layer.out_features, layer.in_features) if is_linear else (layer.nf, layer.nx)
        self.kind = kind
        self.on_gpu = on_gpu
        self.compute_dtype = getattr(layer, "compute_dtype", layer.weight.dtype) if kind == "nf4" else None
        count = math.prod(self.shape)
        scale_bytes = 1 + 4 / _SCALES_A_BLOCK if getattr(layer.weight, "compress_statistics", True) else 4
        nbytes = count / 2 + count / _BLOCK * scale_bytes if kind == "nf4" else count + 4 * self.shape[0]
        self.weight = nn.Parameter(faker.empty([math.ceil(nbytes)], torch.uint8, host), requires_grad=False)
        self.bias = bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = _PackedProduct.apply(x.to(self.compute_dtype or x.dtype), self.bias, self)
        return result.to(x.dtype) if self.kind == "nf4" else result


class _PackedProduct(torch.autograd.Function):
    """Each pass unpacks the weight anew, so it is never saved."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: PackedLinear) -> torch.Tensor:
        ctx.layer = layer
        ctx.dtype = x.dtype
        if layer.kind == "int8":
            ctx.x = x  # bitsandbytes holds it in this way, which no checkpoint can free
            if layer.on_gpu:  # it multiplies the bytes as they are, and sums them in 32 bits
                scratch = x.new_empty((*x.shape[:-1], x.shape[-1] + 4 * layer.shape[0]), dtype=torch.uint8)
                return nn.functional.linear(x, scratch.new_empty((), dtype=x.dtype).expand(layer.shape))
        return nn.functional.linear(x, x.new_empty(layer.shape))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        needs_x, needs_bias, _ = ctx.needs_input_grad
        grad = grad.to(ctx.dtype)
        of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if needs_bias else None
        return grad @ grad.new_empty(ctx.layer.shape) if needs_x else None, of_bias, None
