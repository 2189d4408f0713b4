"""The walker of nested values."""

from collections import UserDict, namedtuple
from types import SimpleNamespace

import torch

from ortlab._base.nested import detached, leaves, named_tensors, substitute, tensors_in

Pair = namedtuple("Pair", "first second")


def test_leaves_come_in_order_and_once_for_each_place():
    shared = [1, "a"]
    value = (shared, {"key": slice(2, None, 3)}, UserDict(other=4), shared)
    assert leaves(value, int) == [1, 2, 3, 4, 1]
    assert substitute(value[:2], int, str) == (["1", "a"], {"key": slice("2", None, "3")})


def test_objects_are_entered_on_request_and_circles_end():
    x = torch.ones(1)
    cache = SimpleNamespace(layers=[{"keys": x}])
    value = [cache]
    cache.owner = value
    value.append(value)
    assert tensors_in(value) == []
    assert named_tensors(value, "args") == {"args[0].layers[0]['keys']": x}


def test_a_detached_value_keeps_its_containers():
    pair = Pair(torch.ones(1, requires_grad=True) * 2, "text")
    found = detached({"pair": pair})["pair"]
    assert found.first.requires_grad and found.first.is_leaf and found.second == "text"
