"""Result types of the ONNX operators whose results follow from their inputs alone."""

from typing import Any

import sympy
import torch
from onnx import TensorProto

from .dims import Shape, broadcast, numel, replaced, tidy
from .graph import Graph, Type

ONNX_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float16: TensorProto.FLOAT16,
    torch.float64: TensorProto.DOUBLE,
    torch.int64: TensorProto.INT64,
    torch.int32: TensorProto.INT32,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}
TORCH_TYPES = {code: dtype for dtype, code in ONNX_TYPES.items()}
_PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf"}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mod"}
_REDUCTIONS = {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}


def infer(graph: Graph, op: str, inputs: tuple[str, ...], attributes: dict[str, Any]) -> Type:
    """The type of the first result. An operator that is not listed keeps the type of its first input."""
    types = [graph.types[name] for name in inputs if name]
    dtype, shapes = types[0].dtype, [each.shape for each in types]
    if op in _PREDICATES:
        return Type(torch.bool, broadcast(*shapes))
    if op == "Where":
        return Type(types[1].dtype, broadcast(*shapes))
    if op == "Cast":
        return Type(TORCH_TYPES[attributes["to"]], shapes[0])
    operand = graph.known.get(inputs[1]) if len(inputs) > 1 else None
    return Type(dtype, _shape(op, shapes, operand, attributes))


def _shape(op: str, shapes: list[Shape], operand: Shape | None, attributes: dict[str, Any]) -> Shape:
    shape = shapes[0]
    if op in _BROADCASTING:
        return broadcast(*shapes)
    if op == "Transpose":
        return tuple(shape[axis] for axis in attributes["perm"])
    if op == "Concat":
        axis = attributes["axis"] % len(shape)
        return replaced(shape, axis, sum(each[axis] for each in shapes))
    if op in ("Gemm", "MatMul", "FusedMatMul"):
        rows = shape[-1 if attributes.get("transA") else -2]
        columns = shapes[1][-2 if attributes.get("transB") else -1]
        return (*broadcast(shape[:-2], shapes[1][:-2]), rows, columns)
    if op in _REDUCTIONS:
        axes = {axis % len(shape) for axis in operand} if operand else set(range(len(shape)))
        keep = attributes.get("keepdims", 1)
        return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keep or axis not in axes)
    if operand is None:
        return shape
    if op == "Expand":
        return broadcast(shape, operand)
    if op == "Reshape":  # ORT's gradient builder writes 0 for a size that is kept, and -1 for the rest
        operand = tuple(shape[axis] if dim == 0 else dim for axis, dim in enumerate(operand))
        return tuple(tidy(sympy.sympify(numel(shape)) / -numel(operand)) if dim == -1 else dim for dim in operand)
    if op == "Squeeze":
        return tuple(dim for axis, dim in enumerate(shape) if axis not in {each % len(shape) for each in operand})
    if op == "Unsqueeze":
        rank = len(shape) + len(operand)
        rest = iter(shape)
        return tuple(1 if axis in {each % rank for each in operand} else next(rest) for axis in range(rank))
    return shape
