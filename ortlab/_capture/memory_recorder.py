"""The recorder for a step's memory, on real or fake tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import dispatch, fakes, tracing
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog, EagerOp
from ortlab._engine.memory_log import NEVER, Buffer, MemoryLog, ModuleCall
from ortlab._ir.fragment import tensor_info

from .recorder import Recorder


class MemoryRecorder(Recorder):
    """Lists every kernel with its buffers: also those of backward, of a custom Function and of a wrapped call."""

    finds_functions = False
    stays_on = True

    def __init__(self, device: torch.device, kernels_of: torch.device | None = None) -> None:
        """The tensors are on `device`, which may stand in for the one whose kernels are meant."""
        super().__init__()
        self._provider = providers.for_device(kernels_of or device)
        self.memory = MemoryLog(device)
        self.call_log = CallLog(memory=self.memory)
        self.running_module: Callable[[], str] = self._innermost_call  # a wrapper's graphs call no hooks
        self._open_calls: list[int] = []
        self._latest: EagerOp | None = None

    def open(self) -> None:
        self.__enter__()

    def close(self) -> None:
        self.__exit__(None, None, None)
        self.memory.close()

    def log_for(self, frame: FrameType) -> CallLog:
        return self.call_log

    def module_at(self, frame: FrameType) -> str:
        """In backward, the running node tells later."""
        return self.running_module() if self.memory.forward_end == NEVER else ""

    def reason_at(self, name: str, frame: FrameType) -> str:
        return "its memory is being followed"

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        """It holds no result until the next operator, since that would make the buffer live longer."""
        if event.reason and tensors_in(result):
            event.log.shapes = tuple(map(tensor_info, tensors_in(result)))
            self._latest = event

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is fakes.READ_DEVICE:
            return fakes.device_of(args[0])
        if fakes.is_tracing():  # Dynamo has fake tensors of its own
            return operator(*args, **kwargs)
        try:
            result = super().observe(operator, args, kwargs)
        finally:
            del self.call_log.events[self.memory.now :]  # one that raised took no memory
        if dispatch.operator_name(operator) == "lift_fresh":  # how `torch.tensor` shows its result
            self._latest = self.describe("tensor", "", dispatch.operator_frame(), ())
            args = ()
        if event := self._latest:
            self._latest = None
            self._add_buffers(event, args, kwargs, result)
            for each in tracing.written_by(operator, args, kwargs):
                self.memory.buffers[self.memory.index_of(each)].is_overwritten = True
        return result

    def _add_buffers(self, event: EagerOp, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        memory = self.memory
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        use = event.log.buffers = memory.add_operation(operands, results)
        if event.name == "add" and len(operands) == 2:
            use.may_accumulate = operands[0].shape == operands[1].shape and not fakes.is_view(operands[0])
        for shape in self._provider.workspaces(event.name, args, results):
            use.made += (memory.add_buffer(Buffer(shape, operands[0].itemsize, "scratch", memory.now - 1, memory.now)),)
        self.call_log.add(event, ())

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Around forward: notes where each call of a module begins and ends. Its hooks are outside a checkpoint."""
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, path)))
                hooks.enter_context(module.register_forward_hook(self._leave, prepend=True, always_call=True))
            yield

    def _enter(self, path: str, *_: Any) -> None:
        memory = self.memory
        self._open_calls.append(len(memory.calls))
        memory.calls.append(ModuleCall(path, range(memory.now, 0), range(len(memory.saves), 0)))

    def _leave(self, *_: Any) -> None:
        if self._open_calls:
            call = self.memory.calls[self._open_calls.pop()]
            call.operations = range(call.operations.start, self.memory.now)
            call.saves = range(call.saves.start, len(self.memory.saves))

    def _innermost_call(self) -> str:
        return self.memory.calls[self._open_calls[-1]].path if self._open_calls else ""
