"""What autograd is doing: which nodes are new, what they saved, and which pass, Function or checkpoint is running.

A custom Function is met at its `forward`, since `apply` is C code in newer versions of torch.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import re
import weakref
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.checkpoint import CheckpointFunction, _CheckpointFrame

from ortlab._base.weak_table import WeakTable

NO_PASS = -1
RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd: what `backward` and `grad` both call
running_pass = torch._C._current_graph_task_id  # rises with each backward pass of the process
next_node_number = torch._C._autograd._get_sequence_nr  # rises with each node that this thread makes
number_of = operator.methodcaller("_sequence_nr")  # a node
base_of = operator.attrgetter("_base")  # a view; None for any other tensor
# The innermost pair of pack and unpack hooks, or None.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)

_ENTRY_POINTS = str(Path(torch.autograd.__file__))
_VIEW_NODES = re.compile(
    r"(T|Transpose|Permute|(Unsafe)?View|Reshape\w*|Expand|Slice|Select|Split\w*|\w+ueeze)Backward"
)
_storage_numbers = WeakTable[int]()
_count = itertools.count()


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


def is_weight(tensor: torch.Tensor) -> bool:
    """A parameter, or a view of one."""
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def is_seeding_backward(frame: FrameType | None) -> bool:
    """Whether `backward()` or `grad()` is making the ones that it starts from, in this frame."""
    return frame is not None and frame.f_code.co_filename == _ENTRY_POINTS


def is_within_apply() -> bool:
    """`apply` switches forward-mode gradients off. So does inference mode, which makes this err towards True."""
    return not torch._C._is_fwd_grad_enabled()


def find_function(code: CodeType) -> tuple[type[Function], str] | None:
    """The Function, and the name of its method, that `code` is the body of."""
    for function in _subclasses(Function):
        for name in "forward", "setup_context":
            if getattr(getattr(function, name), "__code__", None) is code:
                return function, name
    return None


def running_forward(frame: FrameType | None) -> tuple[FrameType, type[Function], tuple[Any, ...]] | None:
    """The frame of the outermost `forward` of a Function around this one, with that Function and its arguments."""
    found = None
    while frame is not None and is_within_apply():
        if function := _function_with_forward(frame.f_code):
            found = frame, function
        frame = frame.f_back
    if found is None:
        return None
    names, more, _, variables = inspect.getargvalues(found[0])
    arguments = (*(variables.get(name) for name in names), *(variables.get(more, ()) if more else ()))
    function = function_of(arguments[0]) if arguments else None
    return found[0], function or found[1], arguments[1:] if function else arguments


@functools.lru_cache(1024)
def _function_with_forward(code: CodeType) -> type[Function] | None:
    found = find_function(code)
    return found[0] if found and found[1] == "forward" else None


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def function_of(context: object) -> type[Function] | None:
    """None if this is no context of a Function."""
    return context._forward_cls if isinstance(context, BackwardCFunction) else None  # type: ignore[attr-defined]


def running_checkpoint() -> object | None:
    """An object that is the same in both runs of the innermost checkpoint, and lives as long as its backward may run.

    A reentrant checkpoint has none, and needs none: its first run saves nothing.
    """
    hooks = saved_tensor_hooks()
    pack = hooks and inspect.unwrap(hooks[0])
    if not isinstance(pack, FunctionType) or pack.__module__ != _CheckpointFrame.__module__:
        return None
    held = (cell.cell_contents for cell in pack.__closure__ or ())
    held = (each() if isinstance(each, weakref.ref) else each for each in held)
    return next((each for each in held if isinstance(each, _CheckpointFrame)), None)


def second_runs() -> list[tuple[Any, str]]:
    """For the innermost running checkpoint of each kind: the object and attribute that backward calls to repeat it."""
    found: list[tuple[Any, str]] = [(checkpoint, "recompute_fn")] if (checkpoint := running_checkpoint()) else []
    frame = inspect.currentframe() if is_within_apply() else None
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        frame = frame.f_back
    return [*found, (frame.f_locals["ctx"], "run_function")] if frame else found


@contextlib.contextmanager
def noting_saves(saved: list[torch.Tensor]) -> Iterator[None]:
    """Within a checkpoint: adds to `saved` each tensor that the checkpoint drops."""
    pack, unpack = saved_tensor_hooks()

    @functools.wraps(pack)
    def note(tensor: torch.Tensor) -> object:
        saved.append(tensor)
        return pack(tensor)

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, unpack):
            yield
    finally:
        saved = []  # autograd keeps the hook, which must then hold no tensor
