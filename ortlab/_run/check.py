"""Runs a new region beside PyTorch, on aliases of its inputs, touching no state and no generator of the user's."""

import math
import time
from collections.abc import Callable, Sequence

import torch

from .._torch_internals.tracing import private_autograd
from .runner import Runner
from .variant import Sized, Timing, Variant

Results = dict[str, torch.Tensor | None]
_TOLERANCE = 2e-3  # of the norm
_TOLERANCE_AT_KINKS = 3e-2  # rounding puts a few activations on the other side of a kink, which changes their gradient
_KINKED = {"Relu", "LeakyRelu", "Clip", "Abs", "MaxPool", "ArgMax", "ReduceMax", "ReduceMin"}
_NOISE = 1e-5  # of the largest gradient, for gradients that are zero but for rounding


class Trial:
    def __init__(self, variant: Variant, runner: Runner, inputs: Sequence[torch.Tensor], sized: Sized) -> None:
        self.variant, self.runner, self.inputs, self.sized = variant, runner, inputs, sized
        generator = torch.Generator().manual_seed(0)
        shape = sized.result_shape if variant.wanted else ()
        self.seed = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") - 0.25

    def _aliases(self) -> list[torch.Tensor]:
        updated = self.runner.updated
        return [
            each.detach().clone() if at in updated or each.is_inference() else each.detach()
            for at, each in enumerate(self.inputs)
        ]

    def _named(
        self, result: torch.Tensor, inputs: list[torch.Tensor], gradients: dict[int, torch.Tensor | None]
    ) -> Results:
        named: Results = {"result": result.detach()}
        named |= {f"running statistic {at}": inputs[at] for at in self.runner.updated}
        return named | {f"gradient of input {at}": gradients.get(at) for at in self.variant.wanted}

    def in_ort(self) -> Results:
        inputs = self._aliases()
        result, stash = self.runner.forward(inputs, self.sized)
        gradients = self.runner.backward(stash, self.seed, self.sized) if self.runner.receivers else []
        return self._named(result, inputs, dict(enumerate(gradients)))

    def in_pytorch(self, double: bool = False) -> Results:
        inputs, wanted = self._aliases(), self.variant.wanted
        inputs = [each.double() if double and each.is_floating_point() else each for each in inputs]
        for at in wanted:
            inputs[at].requires_grad_()
        result = self.variant.fragment.run(inputs, self.sized.bindings)
        gradients: Sequence[torch.Tensor | None] = ()
        if result.requires_grad:
            gradients = torch.autograd.grad(
                result, [inputs[at] for at in wanted], self.seed.to(result.dtype), allow_unused=True
            )
        return self._named(result, inputs, dict(zip(wanted, gradients, strict=False)))

    def disagreement(self, expected: Results) -> str:
        """What ORT gets wrong, or ""."""
        actual = self.in_ort()
        sizes = [_size(each) for name, each in expected.items() if each is not None and name.startswith("gradient")]
        has_kinks, exact = any(node.op in _KINKED for node in self.variant.joint.exported.nodes), None
        for name, reference in expected.items():
            error = _distance(actual[name], reference)
            floor = _NOISE * max(sizes) if name.startswith("gradient") and sizes else 0
            tolerance = _TOLERANCE_AT_KINKS if has_kinks and name.startswith("gradient") else _TOLERANCE
            if reference is None or not reference.is_floating_point() or not math.isfinite(error):
                if error:
                    return f"its {name} differs"
            elif error > tolerance * _size(reference) + floor:
                # Where float32 cannot hold the answer, ORT need only be about as close to it as PyTorch.
                exact = exact or self._in_double() or expected
                if _distance(actual[name], exact[name]) > 10 * _distance(reference, exact[name]) + 1e-7:
                    return f"its {name} is off by {error:.2g}"
        return ""

    def _in_double(self) -> Results | None:
        try:
            return self.in_pytorch(double=True)
        except RuntimeError:  # the fragment names float32 itself
            return None

    def measure(self) -> Timing:
        """Forward and backward on both sides, taking turns."""
        with private_autograd():
            turns = [(_seconds(self.in_ort), _seconds(self.in_pytorch)) for _ in range(3)]
        return Timing(*map(min, zip(*turns, strict=True)))


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite entries."""
    size = float(torch.linalg.vector_norm(tensor.float()))
    if not math.isfinite(size):
        size = float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0), dtype=torch.float64))
    return size / math.sqrt(tensor.numel())


def _distance(actual: torch.Tensor | None, expected: torch.Tensor | None) -> float:
    """Entries that PyTorch cannot compute either are left out."""
    if actual is None or expected is None:
        return 0 if actual is expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    if not expected.is_floating_point():
        return float((actual != expected).sum())
    difference = actual - expected
    if not difference.sum().isfinite():
        difference = torch.where(expected.isfinite(), difference, 0)
        if not difference.isfinite().all():
            return math.inf
    return _size(difference)
