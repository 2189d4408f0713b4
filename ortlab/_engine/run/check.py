"""Runs a region beside PyTorch, on aliases of its inputs, touching no state and no generator of the user's.

Only sketches of large results are kept, so that a check needs little more memory than the region itself.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._ir.precision import COMPUTE, HALF

from . import memory
from .reference import in_segments, reference_of
from .runner import Runner
from .sketches import distance, size_of, sketch
from .skipper import RowCounts
from .variant import Sized, Timing, Variant


class Quantity(NamedTuple):
    """One of the things that a check compares."""

    kind: Literal["result", "running statistic", "gradient of input"]
    input: int | None = None

    @property
    def is_gradient(self) -> bool:
        return self.kind == "gradient of input"

    def __str__(self) -> str:
        return self.kind if self.input is None else f"{self.kind} {self.input}"


Results = dict[Quantity, torch.Tensor | None]
Keep = Callable[[torch.Tensor], torch.Tensor]
_TOLERANCE = 2e-3  # of the norm
_TOLERANCE_AT_KINKS = 3e-2  # rounding puts a few activations on the other side of a kink, which changes their gradient
_KINKED = {"Relu", "LeakyRelu", "Clip", "Abs", "MaxPool", "ArgMax", "ReduceMax", "ReduceMin"}
_NOISE = 1e-5  # of the largest gradient, for gradients that are zero but for rounding
_FEW_ELEMENTS = 256  # between so few, either side may be the closer one by luck
_SEED_PERIOD = 262139  # a prime; copying is ten times as quick as drawing


class Trial:
    """One variant on the inputs of one call, in ORT and in PyTorch."""

    def __init__(self, variant: Variant, runner: Runner, inputs: Sequence[torch.Tensor], sized: Sized) -> None:
        self.variant, self.runner, self.inputs, self.sized = variant, runner, inputs, sized
        self.half = next((meta.dtype for meta in variant.fragment.metas if meta.dtype in HALF), None)

    def _seed(self, with_dead_rows: bool = True) -> torch.Tensor:
        dtype, generator = self.variant.fragment.metas[-1].dtype, torch.Generator().manual_seed(0)
        seed = torch.empty(self.sized.result_shape, dtype=dtype, device="cpu")
        drawn = seed.view(-1)[:_SEED_PERIOD].uniform_(-0.25, 0.75, generator=generator)
        for repeat in seed.view(-1).split(_SEED_PERIOD)[1:]:
            repeat.copy_(drawn[: len(repeat)])
        rows = self.runner.skipper and self.runner.skipper.seed_rows(self.sized)
        if rows and with_dead_rows:
            seed.view(rows, -1)[torch.arange(rows, device="cpu") % 3 > 0] = 0
        return seed

    def _aliases(self) -> list[torch.Tensor]:
        updated = self.runner.updated
        return [
            each.detach().clone() if at in updated or each.is_inference() else each.detach()
            for at, each in enumerate(self.inputs)
        ]

    def _named(
        self, result: torch.Tensor, inputs: list[torch.Tensor], gradients: dict[int, torch.Tensor | None], keep: Keep
    ) -> Results:
        named: Results = {Quantity("running statistic", at): inputs[at] for at in self.runner.updated}
        named |= {Quantity("gradient of input", at): gradients.get(at) for at in self.variant.wanted}
        kept = {name: None if each is None else keep(each) for name, each in named.items()}
        return {Quantity("result"): result, **kept}

    def in_ort(self, seed: Callable[[], torch.Tensor], keep: Keep, skips: Sequence[bool]) -> Iterator[Results]:
        """One forward pass, and a backward pass for each of `skips`. The last may free the stash as it goes."""
        inputs = self._aliases()
        result, stash = self.runner.forward(inputs, self.sized)
        result = keep(result)

        def after_backward(stash: list[torch.Tensor], skips: bool) -> Results:
            runs_backward, counts = bool(self.runner.receivers), RowCounts() if skips else None
            gradients = self.runner.backward(stash, seed(), self.sized, counts) if runs_backward else []
            return self._named(result, inputs, dict(enumerate(gradients)), keep)

        for at, each in enumerate(skips, 1):
            yield after_backward(stash if at == len(skips) else list(stash), each)

    def _in_pytorch(
        self, run: Callable[..., torch.Tensor], dtype: torch.dtype | None, seed: Callable[[], torch.Tensor], keep: Keep
    ) -> Results:
        inputs, wanted = self._aliases(), self.variant.wanted
        inputs = [each.to(dtype) if dtype and each.is_floating_point() else each for each in inputs]
        for at in wanted:
            inputs[at].requires_grad_()
        result = run(inputs, self.sized.bindings)
        root, dtype = torch.autograd.graph.get_gradient_edge(result) if result.requires_grad else None, result.dtype
        result = keep(result.detach())
        gradients: Sequence[torch.Tensor | None] = ()
        if root:
            gradients = torch.autograd.grad(
                [root], [inputs[at] for at in wanted], [seed().to(dtype)], allow_unused=True
            )
        return self._named(result, inputs, dict(zip(wanted, gradients, strict=False)), keep)

    def in_pytorch(self, dtype: torch.dtype | None = None) -> Results:
        """In the fragment's own dtypes, or with every float in the one given."""
        reference = reference_of(self.variant.fragment, dtype)
        is_frugal = self.runner.halves.rebuilt and not self.runner.updated  # statistics must be updated once
        run = functools.partial(in_segments, reference) if is_frugal else reference.run
        try:
            return self._in_pytorch(run, dtype, self._seed, sketch)
        finally:
            memory.trim_heap()

    def expected(self) -> Results:
        """Without instructions for them, PyTorch's half products are very slow, so float32 is asked first."""
        return self.in_pytorch(COMPUTE if self.half else None)

    def disagreement(self, expected: Results) -> str:
        """What ORT gets wrong, or ""."""
        rounds = [[True, False]] if self.runner.skipper else [[False]]
        if self.runner.skipper and self.runner.halves.rebuilt:  # memory is short, so each pass frees its own stash
            rounds = [[True], [False]]
        actual = (results for skips in rounds for results in self.in_ort(self._seed, sketch, skips))
        return next(filter(None, (self._fault(results, expected) for results in actual)), "")

    def _fault(self, actual: Results, expected: Results) -> str:
        sizes = [size_of(each) for name, each in expected.items() if each is not None and name.is_gradient]
        has_kinks = any(node.op in _KINKED for node in self.variant.joint.exported.nodes)
        in_precision = functools.cache(self.in_pytorch)
        for name, reference in expected.items():
            error = distance(actual[name], reference)
            if not error:
                continue
            if reference is None or not (self.half or reference.is_floating_point()):
                return f"its {name} differs"
            tolerance = _TOLERANCE_AT_KINKS if has_kinks and name.is_gradient else _TOLERANCE
            tolerance = max(tolerance, 2 * torch.finfo(self.half).eps if self.half else 0)
            scale = size_of(reference) if reference.is_floating_point() else 1
            allowed = tolerance * scale + (_NOISE * max(sizes) if name.is_gradient else 0)
            if error <= allowed:
                continue
            # Where the dtype cannot hold the answer, ORT need only be about as close to it as PyTorch.
            own = in_precision(None)[name] if self.half else reference
            if distance(actual[name], own) > allowed:
                exact = in_precision(torch.float64)[name]
                slack = 1.5 if self.half and reference.numel() > _FEW_ELEMENTS else 10
                if not distance(actual[name], exact) < slack * distance(own, exact) + 1e-7:
                    return f"its {name} is off by {error:.2g}"
        return ""

    def measure(self) -> Timing:
        """Forward and backward on both sides, taking turns."""
        seed = functools.cache(lambda: self._seed(with_dead_rows=False))

        def in_ort() -> None:
            next(self.in_ort(seed, torch.Tensor.detach, [False]))

        def in_pytorch() -> None:
            self._in_pytorch(self.variant.fragment.run, None, seed, torch.Tensor.detach)

        with private_autograd():
            turns = [(_seconds(in_ort), _seconds(in_pytorch))]
            while len(turns) < 3 and turns[0][1] < max(10 * turns[0][0], 0.1):  # a rout needs no second look
                turns.append((_seconds(in_ort), _seconds(in_pytorch)))
        return Timing(*map(min, zip(*turns, strict=True)))


def has_zero_gradient(results: Results) -> bool:
    return any(name.is_gradient and each is not None and not each.any() for name, each in results.items())


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
