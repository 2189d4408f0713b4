"""What it means to agree with PyTorch: for a new region, for an exported file, and in a comparison.

Large tensors are judged by sketches: small projections, between which distances are about those between the tensors.
"""

import math
from dataclasses import dataclass

import torch

from ortlab._ir.graph import Graph

_WHOLE = 1 << 16  # elements, up to which a tensor stands for itself
_COLUMNS = 8191  # a prime, so that no regular pattern of errors falls into one column
_ROWS_AT_ONCE = 64
_GRADIENT_TOLERANCE = 2e-3
_ROUGH_TOLERANCE = 3e-2  # rounding puts a few activations on the other side of a kink, which changes their gradient
_KINKED = {"Relu", "LeakyRelu", "Clip", "Abs", "MaxPool", "ReduceMax", "ReduceMin"}
_FEW_ELEMENTS = 256  # between so few, either side may be the closer one by luck
NOISE = 1e-5  # of the largest gradient, for gradients that are zero but for rounding


@dataclass(frozen=True, slots=True)
class Judge:
    """How far from PyTorch's a tensor may be, as a share of its scale."""

    result_tolerance: float
    gradient_tolerance: float
    luck: float  # where the dtype cannot hold the answer: times PyTorch's own error from float64
    least_error: float = 0.0  # which counts as none there

    @classmethod
    def of_region(cls, graph: Graph, half: torch.dtype | None, elements: int) -> "Judge":
        rounding = 2 * torch.finfo(half).eps if half else 0
        luck = 1.5 if half and elements > _FEW_ELEMENTS else 10
        return cls(max(2e-3, rounding), max(_gradient_tolerance(graph), rounding), luck, least_error=1e-7)

    @classmethod
    def of_file(cls, graph: Graph, has_half: bool) -> "Judge":
        if has_half:
            return cls(_ROUGH_TOLERANCE, _ROUGH_TOLERANCE, luck=10)
        return cls(2e-4, _gradient_tolerance(graph), luck=10)

    @classmethod
    def of_comparison(cls, dtype: torch.dtype) -> "Judge":
        """A comparison shows the user the worst element, so this is for that, and not for a root mean square."""
        tolerance = max(1e-3, 8 * torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0)
        return cls(tolerance, tolerance, luck=2)

    def allowed(self, scale: float, largest_gradient: float | None = None) -> float:
        """The error that passes: for a result or, given the scale of the largest gradient, for a gradient."""
        if largest_gradient is None:
            return self.result_tolerance * scale
        return self.gradient_tolerance * scale + NOISE * largest_gradient

    def is_as_close(self, actual: torch.Tensor | None, own: torch.Tensor | None, exact: torch.Tensor | None) -> bool:
        """Whether `actual` is about as close to the answer in float64 as PyTorch's `own` result is."""
        return distance(actual, exact) < self.luck * distance(own, exact) + self.least_error


def _gradient_tolerance(graph: Graph) -> float:
    return _ROUGH_TOLERANCE if any(node.op in _KINKED for node in graph.nodes) else _GRADIENT_TOLERANCE


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Adds up runs of the tensor with random signs, which keeps the root mean square of any difference."""
    tensor = tensor.detach()
    if tensor.numel() <= _WHOLE or not tensor.is_floating_point():
        return tensor
    flat = tensor.reshape(-1)
    rows = len(flat) // _COLUMNS
    signs = torch.randint(2, (rows,), generator=torch.Generator(flat.device).manual_seed(0), device=flat.device) * 2 - 1
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    parts = zip(signs.split(_ROWS_AT_ONCE), flat[: rows * _COLUMNS].view(rows, -1).split(_ROWS_AT_ONCE), strict=True)
    total = flat.new_zeros(_COLUMNS, dtype=dtype)
    for some_signs, part in parts:
        total += some_signs.to(dtype) @ part.to(dtype)
    total[: len(flat) % _COLUMNS] += flat[rows * _COLUMNS :]
    return total / math.sqrt(rows)


def size_of(tensor: torch.Tensor) -> float:
    """The root mean square of the finite entries."""
    return float(torch.linalg.vector_norm(tensor.double().nan_to_num(0, 0, 0))) / math.sqrt(tensor.numel())


def distance(actual: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """For floats, a root mean square that leaves out what is not finite in `expected`. Else the share that differs."""
    if actual is None or expected is None:
        return 0 if actual is expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return 0 if torch.equal(actual, expected) else int(torch.count_nonzero(actual != expected)) / expected.numel()
    difference = torch.where(expected.isfinite(), actual.double() - expected.double(), 0)
    return size_of(difference) if difference.isfinite().all() else math.inf
