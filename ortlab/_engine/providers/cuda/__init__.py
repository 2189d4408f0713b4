"""ORT's CUDA kernels, on the GPU that holds the tensors.

ORT keeps the products and the arithmetic around them. What would wait for the device, add up in a random order, or
take many passes over memory where PyTorch has one kernel, is PyTorch's.
"""

import collections
import functools
import timeit
from collections.abc import Sequence
from typing import Any

import torch

from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.gradient.fusions import delay_expansion, fuse_products, join_sums
from ortlab._engine.lower.lowering import WOULD_WAIT
from ortlab._engine.providers.base import Provider
from ortlab._engine.providers.session import Session
from ortlab._ir.fragment import MATRIX_PRODUCTS, VIEWS, Fragment
from ortlab._ir.graph import LIVE_ROWS, RESHAPES, SIZES, Graph, Node

from . import session
from .kernels import hand_over, replace_inexact_kernel, with_sums_early
from .narrowing import narrowed

_UNTRIED = (
    "The CUDA provider has not been run on a real GPU yet. Each region is checked against PyTorch when it is new."
)
_BEING_CAPTURED = Fallback(Cause.UNSUPPORTED, "a CUDA graph is being captured, and ORT works on another stream")
_BETTER_IN_PYTORCH = "on a GPU, PyTorch's own kernel for it is the better one"
_TOO_LIGHT = "it is no matrix product or only one, and on a GPU a run of ORT would cost more than it could save"
_FUSED_IN_PYTORCH = """
    attention batch_norm group_norm instance_norm dropout_ avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
""".split()  # noqa: SIM905
_KERNELS = RESHAPES | {  # those that a rule may write
    *("Transpose", "Slice", "Expand", "Concat", "Cast", "Where", "Trilu", "Range", "DequantizeLinear"),
    *("Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Mod", "Min", "Neg", "Abs", "Floor", "Ceil", "Round", "Clip"),
    *("Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu"),
    *("Gelu", "FastGelu", "QuickGelu", "Softmax", "LogSoftmax", "LayerNormalization"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN"),
}
_FOR_FLOATS = {"ReduceSum", "Pad"}
_LAUNCH = 5e-6  # seconds
_SIDE = 2048  # of the squares that are timed


class CudaProvider(Provider):
    """Its runs are only queued, so nothing that it does in a steady step reads a value."""

    name = device_type = "cuda"
    device_name = "the GPU"
    must_be_named = True
    is_asynchronous = True
    fuses_dropout = True
    scales_products = False  # a half product would round the factor
    rounds_factors = True
    longest_sum = 1 << 62  # its sums are trees
    most_elements = 2**31 - 2**16  # the last block of threads counts past the end
    refused_operators = dict.fromkeys(_FUSED_IN_PYTORCH, _BETTER_IN_PYTORCH)
    by_choice = frozenset({_BETTER_IN_PYTORCH, WOULD_WAIT})
    passes: Sequence[Any] = (hand_over, replace_inexact_kernel, fuse_products, join_sums, delay_expansion)

    problem = staticmethod(session.problem)

    def __init__(self) -> None:
        self._unread: collections.deque[tuple[torch.cuda.Event, torch.Tensor, str]] = collections.deque()

    def node_refusal(self, graph: Graph, node: Node) -> str:
        if node.op == "Gather":  # of any other, the gradient is a scatter, which adds in a random order
            is_known = SIZES in node.inputs or node.place.stands_for == LIVE_ROWS
        else:
            is_known = node.op in _KERNELS or (
                node.op in _FOR_FLOATS and graph.types[node.outputs[0]].dtype.is_floating_point
            )
        return "" if is_known else _BETTER_IN_PYTORCH

    def handicap(self, fragment: Fragment) -> str:
        """Dropout stays, since outside a region its mask would be kept as floats."""
        work = [name for call in fragment.calls if (name := call.name) not in {*VIEWS, "autocast"}]
        has_product_and_more = len(work) > 1 and not MATRIX_PRODUCTS.isdisjoint(work)
        return "" if has_product_and_more or "dropout" in work else _TOO_LIGHT

    def has_half_products(self, fragment: Fragment) -> bool:
        return True

    def prepare(self, graph: Graph, *_: Any) -> Graph:
        return with_sums_early(narrowed(graph))

    def open(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> Session:
        return session.CudaSession(graph, device)

    def run_region(self, region: Any, call: Any) -> Any:
        if is_capturing():
            return region.in_pytorch(call, _BEING_CAPTURED)
        call.log.note(_UNTRIED)
        return region.run(call)

    def seconds(self, op: str, work: int) -> float:
        is_product = op == "MatMul"
        return _LAUNCH + work / (_SIDE**2 * (2 * _SIDE if is_product else 1)) * _seconds_a_square(self, is_product)

    def digest(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sums of its rows and of its columns, as bits, so that a NaN equals itself."""
        x = torch.atleast_2d(tensor.detach())
        dtype = torch.float32 if x.is_floating_point() else torch.int64
        sums = x.sum(-1, dtype=dtype).flatten(), x.sum(list(range(x.dim() - 1)), dtype=dtype)
        return torch.cat(sums).view(torch.int32)

    def expect_equal(self, digest: Any, earlier: Any, complaint: str, may_wait: bool) -> torch.Tensor | None:
        differs = (digest != earlier).any()
        if may_wait:
            return super().expect_equal(bool(differs), False, complaint, may_wait)
        on_host = differs.to("cpu", non_blocking=True)
        self._unread.append((torch.cuda.current_stream(digest.device).record_event(), on_host, complaint))
        return differs

    def before_program(self) -> None:
        while self._unread and not is_capturing() and self._unread[0][0].query():
            _, differs, complaint = self._unread.popleft()
            if differs:
                self._unread.clear()
                raise RuntimeError(f"the gradients of an earlier backward pass on the GPU are NaN: {complaint}")


def is_capturing() -> bool:
    """Whether PyTorch is recording a CUDA graph, during which nothing may wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _seconds_a_square(provider: Provider, is_product: bool) -> float:
    """Of a product or a sum in float32. PyTorch's kernels stand in for ORT's, which use the same library and memory."""
    square = torch.zeros(_SIDE, _SIDE, dtype=torch.float32, device=provider.device)

    def run() -> None:
        (torch.mm if is_product else torch.add)(square, square)
        provider.wait(square.device)

    with torch.autocast(provider.device_type, enabled=False):
        return min(timeit.repeat(run, number=1, repeat=5))
