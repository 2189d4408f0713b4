"""Traces the model and its loss as one graph, and finds out which tensor each of the graph's inputs and outputs is."""

import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ortlab._base import interrupts
from ortlab._base.errors import OrtlabError
from ortlab._base.torch_internals import frames
from ortlab._capture import transitions, turns
from ortlab._capture.dynamo import conversion, symbolic_sizes
from ortlab._capture.dynamo.conversion import History
from ortlab._capture.scopes import Anchors
from ortlab._engine.assemble.assembly import WholeCall
from ortlab._engine.origins import ModulePaths

from . import refusals
from .example import Axis, Example, run_step


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Its `state_dict`, and then the weights and buffers that this leaves out."""
    listed = {key: each for key, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)}
    seen = set(map(id, listed.values()))
    others = *model.named_parameters(), *model.named_buffers()
    return listed | {key: each for key, each in others if id(each) not in seen}


def _whole_call(
    model: nn.Module, arguments: tuple[Any, ...], batch: list[Tensor], equal_axes: Any, needs_output: bool
) -> Any:
    """What Dynamo traces. Each of `equal_axes` names two tensors of the batch, and an axis in which they agree."""
    for first, other, axis in equal_axes:
        symbolic_sizes.assume(batch[first].size(axis) == batch[other].size(axis))
    output, loss = run_step(model, *arguments)
    # These make each tensor of the batch an input of the graph, even if only its size is used.
    return [each.detach() for each in batch], output if needs_output else None, loss


class WholeTracer:
    """One trace of one example. It is run twice, which shows whatever changes from step to step outside the graph."""

    def __init__(self, model: nn.Module, example: Example, groups: Sequence[Sequence[Axis]]) -> None:
        """The axes of each group share one symbol."""
        self.paths = ModulePaths(model)
        self.branches: list[symbolic_sizes.Assumption] = []
        self._model, self._example, self._groups = model, example, groups
        # Dynamo leaves its traces on a function's code and among its globals, so these are made to be thrown away.
        self._function = types.FunctionType(_whole_call.__code__.replace(), dict(globals()))
        self._cache, self._history = frames.new_cache(), History()
        self._callback = frames.FrameCallback(self._on_frame)
        self._graph: torch.fx.GraphModule | None = None
        self._ports: list[Any] = []  # the graph's inputs and outputs in its last run
        self._refusal: Callable[[], Exception] | None = None  # made only once Dynamo's callback is off again

    def trace(self) -> WholeCall:
        try:
            first, second = self._run(), self._run()
        finally:
            frames.release_cache(self._cache, [self._function.__code__])
            self._history.release()
        # An input of the graph that is neither batch nor state becomes a constant, so it must be the same both times.
        named = {*first.batch.values(), *first.state.values()}
        for at, (before, now) in enumerate(zip(first.operands, second.operands, strict=True)):
            if at not in named and before is not now and (isinstance(now, Tensor) or before != now):
                node = list(first.graph.graph.nodes)[at]
                raise refusals.of_changing_operand(next(iter(node.users)).meta["origin"], first.scope)
        return first

    def _run(self) -> WholeCall:
        example, before = self._example.resized({}), tensors_of(self._model)
        batch, names = example.tensors, list(example.tensors)
        for name, tensor in batch.items():
            symbolic_sizes.make_symbolic(tensor, [axis for group in self._groups for own, axis in group if own == name])
        equal_axes = [
            (names.index(group[0][0]), names.index(name), axis) for group in self._groups for name, axis in group[1:]
        ]
        needs_output = example.gives_outputs or example.loss is None
        _, *results = interrupts.deferring(
            self._call, example.arguments(), list(batch.values()), equal_axes, needs_output
        )
        if self._refusal:
            raise self._refusal()
        return self._described(batch, before, example.results(*results))

    def _described(self, batch: dict[str, Tensor], before: dict[str, Tensor], results: dict[str, Tensor]) -> WholeCall:
        """Finds each tensor among the inputs and outputs of the run that has just ended."""
        assert self._graph is not None
        positions: dict[int, int] = {}
        for at, each in enumerate(self._ports):
            positions.setdefault(id(each), at)

        def found(tensors: Mapping[str, Tensor]) -> dict[str, int]:
            return {name: positions[id(each)] for name, each in tensors.items() if id(each) in positions}

        # A module's extra state is a new tensor in every state_dict, and so is left out.
        held = set(map(id, (*self._model.parameters(), *self._model.buffers())))
        replaced = {
            key: each
            for key, each in tensors_of(self._model).items()
            if id(each) in held and each is not before.get(key)
        }
        if odd := [key for key, each in replaced.items() if key not in before or each.shape != before[key].shape]:
            raise OrtlabError(f"cannot export {odd[0]}: the call changes its shape; give the buffer one size for good")
        for name, each in *results.items(), *replaced.items():
            if id(each) not in positions:
                raise OrtlabError(f"cannot export {name}: it is a tensor that the call neither computes nor reads")
        count = sum(node.op == "placeholder" for node in self._graph.graph.nodes)
        return WholeCall(
            graph=self._graph,
            scope=self.paths.scope(("",)),
            operands=self._ports[:count],
            batch=found(batch),
            state=found(before),
            results=found(results),
            replaced=found(replaced),
        )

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
            guard = conversion.failed_guard(entries[0], frame)  # the second run does not fit the trace of the first
            change = transitions.describe_change(guard, frame, "", model_changed_mode=False)
            self._refusal = lambda: refusals.of_python_state(change)
            return frames.SKIP_ONCE_WITH_CALLEES
        self.paths.refresh()
        anchors = Anchors(self.paths, {}, None)

        def backend(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
            anchors.annotate(graph)
            self._graph = graph
            return self._run_graph

        try:
            converted = conversion.convert(
                frame,
                backend,
                self._history,
                symbolic_numbers=False,
                may_break=lambda: False,
                on_branch=self.branches.append,
            )
            return converted.verdict
        except conversion.Untraceable as error:
            obstacle = error.obstacle
            self._refusal = lambda: obstacle.fault or refusals.of_obstacle(obstacle, self._module_at(obstacle.source))
            return frames.SKIP_ONCE_WITH_CALLEES

    def _run_graph(self, *operands: Any) -> Any:
        assert self._graph is not None
        outputs = self._graph.forward(*operands)
        self._ports = [*operands, *outputs]
        return outputs

    def _module_at(self, line: tuple[str, int] | None) -> str:
        """Runs the step once more, to see in which module it first comes to the line."""
        found: list[str] = []

        def watch(frame: types.FrameType, *_: Any) -> Any:
            if (frame.f_code.co_filename, frame.f_lineno) == line:
                found.append(self.paths.running(frame))
            return watch if line and not found and frame.f_code.co_filename == line[0] else None

        outer = sys.gettrace()
        sys.settrace(watch)
        try:
            run_step(self._model, *self._example.resized({}).arguments())
        finally:
            sys.settrace(outer)
        return next(iter(found), "")
