"""Writes the tape of a step that runs on fake tensors: when each buffer is made, read, saved and freed.

A real step is logged by the recorder, which must leave its memory alone. Here each save is replaced by a copy, so
that Python's hold on a buffer can be told from autograd's, and the same tape serves every recompute choice.
"""

import bisect
import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.nested import leaves
from ortlab._base.torch_internals import dispatch, fakes, frames
from ortlab._base.torch_internals.autograd import next_node_number
from ortlab._engine import providers
from ortlab._engine.tape import NEVER, Buffer, ModuleCall, Operation, RehearsedRun, Save, Tape
from ortlab._step.memory import MemoryPart

from .fake_kernels import FakeKernels, written_by


class _Packed:
    """What autograd holds in place of a saved tensor, so that the buffer's own end shows when Python lets go of it."""

    def __init__(self, tape: Tape, save: Save, copy: torch.Tensor) -> None:
        self.tape = tape
        self.save = save
        self.copy = copy

    def __del__(self) -> None:
        self.save.released = min(self.save.released, len(self.tape.operations))


class TapeWriter(dispatch.Watcher):
    """Follows one rehearsal, operator by operator, and fills its tape."""

    is_rehearsal = True

    def __init__(self, tape: Tape, kernels: FakeKernels) -> None:
        super().__init__()
        self.tape = tape
        self.kernels = kernels
        self._indices: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._ends: list[weakref.ref[torch.UntypedStorage]] = []
        self.has_met_external = False  # a real tensor that needs a gradient, such as a global parameter
        self._open_calls: list[int] = []
        self.module_in_forward: Callable[[], str] = self._innermost_call  # a wrapper's graphs call no hooks
        self._autograd_numbers: list[int] = []  # after each forward operation
        self._makers: dict[int, int | None] = {}  # the autograd node that ran each backward operation
        self._sums: list[int] = []  # the operations that may be autograd's accumulation
        self._flops: Counter[torch.dtype] = Counter()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack), self:
                yield
        finally:
            self._ends.clear()  # what is alive now lives to the end of the step
        self.tape.dtype = max(self._flops, key=self._flops.__getitem__, default=self.tape.dtype)

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """Notes where the call of each module begins and ends. Its hooks are outside, as they are for a checkpoint."""
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(self._enter, path)))
                hooks.enter_context(module.register_forward_hook(self._leave, prepend=True, always_call=True))
            yield

    def _enter(self, path: str, *_: Any) -> None:
        if self.tape.forward_end == NEVER:
            tape = self.tape
            parent = self._open_calls[-1] if self._open_calls else None
            self._open_calls.append(len(tape.calls))
            tape.calls.append(ModuleCall(path, parent, range(len(tape.operations), 0), range(len(tape.saves), 0)))

    def _leave(self, *_: Any) -> None:
        if self.tape.forward_end == NEVER and self._open_calls:
            call = self.tape.calls[self._open_calls.pop()]
            call.operations = range(call.operations.start, len(self.tape.operations))
            call.saves = range(call.saves.start, len(self.tape.saves))

    def _innermost_call(self) -> str:
        return self.tape.calls[self._open_calls[-1]].path if self._open_calls else ""

    def begin_backward(self) -> None:
        self.tape.forward_end = len(self.tape.operations)

    def index_of(self, tensor: torch.Tensor, kind: MemoryPart = "weights", born: int = -1) -> int:
        """A tensor that no operation made, and that was not given as an input, is a constant of the model."""
        if tensor.layout != torch.strided:
            return self._add_buffer((0,), 1, kind, born)
        storage = tensor.untyped_storage()
        if (index := self._indices.get(storage)) is None:
            is_dense = storage.nbytes() == tensor.numel() * tensor.itemsize
            shape = tuple(tensor.shape) if is_dense else (storage.nbytes() // tensor.itemsize,)
            itemsize = tensor.itemsize if fakes.device_of(tensor).type == self.tape.device.type else 0
            index = self._indices[storage] = self._add_buffer(shape, itemsize, kind, born)
            self._ends.append(weakref.ref(storage, functools.partial(_note_death, self.tape, index)))
        return index

    def _add_buffer(self, shape: tuple[int, ...], itemsize: int, kind: MemoryPart, born: int) -> int:
        self.tape.buffers.append(Buffer(shape, itemsize, kind, born, died=NEVER if all(shape) else born + 1))
        return len(self.tape.buffers) - 1

    def add(
        self,
        name: str,
        operands: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        flops: int = 0,
        region: RehearsedRun | None = None,
    ) -> Operation:
        tape = self.tape
        now = len(self.tape.operations)
        reads = tuple(map(self.index_of, operands))
        first_new = len(tape.buffers)
        made = tuple(index for each in results if (index := self.index_of(each, "scratch", now)) >= first_new)
        if now < tape.forward_end:
            self._autograd_numbers.append(next_node_number())
            for index in reads:
                tape.buffers[index].last_read = now
        else:
            self._makers[now] = fakes.running_autograd_number()
        tape.operations.append(
            Operation(name, region.module if region else self._running_module(), reads, made, flops, region)
        )
        return tape.operations[-1]

    def _running_module(self) -> str:
        """In backward, that of the operation which made the running node."""
        if self.tape.forward_end == NEVER:
            return self.module_in_forward()
        if (number := fakes.running_autograd_number()) is None:
            return ""
        at = bisect.bisect_right(self._autograd_numbers, number)
        return self.tape.operations[at].module if at < len(self._autograd_numbers) else ""

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if fakes.is_tracing():  # Dynamo has fake tensors of its own
            return operator(*args, **kwargs)
        if operator is fakes.READ_DEVICE:
            return fakes.device_of(args[0])
        if operator.namespace in ("prim", "profiler"):
            return operator(*args, **kwargs)
        interrupts.raise_if_pending()
        operands = [args[0]] if operator.is_view else leaves((args, kwargs), torch.Tensor)
        self.has_met_external |= any(each.requires_grad and self.kernels.is_external(each) for each in operands)
        result = self.kernels.run(operator, args, kwargs, operands)
        self._note_assumptions()
        if (name := dispatch.operator_name(operator)) == "lift_fresh":
            self.add(name, [], [result])
        elif not dispatch.makes_view(operator) and (results := leaves(result, torch.Tensor)):
            if name == "add" and self._may_accumulate(operands):
                self._sums.append(len(self.tape.operations))
            flops = dispatch.operator_flops(operator, args, result)
            if flops:
                self._flops[results[0].dtype] += flops
            for shape in providers.for_device(fakes.device_of(results[0])).workspaces(name, args, results):
                results.append(self.kernels.faker.empty(shape, operands[0].dtype, self.tape.device))
            self.add(name, operands, results, flops)
            for each in written_by(operator, args, kwargs):
                self.tape.buffers[self.index_of(each)].is_overwritten = True
        return result

    def _may_accumulate(self, operands: list[torch.Tensor]) -> bool:
        """Whether autograd may be adding a gradient to one that an earlier node made, and that is no view."""
        if self.tape.forward_end == NEVER or len(operands) != 2 or operands[0].shape != operands[1].shape:
            return False
        maker = self._makers.get(self.tape.buffers[self.index_of(operands[0])].born)
        return maker not in (None, fakes.running_autograd_number()) and not fakes.is_view(operands[0])

    def accumulate_in_place(self) -> None:
        """Autograd adds to a gradient in place if nothing else holds it, but not while operators are watched."""
        for at in reversed(self._sums):
            operation = self.tape.operations[at]
            old, new = self.tape.buffers[operation.reads[0]], self.tape.buffers[operation.made[0]]
            if old.died == at + 1:
                old.died = new.died
                old.kind = new.kind
                new.itemsize = 0

    def _note_assumptions(self) -> None:
        while self.kernels.assumptions:
            assumption = self._running_module(), self.kernels.assumptions.pop()
            if assumption not in self.tape.assumptions and self.tape.forward_end == NEVER:
                self.tape.assumptions.append(assumption)

    @frames.untraced_with_callees
    def _pack(self, tensor: torch.Tensor) -> _Packed:
        save = Save(self.index_of(tensor), len(self.tape.operations))
        self.tape.saves.append(save)
        with fakes.out_of_rehearsal():
            is_copied = tensor.layout == torch.strided
            copy = self.kernels.copy_of(tensor) if is_copied else tensor.detach()
        if is_copied:
            self._indices[copy.untyped_storage()] = save.buffer
        return _Packed(self.tape, save, copy)

    def _unpack(self, packed: _Packed) -> torch.Tensor:
        packed.save.used = min(packed.save.used, len(self.tape.operations))
        return packed.copy


def _note_death(tape: Tape, index: int, _: object) -> None:
    tape.buffers[index].died = len(tape.operations)
