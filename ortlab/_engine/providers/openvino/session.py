"""OpenVINO's sessions. Each holds one product, and serves every region that has one of its form."""

import functools
import importlib
import importlib.util
import json
import os
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from ortlab._base import ort_internals as runtime
from ortlab._base.errors import first_line
from ortlab._engine.providers.cpu import CpuSession, arena
from ortlab._ir.builder import Builder, Term
from ortlab._ir.dims import Shape, replaced
from ortlab._ir.graph import Graph, Type
from ortlab._ir.inference import ONNX_TYPES

_PLUGIN = "onnxruntime_ep_openvino"
# Each new shape compiles a kernel of a third of a megabyte. By default a session keeps 5,000, and the process 1,024.
_MOST_KERNELS = "32"
_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_PRODUCT = "(float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, x) }"
_TILE = 32  # numbers in bfloat16 that AMX reads at once
IS_INSTALLED = hasattr(runtime.ort, "register_execution_provider_library") and bool(importlib.util.find_spec(_PLUGIN))
_first_process = functools.cache(os.getpid)  # to use OpenVINO


class Form(NamedTuple):
    """What tells one product's session from another's."""

    dtype: torch.dtype
    ranks: tuple[int, int]
    flips: tuple[bool, bool]  # whether each factor is transposed
    has_bias: bool
    result: Shape | None  # A fixed one is written in place. Any other is copied from a buffer that the session keeps.


def _transposed(x: Term) -> Term:
    """`swap` might write a reshape, for which these sessions have no table of sizes."""
    return x.apply("Transpose", perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def graph_of(form: Form) -> Graph:
    g = Builder()
    result = form.result or sympy.symbols(f"result:{max(form.ranks)}")

    def factor(at: int, matrix: Shape) -> Term:
        own_batch = sympy.symbols(f"batch_{at}_:{form.ranks[at] - 2}")
        return g.input(f"factor_{at}", form.dtype, (*own_batch, *(matrix[::-1] if form.flips[at] else matrix)))

    a = factor(0, (result[-2], sympy.Symbol("depth")))
    b = factor(1, (sympy.Symbol("depth"), result[-1]))
    if form.has_bias:  # as the weight of further inputs that are 1, so that it is added before the rounding
        axis = int(form.flips[1])
        bias = g.input("bias", form.dtype, result[-1:])
        line = g.op("Unsqueeze", bias, g.sizes([axis]), shape=replaced(b.shape, axis, 1))
        a = a.pad_axis(int(not form.flips[0]), 0, _TILE, value=1)
        b = g.concat([b, line.pad_axis(axis, 0, _TILE - 1)], axis)
    # Gemm would copy a bfloat16 weight, to multiply it by `alpha`. A Transpose becomes part of the product.
    factors = [_transposed(x) if flips else x for x, flips in zip((a, b), form.flips, strict=True)]
    g.graph.outputs = [g.multi("MatMul", factors, [Type(form.dtype, result)])[0].name]
    return g.graph


def _add_openvino(options: Any, device: Any, threads: int) -> None:
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # keeps each node in the dtype that it is written in
        "INFERENCE_NUM_THREADS": str(threads),
        "NUM_STREAMS": "1",
        "ENABLE_CPU_PINNING": "NO",
        "ENABLE_HYPER_THREADING": "YES",  # or it would take fewer threads than it is given
        "CPU_RUNTIME_CACHE_CAPACITY": _MOST_KERNELS,
    }
    options.add_provider_for_devices([device], {"load_config": json.dumps({"CPU": settings})})


def _bound_kernel_cache(device: Any) -> None:
    """OpenVINO's copy of oneDNN reads the variable once, for its first kernel. PyTorch's copy is not to see it."""
    options = runtime.session_options(threads=1)
    _add_openvino(options, device, threads=1)
    os.environ[_CAPACITY] = _MOST_KERNELS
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


def _is_forked() -> bool:
    """A child would wait for ever on the threads that OpenVINO had in its parent."""
    return _first_process() != os.getpid()


def obstacle() -> str:
    """Why OpenVINO cannot run in this process, or ""."""
    if _is_forked():
        return "OpenVINO's threads do not survive a fork"
    return _device() if isinstance(_device(), str) else ""


class OpenVinoSession(CpuSession):
    """It writes its result into the arena. In the place of a table of sizes, `run` takes that result's shape."""

    def __init__(self, form: Form, threads: int, uses_arena: bool) -> None:
        self._result_type = ONNX_TYPES[form.dtype]
        super().__init__(graph_of(form), torch.device("cpu"), threads, uses_arena=uses_arena)

    def configure(self, options: Any) -> None:
        super().configure(options)
        options.intra_op_num_threads = 1  # OpenVINO has threads of its own
        _add_openvino(options, _device(), self.threads)

    def allocate(self, sizes: torch.Tensor) -> Sequence[Any]:
        return [runtime.empty_value(sizes.tolist(), self._result_type, self.device, self._uses_arena and arena.MEMORY)]


_sessions = weakref.WeakValueDictionary[Hashable, OpenVinoSession]()


class Product:
    """One node's kernel. `views` has a shape for each operand that needs another than it comes in."""

    def __init__(self, form: Form, views: Sequence[list[int] | None], threads: int, uses_arena: bool) -> None:
        self.form = form
        self._views = views
        self._key = form, threads, uses_arena

    @functools.cached_property
    def _session(self) -> OpenVinoSession:
        return _sessions.get(self._key) or _sessions.setdefault(self._key, OpenVinoSession(*self._key))

    def __call__(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        tensors = [x if shape is None else x.view(shape) for x, shape in zip(operands, self._views, strict=True)]
        a, b = (x.mT if flips else x for x, flips in zip(tensors, self.form.flips, strict=False))
        if _is_forked():
            return [torch.addmm(tensors[2], a, b) if self.form.has_bias else a @ b]
        shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
        return self._session.run(tensors, torch.from_numpy(np.array(shape)))
