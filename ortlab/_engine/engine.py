"""The engine of one wrapper: turns traced graphs into programs and keeps what they share."""

import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._base import interrupts
from ortlab._base.errors import OrtlabWarning, user_stacklevel
from ortlab._ir.fragment import Fragment
from ortlab._step.plans import Spec

from .options import Options, check_options
from .partition.reading import read
from .recompute.choosing import check_patterns, choose, complaint
from .recompute.spec import normalize
from .recording import Recording
from .run import memory
from .run.choices import Choices, uses_of
from .run.program import Program
from .run.region import Region
from .run.share import flops_by_place


class Engine:
    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        self.options = check_options(**options)
        self.listeners: list[Callable[[], None]] = []  # called after the recompute spec changes
        self.last: Recording | None = None
        self._model = model
        self._last_with_gradients: Recording | None = None
        self._choices = Choices(self.options.recompute)
        self._regions: weakref.WeakValueDictionary[Hashable, Region] = weakref.WeakValueDictionary()
        self._complaints: set[str] = set()
        self._has_new_graph, self._has_warned = True, False
        self._check_patterns(self.options.recompute)
        weakref.finalize(self, _release_memory, os.getpid()).atexit = False

    def configure(self, **options: Any) -> None:
        """Raises, changing nothing, if an option is bad."""
        checked = check_options(**options)
        self.set_recompute(checked.recompute)
        self.options = checked

    def set_recompute(self, given: Any) -> None:
        spec = normalize(given)
        self._check_patterns(spec)
        choices = Choices(spec)
        if self._last_with_gradients and (uses := list(uses_of(self._last_with_gradients).values())):
            selection = choose(spec, uses)
            if problem := complaint(spec, uses, selection):
                raise ValueError(problem)
            choices = choices.settled(uses, selection)
        has_changed = spec != self.options.recompute
        self._choices, self.options = choices, replace(self.options, recompute=spec)
        if has_changed:
            for listener in list(self.listeners):
                listener()

    def _check_patterns(self, spec: Spec) -> None:
        if not isinstance(spec, str) and "_modules" in vars(self._model):  # a model being unpickled has none yet
            check_patterns(spec, [path for path, _ in self._model.named_modules(remove_duplicate=False)])

    def compile(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Program:
        self._has_new_graph = True
        engine = weakref.proxy(self)
        return Program(read(graph, example_inputs), self._region_for, lambda: engine._options_between_regions())

    def _options_between_regions(self) -> Options:
        """A program asks before each region, which is also a safe point for a Ctrl-C."""
        interrupts.raise_if_pending()
        return self.options

    def _region_for(self, fragment: Fragment, resident: tuple[bool, ...]) -> Region:
        """Equal fragments, such as the blocks of a transformer, are built once."""
        return self._regions.setdefault((fragment.key, resident), Region(fragment, resident))

    def begin_call(self, training: bool) -> Recording:
        return Recording(training, torch.is_grad_enabled(), self._choices)

    def finish_call(self, recording: Recording) -> None:
        is_first, self.last = self.last is None, recording
        if recording.grad_enabled and recording.events:
            self._last_with_gradients = recording
        if self._choices.has_guessed and recording.choices is self._choices:
            self._settle(recording)
        if not self._has_warned and (is_first or self._has_new_graph):
            self._has_new_graph = False
            self._warn_if_mostly_pytorch(recording)

    def _settle(self, recording: Recording) -> None:
        """A spec that is given before the first step can only be solved, and judged, after it."""
        spec, uses = self.options.recompute, list(uses_of(recording).values())
        selection = choose(spec, uses)
        self._choices = self._choices.settled(uses, selection)
        if uses and (problem := complaint(spec, uses, selection)):
            recording.notes.append(f"Recompute: {problem}.")
            if str(spec) not in self._complaints:
                self._complaints.add(str(spec))
                warnings.warn(
                    f"ortlab recomputes what it can, but {problem}", OrtlabWarning, stacklevel=user_stacklevel()
                )

    def _warn_if_mostly_pytorch(self, recording: Recording) -> None:
        in_ort, in_pytorch = flops_by_place(recording)
        if in_pytorch > in_ort:
            self._has_warned = True
            share = in_pytorch / (in_pytorch + in_ort)
            message = f"{share:.0%} of this model's work stayed in PyTorch; ortlab.report(model) says why"
            warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())


def _release_memory(process: int) -> None:
    if process == os.getpid():  # a forked child may have inherited the arena's lock
        memory.release()
