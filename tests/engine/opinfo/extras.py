"""Calls for the overloads that a few OpInfo samples do not reach, such as those that take a number."""

import torch
import torch.nn.functional as F

from .catalogue import consuming_views
from .harness import Sample

aten = torch.ops.aten
_noise = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
x, mask, whole = _noise.clone().requires_grad_(), _noise > 0, (_noise * 9).long()
labels = torch.tensor([0, 3, 3])


def _assigned(x):
    y, z = x.sin(), x.cos()
    y[1], z[:, 1::2] = x[0], 2
    return y + z


_CALLS = {
    **{f"{name}.Scalar": (getattr(aten, name).Scalar, x, 0.5) for name in "add sub mul div eq ne lt le gt ge".split()},  # noqa: SIM905
    **{
        f"{name}.Scalar": (getattr(aten, name).Scalar, mask, True)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
    },
    **{name: (getattr(aten, name), x, 1, False) for name in ("_softmax", "_log_softmax")},
    **{name: (getattr(aten, name), x) for name in ("alias", "detach", "_to_copy")},
    "contiguous": (lambda x: x.mT.contiguous(), x),
    "conversions": (lambda x, n: (n.to(x), n.type_as(x), n.to("cpu", x.dtype)), x, whole),
    "conversions by name": (lambda x, n: (aten.to.other(n, x), aten.to.dtype_layout(n, dtype=x.dtype)), x, whole),
    "clamp": (lambda x: (x.clamp(-1, 0.5), x.clamp_max(0), x.clamp_min(0)), x),
    "integer clamp": (lambda n: (n.clamp(min=0), n.clamp(max=5), n.clamp(-(2**40), 2**40)), whole),
    "powers": (lambda x: (x.abs() ** 0.5, x**-1, x**4, x.abs() ** 1.5, 2 ** x.clamp(max=99)), x),
    "same padding": (lambda x, w: F.conv2d(x, w, padding="same"), x, torch.ones(2, 3, 2, 3, requires_grad=True)),
    "integer division": (lambda n: (n // 4, n % 4, torch.div(n, 3, rounding_mode="floor")), whole),
    "integer division by a Scalar": (
        lambda n: (aten.floor_divide.Scalar(n, 4), aten.div.Scalar_mode(n, 3, rounding_mode="floor")),
        whole,
    ),
    "nll_loss": (lambda x, at: aten.nll_loss(x[:, 0], at), x, labels),
    "number to a power": (lambda x: 2.5**x, x),
    "scatter of a number": (lambda x, at: x.scatter(1, at.reshape(3, 1, 1), 2.0), x, labels),
    "nearest": (lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, 7)), x),
    "where with numbers": (
        lambda x, c: (torch.where(c, x, 1), torch.where(c, 2, x), torch.where(c, 1.0, 2.0)),
        x,
        mask,
    ),
    "grouped attention with dropout and shared queries": (
        lambda q, kv: F.scaled_dot_product_attention(q, kv, kv, dropout_p=0.5, enable_gqa=True),
        x,
        _noise[:2, None].clone().requires_grad_(),
    ),
    "assignment": (_assigned, x),
    "ceil_mode": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), x),
}
EXTRAS = {name: Sample(consuming_views(function), tuple(args), {}) for name, (function, *args) in _CALLS.items()}
