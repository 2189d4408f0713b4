"""How quickly PyTorch computes on a device. Each rate is measured once a process, when first needed."""

import functools
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._engine import providers

_REPEATS = 5
_LONG_ENOUGH = 2e-3  # seconds, for one run on a device whose speed is unknown
_MOST_DOUBLINGS = 7
_SHORT_CHAIN = 50  # operators


@dataclass(frozen=True, slots=True)
class PyTorchRates:
    """Of one device and dtype."""

    flops_a_second: float  # in matrix products
    bytes_a_second: float  # read and written by other operators
    seconds_an_operator: float  # that a checkpoint adds, whatever the size


def pytorch_rates(device: torch.device, dtype: torch.dtype) -> PyTorchRates:
    if device == providers.ABSENT_GPU:  # round figures for a card of 24 GB
        return PyTorchRates(100e12 if dtype.itemsize < 4 else 30e12, 800e9, 10e-6)
    device = providers.computing_device(device)
    return _pytorch_rates(device, dtype if dtype.is_floating_point else torch.float32, torch.get_num_threads())


@functools.cache
def _pytorch_rates(device: torch.device, dtype: torch.dtype, threads: int) -> PyTorchRates:
    provider = providers.for_device(device)

    def timed(run: Callable[[], object]) -> float:
        def finished() -> None:
            run()
            provider.wait(device)

        return min(timeit.repeat(finished, number=1, repeat=_REPEATS))  # other work can only slow a run down

    def rate(operator: Callable[..., torch.Tensor], work: Callable[[int], int]) -> float:
        """On ever larger squares, until a run is long enough to time."""
        for size in (32 << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
            square = torch.full((size, size), 0.01, dtype=dtype, device=device)
            if (seconds := timed(functools.partial(operator, square, square))) > _LONG_ENOUGH:
                break
            if operator is torch.mul and square.nbytes >= provider.cache_bytes:
                break
        return work(size) / seconds

    def chain(x: torch.Tensor) -> torch.Tensor:
        return functools.reduce(torch.mul, [x] * (_SHORT_CHAIN + 1))

    with private_autograd(), torch.autocast(device.type, enabled=False):
        x = torch.ones(1, dtype=dtype, device=device, requires_grad=True)
        plain = timed(lambda: chain(x).backward())
        rebuilding = timed(lambda: checkpoint(chain, x, use_reentrant=False).backward())
        return PyTorchRates(
            rate(torch.mm, lambda size: 2 * size**3),
            rate(torch.mul, lambda size: 2 * size**2 * dtype.itemsize),
            max(rebuilding - plain, plain / 2) / _SHORT_CHAIN,
        )
