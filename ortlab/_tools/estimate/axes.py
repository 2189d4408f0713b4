"""Which axes of a call's inputs are its batch and its length."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ortlab._base.nested import Inputs, named_tensors, tensors_in
from ortlab._capture.rehearsal.fake_model import Resizing

Tensors = dict[str, torch.Tensor]


class InputAxis(NamedTuple):
    """One size of a call, and every place in its inputs that has it."""

    size: int
    places: tuple[tuple[str, int, int], ...]  # the name of a tensor, its id, and the axis

    def __str__(self) -> str:
        return f"axis {self.places[0][2]} of {', '.join(dict.fromkeys(name for name, _, _ in self.places))}"


def resizing(*changes: tuple[InputAxis | None, int]) -> Resizing:
    """Each change is an axis and its new size."""
    return tuple((identity, at, size) for axis, size in changes if axis for _, identity, at in axis.places)


def tensors_by_name(model: torch.nn.Module, inputs: Inputs) -> Tensors:
    """Those that have an axis, in order, under the names that `forward` gives them."""
    args, kwargs = inputs
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args[{at}]" for at in range(len(names), len(args))]
    found: Tensors = {}
    for name, value in *zip(names, args, strict=False), *kwargs.items():
        found |= named_tensors(value, name)
    return {name: each for name, each in found.items() if each.dim() and each.numel()}


def batch_axes(tensors: Tensors, inputs: Inputs) -> Iterator[InputAxis]:
    """The first axis of the first input. Failing that, the length of a list, such as one of images or of labels."""
    if tensors:
        yield _axis(tensors, next(iter(tensors.values())), 0)
    if lists := [each for each in (*inputs[0], *inputs[1].values()) if isinstance(each, list) and tensors_in(each)]:
        size = len(lists[0])
        listed = set(map(id, tensors_in(lists)))
        places = [(name, each) for name, each in tensors.items() if id(each) not in listed]
        places += [("each list", each) for each in lists]  # type: ignore[misc]
        yield InputAxis(size, tuple((name, id(each), 0) for name, each in places if len(each) == size))


def length_axes(tensors: Tensors, batch: InputAxis | None) -> Iterator[InputAxis]:
    """The axes that may be a length, the likeliest first. An image has none."""
    batched = {identity for _, identity, _ in batch.places} if batch else set()
    tokens = {name: each for name, each in tensors.items() if not each.is_floating_point()}
    for among in tensors, tokens:  # features may have an axis that only happens to be as long as the tokens'
        for tensor in among.values():
            is_sequence = id(tensor) in batched and tensor.dim() in (2, 3)
            yield from (_axis(among, tensor, at) for at in range(1, tensor.dim()) if is_sequence)


def _axis(tensors: Tensors, leader: torch.Tensor, at: int) -> InputAxis:
    """Axis `at` of the leader, with the axes of the other tensors that must change when it does."""
    size = leader.shape[at]
    first = next(iter(tensors.values()))
    is_length = at > 0 or first.shape[1:2] != (size,)  # a first axis is one if the batch comes second
    places = []
    for name, tensor in tensors.items():
        is_mask = tensor is not leader and _is_square_mask(name, tensor, size, first)
        if is_mask and is_length:
            axes = [tensor.dim() - 2, tensor.dim() - 1]
        elif is_mask and tensor.dim() == 2:
            axes = []
        else:
            has_size = tensor.shape[at : at + 1] == (size,)
            axes = [at] if has_size and (at == 0 or tensor.dim() < 4) else []
        places += [(name, id(tensor), each) for each in axes]
    return InputAxis(size, tuple(places))


def _is_square_mask(name: str, tensor: torch.Tensor, size: int, first: torch.Tensor) -> bool:
    """A mask for padding is square too if the batch happens to equal the length, and only its name tells it apart."""
    if tensor.shape[-2:] != (size, size) or tensor.dim() not in (2, 4):
        return False
    if tensor.dim() == 4:
        return True
    is_for_padding = first.shape[:2] == tensor.shape and "pad" in name
    return (tensor.dtype == torch.bool or tensor.is_floating_point()) and not is_for_padding
