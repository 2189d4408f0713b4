"""Small projections of large tensors, between which distances are about those between the tensors."""

import math

import torch

_WHOLE = 1 << 16  # elements, up to which a tensor stands for itself
_COLUMNS = 8191  # a prime, so that no regular pattern of errors falls into one column
_ROWS_AT_ONCE = 64


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Adds up runs of the tensor with random signs, which keeps the root mean square of any difference."""
    tensor = tensor.detach()
    if tensor.numel() <= _WHOLE or not tensor.is_floating_point():
        return tensor
    flat = tensor.reshape(-1)
    rows = len(flat) // _COLUMNS
    signs = torch.randint(2, (rows,), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    parts = zip(signs.split(_ROWS_AT_ONCE), flat[: rows * _COLUMNS].view(rows, -1).split(_ROWS_AT_ONCE), strict=True)
    total = torch.zeros(_COLUMNS, dtype=dtype, device="cpu")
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
