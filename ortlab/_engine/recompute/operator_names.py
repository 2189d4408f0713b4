"""PyTorch's operators under the names that its users know them by."""

from torch import nn

_LAYERS = {name.lower(): name for name in dir(nn) if name[0].isupper()}
_KNOWN_AS = {"addmm": "Linear", "mm": "MatMul", "bmm": "MatMul", "matmul": "MatMul", "baddbmm": "MatMul"}
_KNOWN_AS |= {"convolution": "Conv", "bernoulli": "Dropout", "safe_softmax": "Softmax", "to_copy": "Cast", "to": "Cast"}
_KNOWN_AS |= {"empty_like": "Dropout", "autocast": "Cast"}


def layer_name(operator: str) -> str:
    """`GroupNorm` for `native_group_norm`, `SiLU` for `silu_`."""
    name = operator.strip("_").removeprefix("native_").removeprefix("cudnn_")
    if "attention" in name:
        return "Attention"
    return _KNOWN_AS.get(name) or _LAYERS.get(name.replace("_", "")) or name.title().replace("_", "")
