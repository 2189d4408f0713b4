"""What operators cost on this processor: ORT's in time, measured once a process, and PyTorch's in memory."""

import functools
import math
import timeit
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortlab._base import ort_internals as runtime
from ortlab._base.ort_internals import run_session
from ortlab._base.torch_internals import fakes
from ortlab._base.torch_internals.tracing import private_autograd, to_capsule

_WIDTH = 512
_ROWS = 512  # with the width, a megabyte of floats
_REPEATS = 5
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
    **dict.fromkeys(("Transpose", "ReorderInput", "ReorderOutput"), "y = Transpose(x)"),
    "Cast": "narrow = Cast<to = 10>(x) y = Cast<to = 1>(narrow)",
    "Where": "large = Greater(x, row) y = Where(large, x, row)",
    "MaxPool": "axes = Constant<value_ints = [0, 1]>() image = Unsqueeze(x, axes) "
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(image)",
}


def seconds(op: str, work: int) -> float:
    """`work` is the FLOPs of a "MatMul", and the elements of any other operator."""
    work_of_sample = _ROWS * _WIDTH * (2 * _WIDTH if op == "MatMul" else 1)
    seconds_of_sample = _time_in_ort(_SAMPLES.get(op, _SAMPLES["Add"]), _ROWS, torch.get_num_threads())
    return _seconds_a_node() + work / work_of_sample * seconds_of_sample


@functools.cache
def _seconds_a_node() -> float:
    chain = " ".join(f"x{at + 1} = Neg(x{at or ''})" for at in range(_SHORT_CHAIN)) + f" y = Neg(x{_SHORT_CHAIN})"
    return _time_in_ort(chain, 1, 1) / _SHORT_CHAIN


@functools.cache
def _time_in_ort(nodes: str, rows: int, threads: int) -> float:
    model = runtime.parse_model(f"(float[R, W] x, float[W] row) => (float[] y) {{ {nodes} }}")
    options = runtime.session_options(threads)
    options.graph_optimization_level = runtime.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = True  # as in a step; the page faults of fresh memory take longer than an Add
    session = runtime.open_session(model, options)
    run_options = runtime.ort.RunOptions()
    with private_autograd():
        x = torch.linspace(0.5, 1.5, rows * _WIDTH, dtype=torch.float32, device="cpu").view(rows, _WIDTH)
        operands = x, x[-1].clone()

    def run() -> None:
        capsules = list(map(to_capsule, operands))
        run_session(session, run_options, ["x", "row"], capsules, [False, False], ["y"], x.device)

    return min(timeit.repeat(run, number=1, repeat=_REPEATS))  # other work can only slow a run down


def workspaces(name: str, args: Sequence[Any], results: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """Only those of convolutions and of LSTM's gates are large enough to matter."""
    if name.startswith("mkldnn_rnn_layer"):
        return [(*args[0].shape[:2], len(args[1]))]
    if name not in ("convolution", "convolution_backward"):
        return []
    if name == "convolution":
        (image, weight, _, *options), result = args, results[0]
        wanted = True, False
    else:
        result, image, weight, _, *options, wanted = args
    stride, padding, dilation, is_transposed, _, groups = options
    if fakes.convolves_with_onednn(image, weight, options):
        is_last = any(each.dim() > 3 and each.stride(1) == 1 and not each.is_contiguous() for each in (image, weight))
        strays = [each for each in (image, result) if not (each.stride(1) == 1 if is_last else each.is_contiguous())]
        copies = [tuple(each.shape) for each in (weight, *strays)]
        if is_last:  # oneDNN reads channels last in place
            return copies
        # A transposed convolution runs the kernels of an ordinary one, in the other direction.
        source, target = (result, image) if is_transposed else (image, result)
        to_target, to_source, to_weight = _reordered(source, target, groups, max(stride) > 1, max(dilation) > 1)
        to_activation = to_target if (name == "convolution") != is_transposed else to_source
        return [(max(to_activation * wanted[0], to_weight * wanted[1]),), *copies]
    # PyTorch's own kernels unfold the image: a column for each place of the window.
    window = math.prod(weight.shape[1:])
    if is_transposed or max(dilation) > 1:  # one sample at a time
        return [(window, *(image if is_transposed else result).shape[2:])]
    is_pointwise = max(*weight.shape[2:], *stride) == 1 and not any(padding)
    unfolds = name == "convolution" or wanted[1]
    return [(len(image), window, *result.shape[2:])] if unfolds and not is_pointwise else []


def _reordered(source: Tensor, target: Tensor, groups: int, is_strided: bool, is_dilated: bool) -> tuple[int, int, int]:
    """The elements that oneDNN holds besides its result: in forward, for the source's gradient, and for the weight's.

    It works on copies whose channels are padded to blocks. It frees that of its operand before it copies its result.
    """
    channels = source.shape[1]
    instructions = torch.backends.cpu.get_cpu_capability()
    block = 16 if "512" in instructions else 8
    has_few_kernels = instructions == "AVX2"  # where it lacks one, plain products run, which copy no operand
    if 1 < groups < channels:
        if has_few_kernels and channels // groups % block:
            return target.numel(), source.numel(), 0
        block = 1

    def padded(tensor: Tensor, block: int) -> int:
        return len(tensor) * block * math.ceil(tensor.shape[1] / block) * math.prod(tensor.shape[2:])

    is_narrow = groups == 1 and channels < block  # then forward reads the source in place
    to_target = padded(target, block) + max(0, 0 if is_narrow else padded(source, block) - target.numel())
    to_source = padded(source, block) + max(0, padded(target, block) - source.numel())
    if is_strided and groups == 1:  # this kernel needs channels last, and its result is copied twice
        to_source = max(2 * source.numel(), target.numel())
    if has_few_kernels and is_dilated:
        return to_target, to_source if source.dim() > 3 else source.numel(), 0
    if is_narrow and (channels == 3 if has_few_kernels else channels < 4):
        return to_target, to_source, padded(target, block)
    return to_target, to_source, sum(padded(each, 8 if is_narrow else block) for each in (source, target))
