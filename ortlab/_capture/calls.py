"""One call of a wrapped model or of one of its methods, from its start to its log."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ortlab._base import interrupts
from ortlab._base.nested import detached, holds_nested_tensor, tensors_in
from ortlab._base.torch_internals import autograd, dispatch, frames, modules
from ortlab._engine.call_log import CallContext
from ortlab._engine.engine import Engine
from ortlab._engine.fallback import Cause, Fallback
from ortlab._engine.op_log import Detail, next_moment

from . import second_derivatives
from .loop_recorder import watching
from .recorder import CallRecorder
from .sources import caller_of, error_in_words, running_cell
from .state import State
from .step_recorder import StepRecorder
from .tracer import TracedCall, run_plain, running

MAX_KEPT_INPUTS = 16  # calls of one step, for the panel to repeat
_ANOMALY = Fallback(Cause.DEBUGGING, "anomaly detection is on, and names PyTorch's own operators and lines")
_SECOND_DERIVATIVES = Fallback(Cause.SPEED, second_derivatives.REASON)
_OTHER_THREAD = Fallback(Cause.UNSUPPORTED, "another thread did not leave another wrapped model")
_NO_CONTEXT = contextlib.nullcontext()


class _Current(threading.local):
    """The method that this thread is in, if any."""

    method: "MethodCall | None" = None


current = _Current()


@frames.untraced
@interrupts.calls_traced_code
def call_model(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if running.call is not None:  # a wrapper within a wrapped model is a plain part of it
        return function(*args, **kwargs)
    if (loop := watching()) and not loop.is_busy:
        loop.release(state.model)
        again = functools.partial(_call_again, state, function)
        return loop.call(state.model, again, again, (args, kwargs))
    if state.second_derivatives.have_been_seen and repeats_plain_call(state, args, kwargs):
        return function(*args, **kwargs)
    if state.engine.options.fast and _is_quicker_plain(state, args, kwargs):
        return function(*args, **kwargs)
    return interrupts.deferring(_call_outermost, state, function, args, kwargs)


@frames.untraced
def _call_again(state: State, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_model(state, function, args, kwargs)


def private_wrapper(model: nn.Module, engine: Engine) -> Callable[[Any, Any], Any]:
    """For a rehearsal: calls the model with args and kwargs as a wrapper would, and keeps its traces."""
    return functools.partial(call_model, State(model, engine), model)


@frames.untraced_with_callees
def repeats_plain_call(state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call may run as plain PyTorch with nothing watched. If so, it is entered into the step here.

    That is so if its gradient will be differentiated again, and an equal call has just been watched.
    """
    if current.method or not torch.is_grad_enabled() or dispatch.is_watching() or not _may_run_plain(state):
        return False
    if (loop := watching()) and loop.is_measuring:
        return False
    call_log = state.second_derivatives.repeat(state.model.training, (*args, *kwargs.values()))
    if call_log is None or autograd.running_pass() != autograd.NO_PASS:
        return False
    state.engine.enter_step(call_log)
    state.engine.steps.add(call_log)
    return True


@frames.untraced_with_callees
def _is_quicker_plain(state: State, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Books the call if it is to be plain PyTorch for speed. It is like the last that was kept, whose inputs stay."""
    if current.method and current.method.state is state:
        return False
    call_log = state.engine.plain_call_for_speed(state.model.training, (*args, *kwargs.values()))
    if call_log is None or dispatch.is_watching():
        return False
    state.engine.steps.last = call_log
    call_log.backward.latest_moment = next_moment()
    return True


@frames.untraced_with_callees
def _call_outermost(state: State, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call from outside every wrapped model. Afterwards its inputs are kept, for the tools that repeat it."""
    call_log = None
    if current.method and current.method.state is state:
        result = current.method.run(state.model, function, args, kwargs)
    else:
        notes = state.peaks.before_call((args, kwargs)) if state.peaks and torch.is_grad_enabled() else []
        call = WrapperCall(state, caller_of((*args, *kwargs.values())) if torch.is_grad_enabled() else None)
        call_log = call.call_log
        call_log.notes += notes
        result = call.run_to_end(function, args, kwargs)
    with dispatch.out_of_sight() if dispatch.is_watching() else _NO_CONTEXT:
        if not dispatch.foreign_state():
            state.last_inputs = tuple(map(detached, args)), {name: detached(value) for name, value in kwargs.items()}
            if call_log and call_log.recompute.place < MAX_KEPT_INPUTS:
                state.inputs[call_log] = state.last_inputs
    return result


class WrapperCall:
    """One call of a wrapper, or of the modules that one of its methods calls. It lives until that returns.

    It decides whether the call is traced or runs as plain PyTorch, and hands its log to the engine.
    """

    def __init__(self, state: State, caller: Hashable) -> None:
        is_within_function = autograd.is_within_apply() and not torch.is_inference_mode_enabled()
        strict = state.engine.options.strict
        context = CallContext(state.model.training, strict, caller, running_cell(), is_within_function)
        self.state = state
        self.call_log = state.engine.begin_call(context)
        self._traced = TracedCall(state.tracer, self.call_log)

    def run_to_end(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            result = self.run(function, args, kwargs)
        except BaseException as error:
            self.end(error)
            raise
        self.end()
        return result

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        paused = dispatch.pause_watchers()
        try:
            for watcher in paused:
                if isinstance(watcher, StepRecorder):
                    watcher.admit(self.call_log, self.state.model, self.state.engine.options)
            if loop := watching():
                loop.admit(self.call_log, self.state.model)
            result = self._run_traced_or_plain(function, args, kwargs)
        finally:
            dispatch.resume_watchers(paused)
        call_log = self.call_log
        if call_log.context.caller and not (call_log.backward.can_come or dispatch.foreign_state()):
            call_log.backward.expect_through(tensors_in(result, enters_objects=True))  # it has no region to tell it
        return result

    def _run_traced_or_plain(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        state, call_log = self.state, self.call_log
        arguments = *args, *kwargs.values()
        if autograd.running_checkpoint():
            call_log.note_checkpoint(tensors_in(args))
        if fallback := self._fallback_for(arguments):
            return self._run_plain(fallback, function, args, kwargs)
        # A checkpoint's second run goes the way of its first.
        detects_anomalies = call_log.is_plain_by_choice if call_log.is_rerun else torch.is_anomaly_enabled()
        if detects_anomalies:
            return self._run_watched(_ANOMALY, function, args, kwargs)
        if call_log.context.caller and not call_log.is_rerun:
            is_plain = not call_log.events and expects_second_derivatives(state, call_log.context.caller)
            state.second_derivatives.follow(call_log)
            if is_plain:
                state.second_derivatives.note_watched_call(call_log, arguments)
                return self._run_watched(_SECOND_DERIVATIVES, function, args, kwargs)
        return self._traced.run(function, args, kwargs, functools.partial(self._run_plain, _OTHER_THREAD))

    def end(self, error: BaseException | None = None) -> None:
        self._traced.settle(succeeded=error is None)
        if isinstance(error, Exception) and not self.call_log.is_rerun:  # a second run is ended by an exception
            self.call_log.error = error_in_words(error)
        if error is None or self.call_log.error:
            self.state.engine.finish_call(self.call_log)

    def _fallback_for(self, arguments: tuple[Any, ...]) -> Fallback | None:
        """Why this call must be plain PyTorch, if it must."""
        state = self.state
        if state.tracer.own_fault:
            return Fallback(Cause.OWN_FAULT, state.tracer.own_fault)
        if not state.tracer.has_run and modules.has_lazy_weights(state.model):
            return Fallback(Cause.UNSUPPORTED, "lazy modules had yet to create their weights")
        if holds_nested_tensor(arguments):
            return Fallback(Cause.UNSUPPORTED, "it was given a nested tensor")
        if foreign := dispatch.foreign_state():
            return Fallback(Cause.UNSUPPORTED, f"{foreign} was active, which must see PyTorch's own operators")
        return None

    def _run_plain(self, fallback: Fallback, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As plain PyTorch. Its operators are listed only within a record."""
        fallback.permit(self.state.engine.options.strict, "the whole call would run in PyTorch")
        if self.call_log.detail is not Detail.NOTHING and not dispatch.foreign_state():
            return self._run_watched(fallback, function, args, kwargs)
        self.call_log.note_plain_call(fallback)
        return run_plain(function, args, kwargs)

    def _run_watched(self, fallback: Fallback, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """As plain PyTorch, with each operator listed."""
        call_log = self.call_log
        call_log.note_plain_call(fallback)
        call_log.is_plain_by_choice = True
        call_log.detail |= Detail.GRADIENTS
        return CallRecorder(call_log, self.state.tracer.paths, fallback.reason).run(run_plain, function, args, kwargs)


def expects_second_derivatives(state: State, caller: Hashable) -> bool:
    return state.second_derivatives.are_expected(caller) and _may_run_plain(state)


def _may_run_plain(state: State) -> bool:
    """Not under a checkpoint, whose two runs must go the same way."""
    return not state.engine.options.strict and not autograd.saved_tensor_hooks()


@frames.untraced
def run_method(state: State, plain_method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if loop := watching():
        loop.release(state.model)
    caller = caller_of((*args, *kwargs.values())) if torch.is_grad_enabled() else None
    if caller and expects_second_derivatives(state, caller):
        return WrapperCall(state, caller).run_to_end(plain_method, (state.model, *args[1:]), kwargs)
    return _capture_children(state, caller, plain_method, args, kwargs)


@frames.untraced
def _capture_children(state: State, caller: Hashable, plain_method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    method = MethodCall(state, caller)
    try:
        method.intercept()
        result = run_plain(plain_method, args, kwargs)
    except BaseException as error:
        method.release()
        method.end_call(error)
        raise
    method.release()
    method.end_call()
    return result


@frames.untraced
def _run_again(state: State, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The second run, in backward, of a checkpoint in a method's body."""
    if running.call or current.method:
        return function(*args, **kwargs)
    return interrupts.deferring(_capture_children, state, None, function, args, kwargs)


class MethodCall:
    """One run of a wrapper's public method, during which the calls of the model's modules are intercepted.

    Together they count as one call of the wrapper. Without gradients, a module that is called again begins the next.
    """

    def __init__(self, state: State, caller: Hashable) -> None:
        self.state = state
        self._caller = caller
        self._thread = threading.get_ident()
        self._call: WrapperCall | None = None
        self._called: set[int] = set()
        # Checkpoints to leave alone: at first those around the method, then also those that are redirected already.
        self._checkpoints = [owner for owner, _ in autograd.second_runs()]
        self._overrides = [
            (vars(child), functools.partial(self._call_child, child))
            for child in modules.all_modules(state.model)
            if child is not state.model and modules.CALL_OVERRIDE not in vars(child)
        ]

    def intercept(self) -> None:
        current.method = self
        for attributes, override in self._overrides:
            attributes[modules.CALL_OVERRIDE] = override

    def release(self) -> None:
        for attributes, _ in self._overrides:
            attributes.pop(modules.CALL_OVERRIDE, None)
        current.method = None

    def run(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.release()  # a trace must see the modules as they are outside the method
        try:
            if id(module) in self._called and not torch.is_grad_enabled():
                self.end_call()
            self._called.add(id(module))
            begins_step = torch.is_grad_enabled() and not (self._call and self._call.call_log.grad_enabled)
            peaks = self.state.peaks
            notes = peaks.before_call((args, kwargs), module) if peaks and begins_step else []
            self._call = self._call or WrapperCall(self.state, self._caller)
            self._call.call_log.notes += notes
            if torch.is_grad_enabled() and not self._call.call_log.grad_enabled:
                self.state.engine.enter_step(self._call.call_log)
            return self._call.run(function, args, kwargs)
        finally:
            self.intercept()
            interrupts.raise_if_pending()

    def end_call(self, error: BaseException | None = None) -> None:
        call, self._call = self._call, None
        self._called.clear()
        if call:
            call.end(error)

    @frames.untraced
    def _call_child(self, child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        function = modules.call_past_override(child)
        if torch.compiler.is_dynamo_compiling() or running.call or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        self._capture_second_runs()
        if (loop := watching()) and not loop.is_busy:
            again = functools.partial(_call_again, self.state, function)
            return loop.call(
                child, lambda *args, **kwargs: self.run(child, function, args, kwargs), again, (args, kwargs)
            )
        return self.run(child, function, args, kwargs)

    def _capture_second_runs(self) -> None:
        """A checkpoint in the method's body calls the child again after the method, and needs the same stash."""
        for owner, name in autograd.second_runs():
            if not any(owner is known for known in self._checkpoints):
                self._checkpoints.append(owner)
                setattr(owner, name, functools.partial(_run_again, self.state, getattr(owner, name)))
