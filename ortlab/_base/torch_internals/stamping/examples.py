"""The fake tensors of copied nodes. Making one from its layout is much quicker than running its operator again."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

from ortlab._base.torch_internals.patches.registry import patch
from ortlab._base.torch_internals.tracing import direct_apply, is_plain_fake, storage_id, to_dim, version

_ANCHOR = torch.zeros((), requires_grad=True)


class _Recipe(NamedTuple):
    """How to make the example of a node that is like this one."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    base: int | None  # the place of the operand that it is a view of
    is_base: bool  # whether it is that very operand


def layout_of(tensor: torch.Tensor) -> Hashable:
    numbers = tuple(map(to_dim, (*tensor.shape, *tensor.stride(), tensor.storage_offset())))
    return numbers, tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, tensor.is_inference()


@patch("utils.run_node")
def _note_recipe(plain: Any, output: Any, node: fx.Node, *args: Any) -> Any:
    """Now, for a later operator may change the result. One that writes gets no recipe, and is run again."""
    if "copied_example" in node.meta:
        return node.meta.pop("copied_example")
    operands = [each.meta.get("example_value") for each in node.all_input_nodes]
    versions = [version(each) for each in operands if isinstance(each, torch.Tensor)]
    result = plain(output, node, *args)
    has_written = versions != [version(each) for each in operands if isinstance(each, torch.Tensor)]
    if isinstance(result, FakeTensor) and not has_written and not node.meta.get("is_data"):
        node.meta["recipe"] = _recipe_of(result, operands)
    return result


def _recipe_of(result: FakeTensor, operands: list[Any]) -> _Recipe | None:
    if not is_plain_fake(result) or result.constant is not None or result.is_inference():
        return None
    if any(isinstance(each, tuple | list) for each in operands):
        return None
    storages = [storage_id(each) if isinstance(each, torch.Tensor) else None for each in operands]
    base = storages.index(storage_id(result)) if storage_id(result) in storages else None
    is_base, offset = base is not None and operands[base] is result, result.storage_offset()
    if base is None:
        is_simple = to_dim(offset) == 0 and not (result.requires_grad and result.is_leaf)
    else:  # autograd does not know the copy for a view, so a write to it must have nothing to tell its base
        is_simple = is_base or not any(each is None or each.is_leaf for each in (result, operands[base], result._base))
    description = result.shape, result.stride(), offset, result.dtype, result.device, result.requires_grad
    return _Recipe(*description, base, is_base) if is_simple else None  # type: ignore[arg-type]


def example_for(node: fx.Node, tx: Any) -> Any:
    recipe, operands = node.meta.get("recipe"), [each.meta["example_value"] for each in node.all_input_nodes]
    if node.target is operator.getitem and isinstance(operands[0], tuple | list) and isinstance(node.args[1], int):
        return operands[0][node.args[1]]
    if recipe is None:
        return get_fake_value(node, tx)
    if recipe.is_base:
        return operands[recipe.base]

    def make() -> FakeTensor:
        with in_kernel_invocation_manager(tx.fake_mode), tx.fake_mode.shape_env.suppress_guards():
            memory = torch.empty_strided(recipe.shape, recipe.strides, dtype=recipe.dtype, device="meta")
            if recipe.base is not None:
                memory.set_(operands[recipe.base].untyped_storage(), recipe.offset, recipe.shape, recipe.strides)
            return FakeTensor(tx.fake_mode, memory, recipe.device)

    return direct_apply(_Computed)(_ANCHOR, make) if recipe.requires_grad else make()


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, without which it could not be changed in place."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, make: Callable[[], FakeTensor]) -> FakeTensor:
        return make()


def variable_for(node: fx.Node, tx: Any) -> Any:
    node.meta["copied_example"] = node.meta.pop("example_value")  # Dynamo insists on finding the example itself
    return wrap_fx_proxy(tx, fx.Proxy(node, tx.output.current_tracer))
