"""Traces the model and its loss as one graph, and finds out which tensor each of the graph's inputs and outputs is."""

import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base import interrupts
from ortlab._base.errors import OrtlabError
from ortlab._base.torch_internals import frames
from ortlab._capture import transitions, turns
from ortlab._capture.dynamo import conversion, symbolic_sizes
from ortlab._capture.dynamo.conversion import History, Obstacle
from ortlab._capture.graph_breaks import ObstacleKind, obstacle_in_words
from ortlab._capture.scopes import Anchors
from ortlab._capture.sources import file_name, source_line
from ortlab._engine.origins import ModulePaths, Origin, Scope

from .example import Axis, Example, run_step, tensors_of

_NO_PYTHON = "An exported file runs no Python"
_OTHERWISE = "Move it out of forward, or switch it off for the export if the result is the same without it"
_WAYS_OUT: dict[str, str] = {
    ObstacleKind.CUSTOM_FUNCTION: "Write it with PyTorch's operators; `y.detach() + (z - z.detach())` has y's value "
    "and the gradient of z",
    ObstacleKind.BRANCH: "Compute both sides, and choose with torch.where",
    ObstacleKind.ITEM: "Keep the value in a tensor, without .item(), .tolist() or float()",
    ObstacleKind.VARYING_SHAPE: "Keep every element, and weigh them by a mask",
    ObstacleKind.CHECKPOINT: 'Switch checkpointing off, and export ortlab.wrap(model, recompute="layers"), which '
    "saves as much",
    ObstacleKind.RECURRENT_LAYER: "Write its steps with nn.Linear in a Python loop, which fixes the length",
    ObstacleKind.BACKWARD_HOOK: "Remove the hook for the export",
    ObstacleKind.TENSOR_HOOK: "Remove the hook for the export",
    ObstacleKind.NUMPY: "Use PyTorch's operators there",
}
_CALLERS_OF_MODEL = [str(Path(__file__).with_name(name)) for name in ("example.py", "tracing.py")]


class NeedsFixedSizes(OrtlabError):
    """A refusal that might not hold if fewer axes could change."""


def _whole_call(model: nn.Module, arguments: Any, batch: list[Tensor], equal_axes: Any, needs_output: bool) -> Any:
    """What Dynamo traces. Each of `equal_axes` names two tensors of the batch, and an axis in which they agree."""
    for first, other, axis in equal_axes:
        symbolic_sizes.assume(batch[first].size(axis) == batch[other].size(axis))
    output, loss = run_step(model, *arguments)
    # These make each tensor of the batch an input of the graph, even if only its size is used.
    return [each.detach() for each in batch], output if needs_output else None, loss


@dataclass(frozen=True)
class WholeCall:
    """A call that was traced as one graph. Positions count through the graph's inputs, and then through its outputs."""

    graph: torch.fx.GraphModule
    scope: Scope
    operands: Sequence[Any]  # the graph's real inputs
    batch: Mapping[str, int]
    state: Mapping[str, int]  # the model's tensors that the graph reads; tied weights share a position
    results: Mapping[str, int]
    replaced: Mapping[str, int]  # buffers that the call assigns another tensor to

    @property
    def unnamed(self) -> list[int]:
        """The positions of the inputs that are neither batch nor state."""
        return sorted(set(range(len(self.operands))) - {*self.batch.values(), *self.state.values()})

    def place_of(self, origin: Origin) -> str:
        return _place(self.scope.module_of(origin), origin.source)

    def refusal(self, name: str, origin: Origin, reason: object, may_be_sizes: bool = False) -> OrtlabError:
        """Of an operator. The reason is worded like those for which an operator stays in PyTorch."""
        return (NeedsFixedSizes if may_be_sizes else OrtlabError)(
            f"cannot export {name} in {self.place_of(origin)}: {reason}. Write it with the operators that ortlab runs "
            "in ONNX Runtime (docs/operators.md), or compute it beforehand and pass it as an argument."
        )


class WholeTracer:
    """One trace of one example. It is run twice, which shows whatever changes from step to step outside the graph."""

    _graph: torch.fx.GraphModule

    def __init__(self, model: nn.Module, example: Example, groups: Sequence[Sequence[Axis]]) -> None:
        """The axes of each group share one symbol."""
        self.paths = ModulePaths(model)
        self.branches: list[symbolic_sizes.Assumption] = []
        self._model = model
        self._example = example
        self._groups = groups
        # Dynamo leaves its traces on a function's code and among its globals, so these are made to be thrown away.
        self._function = types.FunctionType(_whole_call.__code__.replace(), dict(globals()))
        self._cache = frames.new_cache()
        self._history = History()
        self._callback = frames.FrameCallback(self._on_frame)
        self._loss_globals: dict[str, Any] = {}  # the same in both runs, since the trace's guards read this very dict
        self._ports: list[Any] = []  # the graph's inputs and outputs in its last run
        self._obstacle: Obstacle | None = None
        self._change: str | None = None  # why the second run does not fit the trace of the first

    def trace(self) -> WholeCall:
        try:
            first, second = self._run(), self._run()
        finally:
            frames.release_cache(self._cache, [self._function.__code__])
            self._history.release()
        for at in first.unnamed:  # such an input becomes a constant, so it must be the same both times
            before, now = first.operands[at], second.operands[at]
            if before is not now and (isinstance(now, Tensor) or before != now):
                user, *_ = list(first.graph.graph.nodes)[at].users
                raise OrtlabError(
                    f"cannot export a value in {first.place_of(user.meta['origin'])} that differs from call to call, "
                    "and is neither an argument nor a buffer. Pass it as a tensor, keep it with register_buffer, or "
                    "draw it with torch.rand."
                )
        return first

    def _run(self) -> WholeCall:
        example = self._example.resized({})
        before = tensors_of(self._model)
        batch = example.tensors
        for name, tensor in batch.items():
            symbolic_sizes.make_symbolic(tensor, [axis for group in self._groups for own, axis in group if own == name])
        index = list(batch).index
        equal_axes = [(index(group[0][0]), index(name), axis) for group in self._groups for name, axis in group[1:]]
        needs_output = example.gives_outputs or example.loss is None
        _, *results = interrupts.deferring(
            self._call, example.arguments(self._loss_globals), list(batch.values()), equal_axes, needs_output
        )
        if self._obstacle:
            raise self._obstacle.fault or self._refusal_of(self._obstacle)
        if self._change is not None:
            raise OrtlabError(
                f"cannot export a call that changes the Python values that it reads: {self._change}. {_NO_PYTHON}. "
                "Keep that state in a buffer, with register_buffer."
            )
        return self._described(batch, before, example.results(*results))

    def _described(self, batch: dict[str, Tensor], before: dict[str, Tensor], results: dict[str, Tensor]) -> WholeCall:
        """Finds each tensor among the inputs and outputs of the run that has just ended."""
        positions = {id(each): at for at, each in reversed(list(enumerate(self._ports)))}  # the first of each

        def found(tensors: Mapping[str, Tensor]) -> dict[str, int]:
            return {name: positions[id(each)] for name, each in tensors.items() if id(each) in positions}

        # A module's extra state is a new tensor in every state_dict, and so is left out.
        held = set(map(id, (*self._model.parameters(), *self._model.buffers())))
        after = tensors_of(self._model)
        replaced = {key: each for key, each in after.items() if id(each) in held and each is not before.get(key)}
        if odd := [key for key, each in replaced.items() if key not in before or each.shape != before[key].shape]:
            raise OrtlabError(f"cannot export {odd[0]}: the call changes its shape; give the buffer one size for good")
        for name, each in *results.items(), *replaced.items():
            if id(each) not in positions:
                raise OrtlabError(f"cannot export {name}: it is a tensor that the call neither computes nor reads")
        operands = self._ports[: len(self._graph.graph.find_nodes(op="placeholder"))]
        scope = self.paths.scope(("",))
        return WholeCall(self._graph, scope, operands, found(batch), found(before), found(results), found(replaced))

    @frames.untraced
    def _call(self, *args: Any) -> Any:
        if not turns.take(self, self._cache):
            raise OrtlabError("cannot export while another thread stays within a wrapped model")
        outer = frames.set_callback(self._callback)
        try:
            return self._function(self._model, *args)
        finally:
            frames.set_callback(outer)
            turns.end(self)

    def _on_frame(self, frame: frames.Frame, *_: Any) -> frames.Verdict:
        if frame.f_code is not self._function.__code__:
            return frames.SKIP_ONCE_WITH_CALLEES
        if entries := frames.cache_entries(frame.f_code, self._cache):
            guard = conversion.failed_guard(entries[0], frame)
            change = transitions.describe_change(guard, frame, "", model_changed_mode=False)
            self._change = change.replace("model.", "", 1)
            return frames.SKIP_ONCE_WITH_CALLEES
        self.paths.refresh()
        try:
            return conversion.convert(
                frame,
                self._backend,
                self._history,
                symbolic_numbers=False,
                may_break=lambda: False,
                on_branch=self.branches.append,
            ).verdict
        except conversion.Untraceable as error:
            self._obstacle = error.obstacle
            return frames.SKIP_ONCE_WITH_CALLEES

    def _backend(self, graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        Anchors(self.paths, {}, None).annotate(graph)
        self._graph = graph
        return self._run_graph

    def _run_graph(self, *operands: Any) -> Any:
        outputs = self._graph.forward(*operands)
        self._ports = [*operands, *outputs]
        return outputs

    def _refusal_of(self, obstacle: Obstacle) -> OrtlabError:
        """Runs the step once more, to see in which module it first comes to the obstacle's line."""
        line = obstacle.source
        found: list[str] = []

        def watch(frame: types.FrameType, *_: Any) -> Any:
            if (frame.f_code.co_filename, frame.f_lineno) == line:
                found.append(self.paths.running(frame))
            return watch if line and not found and frame.f_code.co_filename == line[0] else None

        outer = sys.gettrace()
        sys.settrace(watch)
        try:
            run_step(self._model, *self._example.resized({}).arguments({}))
        finally:
            sys.settrace(outer)
        what = obstacle_in_words(obstacle)
        where = _place(found[0] if found else "", source_line(*line) if line else "")
        return OrtlabError(f"cannot export {what} in {where}. {_NO_PYTHON}. {_WAYS_OUT.get(what, _OTHERWISE)}.")


def unless_own(source: str) -> str:
    """The innermost line outside torch is ortlab's own if the model is all torch.nn, and tells the user nothing."""
    return "" if source.rpartition(":")[0] in map(file_name, _CALLERS_OF_MODEL) else source


def _place(module: str, source: str) -> str:
    """The module and the line, as a refusal names them."""
    return (module or "the model") + (f" ({source})" if unless_own(source) else "")
