"""Runs a new region beside PyTorch, on aliases of its inputs, touching no state and no generator of the user's.

Only sketches of large results are kept, so that a check needs little more memory than the region itself.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ortlab._base.nested import substitute
from ortlab._engine.agreement import Judge, distance, size_of, sketch
from ortlab._engine.lower.rules.losses import MEAN, NONE
from ortlab._engine.providers.base import Provider
from ortlab._ir.dims import Bindings
from ortlab._ir.fragment import Call, Fragment
from ortlab._ir.precision import COMPUTE, FLOATS, HALF

from .rows import RowCounts
from .runner import Runner
from .tuning import Timing, time_region
from .variant import Sized, Variant

_GROWTH = 8  # so all the checks of a growing input together cost little more than the last
_PATIENCE = 4  # times as many calls pass before each further try
_MOST_TRIES = 6
_SEED_PERIOD = 262139  # a prime; copying is ten times as quick as drawing
_CROSS_ENTROPY = torch.ops.aten.cross_entropy_loss.default
_STRIP = 1 << 19  # elements
_SEGMENTS = 6
_LARGE = 1 << 20  # bytes; freed blocks of this size would pile up in the heap
_GRADIENT = "gradient of input"

_passed = LRUCache[Hashable, int](256)  # for the graphs of all wrappers: the largest size that passed without zeros
_remembering = threading.Lock()


class CheckSchedule:
    """A check shows nothing about far larger sizes, or about a gradient that was zero, as behind a new LoRA adapter."""

    def __init__(self, variant: Variant) -> None:
        operators = tuple(node.op for node in variant.joint.graph.nodes)
        # An equal model need not be checked again.
        self._graph = variant.provider, variant.fragment.key, variant.wanted, variant.conditions, operators
        with _remembering:
            self._size = _passed.get(self._graph, 0)
        self._tries = 0  # checks in a row that saw a gradient of zeros
        self._calls_left = 0  # of the model, until the next such try; 0 if there is none
        self._call: weakref.ref[object] | None = None

    def is_due(self, size: int, call: object) -> bool:
        """`call` is the same for all runs within one call of the model, between which no weight changes."""
        if size >= _GROWTH * self._size:
            return True
        if not self._calls_left or (self._call and self._call() is call):
            return False
        self._call = weakref.ref(call)
        self._calls_left -= 1
        return not self._calls_left

    def passed(self, size: int, call: object, saw_zeros: bool) -> None:
        self._size = max(size, self._size)
        self._call = weakref.ref(call)
        self._tries = self._tries + 1 if saw_zeros else 0
        self._calls_left = _PATIENCE ** (self._tries - 1) if 0 < self._tries <= _MOST_TRIES else 0
        if not saw_zeros:
            with _remembering:
                _passed[self._graph] = max(size, _passed.get(self._graph, 0))


Results = dict[str, Tensor | None]  # by what a message calls each
Keep = Callable[[Tensor], Tensor]


class RegionCheck:
    """One variant on the inputs of one call, in ORT and in PyTorch."""

    def __init__(self, variant: Variant, runner: Runner, inputs: Sequence[Tensor], sized: Sized) -> None:
        self.variant = variant
        self.runner = runner
        self.inputs = inputs
        self.sized = sized
        self.device = variant.fragment.device
        self.half = next((meta.dtype for meta in variant.fragment.metas if meta.dtype in HALF), None)

    def _seed(self, with_dead_rows: bool = True) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(0)
        seed = torch.empty(self.sized.result_shape, dtype=self.variant.fragment.metas[-1].dtype, device=self.device)
        drawn = seed.view(-1)[:_SEED_PERIOD].uniform_(-0.25, 0.75, generator=generator)
        for repeat in seed.view(-1).split(_SEED_PERIOD)[1:]:
            repeat.copy_(drawn[: len(repeat)])
        rows = self.runner.skipper and self.runner.skipper.seed_rows(self.sized)
        if rows and with_dead_rows:
            seed.view(rows, -1)[torch.arange(rows, device=self.device) % 3 > 0] = 0
        return seed

    def _aliases(self) -> list[Tensor]:
        updated = self.runner.updated
        return [
            each.detach().clone() if at in updated or each.is_inference() else each.detach()
            for at, each in enumerate(self.inputs)
        ]

    def _named(self, result: Tensor, inputs: list[Tensor], gradients: dict[int, Tensor | None], keep: Keep) -> Results:
        named: Results = {f"running statistic {at}": inputs[at] for at in self.runner.updated}
        named |= {f"{_GRADIENT} {at}": gradients.get(at) for at in self.variant.wanted}
        kept = {name: None if each is None else keep(each) for name, each in named.items()}
        return {"result": result, **kept}

    def in_ort(self, seed: Callable[[], Tensor], keep: Keep, skips: Sequence[bool]) -> Iterator[Results]:
        """One forward pass, and a backward pass for each of `skips`. The last may free the stash as it goes."""
        inputs = self._aliases()
        result, stash = self.runner.forward(inputs, self.sized)
        result = keep(result)

        def after_backward(stash: list[Tensor], skips: bool) -> Results:
            counts = RowCounts() if skips else None
            gradients = self.runner.backward(stash, seed(), self.sized, counts) if self.runner.receivers else []
            return self._named(result, inputs, dict(enumerate(gradients)), keep)

        for at, each in enumerate(skips, 1):
            yield after_backward(stash if at == len(skips) else list(stash), each)

    def _in_pytorch(
        self, run: Callable[..., Tensor], dtype: torch.dtype | None, seed: Callable[[], Tensor], keep: Keep
    ) -> Results:
        wanted = self.variant.wanted
        inputs = [each.to(dtype) if dtype and each.is_floating_point() else each for each in self._aliases()]
        for at in wanted:
            inputs[at].requires_grad_()
        result = run(inputs, self.sized.bindings)
        root = torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None
        dtype = result.dtype
        result = keep(result.detach())
        sources = [inputs[at] for at in wanted]
        gradients = torch.autograd.grad([root], sources, [seed().to(dtype)], allow_unused=True) if root else ()
        return self._named(result, inputs, dict(zip(wanted, gradients, strict=False)), keep)

    def in_pytorch(self, dtype: torch.dtype | None = None) -> Results:
        """In the fragment's own dtypes, or with every float in the one given."""
        reference = _reference_of(self.variant.fragment, dtype)
        is_frugal = self.runner.halves.rebuilt and not self.runner.updated  # statistics must be updated once
        run = functools.partial(_in_segments, reference, self.variant.provider) if is_frugal else reference.run
        try:
            return self._in_pytorch(run, dtype, self._seed, sketch)
        finally:
            self.variant.provider.trim_heap()

    def expected(self) -> Results:
        """Without instructions for them, PyTorch's half products are very slow, so float32 is asked first."""
        has_products = any(node.is_heavy for node in self.variant.joint.graph.nodes)
        is_slow = self.half and has_products and not self.variant.provider.has_half_products(self.variant.fragment)
        return self.in_pytorch(COMPUTE if is_slow else None)

    def disagreement(self, expected: Results) -> str:
        """What ORT gets wrong, or ""."""
        rounds = [[True, False]] if self.runner.skipper else [[False]]
        if self.runner.skipper and self.runner.halves.rebuilt:  # memory is short, so each pass frees its own stash
            rounds = [[True], [False]]
        actual = (results for skips in rounds for results in self.in_ort(self._seed, sketch, skips))
        return next(filter(None, (self._fault(results, expected) for results in actual)), "")

    def _fault(self, actual: Results, expected: Results) -> str:
        sizes = [size_of(each) for name, each in expected.items() if each is not None and _GRADIENT in name]
        in_precision = functools.cache(self.in_pytorch)
        for name, reference in expected.items():
            error = distance(actual[name], reference)
            if not error:
                continue
            if reference is None or not (self.half or reference.is_floating_point()):
                return f"its {name} differs"
            judge = Judge.of_region(self.variant.joint.exported, self.half, reference.numel())
            scale = size_of(reference) if reference.is_floating_point() else 1
            allowed = judge.allowed(scale, max(sizes) if _GRADIENT in name else None)
            if error <= allowed:
                continue
            own = in_precision(None)[name] if self.half else reference
            if distance(actual[name], own) <= allowed:
                continue
            if self.half and distance(actual[name], in_precision(COMPUTE)[name]) <= allowed:
                continue
            if not judge.is_as_close(actual[name], own, in_precision(torch.float64)[name]):
                return f"its {name} is off by {error:.2g}"
        return ""

    def measure(self) -> Timing:
        seed = functools.cache(lambda: self._seed(with_dead_rows=False))

        def in_ort() -> None:
            next(self.in_ort(seed, Tensor.detach, [False]))
            self.variant.provider.wait(self.device)

        def in_pytorch() -> None:
            self._in_pytorch(self.variant.fragment.run, None, seed, Tensor.detach)
            self.variant.provider.wait(self.device)

        return time_region(in_ort, in_pytorch)


def has_zero_gradient(results: Results) -> bool:
    return any(_GRADIENT in name and each is not None and not each.any() for name, each in results.items())


def _reference_of(fragment: Fragment, dtype: torch.dtype | None) -> Fragment:
    """With a dtype, every float that the fragment names becomes that."""

    def widened(named: torch.dtype) -> torch.dtype:
        return dtype if dtype and named in FLOATS else named

    calls = [replace(call, args=substitute(call.args, torch.dtype, widened)) for call in fragment.calls]
    lean = [replace(call, target=_cross_entropy) if call.target is _CROSS_ENTROPY else call for call in calls]
    return Fragment(fragment.inputs, tuple(lean))


def _in_segments(fragment: Fragment, provider: Provider, inputs: Sequence[Tensor], bindings: Bindings) -> Tensor:
    """Runs the fragment as a few checkpoints, for a user who has too little memory for all of its activations."""

    def run(calls: Sequence[tuple[int, Call]], values: dict[int, Tensor]) -> dict[int, Tensor]:
        for at, call in calls:
            values = values | {at: call.run(values, bindings)}
            if values[at].nbytes > _LARGE:
                provider.trim_heap()
            values = {slot: value for slot, value in values.items() if slot == at or last_use.get(slot, 0) > at}
        return values

    calls = list(enumerate(fragment.calls, len(inputs)))
    last_use = {slot.index: at for at, call in calls for slot in call.slots}
    values = dict(enumerate(inputs))
    length = -(-len(calls) // _SEGMENTS)
    for start in range(0, len(calls), length):
        values = checkpoint(run, calls[start : start + length], values, use_reentrant=False, preserve_rng_state=False)
    return values[len(fragment.metas) - 1].contiguous()


def _cross_entropy(
    logits: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Tensor:
    """PyTorch's own holds three more tensors as large as the logits, which would be the peak of a whole run."""
    if logits.dim() != 2 or labels.is_floating_point() or logits.numel() <= _STRIP:
        return _CROSS_ENTROPY(logits, labels, weight, reduction, ignored, smoothing)

    def of_strip(strip: Tensor, rows: slice) -> Tensor:
        return _CROSS_ENTROPY(strip, labels[rows], weight, NONE, ignored, smoothing)

    losses = _ByStrips.apply(logits, of_strip)
    if reduction != MEAN:
        return losses if reduction == NONE else losses.sum()
    counted = labels[labels != ignored]
    return losses.sum() / (len(counted) if weight is None else weight[counted].sum())


class _ByStrips(torch.autograd.Function):
    """A function that gives one number a row, run and differentiated a few rows at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        length = max(_STRIP // x.shape[1], 1)
        ctx.strips = [slice(start, start + length) for start in range(0, len(x), length)]
        result = x.new_empty(len(x))
        for rows in ctx.strips:
            result[rows] = function(x[rows], rows)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        result = torch.empty_like(x)
        for rows in ctx.strips:
            with torch.enable_grad():
                strip = x[rows].detach().requires_grad_()
                result[rows] = torch.autograd.grad(ctx.function(strip, rows), strip, grad[rows])[0]
        return result, None
