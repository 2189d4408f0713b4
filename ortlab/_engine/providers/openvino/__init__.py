"""Intel's OpenVINO, as a plugin of mainline ORT. It multiplies bfloat16 in hardware, and fuses elementwise chains.

It gets whole passes, at a cost in memory. To hand it each product alone takes a millisecond, as its threads and ORT's
take turns, and that is more than bfloat16 saves.
"""

import functools
import importlib
import importlib.util
import json
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from ortlab._base import ort_internals as runtime
from ortlab._base.errors import first_line
from ortlab._base.processor import processor
from ortlab._engine.gradient.fusions import delay_expansion, fuse_products, join_sums
from ortlab._engine.gradient.rewriting import Rewriter
from ortlab._engine.providers.cpu import CpuProvider, CpuSession, arena, bfloat16
from ortlab._engine.providers.cpu.kernels import replace_slow_kernel
from ortlab._engine.providers.session import KERNEL_TIME, Session
from ortlab._engine.recompute.costs import Costs
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import CONVOLUTIONS, MATRIX_PRODUCTS, Fragment
from ortlab._ir.graph import Graph, Node
from ortlab._ir.inference import ONNX_TYPES

from . import nodes
from .forms import for_openvino

_PLUGIN = "onnxruntime_ep_openvino"
# Each new length compiles kernels of a third of a megabyte. By default a session keeps 5,000, and the process 1,024.
_KERNELS_OF_A_SESSION = 8
_KERNELS_OF_THE_PROCESS = 64
_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_PRODUCT = "(float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }"
_compiled: weakref.WeakSet["OpenVinoSession"] = weakref.WeakSet()
_heap_has_gaps = threading.Event()
IS_INSTALLED = hasattr(runtime.ort, "register_execution_provider_library") and bool(importlib.util.find_spec(_PLUGIN))
_first_process = functools.cache(os.getpid)  # to use OpenVINO


def _is_forked() -> bool:
    """A child would wait for ever on the threads that OpenVINO had in its parent."""
    return _first_process() != os.getpid()


def _add_openvino(options: Any, device: Any, threads: int) -> None:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # keeps each node in the dtype that it is written in
        "INFERENCE_NUM_THREADS": str(threads),
        "NUM_STREAMS": "1",
        "ENABLE_CPU_PINNING": "NO",
        "ENABLE_HYPER_THREADING": "YES",  # or it would take fewer threads than it is given
        "CPU_RUNTIME_CACHE_CAPACITY": str(_KERNELS_OF_A_SESSION),
    }
    options.add_provider_for_devices([device], {"load_config": json.dumps({"CPU": settings})})


def _bound_kernel_cache(device: Any) -> None:
    """OpenVINO's copy of oneDNN reads the variable once, for its first kernel. PyTorch's copy is not to see it."""
    options = runtime.session_options(threads=1)
    _add_openvino(options, device, threads=1)
    os.environ[_CAPACITY] = str(_KERNELS_OF_THE_PROCESS)
    try:
        runtime.open_session(runtime.parse_model(_PRODUCT), options)
    finally:
        del os.environ[_CAPACITY]


@functools.cache
def _device() -> Any:
    """OpenVINO's own handle on the processor, or why there is none."""
    plugin = importlib.import_module(_PLUGIN)

    def find() -> Any:
        own = (each for each in runtime.ort.get_ep_devices() if each.ep_name == plugin.get_ep_name())
        return next((each for each in own if each.ep_metadata.get("ov_device") == "CPU"), None)

    try:
        if not find():  # the user may have registered it
            runtime.ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
        if find() and _CAPACITY not in os.environ:
            _bound_kernel_cache(find())
    except Exception as error:  # ORT's errors share no base
        return f"OpenVINO does not load ({first_line(error)})"
    return find() or "OpenVINO does not support this processor"


class OpenVinoSession(CpuSession):
    """OpenVINO keeps a session's buffers until it closes, and shares none. So it closes when it seems spent.

    It writes its results into the arena, where they share memory with those of ORT's own kernels.
    """

    def __init__(self, graph: Graph, *args: Any, uses_arena: bool, call_started: float) -> None:
        self._graph = graph
        self._last_table: list[int] = []
        dims = (dim for name in graph.inputs for dim in graph.types[name].shape)
        self._changing = len(sympy.Tuple(*dims).free_symbols)
        for earlier in list(_compiled):  # a trace with more symbolic sizes takes the place of one with fewer
            if earlier._changing < self._changing and earlier._last_start < call_started:
                earlier.rest()
        rewritten = for_openvino(graph, bfloat16.has_instructions())
        super().__init__(rewritten, *args, uses_arena=uses_arena)
        self.outputs = graph.outputs
        self._results = [rewritten.types[name] for name in self._fetched]
        self._places = {dim: at for at, dim in enumerate(graph.size_table)}
        if any(not isinstance(dim, int) and dim not in self._places for each in self._results for dim in each.shape):
            self._results = []  # a count of live rows is only known afterwards
        if not self._options.enable_profiling:
            _compiled.add(self)

    def configure(self, options: Any) -> None:
        super().configure(options)
        options.intra_op_num_threads = 1  # OpenVINO has threads of its own
        _add_openvino(options, _device(), self.threads)

    def create(self, model: bytes, options: Any) -> Any:
        native = super().create(model, options)
        arena.trim_heap()  # of what the compiler has freed
        return native

    def allocate(self, sizes: torch.Tensor) -> Sequence[Any]:
        table = sizes.tolist()
        if table != self._last_table:  # OpenVINO's buffers move as sizes change, and leave gaps in the heap
            self._last_table = table
            _heap_has_gaps.set()
        found = {}
        for name, each in zip(self._fetched, self._results, strict=False):
            shape = [dim if isinstance(dim, int) else table[self._places[dim]] for dim in each.shape]
            found[name] = runtime.empty_value(
                shape, ONNX_TYPES[each.dtype], self.device, self._uses_arena and arena.MEMORY
            )
        return [found[name] for name in self._fetched] if found else []

    def run(self, tensors: Sequence[torch.Tensor], sizes: torch.Tensor) -> list[torch.Tensor]:
        return self._after_fork.run(tensors, sizes) if _is_forked() else super().run(tensors, sizes)

    @functools.cached_property
    def _after_fork(self) -> Session:
        return CpuSession(self._graph, self.device, self.threads, uses_arena=self._uses_arena)

    def rest(self) -> None:
        self.native = None

    def node_seconds(self, bindings: Bindings) -> dict[str, float]:
        """OpenVINO fuses and renames nodes, so the times of its products and of the rest are shared out by FLOPs."""
        events = self.profile()
        costs = Costs(self._graph, bindings)
        kernels = [(each["args"]["ov_node_type"], each["dur"]) for each in events if "ov_node_type" in each["args"]]
        whole = min((each["dur"] for each in events if each["name"].endswith(KERNEL_TIME)), default=0) * 1e-6
        in_products = sum(dur for kind, dur in kernels if kind == "MatMul") / max(sum(dur for _, dur in kernels), 1)
        seconds: dict[str, float] = {}
        for is_heavy, share in (True, in_products), (False, 1 - in_products):
            flops = {node.name: costs.flops(node) for node in self._graph.nodes if node.is_heavy == is_heavy}
            seconds |= {name: whole * share * each / max(sum(flops.values()), 1) for name, each in flops.items()}
        return seconds if whole else {}


def _without_branches(r: Rewriter, node: Node, inputs: list[Any]) -> Any:
    """The CPU provider's quick form of Where is a branch, which would end OpenVINO's session."""
    return None if node.op in ("Where", "ReluGrad") else replace_slow_kernel(r, node, inputs)


class OpenVinoProvider(CpuProvider):
    """Runs each product with the arithmetic around it. Its graphs stay fit for ORT's own kernels, which do the rest."""

    name = "openvino"
    passes = (fuse_products, join_sums, delay_expansion, _without_branches)
    has_gradient_kernels = False
    fuses_nodes = True
    cuts = staticmethod(nodes.cuts)
    has_half_products = staticmethod(bfloat16.is_multiplied_in_hardware)
    _call_started = 0.0

    def problem(self) -> str:
        return "" if processor().runs_openvino else "OpenVINO runs only on Intel's processors"

    def objection(self, fragment: Fragment, is_chosen: bool) -> str:
        names = {call.name for call in fragment.calls}
        if names & CONVOLUTIONS:
            return "OpenVINO is slow on convolutions whose weights change"
        if "grouped_product" in names:
            return "OpenVINO cannot read the loop over experts"
        if not names & {*MATRIX_PRODUCTS, "attention"}:
            return "it has no matrix product for OpenVINO to speed up"
        if any(meta.dtype == torch.float16 for meta in fragment.metas):
            return "OpenVINO would not round to float16 as PyTorch does"
        if not is_chosen and not bfloat16.is_multiplied_in_hardware(fragment):
            return "OpenVINO needs more memory, which pays only where the processor multiplies bfloat16"
        if _is_forked():
            return "OpenVINO's threads do not survive a fork"
        return self.problem() or (_device() if isinstance(_device(), str) else "")

    def handicap(self, fragment: Fragment) -> str:
        return ""

    def before_program(self) -> None:
        self._call_started = time.perf_counter()
        if _heap_has_gaps.is_set():
            _heap_has_gaps.clear()
            self.trim_heap()

    def prepare(self, graph: Graph, sizes: Bindings, live_rows: Bindings, threads: int) -> Graph:
        """Puts each size into the table, from which a session learns the shapes of its results before it runs."""
        dims = dict.fromkeys(
            dim for node in graph.nodes for name in node.outputs if name for dim in graph.types[name].shape
        )
        changing = (dim for dim in dims if not isinstance(dim, int) and dim.free_symbols <= sizes.keys())
        graph.size_table.extend([dim for dim in changing if dim not in graph.size_table])
        return graph

    def open(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> Session:
        if nodes.suits_openvino(graph, graph.nodes) and not _is_forked():
            return OpenVinoSession(
                graph, device, threads, profile_prefix, uses_arena=self.uses_arena, call_started=self._call_started
            )
        return super().open(graph, device, threads, profile_prefix)
