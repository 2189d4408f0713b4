"""How far a contender's numbers are from PyTorch's, and where."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch

from ortlab._base.nested import named_inputs, named_tensors
from ortlab._engine.agreement import NOISE, Judge
from ortlab._tools.comparison.findings import Difference, furthest
from ortlab._tools.float64 import HalfPrecisionSpotter, in_float64

from .bench import Bench, Engaged

Tensors = Mapping[str, torch.Tensor]
Numbers = Mapping[str, Tensors]  # copies of the "outputs", "gradients" and "buffers" of one step

_IN_FLOAT32 = Judge.of_comparison(torch.float32)
_UNRELATED = 0.5  # of a tensor's scale
# A gradient that is zero on paper (a key's bias, a bias before a norm) is all rounding noise, so a tensor is never
# measured against less than this share of the largest of its kind.
_SMALLEST_SCALE = {"gradients": NOISE / _IN_FLOAT32.gradient_tolerance}


class Float64Run(NamedTuple):
    """What a step in half precision is measured from, since two such runs differ by their rounding."""

    numbers: Numbers
    dtype: torch.dtype  # of the half precision


def numbers_of(bench: Bench, engaged: Engaged) -> Numbers:
    gradients: dict[str, torch.Tensor] = {}

    def take_gradients(tensors: Tensors) -> None:
        leaves = {name: each for name, each in tensors.items() if each.is_leaf}
        gradients.update(_copies({f"{name}.grad": each.grad for name, each in leaves.items() if each.grad is not None}))

    # Those of the weights are taken at once, since the user's step may go on to clip or clear them.
    run = bench.step(engaged, after_backward=lambda: take_gradients(dict(bench.model.named_parameters())))
    take_gradients(named_inputs(run.inputs))
    loss = {} if run.loss is None else {"loss": run.loss}
    outputs = {name: each for name, each in named_tensors(run.output, "output").items() if each is not run.loss}
    buffers = dict(bench.model.named_buffers())
    return {"outputs": _copies(loss | outputs), "gradients": gradients, "buffers": _copies(buffers)}


def float64_run(bench: Bench) -> Float64Run | None:
    """None unless the step computes in half precision."""
    bench.rewind()
    with HalfPrecisionSpotter() as spotter:
        bench.step(bench.plain)
    if spotter.dtype is None:
        return None
    bench.rewind()
    with in_float64(bench.model):
        return Float64Run(numbers_of(bench, bench.plain), spotter.dtype)


def not_finite(numbers: Numbers) -> list[str]:
    """The tensors that hold NaN, or infinity where it cannot be a mask or a bound."""
    found = []
    for group, tensors in numbers.items():
        for name, each in tensors.items():
            is_strict = group == "gradients" or name == "loss"
            if each.is_floating_point() and (~each.isfinite() if is_strict else each.isnan()).any():
                found.append(name)
    return found


def differences(expected: Numbers, found: Numbers, exact: Float64Run | None) -> dict[str, Difference]:
    worst = {}
    for group, tensors in expected.items():
        smallest_scale = _SMALLEST_SCALE.get(group, 0.0)
        if tensors or found[group]:
            worst[group] = largest_difference(tensors, found[group], smallest_scale)
            if exact and math.isfinite(worst[group].relative):
                beside = _beside_pytorch(tensors, found[group], smallest_scale, exact.numbers[group], exact.dtype)
                worst[group] = beside or worst[group]
    return worst


def _beside_pytorch(
    expected: Tensors, found: Tensors, smallest_scale: float, exact: Tensors, dtype: torch.dtype
) -> Difference | None:
    """The tensor whose error is largest beside PyTorch's own. None if the float64 run took another course."""
    if any(name not in exact or exact[name].shape != tensor.shape for name, tensor in expected.items()):
        return None
    floor = smallest_scale * max(map(_magnitude, exact.values()))

    def error(name: str, tensors: Tensors) -> Difference:
        reference = exact[name].double() if exact[name].is_floating_point() else exact[name]
        return _difference(name, reference, tensors[name].to(reference.dtype), max(_magnitude(reference), floor))

    own = {name: error(name, expected).relative for name in expected}
    if not median(own.values()) < _UNRELATED:
        return None
    # A small tensor's error is a matter of luck, so none is held to less than is usual, or than one rounding.
    least = max(median(own.values()), torch.finfo(dtype).eps / 2)
    luck = Judge.of_comparison(dtype).luck
    return furthest(
        replace(error(name, found), tolerance=luck * max(own[name], least), pytorch=own[name])
        for name in expected
        if math.isfinite(own[name])
    )


def largest_difference(expected: Tensors, found: Tensors, smallest_scale: float = 0.0) -> Difference:
    """Errors are relative to the largest magnitude in PyTorch's tensor."""
    if one_sided := expected.keys() ^ found.keys():
        name = min(one_sided)
        return _mismatch(f"{name} ({'missing' if name in expected else 'PyTorch has none'})")
    scales = {name: _magnitude(tensor) for name, tensor in expected.items()}
    floor = smallest_scale * max(scales.values())
    return furthest(_difference(name, expected[name], found[name], max(scales[name], floor)) for name in expected)


def _difference(name: str, expected: torch.Tensor, found: torch.Tensor, scale: float) -> Difference:
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return _mismatch(f"{name} ({found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)})")
    tolerance = Judge.of_comparison(expected.dtype).result_tolerance
    if not (expected.is_floating_point() or expected.is_complex()):  # counts and indices are either equal or wrong
        expected, found = expected.long(), found.long()
        scale = 1.0
    alike = (expected == found) | (expected.isnan() & found.isnan())
    if alike.all():
        return Difference(name, 0.0, 0.0, tolerance)
    errors = (expected - found).abs().masked_fill_(alike, 0).nan_to_num_(math.inf, math.inf)
    position = [int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]
    error = float(errors.max())
    return Difference(f"{name}{position or ''}", error, error / scale if scale else math.inf, tolerance)


def _mismatch(where: str) -> Difference:
    return Difference(where, math.inf, math.inf, _IN_FLOAT32.result_tolerance)


def _magnitude(tensor: torch.Tensor) -> float:
    if tensor.numel() == 0 or tensor.dtype == torch.bool:
        return 0.0
    return float(tensor.abs().nan_to_num_(0, 0).max())


def _copies(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {name: each.detach().to_dense().clone() for name, each in tensors.items()}
