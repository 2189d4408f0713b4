"""Which axes of a call's inputs are its batch and its length."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ortlab._base.nested import Inputs, named_inputs
from ortlab._engine.rehearsal.understudy import Resizing


@dataclass(frozen=True, slots=True)
class InputAxis:
    """One size of a call, and every place in its inputs that has it."""

    size: int
    places: tuple[tuple[str, int, int], ...]  # the name of a tensor, its id, and the axis

    def __str__(self) -> str:
        names = list(dict.fromkeys(name for name, _, _ in self.places))
        return f"axis {self.places[0][2]} of {', '.join(names)}"


def resizing(*changes: tuple[InputAxis | None, int]) -> Resizing:
    found: dict[int, dict[int, int]] = {}
    for axis, size in changes:
        for _, identity, at in axis.places if axis else ():
            found.setdefault(identity, {})[at] = size
    return found


def batch_axis(inputs: Inputs) -> InputAxis | None:
    """The first axis of the first input."""
    tensors = _tensors_of(inputs)
    return _axis(tensors, next(iter(tensors.values())), 0) if tensors else None


def length_axes(inputs: Inputs, batch: InputAxis | None) -> Iterator[InputAxis]:
    """The axes that may be a length, the likeliest first. An image has none."""
    tensors, seen = _tensors_of(inputs), set()
    tokens = {name: each for name, each in tensors.items() if not each.is_floating_point()}
    for among in tensors, tokens:  # features may have an axis that only happens to be as long as the tokens'
        for tensor in among.values():
            is_sequence = batch and tensor.shape[0] == batch.size and tensor.dim() in (2, 3)
            for at in range(1, tensor.dim()) if is_sequence else ():
                if (axis := _axis(among, tensor, at)) not in seen:
                    seen.add(axis)
                    yield axis


def _axis(tensors: dict[str, torch.Tensor], leader: torch.Tensor, at: int) -> InputAxis:
    """Axis `at` of the leader, with the axes of the other tensors that must change when it does."""
    size, first = leader.shape[at], next(iter(tensors.values()))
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


def _tensors_of(inputs: Inputs) -> dict[str, torch.Tensor]:
    found = {_plain(name): each for name, each in named_inputs(inputs).items()}
    return {name: each for name, each in found.items() if each.dim() and each.numel()}


def _plain(name: str) -> str:
    """`input_ids` for `kwargs['input_ids']`."""
    return name.removeprefix("kwargs['").replace("']", "", 1) if name.startswith("kwargs['") else name
