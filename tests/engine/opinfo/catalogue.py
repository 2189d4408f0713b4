"""PyTorch's OpInfo samples, by name."""

import functools
import operator

import torch

from ortlab._lower.fragment import leaves
from ortlab._torch_internals.tracing import storage_id

from .harness import Sample

DTYPES = torch.float32, torch.int64, torch.bool


@functools.cache
def opinfos():
    with torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
    setattr(torch.backends, "__allow_nonbracketed_mutation_flag", True)  # the import freezes torch.backends
    return {f"{op.name}:{op.variant_test_name}".rstrip(":").replace("nn.functional.", "F."): op for op in op_db}


def _function(op):
    """Some entries wrap the function in code that seeds the generator."""
    return operator.attrgetter(op.name)(torch) if op.name.startswith("nn.functional.") else op.op


def consuming_views(function):
    """A view runs in ORT only for an operator that reads it there."""

    def call(*args, **kwargs):
        given = set(map(storage_id, leaves([args, kwargs], torch.Tensor)))
        result = function(*args, **kwargs)
        return [each.clone() if storage_id(each) in given else each for each in leaves(result, torch.Tensor)]

    return call


def _is_dense(tensor):
    return tensor.layout == torch.strided and not tensor.is_complex()


def samples_of(name, dtype=torch.float32):
    op = opinfos()[name]
    if not op.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    given = op.sample_inputs("cpu", dtype, requires_grad=dtype == torch.float32 and op.supports_autograd)
    samples = [Sample(consuming_views(_function(op)), (each.input, *each.args), each.kwargs) for each in given]
    return [each.map(lambda tensor: tensor) for each in samples if all(map(_is_dense, each.tensors))]
