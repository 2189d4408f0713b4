"""How far a contender's numbers are from PyTorch's, and where."""

import math
from collections.abc import Mapping

import torch

from ..records import Difference
from .task import Run, Watcher
from .tensors import named_inputs, named_tensors

Tensors = Mapping[str, torch.Tensor]

_TOLERANCE = 1e-3
# A gradient that is zero on paper (a key's bias, a bias before a norm) is all rounding noise, so a tensor is never
# measured against less than this share of the largest of its kind.
_SMALLEST_SCALE = {"gradients": 1e-2}


class Numbers(Watcher):
    """Copies of what one step produced."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.groups: dict[str, dict[str, torch.Tensor]] = {"outputs": {}, "gradients": {}, "buffers": {}}

    def after_backward(self) -> None:  # now, since the user's step may go on to clip or clear them
        self._add("gradients", _gradients(dict(self._model.named_parameters())))

    def finish(self, run: Run) -> None:
        loss = {} if run.loss is None else {"loss": run.loss}
        outputs = {name: each for name, each in named_tensors(run.output, "output").items() if each is not run.loss}
        self._add("outputs", loss | outputs)
        self._add("gradients", _gradients(named_inputs(run.inputs)))
        self._add("buffers", dict(self._model.named_buffers()))

    def _add(self, group: str, tensors: Tensors) -> None:
        self.groups[group] |= {name: tensor.detach().to_dense().clone() for name, tensor in tensors.items()}


def differences(expected: Numbers, found: Numbers) -> dict[str, Difference]:
    return {
        group: largest_difference(tensors, found.groups[group], _SMALLEST_SCALE.get(group, 0.0))
        for group, tensors in expected.groups.items()
        if tensors or found.groups[group]
    }


def largest_difference(expected: Tensors, found: Tensors, smallest_scale: float = 0.0) -> Difference:
    """Errors are relative to the largest magnitude in PyTorch's tensor."""
    for name in sorted(expected.keys() ^ found.keys()):
        return _mismatch(f"{name} ({'missing' if name in expected else 'PyTorch has none'})")
    scales = {name: _magnitude(tensor) for name, tensor in expected.items()}
    floor = smallest_scale * max(scales.values())
    each = (_difference(name, expected[name], found[name], max(scales[name], floor)) for name in expected)
    return max(each, key=lambda difference: difference.relative / difference.tolerance)


def _difference(name: str, expected: torch.Tensor, found: torch.Tensor, scale: float) -> Difference:
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return _mismatch(f"{name} ({found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)})")
    tolerance = _TOLERANCE
    if expected.is_floating_point() or expected.is_complex():
        tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    else:  # counts and indices are either equal or wrong
        expected, found, scale = expected.long(), found.long(), 1.0
    alike = (expected == found) | (expected.isnan() & found.isnan())
    if alike.all():
        return Difference(name, 0.0, 0.0, tolerance)
    errors = (expected - found).abs().masked_fill_(alike, 0).nan_to_num_(math.inf, math.inf)
    position = [int(index) for index in torch.unravel_index(errors.argmax(), errors.shape)]
    error = float(errors.max())
    return Difference(f"{name}{position or ''}", error, error / scale if scale else math.inf, tolerance)


def _mismatch(where: str) -> Difference:
    return Difference(where, math.inf, math.inf, _TOLERANCE)


def _magnitude(tensor: torch.Tensor) -> float:
    if tensor.numel() == 0 or tensor.dtype == torch.bool:
        return 0.0
    return float(tensor.abs().nan_to_num_(0, 0).max())


def _gradients(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {f"{name}.grad": each.grad for name, each in tensors.items() if each.is_leaf and each.grad is not None}
