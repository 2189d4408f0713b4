"""An InferenceSession that takes and gives PyTorch tensors without copies, and survives forks and exits."""

import atexit
import ctypes
import json
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from ortlab._base import ort_internals as runtime
from ortlab._base.torch_internals.tracing import to_capsule
from ortlab._ir.dims import Bindings
from ortlab._ir.graph import RESHAPES, SIZES, Graph, ancestors
from ortlab._ir.serialize import to_model

ort = runtime.ort
_QUIET = runtime.quiet_run_options()
KERNEL_TIME = "_kernel_time"  # ends the name of a node's event in a profile
MAX_POOLS = 20  # each session on several threads has a pool of its own
_EXIT_PATIENCE = 30  # seconds
_TIME_BETWEEN_RUNS = 0.05  # seconds, for a thread in PyTorch, which is no safer at exit, to come to its next run

_sessions: weakref.WeakSet["Session"] = weakref.WeakSet()
_opening = threading.RLock()
_running: set[int] = set()  # threads inside ORT
_exiting_thread: int | None = None


class Session:
    """One graph, ready to run. It may be closed while idle, to end its threads, and then reopens by itself.

    A provider's subclass overrides `configure`, `create`, `allocate`, `before_run` and `ran_out_of_memory`.
    """

    def __init__(self, graph: Graph, device: torch.device, threads: int, profile_prefix: str | None = None) -> None:
        self.device = device
        self.threads = threads
        self.run_options = _QUIET
        self.last_seconds = 0.0
        self._last_start = time.perf_counter()
        options = self._options = runtime.session_options(threads)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the graph's own order, which is our schedule
        if profile_prefix:
            options.enable_profiling = True
            options.profile_file_prefix = profile_prefix
        self.configure(options)
        lean, self._views = without_last_reshapes(graph)
        model = to_model(lean)
        self._model = model.SerializeToString()
        self.inputs = [each.name for each in model.graph.input]
        self.outputs = graph.outputs
        self._fetched = lean.outputs
        self._takes_sizes = SIZES in self.inputs
        self._are_bool = [runtime.BOOLS_AS_BYTES and graph.types[name].dtype == torch.bool for name in self.inputs]
        self._bool_outputs = [at for at, name in enumerate(self.outputs) if graph.types[name].dtype == torch.bool]
        self._may_close = options.intra_op_num_threads > 1 and not profile_prefix
        self.native: Any = None
        with _opening:
            if self._may_close:
                _close_longest_idle(keep=MAX_POOLS - 1)
            _sessions.add(self)
        self._open()

    def configure(self, options: Any) -> None:
        """Adds to ORT's SessionOptions."""

    def create(self, model: bytes, options: Any) -> Any:
        return runtime.open_session(model, options)

    def allocate(self, sizes: torch.Tensor) -> Sequence[Any]:
        """An OrtValue for each result of a run, or none to leave that to ORT."""
        return ()

    def before_run(self) -> None:
        """The place to order the run after PyTorch's own work."""

    def ran_out_of_memory(self) -> None:
        """The error is raised after this."""

    def rest(self) -> None:
        """It may not be needed again."""

    def profile(self) -> list[dict[str, Any]]:
        """Ends the profile that it was opened with."""
        return json.loads(Path(self.native.end_profiling()).read_text())

    def node_seconds(self, bindings: Bindings) -> dict[str, float]:
        """The least time of each node in that profile, whose runs had these sizes."""
        events = sorted((each for each in self.profile() if each["name"].endswith(KERNEL_TIME)), key=itemgetter("dur"))
        return {each["name"].removesuffix(KERNEL_TIME): each["dur"] * 1e-6 for each in reversed(events)}

    def _open(self) -> Any:
        with _opening:
            if self.native is None:
                self.native = self.create(self._model, self._options)
            return self.native

    def run(self, tensors: Sequence[torch.Tensor], sizes: torch.Tensor) -> list[torch.Tensor]:
        """The tensors must be `is_readable`."""
        if self._takes_sizes:
            tensors = [*tensors, sizes]
        capsules = [
            to_capsule(each.contiguous().view(torch.uint8) if is_bool else each.resolve_neg().contiguous())
            for each, is_bool in zip(tensors, self._are_bool, strict=True)
        ]
        native = self.native or self._open()
        self.before_run()
        thread = threading.get_ident()
        self._last_start = time.perf_counter()
        try:
            _running.add(thread)
            _park_if_exiting(thread)
            into = self.allocate(sizes)
            results = runtime.run_session(
                native, self.run_options, self.inputs, capsules, self._are_bool, self._fetched, self.device, into
            )
            _park_if_exiting(thread)
        except torch.OutOfMemoryError:
            self.ran_out_of_memory()
            raise
        finally:
            _running.discard(thread)
        self.last_seconds = time.perf_counter() - self._last_start
        for at in self._bool_outputs:
            results[at] = results[at].view(torch.bool)
        for at, shape in self._views:
            results[at] = results[at].view(shape).detach()  # a Function may not return a view that changes in place
        return results


def without_last_reshapes(graph: Graph) -> tuple[Graph, list[tuple[int, list[int]]]]:
    """ORT would copy an output that is a reshape. Gives the place and the shape of each that is left to PyTorch."""
    producers = graph.producers()
    outputs = list(graph.outputs)
    views = []
    for at, name in enumerate(outputs):
        shape = [dim if isinstance(dim, int) else -1 for dim in graph.types[name].shape]
        while (node := producers.get(name)) and node.op == "Reshape":
            name = node.inputs[0]
        if node and node.op not in RESHAPES and name not in outputs and shape.count(-1) <= 1:
            outputs[at] = name
            views.append((at, shape))
    return replace(graph, nodes=ancestors(graph.nodes, outputs), outputs=outputs), views


def _close_longest_idle(keep: int) -> None:
    """Only a new session closes others. One that is needed again reopens and closes none, so a loop settles."""
    with_pools = [session for session in _sessions if session._may_close and session.native]
    for session in sorted(with_pools, key=lambda each: each._last_start)[:-keep]:
        session.native = None


def _keep_sessions_in_child() -> None:
    """A forked child has none of a session's threads, and dies if it tries to end them."""
    global _opening
    _opening = threading.RLock()
    _running.clear()
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.native))


def _park_if_exiting(thread: int) -> None:
    if _exiting_thread not in (None, thread):
        _running.discard(thread)
        threading.Event().wait()


@atexit.register
def _park_daemon_threads() -> None:
    """A thread that is inside ORT when the interpreter ends aborts the process."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    deadline = time.monotonic() + _EXIT_PATIENCE
    if _sessions and threading.active_count() > 1:
        time.sleep(_TIME_BETWEEN_RUNS)
    while _running and time.monotonic() < deadline:
        time.sleep(0.001)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_in_child)
