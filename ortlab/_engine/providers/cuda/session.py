"""A session on a GPU: in PyTorch's memory, in order with PyTorch's streams, and with no node on the CPU.

ORT takes either a stream or an allocator from outside. With the allocator, it works on the device's default stream.
"""

import contextlib
import ctypes
import functools
import os
import re
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ortlab._base import ort_internals as runtime
from ortlab._base.errors import first_line
from ortlab._engine.providers.session import Session
from ortlab._ir.graph import SIZES, Graph
from ortlab._ir.precision import dtype_name

CUDA = "CUDAExecutionProvider"
IS_INSTALLED: bool = CUDA in runtime.ort.get_available_providers()
_ALIGNMENT = 16  # bytes, which some of ORT's kernels load at once without looking at the address
_ROOM_FOR_HANDLES = 1 << 30  # bytes; cuBLAS and cuDNN cannot take what PyTorch has cached
_NO_MEMORY = re.compile("out of memory|ALLOC_FAILED")
_UNWAITING = runtime.quiet_run_options()
_UNWAITING.add_run_config_entry("disable_synchronize_execution_providers", "1")


class _Allocator(threading.local):
    """Lends ORT blocks of PyTorch's caching allocator. ORT calls it from C, through which no exception can pass."""

    blocks: dict[int, torch.UntypedStorage] = {}
    device: torch.device
    error: BaseException | None = None

    def allocate(self, size: int) -> int | None:
        try:
            block = torch.UntypedStorage(size, device=self.device)
        except BaseException as error:
            self.error = error.with_traceback(None)
            return None
        self.blocks[block.data_ptr()] = block
        return block.data_ptr()

    def free(self, address: int) -> None:
        self.blocks.pop(address, None)

    @contextlib.contextmanager
    def serving(self, device: torch.device) -> Iterator[None]:
        """ORT counts on the device being the current one, and may leave it so."""
        self.device = device
        try:
            with torch.cuda.device(device.index):
                yield
        except runtime.EngineFailure as failure:
            if self.error is None and _NO_MEMORY.search(str(failure)):
                raise torch.OutOfMemoryError(f"CUDA out of memory in ONNX Runtime: {failure}") from None
            raise self.error or failure from None
        finally:
            self.error = None

    def adopt(self, result: torch.Tensor) -> torch.Tensor:
        """As a tensor of PyTorch's own: `record_stream` and `resize_` do not work on memory from DLPack."""
        block = self.blocks.get(result.data_ptr())
        return result.clone() if block is None else result.new_empty(0).set_(block, 0, result.shape)  # type: ignore[call-overload]


_allocator = _Allocator()
_CALLBACKS = {
    "gpu_external_alloc": ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(_allocator.allocate),
    "gpu_external_free": ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_allocator.free),
}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_CALLBACKS))  # a session may outlive this module


def _settings() -> tuple[bool, bool]:
    return torch.backends.cuda.matmul.fp32_precision == "tf32", torch.are_deterministic_algorithms_enabled()


def _open(model: bytes, options: Any, device: torch.device) -> Any:
    uses_tf32, options.use_deterministic_compute = _settings()
    addresses = {name: str(ctypes.cast(each, ctypes.c_void_p).value) for name, each in _CALLBACKS.items()}
    settings = {"device_id": str(device.index or 0), "use_tf32": str(int(uses_tf32)), **addresses}
    with _allocator.serving(device), runtime.without_log_lines():
        return runtime.open_session(model, options, **{CUDA: settings})


def _size_positions(graph: Graph) -> dict[str, np.ndarray]:
    """Where each vector of sizes is in the table. ORT would look it up on the GPU, and then wait to read it."""
    positions = {}
    for node in (each for each in graph.nodes if each.outputs[0] not in graph.outputs):
        if SIZES in node.inputs:
            positions[node.outputs[0]] = graph.constants[node.inputs[1]]
        elif node.op == "Reshape" and node.inputs[0] in positions:
            positions[node.outputs[0]] = positions[node.inputs[0]].reshape(graph.types[node.outputs[0]].shape)
    return positions


class CudaSession(Session):
    """Its runs return as soon as they are queued. It opens again when PyTorch's TF32 or determinism changes."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        positions = _size_positions(graph)
        nodes = [node for node in graph.nodes if node.outputs[0] not in positions]
        read = {name for node in nodes for name in node.inputs}  # ORT would copy any other input to the CPU
        self._read = [at for at, name in enumerate(graph.inputs) if name in read]
        self._positions = {name: each for name, each in positions.items() if name in read}
        self._graph = replace(graph, nodes=nodes, inputs=[*(graph.inputs[at] for at in self._read), *self._positions])
        super().__init__(self._graph, device, threads=1)
        self.run_options = _UNWAITING
        self._stream = torch.cuda.default_stream(device)
        weakref.finalize(self, _finish_runs, device, os.getpid()).atexit = False

    def configure(self, options: Any) -> None:
        options.enable_mem_pattern = options.enable_mem_reuse = False  # each value is freed after its last use
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")

    def create(self, model: bytes, options: Any) -> Any:
        if torch.cuda.mem_get_info(self.device)[0] < _ROOM_FOR_HANDLES:
            torch.cuda.empty_cache()
        self._opened_with = _settings()
        native = _open(model, options, self.device)
        parts = (part for part in native.get_provider_graph_assignment_info() if part.ep_name != CUDA)
        on_cpu = {node.name for part in parts for node in part.get_nodes()}
        sizes = {"", *self._positions, *self._graph.constants}  # ORT may work these out on the CPU
        for node in self._graph.nodes:
            if node.op == "Shape" or sizes.issuperset(node.inputs):
                sizes.update(node.outputs)
            elif node.name in on_cpu:
                dtype = dtype_name(self._graph.types[node.outputs[0]].dtype)
                raise runtime.EngineFailure(f"its CUDA provider would leave {node.op} in {dtype} to the CPU")
        return native

    def rest(self) -> None:
        """Each open session holds handles of cuBLAS and cuDNN, with their memory."""
        _finish_runs(self.device, os.getpid())
        self.native = None

    def run(self, tensors: Sequence[torch.Tensor], sizes: torch.Tensor) -> list[torch.Tensor]:
        if self._opened_with != _settings():
            self.rest()
        tensors = [tensors[at].clone() if tensors[at].data_ptr() % _ALIGNMENT else tensors[at] for at in self._read]
        tensors += [torch.from_numpy(np.asarray(sizes.numpy()[each])) for each in self._positions.values()]
        own, callers = self._stream, torch.cuda.current_stream(self.device.index)
        with _allocator.serving(self.device):
            if own == callers:
                return list(map(_allocator.adopt, super().run(tensors, sizes)))
            own.wait_stream(callers)
            try:
                with torch.cuda.stream(own):
                    results = list(map(_allocator.adopt, super().run(tensors, sizes)))
            finally:
                callers.wait_stream(own)
        for each in results:
            each.record_stream(callers)
        return results


def _finish_runs(device: torch.device, process: int) -> None:
    """A queued run may hold the last reference to pinned memory of its session, which CUDA forbids it to free."""
    if process == os.getpid():
        torch.cuda.synchronize(device)


@functools.cache
def problem() -> str:
    """Why the provider cannot run here, or ""."""
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"this PyTorch ({torch.__version__}) was built without CUDA"
        return "PyTorch finds no GPU; it needs NVIDIA's driver (libcuda.so.1), which `nvidia-smi` shows"
    if not hasattr(runtime.ort.InferenceSession, "get_provider_graph_assignment_info"):
        return f"ONNX Runtime {runtime.ort.__version__} is too old for it; run `ortlab runtime cuda` in a terminal"
    try:
        device = torch.device("cuda", torch.cuda.current_device())
        native = _open(runtime.SMALLEST_MODEL, runtime.session_options(1), device)
        if CUDA in native.get_providers():
            return ""
        # ORT only logs why its library did not load, so the loader is asked again.
        ctypes.CDLL(str(next(Path(runtime.ort.__file__).parent.glob("capi/*onnxruntime_providers_cuda.*"))))
    except (OSError, runtime.EngineFailure) as error:
        return f"ONNX Runtime cannot start it beside PyTorch's CUDA {torch.version.cuda} ({first_line(error)})"
    return "ONNX Runtime did not start it, and gave no reason"
