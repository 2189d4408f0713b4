"""The recorder for a step's memory, on real or fake tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base.flops import is_heavy
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd, dispatch, fakes, tracing
from ortlab._engine import providers
from ortlab._engine.call_log import CallLog, EagerOp
from ortlab._engine.tape import NEVER, Buffer, ModuleCall, Operation, Tape

from .recorder import Recorder


class MemoryRecorder(Recorder):
    """Writes every kernel onto a tape: also those of backward, of a custom Function and of a wrapped call."""

    finds_functions = False
    stays_on = True

    def __init__(self, tape: Tape, kernels_of: torch.device | None = None) -> None:
        """The tape's device may stand in for the one whose kernels are meant."""
        super().__init__()
        self.tape = tape
        self.running_module: Callable[[], str] = self._innermost_call  # a wrapper's graphs call no hooks
        self._provider = providers.for_device(kernels_of or tape.device)
        self._call_log = CallLog()  # its events go onto the tape instead
        self._open_calls: list[ModuleCall] = []
        self._latest: Operation | None = None

    def open(self) -> None:
        self.__enter__()

    def close(self) -> None:
        self.__exit__(None, None, None)
        self.tape.close()

    def log_for(self, frame: FrameType) -> CallLog:
        return self._call_log

    def module_at(self, frame: FrameType) -> str:
        """In backward, the tape asks the running node."""
        return self.running_module() if self.tape.forward_end == NEVER else ""

    def reason_at(self, name: str, frame: FrameType) -> str:
        return "its memory is being followed"

    def add(self, event: EagerOp, call_log: CallLog, frame: FrameType, result: Any, first_node: int) -> None:
        """It holds no result until the next operator, since that would make the buffer live longer."""
        if event.reason and tensors_in(result):
            self._latest = Operation(event.name, event.module, flops=event.log.flops if is_heavy(event.name) else 0)

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is fakes.READ_DEVICE:
            return fakes.device_of(args[0])
        if fakes.is_tracing():  # Dynamo has fake tensors of its own
            return operator(*args, **kwargs)
        result = super().observe(operator, args, kwargs)
        if dispatch.operator_name(operator) == "lift_fresh":  # how `torch.tensor` shows its result
            self.tape.add_operation([], [result], Operation("tensor", self.module_at(dispatch.operator_frame())))
        elif operation := self._latest:
            self._latest = None
            self._write(operation, args, tensors_in((args, kwargs)), tensors_in(result))
            for each in tracing.written_by(operator, args, kwargs):
                self.tape.buffers[self.tape.index_of(each)].is_overwritten = True
        return result

    def _write(self, operation: Operation, args: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        tape = self.tape
        tape.add_operation(operands, results, operation)
        if operation.name == "add" and len(operands) == 2:
            operation.may_accumulate = operands[0].shape == operands[1].shape and autograd.base_of(operands[0]) is None
        for shape in self._provider.workspaces(operation.name, args, results):
            operation.made += (tape.add_buffer(Buffer(shape, operands[0].itemsize, "scratch", tape.now - 1, tape.now)),)

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Around forward: notes where each call of a module begins and ends. Its hooks are outside a checkpoint."""
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, path)))
                hooks.enter_context(module.register_forward_hook(self._leave, prepend=True, always_call=True))
            yield

    def _enter(self, path: str, *_: Any) -> None:
        self._open_calls.append(ModuleCall(path, range(self.tape.now, 0), range(len(self.tape.saves), 0)))
        self.tape.calls.append(self._open_calls[-1])

    def _leave(self, *_: Any) -> None:
        if self._open_calls:
            call = self._open_calls.pop()
            call.operations = range(call.operations.start, self.tape.now)
            call.saves = range(call.saves.start, len(self.tape.saves))

    def _innermost_call(self) -> str:
        return self._open_calls[-1].path if self._open_calls else ""
