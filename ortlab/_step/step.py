"""One training or inference step as a graph of nodes, and how much of its work was skipped."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from ortlab._base.lists import added_up

from .blocks import patterns_of
from .plans import Spec
from .times import Times

Phase = Literal["forward", "backward"]
GradientFlow = Literal["flows", "none", "stops"]
RunsIn = Literal["ort", "pythonop", "torch"]
Stage = Literal["exported", "gradient", "optimized", "forward", "backward"]
_MOST_MODULES = 3


@dataclass(frozen=True, slots=True)
class Values:
    """A summary of a tensor. `low`, `high` and `rms` are those of its finite entries, and 0 if there are none."""

    count: int
    low: float
    high: float
    rms: float
    nans: int = 0
    plus_infinities: int = 0
    minus_infinities: int = 0

    @classmethod
    def from_sums(
        cls, count: float, finite: float, plus: float, minus: float, low: float, high: float, squares: float
    ) -> "Values":
        """From the counts of all, finite, +inf and -inf entries, and the finite ones' extremes and sum of squares."""
        measures = (low, high, math.sqrt(squares / finite)) if finite else (0.0, 0.0, 0.0)
        return cls(int(count), *measures, int(count - finite - plus - minus), int(plus), int(minus))

    @property
    def nonfinite(self) -> int:
        return self.nans + self.plus_infinities + self.minus_infinities

    @property
    def nonfinite_in_words(self) -> str:
        """Such as "3 NaN and 1 -inf", or ""."""
        counts = {"NaN": self.nans, "inf": self.plus_infinities, "-inf": self.minus_infinities}
        return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def merged(parts: Iterable[Values | None]) -> Values | None:
    """The values of several tensors taken as one."""
    known = [part for part in parts if part]
    if len(known) < 2:
        return next(iter(known), None)
    with_finite = [part for part in known if part.count > part.nonfinite]
    return Values.from_sums(
        sum(part.count for part in known),
        sum(part.count - part.nonfinite for part in known),
        sum(part.plus_infinities for part in known),
        sum(part.minus_infinities for part in known),
        min((part.low for part in with_finite), default=0.0),
        max((part.high for part in with_finite), default=0.0),
        sum(part.rms * part.rms * (part.count - part.nonfinite) for part in known),
    )


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """The shape and dtype of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, slots=True)
class PythonOpInfo:
    """What crossed the boundary of one call of a custom autograd Function."""

    qualified_name: str
    arguments: tuple[TensorInfo | str, ...]  # in call order; a non-tensor is its shortened repr
    saved: tuple[TensorInfo, ...]
    bytes_in: int
    bytes_out: int


@dataclass(frozen=True, slots=True)
class StepNode:
    """One operator in one pass. An ORT node is a real ONNX node of the session that ran."""

    id: str
    op: str  # ONNX operator, PyTorch operator, or the Function's class name (in both passes)
    phase: Phase
    runs_in: RunsIn
    module: str  # a named_modules() path
    reason: str = ""  # why it is not in ORT
    recomputed: bool = False
    inputs: tuple[str, ...] = ()  # ids of the nodes that feed it within the same pass
    input_shapes: tuple[TensorInfo, ...] = ()
    shapes: tuple[TensorInfo, ...] = ()  # of its outputs
    stashed_bytes: int = 0  # kept from this node until backward; each buffer is counted at one node
    source: str = ""  # "file:line"
    attributes: Mapping[str, str] = field(default_factory=dict)
    constants: tuple[float, ...] = ()  # in forward: the numbers that its PyTorch operator was given, such as a rate
    counterpart: str | None = None  # on a backward node: the forward node that it differentiates or repeats
    region: str | None = None  # a key of Step.regions
    provider: str = ""  # that of its region, if it ran in ORT
    onnx_name: str = ""  # its name in the region's ONNX models
    torch_op: str = ""  # the PyTorch operator that an ORT node was lowered from
    flops: int = 0
    skipped_flops: int = 0  # spared, since some of its rows change nothing
    is_counted: bool = True  # False for an operator in PyTorch that may do far more arithmetic than `flops` says
    seconds: float | None = None  # on request: by ORT's profiler or, for PyTorch's work, by the recorder
    python_op: PythonOpInfo | None = None
    call: int = 0  # which call of a wrapped model in the step, from 1; 0 outside every such call
    backward_pass: int = 0  # which of the step's backward passes, from 1; 0 in forward
    derivative: int = 0  # in backward: 1 for a gradient, 2 for the gradient of a gradient; 0 if it is recomputed
    gradient: GradientFlow = "flows"  # in forward: whether a gradient comes back through it; "stops" is a detach
    is_frozen: bool = False  # its module has weights, its own or inside it, and none of them is trained
    is_trained: bool = False  # its module has weights of which some are
    is_left_by_backward: bool = False  # extra work for PyTorch: create_graph=True, or a checkpoint's second run
    given_nonfinite: str = ""  # "a weight" or "an input", if one held NaN or infinity before the step touched it
    is_update: bool = False  # an optimizer's step, which is listed after the backward nodes
    values: Values | None = None  # of its output, on request; in backward, of all the gradients that it gives
    spoils_leaf: bool = False  # in PyTorch's backward: it gave a weight a gradient that is not finite
    step: int | None = None  # of a recorded loop, from 0; only for an update, and for the first non-finite value


@dataclass(frozen=True, slots=True)
class RegionInfo:
    """One call of a part of the model that ORT runs as a forward and a backward session."""

    id: str
    module: str
    stages: tuple[Stage, ...]  # fewer without gradients
    onnx: Callable[[Stage], bytes] = field(repr=False, compare=False)  # a model that a plain InferenceSession runs
    measured: str = ""  # with fast=True: the times by which it runs in ORT
    input_names: Mapping[str, str] = field(default_factory=dict)  # its models' inputs -> the weights that they are
    provider: str = "cpu"  # as `wrap` names it
    provider_reason: str = ""  # completes "it runs on this provider because ..."


@dataclass(frozen=True, slots=True)
class Misfit:
    """Weights of a device or dtype that ORT cannot read."""

    kind: str  # completes "its weights are ..."
    share: float  # of the model's weights
    reason: str  # as its operators give it
    cure: str  # completes "To train it in ORT, ..."
    is_quantized: bool = False  # on a usable device, so all between such layers runs in ORT

    @property
    def is_most(self) -> bool:
        return self.share > 0.5

    @property
    def needs_checkpoints(self) -> bool:
        """Whether recompute is up to PyTorch, since the model has hardly any regions."""
        return self.is_most and not self.is_quantized

    def __str__(self) -> str:
        subject = "Its weights are" if self.share == 1 else f"{min(max(self.share, 0.01), 0.99):.0%} of its weights are"
        return f"{subject} {self.kind}. To train it in ORT, {self.cure}."


@dataclass(frozen=True, slots=True)
class Step:
    """Forward nodes in the order they ran, then backward nodes in the order they run."""

    model: str  # class name; for a recorded step, the names of its models
    nodes: tuple[StepNode, ...]
    regions: Mapping[str, RegionInfo]
    modules: Mapping[str, str]  # named_modules() path -> class name
    training: bool
    grad_enabled: bool
    gradients: str  # who derived the backward graphs: "ort" or "torch"
    ort_operators: int  # PyTorch operators of the forward pass that ORT ran
    notes: tuple[str, ...] = ()
    misfit: Misfit | None = None
    recompute: Spec = "off"  # under which it ran, or is predicted
    calls: int = 1  # of wrapped models
    is_recorded: bool = False  # by `ortlab.record`: each path then starts with its model's name
    first_nonfinite: str | None = None  # the id of the first node whose NaN or infinity reaches a loss or a gradient
    harmless_nonfinite: tuple[str, ...] = ()  # those whose NaN or infinity reaches neither
    finding: str = ""  # that node in a sentence or, where values were measured, that there is none
    frozen: tuple[str, ...] = ()  # the modules that have weights, of which none is trained
    error: str = ""  # what was raised, and where, if the step did not finish
    times: Times | None = None  # of a timed record
    is_fast: bool = False  # one of its models was wrapped with fast=True

    @property
    def stashed_bytes(self) -> int:
        return sum(node.stashed_bytes for node in self.nodes)

    @property
    def provider(self) -> str | None:
        """The one that did most of ORT's work, or None if ORT did none."""
        flops = added_up((node.provider, node.flops) for node in self.nodes if node.provider)
        return max(flops, key=flops.__getitem__, default=None)


def skipped_share(nodes: Sequence[StepNode], phase: Phase | None = None) -> float:
    """Of the FLOPs that these nodes would have had on all rows."""
    own = [node for node in nodes if phase in (None, node.phase)]
    skipped = sum(node.skipped_flops for node in own)
    return skipped / (skipped + sum(node.flops for node in own)) if skipped else 0.0


def skipping_in_words(step: Step) -> str:
    """A sentence that says how much was skipped and where, or ""."""
    by_phase = {phase: skipped_share(step.nodes, phase) for phase in get_args(Phase)}
    if not (shares := " and ".join(f"{share:.0%} of {phase}" for phase, share in by_phase.items() if share >= 0.005)):
        return ""
    patterns = patterns_of(step.modules, step.modules)
    by_module = added_up((patterns.get(own.module, own.module) or step.model, own.skipped_flops) for own in step.nodes)
    places = ", ".join(module for module, flops in by_module.most_common(_MOST_MODULES) if flops)
    return f"Rows that change nothing, such as padding, were skipped: {shares} FLOPs, most of them in {places}."
