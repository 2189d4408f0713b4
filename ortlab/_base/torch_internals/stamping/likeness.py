"""Whether two modules are alike in everything but the values of their tensors."""

import functools
import types
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from ortlab._base.torch_internals.tracing import storage_id

_PLAIN = (int, float, bool, str, type(None))


class Pairing:
    """Pairs each part of one module with that of another. Parts that they share are paired with themselves."""

    def __init__(self, read: set[str]) -> None:
        self._read = read  # names of attributes that must be alike
        self.partners: dict[int, Any] = {}  # by id of the first module's part
        self.differing: set[str] = set()  # names of attributes that are unlike, such as `layer_idx`
        self._taken: set[int] = set()
        self._storages: dict[int, int] = {}

    def match(self, old: Any, new: Any) -> bool:
        kind = type(old)
        if kind is not type(new):
            return False
        if kind in _PLAIN:
            return old is new or repr(old) == repr(new)  # which tells 0.0 from -0.0
        if kind in (tuple, torch.Size):
            return len(old) == len(new) and all(map(self.match, old, new))
        if kind is types.MethodType:
            return old.__func__ is new.__func__ and self.match(old.__self__, new.__self__)
        if id(old) in self.partners or id(new) in self._taken:  # parts that are tied must be tied in both
            return self.partners.get(id(old)) is new
        self.partners[id(old)] = new
        self._taken.add(id(new))
        return old is new or self._match_contents(old, new)

    def _match_contents(self, old: Any, new: Any) -> bool:
        kind = type(old)
        if kind in (dict, OrderedDict):
            return list(old) == list(new) and all(map(self.match, old.values(), new.values()))
        if kind is list:
            return len(old) == len(new) and all(map(self.match, old, new))
        if kind is functools.partial:
            return self.match(*((each.func, each.args, each.keywords, vars(each)) for each in (old, new)))
        if kind in (set, frozenset, torch.device):
            return bool(old == new)
        if kind in (torch.Tensor, nn.Parameter):
            return self._match_tensors(old, new)
        has_only_attributes = kind.__basicsize__ == nn.Module.__basicsize__  # no slots, and no items of a dict or list
        return isinstance(old, nn.Module) and has_only_attributes and self._match_attributes(old, new)

    def _match_attributes(self, old: Any, new: Any) -> bool:
        ours, theirs = vars(old), vars(new)
        if ours.keys() != theirs.keys():
            return False
        for name, value in sorted(ours.items(), key=lambda item: type(item[1]) not in _PLAIN):  # the quick ones first
            known = len(self.partners)
            if self.match(value, theirs[name]):
                continue
            is_structure = isinstance(old, torch.Tensor) or (name.startswith("_") and type(value) not in _PLAIN)
            if is_structure or name in self._read:
                return False
            self.differing.add(name)
            while len(self.partners) > known:
                self._taken.remove(id(self.partners.popitem()[1]))
        return True

    def _match_tensors(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        if any(each.is_nested or each.layout != torch.strided for each in (old, new)):
            return False
        shares_alike = self._storages.setdefault(storage_id(old), storage_id(new)) == storage_id(new)
        return shares_alike and _description(old) == _description(new) and self._match_attributes(old, new)


def _description(tensor: torch.Tensor) -> tuple[Any, ...]:
    history = tensor.requires_grad, tensor.is_leaf, tensor.is_leaf and tensor.grad is None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, history
