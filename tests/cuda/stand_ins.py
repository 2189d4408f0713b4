"""The CUDA provider on a machine without a GPU: with its graphs on the CPU's kernels, or in a dry run."""

import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import torch

from ortlab._base import ort_internals
from ortlab._engine import providers
from ortlab._engine.providers import cuda, session
from ortlab._engine.run.check import CheckSchedule
from ortlab._ir.graph import Node, Type
from ortlab._ir.inference import ONNX_TYPES
from ortlab._ir.precision import HALF

from . import dry_run


class OnHost(cuda.CudaProvider):
    """Takes the CPU's tensors for a GPU's."""

    device_type = "cpu"

    def prepare(self, *args):
        graph = super().prepare(*args)
        return replace(graph, nodes=[_in_float32(node) if node.handover else node for node in graph.nodes])

    def wait(self, device):
        pass


class OnCpuKernels(OnHost):
    """A node in half precision takes the same inputs, computes in float32, and has its results rounded."""

    def problem(self):
        return ""

    def prepare(self, *args):
        graph = super().prepare(*args)
        types, nodes, numbers = dict(graph.types), [], itertools.count()

        def wide_twin(name):
            types[twin := f"{name}_wide_{next(numbers)}"] = Type(torch.float32, types[name].shape)
            return twin

        def cast(source, result, place):
            to = {"to": ONNX_TYPES[types[result].dtype]}
            return Node(f"Cast_to_{result}", "Cast", (source,), (result,), to, "", place)

        for node in graph.nodes:
            twins = {
                name: wide_twin(name) for name in (*node.inputs, *node.outputs) if name and types[name].dtype in HALF
            }
            if node.op == "Cast" or node.handover:
                twins = {}
            inputs, outputs = (tuple(twins.get(name, name) for name in names) for names in (node.inputs, node.outputs))
            nodes += [cast(name, twins[name], node.place) for name in dict.fromkeys(node.inputs) if name in twins]
            nodes.append(replace(node, inputs=inputs, outputs=outputs))
            nodes += [cast(twins[name], name, node.place) for name in node.outputs if name in twins]
        return replace(graph, nodes=nodes, types=types)

    def open(self, graph, device, threads, profile_prefix=None):
        return session.Session(graph, device, 1)


def _in_float32(node):
    """On the CPU, PyTorch's layer norm takes no statistics in float32 beside half weights."""

    def run(*operands):
        results = node.handover.run(*(each.float() if each.is_floating_point() else each for each in operands))
        return [each.to(operands[0].dtype) for each in results]

    return replace(node, attributes={"kernel": replace(node.handover, run=run)})


class Stream:
    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        return SimpleNamespace(query=lambda: True)


class Cuda:
    """What the provider uses of `torch.cuda`."""

    def __init__(self):
        self.log = []
        self.default = self.current = Stream("default", self.log)
        self.is_capturing = False
        self.is_available = self.is_initialized = lambda: True
        self.current_device = lambda: 0
        self.device = self.synchronize = contextlib.nullcontext
        self.mem_get_info = lambda device: (80 << 30, 80 << 30)
        self.default_stream = lambda device: self.default
        self.current_stream = lambda device: self.current
        self.is_current_stream_capturing = lambda: self.is_capturing

    @contextlib.contextmanager
    def stream(self, stream):
        earlier, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = earlier


class TorchWith:
    """For one module of ortlab. Dynamo would notice a change to torch itself."""

    def __init__(self, original, **changed):
        vars(self).update(changed, _original=original)

    def __getattr__(self, name):
        return getattr(self._original, name)


def _zeros(size, device):
    """They are safe as indices."""
    return torch.UntypedStorage(size, device=device).fill_(0)


def _from_numpy(array):
    """Sizes are on the CPU beside a GPU too."""
    tensor = torch.from_numpy(array)
    tensor.is_size = True
    return tensor


CUDA = Cuda()
_TORCH = TorchWith(torch, cuda=CUDA, UntypedStorage=_zeros, from_numpy=_from_numpy)


def install(monkeypatch, is_dry):
    monkeypatch.setattr(providers, "PROVIDERS", [OnHost() if is_dry else OnCpuKernels()])
    monkeypatch.setattr(cuda, "torch", _TORCH)
    if not is_dry:
        return
    dry_run.load()
    to_capsule, from_capsule, place = session.to_capsule, ort_internals.from_capsule, ort_internals._ort_device
    cuda.session.torch = _TORCH  # for good, since a session may end after its test
    monkeypatch.setattr(session, "to_capsule", lambda tensor: _given(tensor, to_capsule(tensor)))
    monkeypatch.setattr(ort_internals, "from_capsule", lambda capsule: from_capsule(dry_run.as_if_on_cpu(capsule)))
    monkeypatch.setattr(ort_internals, "_ort_device", lambda device: place(torch.device("cuda")))
    monkeypatch.setattr(CheckSchedule, "is_due", lambda *_: False)


def _given(tensor, capsule):
    return capsule if hasattr(tensor, "is_size") else dry_run.as_if_on_gpu(capsule)
