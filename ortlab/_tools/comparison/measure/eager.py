"""A step of plain PyTorch in the data model of a wrapped one, with each operator's time and stash."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ortlab._base.nested import tensors_in
from ortlab._ir.fragment import tensor_info
from ortlab._step.step import Step, StepNode

from .task import now

_REASON = "the model is not wrapped"


def eager_step(model: torch.nn.Module, step: Callable[[], object]) -> Step:
    """Runs `step` and describes what it did inside `model`."""
    timer = _OperatorTimer(model)
    with (
        timer.following_modules(),
        torch.autograd.graph.saved_tensors_hooks(timer.pack, lambda kept: kept),
        timer,
    ):
        step()
    modules = {path: type(module).__name__ for path, module in model.named_modules()}
    return Step(
        model=type(model).__name__,
        nodes=timer.finish(),
        regions={},
        modules=modules,
        training=model.training,
        grad_enabled=torch.is_grad_enabled(),
        gradients="torch",
        ort_operators=0,
    )


class _OperatorTimer(TorchFunctionMode):
    """Times each call of PyTorch within the model, and its backward nodes, for one step."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._stack: list[str] = []
        self._forward: list[StepNode] = []
        self._producers = WeakIdKeyDictionary()  # tensor -> index in _forward
        self._owners: dict[Any, int] = {}  # autograd node -> index in _forward
        self._backward: dict[int, float] = {}  # position in _owners -> seconds, in the order they ran
        self._started = 0.0
        self._storages = {_storage(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._stashed = 0  # since the last node

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: torch.nn.Module, _: Any) -> None:
            if id(module) in self._paths:
                self._stack.append(self._paths[id(module)])

        def leave(module: torch.nn.Module, *_: Any) -> None:
            if id(module) in self._paths:
                self._stack.pop()

        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        stack, self._stack = self._stack, []  # what follows is not the model's work
        if stack and (storage := _storage(tensor)) not in self._storages:
            self._storages.add(storage)
            self._stashed += storage[1]
        kept, self._stack = tensor.detach(), stack
        return kept

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._stack:
            return func(*args, **(kwargs or {}))
        inputs = tensors_in((args, kwargs))
        for tensor in inputs:
            if tensor in self._producers:  # a custom Function gives its output a node only after it returns
                self._claim(tensor.grad_fn, self._producers[tensor])
        before = [(id(tensor), tensor.grad_fn) for tensor in inputs]
        start = now()
        result = func(*args, **(kwargs or {}))
        seconds = now() - start
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        outputs = tensors_in(result)
        in_place = name.endswith("_") and not name.endswith("__")
        if outputs and (in_place or any((id(tensor), tensor.grad_fn) not in before for tensor in outputs)):
            self._add(name.strip("_"), inputs, outputs, seconds)
        return result

    def _add(self, op: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], seconds: float) -> None:
        index = len(self._forward)
        input_shapes, shapes = tuple(map(tensor_info, inputs)), tuple(map(tensor_info, outputs))
        feeds = dict.fromkeys(f"f{self._producers[tensor]}" for tensor in inputs if tensor in self._producers)
        node = StepNode(
            f"f{index}", op, "forward", "torch", self._stack[-1], _REASON, inputs=tuple(feeds), seconds=seconds
        )
        self._forward.append(replace(node, input_shapes=input_shapes, shapes=shapes, stashed_bytes=self._stashed))
        self._stashed = 0
        for tensor in outputs:
            self._producers[tensor] = index
            self._claim(tensor.grad_fn, index)

    def _claim(self, function: Any, index: int) -> None:
        """Times this autograd node, and the new ones behind it, as the backward of the forward node at `index`."""
        if function is None or function in self._owners or not function.next_functions:
            return
        self._owners[function] = index
        function.register_prehook(self._begin)
        function.register_hook(partial(self._end, len(self._owners) - 1))
        for parent, _ in function.next_functions:
            self._claim(parent, index)

    def _begin(self, _: Any) -> None:
        self._started = now()

    def _end(self, position: int, *_: Any) -> None:
        self._backward[position] = now() - self._started

    def finish(self) -> tuple[StepNode, ...]:
        functions, owners = list(self._owners), list(self._owners.values())
        self._owners.clear()  # their hooks lead back here, in a cycle that the collector cannot see
        feeds: dict[Any, list[str]] = {}
        backward = []
        for position, seconds in self._backward.items():
            function, owner = functions[position], self._forward[owners[position]]
            op, inputs = function.name().split("::")[-1].rstrip("0123456789"), tuple(feeds.get(function, ()))
            node = StepNode(
                f"b{position}", op, "backward", "torch", owner.module, _REASON, inputs=inputs, seconds=seconds
            )
            backward.append(replace(node, counterpart=owner.id))
            for parent in dict(function.next_functions):
                feeds.setdefault(parent, []).append(node.id)
        return (*self._forward, *backward)


def _storage(tensor: torch.Tensor) -> tuple[int, int]:
    if tensor.layout != torch.strided:
        return 0, 0
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
