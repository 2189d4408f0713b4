"""Autograd's graph as it is built and run: which nodes are new, what they saved, and which pass is running."""

import functools
import itertools
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from ortlab._base.weak_table import WeakTable

NO_PASS = -1
RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd: what `backward` and `grad` both call
running_pass = torch._C._current_graph_task_id  # rises with each backward pass of the process
next_node_number = torch._C._autograd._get_sequence_nr  # rises with each node that this thread makes
# The innermost pair of pack and unpack hooks, or None.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)

_ENTRY_POINTS = str(Path(torch.autograd.__file__))
_VIEW_NODES = re.compile(
    r"(T|Transpose|Permute|(Unsafe)?View|Reshape\w*|Expand|Slice|Select|Split\w*|\w+ueeze)Backward"
)
_storage_numbers = WeakTable[int]()
_count = itertools.count()


def number_of(node: Any) -> int:
    return node._sequence_nr()


def gradients_for_leaves(gradients: Iterable[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Those of the running node's results that go to a leaf, directly or through views."""
    found = []
    running = torch._C._current_autograd_node()
    for gradient, (node, _) in zip(gradients, running.next_functions if running else (), strict=False):
        while node and _VIEW_NODES.match(node.name()):
            node = node.next_functions[0][0]
        if hasattr(node, "variable"):
            found.append(gradient)
    return found


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def nodes_behind(tensors: Iterable[torch.Tensor | None], since: int | None = None) -> list[Any]:
    """All that backward would reach from these, or those that were made since `next_node_number()` gave `since`."""
    found: dict[Any, None] = {}
    until = next_node_number()
    waiting = [tensor.grad_fn for tensor in tensors if tensor is not None]
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in found and (since is None or since <= node._sequence_nr() < until):
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


@functools.lru_cache(1024)
def _saved_names(kind: Hashable) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[torch.Tensor]:
    """Nothing is unpacked: what went to a saved-tensor hook is that hook's to keep or drop."""
    slots = (getattr(node, name) for name in _saved_names(node.__class__))
    saved = [each for slot in slots for each in (slot if isinstance(slot, tuple) else [slot]) if each is not None]
    return [each.data for each in saved if each.unpack_hook is None and each.data is not None]


def memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    """A number that views of one buffer share and no other buffer ever has, and that buffer's bytes."""
    try:
        storage = tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse and nested tensors have none
        return next(_count), 0
    number = _storage_numbers.get(storage)
    if number is None:
        number = _storage_numbers[storage] = next(_count)
    return number, storage.nbytes()


def is_pack_hook(code: CodeType) -> bool:
    """Whether autograd hands saved tensors to this code at present."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__code__", None) is code


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def is_seeding_backward(frame: FrameType | None) -> bool:
    """Whether `backward()` or `grad()` is making the ones that it starts from, in this frame."""
    return frame is not None and frame.f_code.co_filename == _ENTRY_POINTS
