"""Takes out of a speed-up what is owed to the processor.

On some processors ORT's matrix products are far quicker than PyTorch's. The level speed-up is what is left if they
are equal: the time of PyTorch's products is scaled down by ORT's lead, for the share of them that ORT took over.
Where ORT's products are the slower ones, nothing is taken out.
"""

import functools
import statistics
import time
import timeit
from collections.abc import Callable

import torch
from torch import nn

import ortlab

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::_scaled_dot_product_flash_attention")


@functools.cache
@torch.no_grad()
def product_lead() -> float:
    """How many times as quick ORT is as PyTorch at one large product."""
    layer, x = nn.Linear(768, 3072, bias=False), torch.randn(1024, 768)
    wrapped, result = ortlab.wrap(layer), torch.empty(1024, 3072)

    def best(run: Callable[[], object]) -> float:
        time.sleep(0.05)  # the other side's threads stop spinning
        return min(timeit.repeat(run, number=1, repeat=3))

    in_pytorch = functools.partial(torch.mm, x, layer.weight.T, out=result)
    return statistics.median(best(in_pytorch) / best(lambda: wrapped(x)) for _ in range(41))


def _seconds_in_products(step: Callable[[], object]) -> tuple[float, float]:
    """Those that PyTorch ran, and the whole step's."""
    with torch.profiler.profile() as profile:
        step()
    seconds = {event.key: event.self_cpu_time_total / 1e6 for event in profile.key_averages()}
    return sum(each for key, each in seconds.items() if key.startswith(_PRODUCTS)), sum(seconds.values())


def level_factor(plain_step: Callable[[], object], wrapped_step: Callable[[], object]) -> float:
    in_products, whole = _seconds_in_products(plain_step)
    taken_over = max(in_products - _seconds_in_products(wrapped_step)[0], 0) / whole
    return 1 - taken_over * (1 - 1 / max(product_lead(), 1))
