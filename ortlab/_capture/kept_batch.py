"""A batch, and the calls that led from it to its gradients, in a form that can run again.

A call of a model is kept whole, and the code between such calls operator by operator. Only tensors from outside are
copied. Those that the calls make are known by a link, so no activation is kept alive.
"""

import contextlib
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ortlab._base.nested import Inputs, leaf_copy, map_tensors, tensors_in
from ortlab._base.torch_internals import autograd, modules
from ortlab._base.torch_internals.tracing import version
from ortlab._base.weak_table import WeakTable
from ortlab._engine.op_log import BackwardLog

from .sources import user_place

Undo = list[Callable[[], object]]


class Link:
    """Stands for a tensor among the arguments of a kept call."""


@dataclass(slots=True)
class KeptCall:
    """One call of a model, an operator, a custom Function or a backward pass, with the state that it found."""

    function: Callable[..., Any]
    arguments: Inputs
    module: nn.Module | None
    line: tuple[str, int]  # the user's
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    autocast: list[tuple[str, torch.dtype, bool]] = field(default_factory=list)  # for each kind of device
    state: Undo = field(default_factory=list)  # puts back the random generators, and the attributes of modules
    buffers: Undo = field(default_factory=list)
    results: dict[int, Link] = field(default_factory=dict)  # by their places among the tensors that it returned


class KeptBatch:
    """It begins with a call of the watched model, and ends once backward has come through all such calls."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.calls: list[KeptCall] = []
        self.copies: dict[Link, torch.Tensor] = {}  # of the tensors from outside
        self.copied_bytes = 0
        self._awaited: list[BackwardLog] = []  # of the calls of models
        self.functions: dict[int, KeptCall] = {}  # custom Functions, by the number of their autograd node
        self._links = WeakTable[tuple[Link, int]]()

    def follows(self, arguments: Any) -> bool:
        """Whether they need a gradient, or come from a kept call."""
        return any(each.requires_grad for each in tensors_in(arguments)) or self.has_made(arguments)

    def has_made(self, value: Any) -> bool:
        return any(map(self._is_made, tensors_in(value)))

    def prepare(
        self, function: Callable[..., Any], arguments: Inputs, module: nn.Module | None = None, draws: bool = False
    ) -> KeptCall:
        """Before the call runs. It is kept only if it succeeds."""
        call = KeptCall(function, map_tensors(arguments, self._link_to), module, user_place())
        held: list[Any] = [*tensors_in(arguments), *arguments[1].values()]
        for each in modules.all_modules(module) if module is not None else ():
            attributes = dict(vars(each))
            call.state.append(partial(vars(each).update, attributes))
            call.buffers += (_buffer_as_it_is(each, *named) for named in each.named_buffers(recurse=False))
            held += *attributes.values(), *nn.Module.parameters(each, recurse=False)
        if draws or module is not None:
            call.state += random_state(held)
        kinds = filter(torch.amp.is_autocast_available, {each.device.type for each in held if torch.is_tensor(each)})
        call.autocast = [(each, torch.get_autocast_dtype(each), torch.is_autocast_enabled(each)) for each in kinds]
        return call

    def keep(self, call: KeptCall, results: Sequence[torch.Tensor] = ()) -> None:
        self.calls.append(call)
        call.results = {at: self._new_link(each) for at, each in enumerate(results)}

    def expect_write(self, target: Any) -> None:
        """A write to a view, as in `results[at] = output`, must reach the tensor behind it in a replay too."""
        if torch.is_tensor(target) and not self.follows(target) and (base := autograd.base_of(target)) is not None:
            self.keep(self.prepare(torch.as_tensor, ((base,), {})), [base])
            place = target.shape, target.stride(), target.storage_offset() - base.storage_offset()
            self.keep(self.prepare(torch.as_strided, ((base, *place), {})), [target])

    def expect_backward(self, results: Sequence[torch.Tensor]) -> None:
        self._awaited.append(BackwardLog())
        self._awaited[-1].expect_through(results)

    def awaits_backward(self) -> bool:
        """A call whose results have been dropped is no longer waited for."""
        self._awaited = [each for each in self._awaited if each.can_come and not each.has_come]
        return bool(self._awaited)

    def given(self) -> tuple[Inputs, list[torch.Tensor]]:
        """The arguments of a call of a model, and what else the loss read. A call that was given NaN comes first."""
        calls = [_filled(call.arguments, self.copies.get) for call in self.calls if call.module is not None]
        inputs = min(calls, key=lambda each: all(tensor.isfinite().all() for tensor in tensors_in(each)))
        passed = {id(tensor) for tensor in tensors_in(calls)}
        return inputs, [each for each in self.copies.values() if each.dim() and id(each) not in passed]

    def restore_buffers(self) -> None:
        for call in reversed(self.calls):
            for undo in call.buffers:
                undo()

    def replayer(self) -> Callable[[], None]:
        """Its tensors are made now, so that a recorder takes them for inputs."""
        with torch.enable_grad():
            tensors = {link: each.clone() for link, each in self.copies.items()}
        return partial(self._replay, tensors)

    def _replay(self, tensors: dict[Link, torch.Tensor]) -> None:
        for call in self.calls:
            args, kwargs = _filled(call.arguments, tensors.__getitem__)
            filename, line = call.line
            at_users_line = compile("\n" * (line - 1) + "function(*args, **kwargs)", filename, "eval")
            with contextlib.ExitStack() as modes:
                modes.enter_context(torch.set_grad_enabled(call.grad_enabled))
                for autocast in call.autocast:
                    modes.enter_context(torch.autocast(*autocast))
                for undo in call.state:
                    undo()
                result = eval(at_users_line, {"function": call.function, "args": args, "kwargs": kwargs})
            results = tensors_in(result, enters_objects=True)
            tensors.update((link, results[at]) for at, link in call.results.items())

    def _is_made(self, tensor: torch.Tensor) -> bool:
        known = self._links.get(tensor)
        return known[0] not in self.copies if known else self._function_behind(tensor) is not None

    def _function_behind(self, tensor: torch.Tensor) -> KeptCall | None:
        return self.functions.get(autograd.number_of(tensor.grad_fn)) if self.functions and tensor.grad_fn else None

    def _new_link(self, tensor: torch.Tensor) -> Link:
        link = Link()
        self._links[tensor] = link, version(tensor)
        return link

    def _link_to(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, nn.Parameter):
            return tensor
        if function := self._function_behind(tensor):
            if tensor.output_nr not in function.results:
                function.results[tensor.output_nr] = self._new_link(tensor)
            return function.results[tensor.output_nr]
        known = self._links.get(tensor)
        if known and (known[0] not in self.copies or known[1] == version(tensor)):
            return known[0]
        link = self._new_link(tensor)
        self.copies[link] = leaf_copy(tensor)
        self.copied_bytes += tensor.numel() * tensor.itemsize
        return link


def random_state(held: Iterable[Any]) -> Undo:
    """Puts back the global generators, those of the devices of these tensors, and any that is among them."""
    undo: Undo = [partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())]
    devices = set()
    for each in torch.default_generator, *held:
        undo += generator_state(each)
        if isinstance(each, torch.Tensor) and each.device.index is not None:
            devices.add(each.device)
    for device in devices:
        backend = torch.get_device_module(device)
        undo.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return undo


def generator_state(value: Any) -> Undo:
    """Empty unless the value is a generator of PyTorch, NumPy or Python."""
    if type(value) in (torch.Generator, np.random.RandomState):
        return [partial(value.set_state, value.get_state())]
    if type(value) is np.random.Generator:
        return [partial(setattr, value.bit_generator, "state", value.bit_generator.state)]
    return [partial(value.setstate, value.getstate())] if type(value) is random.Random else []


def _filled(arguments: Inputs, tensor_of: Callable[[Link], Any]) -> Inputs:
    return modules.tree_map_only(Link, tensor_of, arguments)


def _buffer_as_it_is(module: nn.Module, name: str, buffer: torch.Tensor) -> Callable[[], None]:
    """A large buffer of integers is a mask or a packed weight, which no batch changes."""
    is_plain = buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer)
    copy = buffer.detach().clone() if is_plain and (buffer.is_floating_point() or buffer.numel() == 1) else None

    def undo() -> None:
        setattr(module, name, buffer)
        if copy is not None and not torch.equal(buffer, copy):
            buffer.data.copy_(copy)

    return undo
