"""The forms in which a sample is run: other layouts, sizes and values."""

import math

import torch

from .harness import Compiled, GraphBreak, check, in_pytorch

_KINKS = torch.tensor([0.0, 0.0, 0.0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 6, 20, 1e-8])
_LARGE = 4096  # from this many elements on, the optimizer swaps some of ORT's kernels


def _floats(change):
    """Keeps the layout, since a compiled graph is only valid for that."""

    def changed(tensor):
        if tensor.dtype != torch.float32 or 0 in tensor.stride():
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride()).copy_(change(tensor))

    return changed


def _sprinkled(values, share):
    def change(x):
        return values.to(x.device)[torch.randint(len(values), x.shape)].where(torch.rand(x.shape) < share, x)

    return _floats(change)


VALUES = {
    "kinks and ties": _sprinkled(_KINKS, 1),
    "zeros": _floats(torch.zeros_like),
    "tails": _floats(lambda x: x * 12),
    "near zero": _floats(lambda x: x * 1e-6),
    "large mean": _floats(lambda x: x + 1000),
}
NON_FINITE = {
    "minus infinity": _sprinkled(torch.tensor([-math.inf]), 0.2),
    "NaN and infinity": _sprinkled(torch.tensor([math.nan, math.inf]), 0.1),
}


def scattered(tensor):
    """Gaps between the elements, and the axes in reverse order."""
    axes = list(range(tensor.dim()))[::-1]
    return torch.stack([tensor.permute(axes)] * 2, -1)[..., 0].permute(axes)


def resized(sample, old, new):
    """Every axis of the old size is repeated up to the new one."""

    def grow(tensor):
        for axis, size in enumerate(tensor.shape):
            tensor = tensor.index_select(axis, torch.arange(new) % old) if size == old else tensor
        return tensor

    return sample.map(grow)


def sizes_in(sample):
    return list(dict.fromkeys(size for tensor in sample.tensors for size in tensor.shape if size > 1))


def enlarged(sample):
    tensors = [each for each in (in_pytorch(sample) or {}).values() if each is not None]
    count = max((tensor.numel() for tensor in tensors), default=0)
    for size in sizes_in(sample) if 0 < count < _LARGE else ():
        repeats = max(tensor.shape.count(size) for tensor in tensors)
        grown = resized(sample, size, size * math.ceil((_LARGE / count) ** (1 / repeats)))
        if in_pytorch(grown):
            return grown
    return None


def _compiled(sample, gradients, symbolic=False):
    try:
        return Compiled(sample, gradients, symbolic)
    except GraphBreak:
        return None


def _with_all_values(compiled, sample):
    if not (compiled and compiled.targets and check(compiled, sample)):
        return 0
    runs = 1
    for seed, (name, change) in enumerate((VALUES | NON_FINITE).items()):
        if name in sample.spared:
            continue
        torch.manual_seed(seed)
        changed = sample.map(change)
        if sample.finite_weights and name in NON_FINITE:
            changed = sample.holding([changed.tensors[0], *sample.tensors[1:]])
        try:
            runs += check(compiled, changed)
        except AssertionError as error:
            raise AssertionError(f"with {name}: {error}") from None
    return runs


def as_given(sample, gradients):
    return _with_all_values(_compiled(sample, gradients), sample)


def non_contiguous(sample, gradients):
    sample = sample.map(scattered)
    compiled = _compiled(sample, gradients)
    return int(bool(compiled and compiled.targets and check(compiled, sample)))


def large(sample, gradients):
    sample = enlarged(sample)
    return _with_all_values(_compiled(sample, gradients), sample) if sample else 0


def symbolic(sample, gradients):
    """Built for the sample's sizes, and run at others too where the guards of the trace allow it."""
    sample = sample.map(torch.Tensor.contiguous)
    compiled = _compiled(sample, gradients, symbolic=True) if sizes_in(sample) else None
    if not (compiled and compiled.targets and check(compiled, sample)):
        return 0
    others = [resized(sample, size, new) for size in sizes_in(sample) for new in (size + 1, 2 * size, size - 1)]
    return 1 + sum(check(compiled, other) for other in others if compiled.accepts(other))


FORMS = as_given, non_contiguous, large, symbolic  # each returns how many comparisons ORT took part in
