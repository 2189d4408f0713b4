"""Intel's OpenVINO, as a plugin of mainline ORT. It multiplies bfloat16 in hardware, which ORT's own kernels cannot.

It gets only the products. A session of its own keeps every buffer for good, and shares none with another. The rest is
also quicker on ORT's kernels, since OpenVINO fuses no conversion where sizes change, and rounds to bfloat16 wrongly.
"""

import torch

from ortlab._engine.providers.cpu import CpuProvider, bfloat16
from ortlab._engine.providers.session import Session
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import CONVOLUTIONS, MATRIX_PRODUCTS, Fragment
from ortlab._ir.graph import Graph

from .products import with_products_handed_over
from .session import IS_INSTALLED, obstacle

__all__ = ["IS_INSTALLED", "OpenVinoProvider"]

_MOST_THREADS = 16  # of ORT's own kernels: there is a session between any two products, and each has its own pool


class OpenVinoProvider(CpuProvider):
    """The CPU provider, with each product on OpenVINO."""

    name = "openvino"
    has_half_products = staticmethod(bfloat16.is_multiplied_in_hardware)

    def objection(self, fragment: Fragment, is_chosen: bool) -> str:
        names = {call.name for call in fragment.calls}
        if names & CONVOLUTIONS:
            return "OpenVINO is slow on convolutions whose weights change"
        if "grouped_product" in names:
            return "OpenVINO cannot read the loop over experts"
        if not names & MATRIX_PRODUCTS:
            return "it has no matrix product for OpenVINO to speed up"
        if not is_chosen and not bfloat16.is_multiplied_in_hardware(fragment):
            return "OpenVINO pays only where the processor multiplies bfloat16"
        return obstacle()

    def handicap(self, fragment: Fragment) -> str:
        return ""

    def prepare(self, graph: Graph, sizes: Bindings, live_rows: Bindings, threads: int) -> Graph:
        handed_over = with_products_handed_over(graph, threads, self.uses_arena)
        return super().prepare(handed_over, sizes, live_rows, min(threads, _MOST_THREADS))

    def open(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> Session:
        return super().open(graph, device, min(threads, _MOST_THREADS), profile_prefix)
