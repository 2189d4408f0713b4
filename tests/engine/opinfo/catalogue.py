"""PyTorch's OpInfo samples, by name."""

import contextlib
import functools
import operator

import torch

from ortlab._base.torch_internals.tracing import storage_id
from ortlab._ir.fragment import leaves, substitute

from .harness import Compiled, GraphBreak, Sample

DTYPES = torch.float32, torch.int64, torch.bool
_BY_PREFERENCE = torch.float32, torch.bool, torch.int64
# Zero padding times an infinite weight is NaN, where some of PyTorch's kernels skip it. See docs/operators.md.
_FINITE_WEIGHTS = "F.conv"
_NO_DIGITS = str.maketrans("", "", "0123456789-")


@functools.cache
def opinfos():
    with torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
    setattr(torch.backends, "__allow_nonbracketed_mutation_flag", True)  # the import freezes torch.backends
    return {f"{op.name}:{op.variant_test_name}".rstrip(":").replace("nn.functional.", "F."): op for op in op_db}


def _function(op):
    """Some entries wrap the function in code that seeds the generator. That of embedding swaps its arguments."""
    is_wrapped = op.name.startswith("nn.functional.") and "embedding" not in op.name
    return operator.attrgetter(op.name)(torch) if is_wrapped else op.op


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
    device = torch.get_default_device().type
    if not op.supports_dtype(dtype, device):
        return []
    torch.manual_seed(0)
    given = op.sample_inputs(device, dtype, requires_grad=dtype == torch.float32 and op.supports_autograd)
    function, finite_weights = consuming_views(_function(op)), name.startswith(_FINITE_WEIGHTS)
    samples = [Sample(function, (each.input, *each.args), each.kwargs, finite_weights) for each in given]
    return [each.map(lambda tensor: tensor) for each in samples if all(map(_is_dense, each.tensors))]


def _signature(sample):
    return str(substitute((sample.args, sample.kwargs), torch.Tensor, lambda tensor: tensor.dtype)).translate(
        _NO_DIGITS
    )


def varied(name, gradients, count=3, tries=8, dtype=None, symbolic=False):
    """A few samples with unlike options that ORT runs, each with its compiled form."""
    samples = (
        samples_of(name, dtype) if dtype else next(filter(None, (samples_of(name, each) for each in _BY_PREFERENCE)))
    )
    samples = [each.map(torch.Tensor.contiguous) for each in samples] if symbolic else samples
    largest_last = sorted(samples, key=lambda sample: min((each.numel() for each in sample.tensors), default=1) > 1)
    found = []
    for sample in list({_signature(each): each for each in largest_last}.values())[::-1][:tries]:
        with contextlib.suppress(GraphBreak):
            compiled = Compiled(sample, gradients, symbolic)
            found += [(sample, compiled)] if compiled.targets and not compiled.program.left_out else []
        if len(found) == count:
            break
    return found
