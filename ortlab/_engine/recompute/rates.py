"""How quickly this machine computes, in ORT and in PyTorch. Each rate is measured once a process, when first needed.

The solvers know the hardware only through `ort_seconds` and `pytorch_rates`.
"""

import functools
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import onnx.parser
import torch
from torch.utils.checkpoint import checkpoint

from ortlab._base import ort_internals as runtime
from ortlab._base.ort_internals import run_session
from ortlab._base.torch_internals.tracing import from_capsule, private_autograd, to_capsule

_WIDTH = 512
_ROWS = 512  # with the width, a megabyte of floats
_REPEATS = 5
_LONG_ENOUGH = 2e-3  # seconds, for one run on a device whose speed is unknown
_MOST_DOUBLINGS = 7
_SHORT_CHAIN = 50  # operators
# One line of ONNX for each operator whose speed is far from that of `Add`. `x` is a matrix and `row` one of its rows.
_SAMPLES = {
    "Add": "y = Add(x, row)",
    "MatMul": "y = MatMul(x, x)",
    "Gelu": "y = com.microsoft.Gelu(x)",
    "FastGelu": "y = com.microsoft.FastGelu(x)",
    "QuickGelu": "y = com.microsoft.QuickGelu(x)",
    "Erf": "y = Erf(x)",
    "Tanh": "y = Tanh(x)",
    "LayerNormalization": "y = LayerNormalization(x, row, row)",
    "Softmax": "y = Softmax(x)",
    "LogSoftmax": "y = LogSoftmax(x)",
    "Pow": "y = Pow(x, row)",
    "Transpose": "y = Transpose(x)",
    "Cast": "narrow = Cast<to = 10>(x) y = Cast<to = 1>(narrow)",
    "Where": "large = Greater(x, row) y = Where(large, x, row)",
    "MaxPool": "axes = Constant<value_ints = [0, 1]>() image = Unsqueeze(x, axes) "
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(image)",
}
_ALIKE = {"ReorderInput": "Transpose", "ReorderOutput": "Transpose"}


@dataclass(frozen=True, slots=True)
class PyTorchRates:
    """Of one device and dtype."""

    flops_a_second: float  # in matrix products
    bytes_a_second: float  # read and written by other operators
    seconds_an_operator: float  # that a checkpoint adds, whatever the size


def ort_seconds(op: str, work: int) -> float:
    """`work` is the FLOPs of a "MatMul", and the elements of any other operator."""
    op = _ALIKE.get(op, op)
    sample = op if op in _SAMPLES else "Add"
    work_of_sample = _ROWS * _WIDTH * (2 * _WIDTH if op == "MatMul" else 1)
    seconds_of_sample = _time_in_ort(_SAMPLES[sample], _ROWS, torch.get_num_threads())
    return _ort_seconds_a_node() + work / work_of_sample * seconds_of_sample


@functools.cache
def _ort_seconds_a_node() -> float:
    chain = " ".join(f"x{at + 1} = Neg(x{at or ''})" for at in range(_SHORT_CHAIN)) + f" y = Neg(x{_SHORT_CHAIN})"
    return _time_in_ort(chain, 1, 1) / _SHORT_CHAIN


@functools.cache
def _time_in_ort(nodes: str, rows: int, threads: int) -> float:
    header = '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} sample (float[R, W] x, float[W] row) => (float[] y) {{ {nodes} }}")
    options = runtime.session_options(threads)
    options.graph_optimization_level = runtime.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = True  # as in a step; the page faults of fresh memory take longer than an Add
    session = runtime.open_session(model.SerializeToString(), options)
    run_options = runtime.ort.RunOptions()
    with private_autograd():
        x = torch.linspace(0.5, 1.5, rows * _WIDTH, dtype=torch.float32, device="cpu").view(rows, _WIDTH)
        operands = x, x[-1].clone()

    def run() -> None:
        capsules = list(map(to_capsule, operands))
        run_session(session, run_options, ["x", "row"], capsules, [False, False], ["y"], from_capsule)

    return _quickest(run)


def pytorch_rates(device: torch.device, dtype: torch.dtype) -> PyTorchRates:
    """The meta device computes nothing, so the CPU stands in for it."""
    device = torch.device("cpu") if device.type == "meta" else device
    return _pytorch_rates(device, dtype if dtype.is_floating_point else torch.float32, torch.get_num_threads())


@functools.cache
def _pytorch_rates(device: torch.device, dtype: torch.dtype, threads: int) -> PyTorchRates:
    def timed(run: Callable[[], object]) -> float:
        def finished() -> None:
            run()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)

        return _quickest(finished)

    def rate(operator: Callable[..., torch.Tensor], work: Callable[[int], int]) -> float:
        """On ever larger squares, until a run is long enough to time."""
        for size in (32 << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
            square = torch.full((size, size), 0.01, dtype=dtype, device=device)
            if (seconds := timed(functools.partial(operator, square, square))) > _LONG_ENOUGH:
                break
            if operator is torch.mul and square.nbytes >= 1 << (22 if device.type == "cpu" else 26):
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


def _quickest(run: Callable[[], object]) -> float:
    """Other work on the machine can only slow a run down."""
    return min(timeit.repeat(run, timer=time.perf_counter, number=1, repeat=_REPEATS))
