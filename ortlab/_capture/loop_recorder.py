"""Follows a training loop for little: it sees each call of one model and each backward pass, and keeps their batch.

No module hook is used, since a wrapper would trace again, and a copy of the model would keep it. As a dispatch mode,
this is on only between the model and backward, where the loss is computed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ortlab._base.attributes import replaced
from ortlab._base.errors import OrtlabError
from ortlab._base.nested import Inputs, tensors_in
from ortlab._base.torch_internals import autograd, dispatch, frames, modules
from ortlab._engine.call_log import CallLog
from ortlab._engine.layer_sizes import take_layer_sizes
from ortlab._engine.op_log import Detail, rms_of

from .kept_batch import KeptBatch
from .state import is_wrapped

# A loop that runs no backward pass would never end its batch.
_MOST_CALLS = 20_000
_MOST_BYTES = 1 << 29
_open: list["LoopRecorder"] = []  # at most one


@frames.untraced_with_callees
def watching() -> "LoopRecorder | None":
    """The recorder of this thread's loop, if it has one."""
    return _open[0] if _open and _open[0].thread == threading.get_ident() else None


class LoopRecorder(dispatch.Watcher):
    """A subclass counts the steps, and judges their losses and gradients."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.is_busy = False  # within a call of a model, a backward pass, or work of its own
        self.batch: KeptBatch | None = None
        self.activations: dict[str, float] = {}  # the RMS of each layer's output, where it was measured
        self._paths = {id(vars(each)): path for path, each in nn.Module.named_modules(model)}
        self._layers = set(layers_of(model))
        self._plain = {id(vars(each)): each for each in _interceptable(model)}
        self.is_measuring = False
        self._measured: list[tuple[CallLog, int, str]] = []  # wrapped calls, each with its first event and its path

    def begin_call(self) -> tuple[int, bool]:
        """The step to which a call that begins now belongs, and whether its layers are to be measured."""
        raise NotImplementedError

    def run_backward(self, run: Callable[[], Any], losses: list[torch.Tensor], batch: KeptBatch | None) -> Any:
        """For a pass that adds to the weights' gradients. `batch` is None if no kept call led to it."""
        raise NotImplementedError

    def open(self, closing: contextlib.ExitStack) -> None:
        if _open:
            raise OrtlabError(
                "a watch is running already; to watch two models, give one watch an nn.ModuleDict of them"
            )
        closing.callback(self._close)
        _open.append(self)
        self._intercept(only_if_copied_without=True)
        backward = partial(_backward, getattr(torch.autograd, autograd.RUN_BACKWARD))
        closing.enter_context(replaced(torch.autograd, autograd.RUN_BACKWARD, backward))

    def _close(self) -> None:
        _open.clear()
        self.stop()
        self.batch = None
        while self._plain:
            _release(self._plain.popitem()[1])

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Nothing within it is kept."""
        was_busy = self.is_busy
        try:
            self.is_busy = True
            self.stop()
            yield
        finally:
            self.is_busy = was_busy
            # Under another mode it could not leave the stack when that does.
            if self.batch and not (was_busy or dispatch.is_watching() or dispatch.foreign_state()):
                self.start()

    def call(self, module: nn.Module, run: Callable[..., Any], again: Callable[..., Any], arguments: Inputs) -> Any:
        """Runs an outermost call of a module, which `again` can repeat. It may be another wrapped model's."""
        args, kwargs = arguments
        with self.aside():
            is_own = id(vars(module)) in self._paths
            if not torch.is_grad_enabled() or dispatch.is_transforming() or not (is_own or self.batch):
                return run(*args, **kwargs)
            step, is_measured = self.begin_call()
            batch = self.batch
            if not batch or step > batch.step + 1 or len(batch.calls) > _MOST_CALLS or batch.copied_bytes > _MOST_BYTES:
                batch = self.batch = KeptBatch(step)
            call = batch.prepare(again, arguments, module)
            with self._measuring() if is_measured else contextlib.nullcontext():
                result = run(*args, **kwargs)
            results = tensors_in(result, enters_objects=True)
            batch.keep(call, results)
            batch.expect_backward(results)
            return result

    def release(self, model: nn.Module) -> None:
        """A wrapper of this model is about to run, and its traces must find the modules as they are."""
        for module in modules.all_modules(model) if self._plain else ():
            if self._plain.pop(id(vars(module)), None) is not None:
                _release(module)

    def admit(self, call_log: CallLog, model: nn.Module) -> None:
        """Takes a call of a wrapper that is about to run."""
        self.release(model)
        if self.is_measuring and not call_log.detail and (path := self._paths.get(id(vars(model)))) is not None:
            call_log.detail = Detail.LAYERS
            self._measured.append((call_log, len(call_log.events), path))

    def note_output(self, module: nn.Module, output: Any) -> None:
        path = self._paths.get(id(vars(module))) if self.is_measuring else None
        if path in self._layers and (rms := rms_of(tensors_in(output)[:1])) is not None:
            self.activations[path] = rms

    def observe(self, operator: dispatch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        batch = self.batch
        if self.is_busy or batch is None or len(batch.calls) > _MOST_CALLS:
            return operator(*args, **kwargs)
        frame = dispatch.operator_frame()
        if not torch.is_grad_enabled():
            # Autograd makes a Function's node before its forward runs.
            node = autograd.next_node_number() - 1
            found = node not in batch.functions and autograd.running_forward(frame)
            if found and any(each.requires_grad for each in tensors_in(found[2])):
                with torch.enable_grad():
                    batch.functions[node] = batch.prepare(found[1].apply, (found[2], {}), draws=True)
                batch.keep(batch.functions[node])
            return operator(*args, **kwargs)
        if autograd.is_seeding_backward(frame) or not batch.follows((args, kwargs)):
            return operator(*args, **kwargs)
        if dispatch.operator_name(operator).endswith("_"):
            batch.expect_write(args[0])
        call = batch.prepare(operator, (args, kwargs), draws=torch.Tag.nondeterministic_seeded in operator.tags)
        result = operator(*args, **kwargs)
        batch.keep(call, tensors_in(result))
        return result

    def backward(self, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        roots, _, retains_graph, creates_graph, *_ = args
        with self.aside():
            batch = self.batch if self.batch and self.batch.has_made(roots) else None
            call = batch and batch.prepare(plain, (args, kwargs))
            if not kwargs["accumulate_grad"] or creates_graph:
                result = plain(*args, **kwargs)
                if batch and call:
                    batch.keep(call, tensors_in(result))
                return result
            if batch and call:
                batch.keep(call)
            result = self.run_backward(partial(plain, *args, **kwargs), tensors_in(roots), batch)
            if batch and not (batch.awaits_backward() or retains_graph):
                self.batch = None
            return result

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        try:
            self.is_measuring = True
            self._intercept(only_if_copied_without=False)
            yield
        finally:
            self.is_measuring = False
            self._intercept(only_if_copied_without=True)
            while self._measured:
                call_log, first, prefix = self._measured.pop()
                for path, rms in take_layer_sizes(call_log, first).items():
                    self.activations[".".join(filter(None, (prefix, path)))] = rms

    def _intercept(self, only_if_copied_without: bool) -> None:
        """A few modules would hand the override on to their copies. Those have it only while they are measured."""
        for key, module in self._plain.items():
            if only_if_copied_without and self._paths[key] and modules.copies_call_override(module):
                _release(module)
            else:
                vars(module).setdefault(modules.CALL_OVERRIDE, _call_module)


def layers_of(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The modules that have weights of their own, by path. A parametrized weight counts for its layer."""
    layers: dict[str, list[nn.Parameter]] = {}
    for path, module in nn.Module.named_modules(model):
        for weight in nn.Module.parameters(module, recurse=False):
            layers.setdefault(f".{path}".partition(".parametrizations.")[0][1:], []).append(weight)
    return layers


def _interceptable(module: nn.Module) -> Iterator[nn.Module]:
    """A wrapper reports its calls itself, and what torch.compile has compiled must stay as it is."""
    if not is_wrapped(module) and vars(module).get(modules.CALL_OVERRIDE) is None:
        yield module
        for child in () if modules.is_compiled(module) else nn.Module.children(module):
            yield from _interceptable(child)


def _release(module: nn.Module) -> None:
    if vars(module).get(modules.CALL_OVERRIDE) is _call_module:
        del vars(module)[modules.CALL_OVERRIDE]


@frames.untraced
def _call_module(*args: Any, **kwargs: Any) -> Any:
    module = modules.overridden_module()
    run = modules.call_past_override(module)
    if frames.get_callback() or (loop := watching()) is None:
        return run(*args, **kwargs)

    def measured(*args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        loop.note_output(module, output)
        return output

    return measured(*args, **kwargs) if loop.is_busy else loop.call(module, measured, run, (args, kwargs))


@frames.untraced
def _backward(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if frames.get_callback() or (loop := watching()) is None or loop.is_busy or dispatch.is_transforming():
        return plain(*args, **kwargs)
    return loop.backward(plain, args, kwargs)
