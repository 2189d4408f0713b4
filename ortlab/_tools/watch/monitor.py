"""Counts the steps of a watched loop, checks each, and measures some."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals import autograd
from ortlab._base.torch_internals.tracing import version
from ortlab._capture.kept_batch import KeptBatch
from ortlab._capture.loop_recorder import LoopRecorder, layers_of
from ortlab._capture.step_recorder import around_closure
from ortlab._engine.op_log import rms_of
from ortlab._tools.views.history import ACTIVATION, GRADIENT, UPDATE, RunHistory

_MOST_BATCHES = 16  # whose gradients are accumulated between two checks
_MOST_COPIED = 1 << 28  # entries of weights; past it, an update is measured on evenly spaced ones
_COLLAPSED_SCALE = 2.0**-14  # a GradScaler that has come down to this is not skipping overflows any more


class Monitor(LoopRecorder):
    """A step ends when its optimizers have run, or when its gradients are dropped without them."""

    def __init__(
        self,
        model: nn.Module,
        history: RunHistory,
        on_step: Callable[[], None],
        on_fault: Callable[[int, str, list[KeptBatch]], None],
    ) -> None:
        """`on_fault` gets the step, what is wrong with it, and its batches."""
        super().__init__(model)
        self.is_checking = True
        self._model = model
        self._history = history
        self._on_step = on_step
        self._on_fault = on_fault
        self._step = 0
        self._measured_step = 0  # to which the activations belong
        # Ids of weights, which tell a second optimizer of one step from the first of the next.
        self._updated: set[int] = set()
        self._updated_before: set[int] = set()
        self._ever_updated: set[int] = set()
        self._batches: list[KeptBatch] = []  # of the step, unless their gradients are known to be finite
        self._loss: float | None = None  # summed over the backward passes since the last check
        self._witness: tuple[torch.Tensor, int] | None = None  # a weight, and the version of its pending gradient
        self._scaled: tuple[Any, float] | None = None  # what a GradScaler was just given, and its scale
        self._scale: float | None = None  # of the latest backward pass
        self._copies: dict[torch.Tensor, torch.Tensor] = {}  # of weights before an update
        self._stride = 1

    def open(self, closing: contextlib.ExitStack) -> None:
        super().open(closing)
        closing.enter_context(register_optimizer_step_pre_hook(self._before_update))
        closing.enter_context(register_optimizer_step_post_hook(self._after_update))
        plain = torch.amp.GradScaler.scale

        def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            scaled = plain(scaler, outputs)
            if scaler.is_enabled():
                self._scaled = outputs, scaler.get_scale()
            return scaled

        closing.callback(setattr, torch.amp.GradScaler, "scale", plain)
        torch.amp.GradScaler.scale = scale  # type: ignore[assignment]

    def undo_step(self) -> None:
        """Leaves no gradient, and no running statistic, that the step's batches have spoiled."""
        for batch in reversed(self._batches):
            batch.restore_buffers()
            for weight in tensors_in([call.arguments for call in batch.calls]):
                weight.grad = None
            for call in batch.calls:
                if call.module is not None:
                    nn.Module.zero_grad(call.module)
        nn.Module.zero_grad(self._model)
        self.batch = None
        self._drop_step()

    def begin_call(self) -> tuple[int, bool]:
        self._notice_dropped_step()
        step = self._coming_step
        is_measured = step % self._history.every == 0
        if is_measured and step != self._measured_step:
            self._measured_step = step
            self.activations.clear()
        return step, is_measured

    def run_backward(self, run: Callable[[], Any], losses: list[torch.Tensor], batch: KeptBatch | None) -> Any:
        self._notice_dropped_step()
        unscaled, self._scale = self._scaled or (losses, None)
        self._scaled = None
        loss = sum(each.item() for each in tensors_in(unscaled) if each.numel() == 1)
        result = run()  # also after a bad loss, since it frees the activations for the replay
        self._loss = (self._loss or 0) + loss
        if batch and batch not in self._batches:
            self._batches.append(batch)
        weight = next((each for each in self._model.parameters() if each.grad is not None), None)
        self._witness = None if weight is None or weight.grad is None else (weight, version(weight.grad))
        if self.is_checking and not math.isfinite(loss):
            fault = "the loss is NaN" if math.isnan(loss) else f"the loss is {loss}"
            self._on_fault(self._coming_step, fault, [batch] if batch else [])
        has_collapsed = self._scale is not None and self._scale < _COLLAPSED_SCALE
        if has_collapsed or len(self._batches) >= _MOST_BATCHES or not self._ever_updated:
            self._check(self._model.parameters(), self._coming_step)
        if len(self._batches) >= _MOST_BATCHES:
            self._batches = []
        if not self._ever_updated and self._scale is None:  # the loop may update its weights by hand
            self._measure(self._coming_step, self._own(self._model.parameters()))
        return result

    @property
    def _coming_step(self) -> int:
        return self._step + (bool(self._updated) and self._updated >= self._updated_before)

    def _begin_step(self, step: int) -> None:
        self._step = step
        self._updated_before = self._updated or self._updated_before
        self._updated = set()

    def _drop_step(self) -> None:
        """The step ends without an update."""
        self._begin_step(self._coming_step + 1)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._batches = []
        self._loss = self._witness = None

    def _notice_dropped_step(self) -> None:
        """As when a GradScaler skips one."""
        if self._witness:
            weight, seen = self._witness
            if weight.grad is None or (version(weight.grad) != seen and not _entries(weight.grad).any()):
                self._drop_step()
                self._history.steps = self._step
                self._on_step()

    def _check(self, weights: Iterable[torch.Tensor], step: int) -> None:
        if self.is_checking and (self._scale is None or self._scale < _COLLAPSED_SCALE):
            gradients = [_entries(each.grad) for each in weights if each.grad is not None]
            # The norm takes one pass, and can overflow where no entry does.
            if not nn.utils.get_total_norm(gradients).isfinite() and not all(g.isfinite().all() for g in gradients):
                self._on_fault(step, "a gradient is not finite", self._batches)

    def _own(self, weights: Iterable[torch.Tensor]) -> set[int]:
        return set(map(id, self._model.parameters())).intersection(map(id, weights))

    def _measure(self, step: int, own: set[int], scale: float = 1.0) -> None:
        if step % self._history.every:
            return
        self._history.begin(step, self._loss)
        for path, weights in layers_of(self._model).items():
            rms = rms_of(each.grad.to_dense() for each in weights if each.grad is not None and id(each) in own)
            self._history.note(path, GRADIENT, rms and rms / scale)
            self._history.note(path, ACTIVATION, self.activations.get(path) if step == self._measured_step else None)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self.thread or autograd.running_pass() != autograd.NO_PASS:
            return None
        weights = _weights_of(optimizer)
        own = self._own(weights)
        if own & self._updated:
            self._begin_step(self._step + 1)

        def inspect() -> None:
            with self.aside():
                is_first = self._loss is not None  # the first optimizer answers for the gradients of all
                checked = [*(weights if own else ()), *(self._model.parameters() if is_first else ())]
                self._check(dict.fromkeys(checked), self._step if own else self._coming_step)
                # A fused optimizer is given the scaled gradients, and skips by itself.
                if own and self._step % self._history.every == 0 and not getattr(optimizer, "found_inf", 0):
                    self._measure(self._step, own, float(getattr(optimizer, "grad_scale", None) or 1))
                    self._copy([each for each in weights if id(each) in own and each.requires_grad])
                self._forget_gradients()

        def inspecting(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            inspect()
            return loss

        self._copies = {}
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            inspect()
        return around_closure(inspecting, args, kwargs)

    def _copy(self, weights: list[torch.Tensor]) -> None:
        self._stride = sum(each.numel() for each in weights) // _MOST_COPIED * 2 + 1  # odd, to meet every column
        if not self._copies:  # a closure may run several times
            self._copies = {each: each.detach().flatten()[:: self._stride].clone() for each in weights}

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if threading.get_ident() != self.thread or autograd.running_pass() != autograd.NO_PASS:
            return
        if not (own := self._own(_weights_of(optimizer))):
            return
        self._updated |= own
        self._ever_updated |= own
        with self.aside():
            if self._copies:
                self._measure_update()
            self._history.steps = self._step + 1
            self._on_step()

    def _measure_update(self) -> None:
        layers = layers_of(self._model)
        copies = {path: [self._copies[each] for each in own if each in self._copies] for path, own in layers.items()}
        sizes = {path: rms_of(own) for path, own in copies.items()}
        for weight, copy in self._copies.items():
            copy.sub_(weight.detach().flatten()[:: self._stride])
        self._copies = {}
        for path, weights in layers.items():
            if size := sizes[path]:
                self._history.note(path, UPDATE, (rms_of(copies[path]) or 0) / size)
            elif any(each.requires_grad for each in weights) and self._ever_updated.isdisjoint(map(id, weights)):
                self._history.note(path, UPDATE, 0)  # no optimizer has it


def _weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _entries(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
