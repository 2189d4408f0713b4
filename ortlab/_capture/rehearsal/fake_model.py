"""A copy of a model with fake weights, on which steps are rehearsed. The model itself is never called or changed."""

import contextlib
import copy
import functools
import gc
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ortlab._base import interrupts, nested
from ortlab._base.errors import OrtlabError
from ortlab._base.nested import Inputs, copied_if_possible, named_inputs, tensors_in, with_tensors
from ortlab._base.torch_internals import dispatch, fakes, frames, modules
from ortlab._base.torch_internals.as_on_cuda import as_on_cuda, cuda_autocast_dtype
from ortlab._capture.memory_recorder import MemoryRecorder
from ortlab._engine import providers
from ortlab._engine.recompute.modules import ModuleTree
from ortlab._engine.tape import NEVER, Tape

from .fake_kernels import MOST_INTEGERS, MOST_VALUES, Answers, FakeKernels, NeedsAnswers, TooLarge, Trust, answers_of
from .quantized import PackedLinear, quantized_layers

Forward = Callable[[MemoryRecorder, Any, Any], Any]  # calls one of the new models with args and kwargs
Resizing = tuple[tuple[int, int, int], ...]  # the id of an input tensor or list, an axis, and its new size
_LONGEST_LIST = 4096


class FakeModel:
    """Runs a model's steps without their memory or time, under the autocast in which it was made."""

    def __init__(self, model: nn.Module, device: torch.device | None = None, weights: str | None = None) -> None:
        """The steps are as on `device`, and with linear layers in the format `weights`, if these are given."""
        self.faker = fakes.Faker()
        self._original = weakref.ref(model)  # an estimate outlives its rehearsals, and must keep no weights alive
        _check_modules(model)
        self.quantized = set((layers := quantized_layers(model, weights)).values())
        packed = {id(each.weight) for each in layers}
        tensors = [each for each in _weights_of(model) if id(each) not in packed]
        _check_weights(tensors)
        self.modules = ModuleTree.of(model)
        self.device = device or providers.computing_device(self.modules.device)
        self.host = providers.default().device if self.device == providers.ABSENT_GPU else self.device  # of the fakes
        self._is_moved = device is not None
        self.is_meta = any(each.is_meta for each in model.parameters())
        self.autocast = cuda_autocast_dtype() if self.device != self.host else None
        if torch.is_autocast_enabled(self.host.type):
            self.autocast = torch.get_autocast_dtype(self.host.type)
        self.computes_forward = False  # for a model that cannot run without the values of its activations
        self.trained: set[int] = set()  # the id of each fake weight that has got a gradient
        self._answers: Answers | None = {} if self.is_meta else None
        self.copies = {id(each): self._copy_of(each) for each in tensors}
        by_storage = {self.copies[id(each)].untyped_storage(): each for each in tensors}
        self._originals = weakref.WeakValueDictionary(by_storage)
        on_gpu = self.device.type == "cuda"
        stand_ins = {
            id(layer): PackedLinear(layer, kind, self.copies.get(id(layer.bias)), self.faker, self.host, on_gpu)
            for layer, kind in layers.items()
        }
        self._weights = [*self.copies.values(), *(each.weight for each in stand_ins.values())]
        self.template = _copy_model(model, self.copies | stand_ins)

    def _placed(self, tensor: torch.Tensor) -> torch.device:
        return self.host if self._is_moved else providers.computing_device(tensor.device)

    def _real_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy with values, if the tensor is a fake weight or a view of one. Otherwise the tensor itself."""
        real = self._originals.get(tensor.untyped_storage()) if fakes.is_fake(tensor) else None
        if real is None or real.is_meta:
            return tensor
        offset = real.storage_offset() + tensor.storage_offset()
        return real.detach().as_strided(tensor.shape, tensor.stride(), offset).to(self._placed(real), copy=True)

    def _copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        is_fake = tensor.is_floating_point() or tensor.is_complex() or tensor.is_meta or tensor.numel() > MOST_INTEGERS
        device = self._placed(tensor)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(self.faker.like(tensor, device), tensor.requires_grad)
        made = self.faker.like(tensor, device) if is_fake else tensor.detach().to(device, copy=True)
        return made.requires_grad_(tensor.requires_grad)

    def new_model(self) -> nn.Module:
        """Each has attributes of its own, such as caches, and all share the fake weights."""
        return _copy_model(self.template, {id(each): each for each in self._weights})

    def rehearse(
        self, inputs: Inputs, resizing: Resizing = (), forward: Forward | None = None, with_backward: bool = True
    ) -> Tape:
        """A step. Without `forward`, it is one of plain PyTorch."""
        step = functools.partial(self._rehearse, forward or self._in_pytorch, inputs, resizing, with_backward)
        with _leaving_no_trace(self.host), fakes.without_idle_swaps():
            try:
                return interrupts.deferring(step)
            except NeedsAnswers:
                self._answers = {} if (model := self._original()) is None else _answers_of_real_call(model, inputs)
            return interrupts.deferring(step)

    def _in_pytorch(self, recorder: MemoryRecorder, args: Any, kwargs: Any) -> Any:
        model = self.new_model()
        with recorder.following(model):
            return _call_plainly(model, args, kwargs)

    def _rehearse(self, forward: Forward, inputs: Inputs, resizing: Resizing, with_backward: bool) -> Tape:
        tape = Tape(self.host, self.modules.dtype, self.modules.classes)
        recorder = MemoryRecorder(tape, self.device)

        def assume(text: str) -> None:
            if tape.forward_end == NEVER:
                tape.assumptions[recorder.running_module(), text] = None

        def step() -> None:
            with torch.autocast(self.host.type, self.autocast, enabled=self.autocast is not None):
                roots, tape.has_loss = _roots_of(forward(recorder, *given))
            torch.clear_autocast_cache()  # as at the end of the outermost block
            tape.forward_end = tape.now
            if with_backward and roots:
                # The user's own tensors must get no fake gradient, nor lose their graph.
                own = [each for each in (*self.copies.values(), *named_inputs(given).values()) if each.requires_grad]
                seeds = [torch.empty_like(each) for each in roots]
                torch.autograd.backward(roots, seeds, inputs=own if kernels.has_met_external else None)

        kernels = FakeKernels(self.faker, self._answers, assume, self._real_weight if self.computes_forward else None)
        given = with_tensors(_with_resized_lists(inputs, resizing), functools.partial(self._input, resizing, kernels))
        for weight in self._weights:
            tape.index_of(kernels.adopt(weight))
        for tensor in named_inputs(given).values():
            tape.index_of(tensor, "activations")
        rules = contextlib.nullcontext() if self.device == self.host else as_on_cuda(self.host.type)
        try:
            with rules, kernels, tape.saving(kernels.copy_of):
                recorder.run(step)
            for weight in self.copies.values():
                if weight.grad is not None or tape.assumptions:  # other data may reach other weights
                    self.trained.add(id(weight))
                if weight.grad is not None:
                    tape.buffers[tape.index_of(weight.grad)].kind = "gradients"
        finally:
            torch.clear_autocast_cache()
            for weight in self.copies.values():
                weight.grad = None
        tape.accumulate_in_place()
        return replace(tape, device=self.device)

    def _input(self, resizing: Resizing, kernels: FakeKernels, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self.copies:
            return self.copies[id(tensor)]
        _check_weights([tensor])
        new_sizes = {axis: size for identity, axis, size in resizing if identity == id(tensor)}
        shape = [new_sizes.get(axis, size) for axis, size in enumerate(tensor.shape)]
        is_float = tensor.is_floating_point() or tensor.is_complex()
        most = MOST_INTEGERS if not is_float else MOST_VALUES if self.computes_forward and not tensor.is_meta else -1
        if np.prod(shape) > most:
            made = self.faker.empty(shape, tensor.dtype, self._placed(tensor))
        elif tensor.is_meta:
            made = kernels.adopt(torch.ones(shape, dtype=tensor.dtype, device=self._placed(tensor)), Trust.ASSUMED)
        else:
            made = kernels.adopt(_resized(tensor, new_sizes).to(self._placed(tensor)))
        made.requires_grad_(tensor.requires_grad)
        for axis in new_sizes:
            fakes.mark_as_changing(made, axis)
        return made


@frames.untraced
@interrupts.calls_plain_code
def _call_plainly(model: nn.Module, args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _roots_of(output: Any) -> tuple[list[torch.Tensor], bool]:
    """Where backward starts, and whether that is a loss. As in `model(**batch).loss.backward()`, the rest is let go."""
    loss = nested.own_loss(output)
    candidates = tensors_in(output, enters_objects=True) if loss is None else [loss]
    return [each for each in candidates if each.requires_grad], loss is not None


def _resized(tensor: torch.Tensor, new_sizes: Mapping[int, int]) -> torch.Tensor:
    """Each entry is repeated in place, so padding keeps its share and stays at its end."""
    result = tensor.detach().clone()
    for axis, size in new_sizes.items():
        old = tensor.shape[axis]
        places = torch.arange(size, device=tensor.device)
        is_counting = tensor.dtype != torch.bool and old > 2 and bool((result.diff(dim=axis) == 1).all())
        if is_counting and axis == tensor.dim() - 1 > 0:  # positions go on counting
            result = result.narrow(axis, 0, 1) + places.to(tensor.dtype)
        else:
            result = result.index_select(axis, places * old // size)
    return result


def _with_resized_lists(inputs: Inputs, resizing: Resizing) -> Inputs:
    sizes = {identity: size for identity, _, size in resizing}

    def resized(value: Any) -> Any:
        if not isinstance(value, list) or id(value) not in sizes:
            return value
        if (size := sizes[id(value)]) > _LONGEST_LIST:
            raise TooLarge(f"a list of {size} inputs is too long to rehearse")
        return [nested.map_tensors(value[at % len(value)], torch.Tensor.detach) for at in range(size)]

    return tuple(map(resized, inputs[0])), {name: resized(value) for name, value in inputs[1].items()}


def _attributes_of(model: nn.Module) -> list[Any]:
    return [each for module in modules.all_modules(model) for each in vars(module).values()]


def _weights_of(model: nn.Module) -> list[torch.Tensor]:
    """Parameters, buffers, and tensors in plain attributes."""
    own = [each for each in _attributes_of(model) if isinstance(each, torch.Tensor | dict | list | tuple)]
    return list({id(each): each for each in tensors_in(own)}.values())


def _check_modules(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) or modules.is_compiled(module):
            how = "torch.jit" if isinstance(module, torch.jit.ScriptModule) else "torch.compile"
            raise OrtlabError(f"{path or 'the model'} went through {how}; a rehearsal needs the plain module")


def _check_weights(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if nn.parameter.is_lazy(tensor):
            raise OrtlabError("this model has lazy modules that have yet to create their weights; call it once first")
        if type(tensor) not in (torch.Tensor, nn.Parameter):
            cure = "estimate it before it is sharded, or before anything but bitsandbytes quantizes it"
            raise OrtlabError(f"a step cannot be rehearsed on tensors of type {type(tensor).__name__}; {cure}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise OrtlabError("a step cannot be rehearsed on sparse or nested tensors, whose size depends on data")


def _copy_model(model: nn.Module, tensors: Mapping[int, Any]) -> nn.Module:
    with fakes.out_of_rehearsal():
        try:
            return copy.deepcopy(model, dict(tensors))
        except (TypeError, RuntimeError, copy.Error):  # it holds a lock, a file or the like, which the copy must share
            memo = {**tensors, **{id(each): each for each in modules.all_modules(model)}}
            own = [each for each in _attributes_of(model) if id(each) not in memo]
            shared = {id(each): each for each in own if copied_if_possible(each, dict(memo)) is each}
            return copy.deepcopy(model, {**shared, **tensors})


def _answers_of_real_call(model: nn.Module, inputs: Inputs) -> Answers:
    """On a copy that shares the parameters."""
    own = {id(each): each if isinstance(each, nn.Parameter) else each.detach().clone() for each in _weights_of(model)}
    args, kwargs = with_tensors(inputs, nested.leaf_copy)
    return answers_of(functools.partial(_copy_model(model, own), *args, **kwargs))


@contextlib.contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """The generators are put back, so every rehearsal also sees the same draws."""
    with contextlib.ExitStack() as stack:
        devices = [] if device.index is None else [device]  # an accelerator has a generator of its own
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(dispatch.out_of_sight())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))  # backward runs outside it
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if gc.isenabled():  # a collection at a random moment would make two tapes differ
            stack.callback(gc.enable)
            gc.disable()
        yield
