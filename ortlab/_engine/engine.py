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
from ortlab._base.torch_internals.autograd import NO_PASS, running_pass
from ortlab._base.torch_internals.modules import has_its_modules
from ortlab._ir.fragment import Fragment
from ortlab._step.plans import Spec

from .checkpoints.modules import ModuleTree
from .chooser import Chooser
from .fitness import stays_in_pytorch
from .options import Options, check_options
from .partition.reading import read
from .recompute.complaints import check_patterns
from .recompute.spec import normalize, peak_limit_of
from .recording import Recording
from .run import memory
from .run.program import Program
from .run.region import Region
from .run.share import clearly_gains, flops_by_place
from .steps import Steps

_MOST_CHOOSERS = 64


class Engine:
    """`wrap` makes one for each wrapper, and it lives as long."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        self.options = check_options(**options)
        self.listeners: list[Callable[[], None]] = []  # called after the recompute spec changes
        self.steps = Steps()
        self._model = model
        self._chooser = Chooser(_until_rehearsed(self.options.recompute), None, is_for_peak=False)
        self._choosers: dict[Spec, Chooser] = {}  # for the specs that have stood for a peak
        self._last_trained: Recording | None = None  # the last call in train mode, with gradients
        self._first_weight: Hashable = None  # its device and dtype, when the chooser was made
        self._regions: weakref.WeakValueDictionary[Hashable, Region] = weakref.WeakValueDictionary()
        self._has_new_graph, self._has_warned = True, False
        self._check_patterns(self.options.recompute)
        weakref.finalize(self, _release_memory, os.getpid()).atexit = False

    @property
    def last(self) -> Recording | None:
        return self.steps.last

    def configure(self, **options: Any) -> None:
        """Raises, changing nothing, if an option is bad."""
        checked = check_options(**options)
        self.set_recompute(checked.recompute)
        self.options = checked

    def set_recompute(self, given: Any, for_peak: Spec | None = None) -> None:
        """`for_peak` is the ordinary spec that meets a peak, if that is known yet."""
        spec = normalize(given)
        self._check_patterns(spec)
        chooser = self._new_chooser(for_peak or _until_rehearsed(spec), is_for_peak=bool(for_peak))
        if problem := chooser.judge(self.steps.with_gradients(), self._last_trained):
            raise ValueError(problem)
        has_changed = spec != self.options.recompute
        self._chooser, self._choosers, self.options = chooser, {}, replace(self.options, recompute=spec)
        self._first_weight = self._kind_of_first_weight()
        if has_changed:
            for listener in list(self.listeners):
                listener()

    @property
    def spec_in_force(self) -> Spec:
        """The spec itself or, for a peak, the ordinary one that meets it."""
        return self._chooser.choices.spec

    def meet_peak_with(self, spec: Spec) -> None:
        if spec != self.spec_in_force:
            self._follow_weights()
            self._choosers = {**dict(list(self._choosers.items())[-_MOST_CHOOSERS:]), self.spec_in_force: self._chooser}
            self._chooser = self._choosers.get(spec) or self._new_chooser(spec, is_for_peak=True)

    def _new_chooser(self, spec: Spec, is_for_peak: bool) -> Chooser:
        is_for_pytorch = spec != "off" and stays_in_pytorch(self._model)
        return Chooser(spec, ModuleTree.of(self._model) if is_for_pytorch else None, is_for_peak)

    def _kind_of_first_weight(self) -> Hashable:
        first = next(torch.nn.Module.parameters(self._model), None)
        return None if first is None else (first.device, first.dtype)

    def _follow_weights(self) -> None:
        """A model may move to a GPU, or back, after it was wrapped."""
        if (kind := self._kind_of_first_weight()) != self._first_weight:
            self._chooser = self._new_chooser(self.spec_in_force, self.spec_in_force != self.options.recompute)
            self._choosers, self._first_weight = {}, kind

    def _check_patterns(self, spec: Spec) -> None:
        if not isinstance(spec, str) and has_its_modules(self._model):
            check_patterns(
                spec, {path: type(each).__name__ for path, each in self._model.named_modules(remove_duplicate=False)}
            )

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

    def new_recording(self, training: bool) -> Recording:
        return Recording(training, torch.is_grad_enabled(), self._chooser.choices, is_strict=self.options.strict)

    def begin_call(self, training: bool, caller: Hashable = None) -> Recording:
        if self.options.recompute != "off":
            self._follow_weights()
        recording = self.new_recording(training)
        recording.caller = caller
        if running_pass() != NO_PASS and (host := self.steps.host_for_rerun()):
            host.keep_rerun(recording)
            recording.is_plain_by_choice = host.is_plain_by_choice
        elif recording.grad_enabled:
            self.enter_step(recording)
        return recording

    def enter_step(self, recording: Recording) -> None:
        """For a call with gradients, before it runs."""
        recording.grad_enabled = True
        if finished := self.steps.close_finished():
            self._chooser.learn_from_step(finished, recording)
            recording.choices = self._chooser.choices
        self.steps.take_place(recording)

    def finish_call(self, recording: Recording) -> None:
        is_first = self.last is None
        if not recording.is_rerun:
            self.steps.add(recording)
        if recording.error:
            return
        if recording.training and recording.grad_enabled and not recording.is_rerun:
            self._last_trained = recording
        if recording.has_guessed:
            self._chooser.learn_from_call(recording)
        if not (self._has_warned or recording.is_plain_by_choice) and (is_first or self._has_new_graph):
            self._has_new_graph = False
            self._warn_if_mostly_pytorch(recording)

    @staticmethod
    def clearly_gains(recording: Recording) -> bool:
        return clearly_gains(recording)

    def _warn_if_mostly_pytorch(self, recording: Recording) -> None:
        in_ort, in_pytorch = flops_by_place(recording)
        if in_pytorch > in_ort:
            self._has_warned = True
            share = in_pytorch / (in_pytorch + in_ort)
            message = f"{share:.0%} of this model's work stayed in PyTorch; ortlab.report(model) says why"
            warnings.warn(message, OrtlabWarning, stacklevel=user_stacklevel())


def _until_rehearsed(spec: Spec) -> Spec:
    return spec if peak_limit_of(spec) is None else "layers"


def _release_memory(process: int) -> None:
    if process == os.getpid():  # a forked child may have inherited the arena's lock
        memory.release()
