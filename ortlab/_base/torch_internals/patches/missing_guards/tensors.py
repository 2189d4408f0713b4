"""Guards on tensors that are nested, or share their memory."""

import functools
from typing import Any

import torch
from torch._dynamo.guards import install_guard

from ortlab._base.torch_internals.patches.registry import patch
from ortlab._base.torch_internals.tracing import storage_id, version

from .adding import add_python_guard

SHARED_MEMORY = "the same inputs share memory"


@patch("guards.Guard.create")
def _guard_against_nested(plain: Any, self: Any, builder: Any) -> Any:
    """Dynamo's check aborts the process when it meets a nested tensor, so ours goes first."""
    if self.create_fn_name() == "TENSOR_MATCH" and not isinstance(builder.get(self), torch.nn.Parameter):
        builder.get_guard_manager(self).add_lambda_guard(_is_not_nested, [f"not {self.name}.is_nested"], None)
    return plain(self, builder)


def _is_not_nested(value: Any) -> bool:
    return not (type(value) is torch.Tensor and value.is_nested)


@patch("output_graph.SubgraphTracer.create_graph_input")
def _note_version(plain: Any, self: Any, name: str, kind: Any, example: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = plain(self, name, kind, example, *args, **kwargs)
    proxy.node.meta["first_version"] = version(example) if isinstance(example, torch.Tensor) else None
    return proxy


@patch("output_graph.OutputGraph.call_user_compiler")
def _guard_shared_memory(plain: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A graph that writes to an input holds only while the same inputs share their memory."""
    inputs = [each for each in self.graphargs if isinstance(each.example, torch.Tensor) and not each.pass_arg_as_tensor]
    versions = {id(node.meta["grapharg"]): node.meta.get("first_version") for node in self.placeholders}
    written = [each.example for each in inputs if version(each.fake_tensor) != versions[id(each)]]
    if all(each.dim() == 0 and not each.is_floating_point() for each in written):  # such as BatchNorm's counter
        inputs = [each for each in inputs if not isinstance(each.example, torch.nn.Parameter)]
    if written and len(inputs) > 1:
        names, pattern = ", ".join(each.source.name for each in inputs), _sharing(*(each.example for each in inputs))
        check = functools.partial(
            add_python_guard, code=f"sharing({names}) == {pattern}", shown=SHARED_MEMORY, sharing=_sharing
        )
        install_guard(inputs[0].source.make_guard(check))
    return plain(self, *args, **kwargs)


def _sharing(*tensors: torch.Tensor) -> dict[int, int]:
    """For each tensor that shares memory with an earlier one, the place of that."""
    first: dict[int, int] = {}
    places = (first.setdefault(storage_id(tensor), at) for at, tensor in enumerate(tensors))
    return {at: place for at, place in enumerate(places) if place != at}
