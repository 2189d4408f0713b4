"""Values and sizes that come only after a region has passed its check on small, mild inputs."""

import math

import torch

from .forms import resized, sizes_in
from .harness import check, in_pytorch, outcome

_BOUNDS = -1, 0, 1
_TINY = torch.finfo(torch.float32).tiny


def _drawn(values):
    return lambda shape: values[torch.randint(len(values), shape)]


def _signed(draw):
    return lambda shape: draw(shape) * (torch.randint(2, shape) * 2 - 1)


SATURATING = {
    "values near saturation": _signed(lambda shape: torch.rand(shape) * 15 + 4),
    "values far in the tails": _signed(lambda shape: torch.rand(shape) * 80),
    "denormals": lambda shape: torch.rand(shape) * 1e-38 + 1e-42,
}
EXACT = {
    "ones": torch.ones,
    "whole numbers": lambda shape: torch.randint(-9, 10, shape).float(),
    "squares": lambda shape: torch.randint(60, shape).float() ** 2,
    "powers of two": _drawn(2.0 ** torch.arange(-20, 21)),
    "powers of ten": _drawn(10.0 ** torch.arange(11)),
}
STEADY = {"one value": lambda shape: torch.full(shape, 0.1), "positive values": lambda shape: torch.rand(shape) + 0.1}
VAST_INTEGERS = {
    "integers past 2**31": _signed(lambda shape: torch.randint(2**31, 2**32, shape)),
    "integers past 2**53": _signed(lambda shape: torch.randint(2**53, 2**55, shape)),
}


def filled(sample, draw, dtype=torch.float32):
    """Keeps the layouts, since a compiled graph is only valid for those. Later integer tensors may be indices."""
    changed = sample.map(lambda each: torch.empty_like(each).copy_(draw(each.shape)) if each.dtype == dtype else each)
    if dtype == torch.int64 and not in_pytorch(changed):
        return sample.holding([changed.tensors[0], *sample.tensors[1:]])
    return changed


def grown(sample, compiled, elements):
    """For each size that the trace leaves free, the sample with about so many elements in its largest tensor."""
    for size in sizes_in(sample):
        doubled = resized(sample, size, 2 * size)
        if compiled.accepts(doubled) and (after := in_pytorch(doubled)):
            before = in_pytorch(sample)
            growth = [(each.numel(), after[name].numel()) for name, each in before.items() if each is not None]
            factor = min((elements / old) ** (1 / math.log2(new / old)) for old, new in growth if new > old)
            large = resized(sample, size, size * max(int(factor), 2))
            if compiled.accepts(large):
                yield large


def _results(found):
    return {name: each.detach() for name, each in found.items() if "result" in name and each.is_floating_point()}


def check_ranges(compiled, sample):
    """A result that PyTorch keeps on one side of -1, 0 or 1 must stay there: a root or a logarithm may follow."""
    found = _results(outcome(compiled, sample))
    for name, expected in _results(in_pytorch(sample)).items():
        for bound in _BOUNDS:
            for is_past in torch.gt, torch.lt:
                strays = found[name][is_past(found[name], bound) & (found[name].abs() > _TINY)]
                assert is_past(expected, bound).any() or not len(strays), f"{strays[0]:.9g} is past {bound}: {sample}"


def check_exact_values(compiled, sample):
    """A whole number that PyTorch gives in float32 and in float64 alike must be met: `floor` or `==` may follow."""
    found = _results(outcome(compiled, sample))
    wide = _results(in_pytorch(sample.map(lambda each: each.double() if each.is_floating_point() else each)) or {})
    for name, expected in _results(in_pytorch(sample)).items():
        is_whole = (expected == wide.get(name, expected)) & (expected == expected.round()) & (expected.abs() < 2**20)
        missed = is_whole & (found[name] != expected)
        assert not missed.any(), f"{found[name][missed][0]:.9g}, not {expected[missed][0]:.9g}: {sample}"


def hunt(compiled, sample, elements, rounded=False):
    """Returns how many comparisons ORT took part in. A `rounded` operator need not meet exact values."""
    assert check(compiled, sample), f"ORT did not run {sample}"
    wide = next(grown(sample, compiled, elements // 64), sample)
    trials = [(name, filled(wide, draw), check_ranges) for name, draw in SATURATING.items()]
    trials += [(name, filled(wide, draw), None if rounded else check_exact_values) for name, draw in EXACT.items()]
    for large in grown(sample, compiled, elements):
        trials += [(name, filled(large, draw), None) for name, draw in STEADY.items()]
    if all(each.dtype != torch.float32 for each in sample.tensors):
        trials = [(name, filled(wide, draw, torch.int64), None) for name, draw in VAST_INTEGERS.items()]
    runs, faults = 0, []
    for name, late, also in trials:
        try:
            if check(compiled, late):
                runs += 1
                if also:
                    also(compiled, late)
        except AssertionError as error:
            faults.append(f"with {name}: {str(error).splitlines()[0]}")
    assert not faults, "\n".join(faults)
    return runs
