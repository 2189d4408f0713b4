"""The dtypes of the engine. Rules compute in float32, so half precision is only a way to store values."""

import torch

COMPUTE = torch.float32
HALF = frozenset({torch.bfloat16, torch.float16})
FLOATS = HALF | {COMPUTE}
RESULT_TYPES = FLOATS | {torch.int64, torch.bool}
INPUT_TYPES = RESULT_TYPES | {torch.int32, torch.uint8}


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return COMPUTE if dtype in HALF else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
