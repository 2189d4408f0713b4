"""Tests the backward of a custom Function against finite differences of its forward, and shows the results."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ortlab._base.errors import first_line
from ortlab._base.nested import tensors_in
from ortlab._base.torch_internals.tracing import private_autograd
from ortlab._engine.call_log import PythonOpCall
from ortlab._ir.precision import HALF
from ortlab._tools.float64 import HalfPrecisionSpotter
from ortlab._tools.snapshot import Snapshot
from ortlab._tools.views.document import Displayable, Document, code, table

_DIRECTIONS = 3
# A Function may round to float32 inside, which a short step cannot stand; a long one crosses kinks.
_STEPS = {
    torch.float64: (1e-6, 1e-4, 1e-2),
    torch.float32: (1e-3, 1e-2),
    torch.float16: (1e-2, 3e-2, 1e-1),
    torch.bfloat16: (3e-2, 1e-1, 2e-1),
}
_TOLERANCE = {torch.float64: 2e-3, torch.float32: 3e-2, torch.float16: 3e-2, torch.bfloat16: 6e-2}


@dataclass(frozen=True, slots=True)
class BackwardCheck:
    """Whether a custom Function's backward is right, for one argument of one call."""

    function: str
    argument: str
    module: str
    source: str
    ratio: float | None  # of the gradient that backward gives to the true one, if it is a multiple of that
    problem: str  # "" if they agree


class CheckTable(Displayable, list[BackwardCheck]):
    """What `check_python_ops` returns: a list that displays itself."""

    def __init__(self, checks: Iterable[BackwardCheck], unchecked: int) -> None:
        super().__init__(checks)
        self.unchecked = unchecked  # calls whose arguments were not kept

    @property
    def wrong(self) -> list[BackwardCheck]:
        return [check for check in self if check.problem]

    def _headline(self) -> str:
        if not self:
            return "No custom autograd Function was given an argument that needs a gradient."
        if not self.wrong:
            return f"Every backward {'that was checked ' * bool(self.unchecked)}agrees with its forward."
        first = self.wrong[0]
        return f"{first.function}, for {first.argument}: {first.problem}."

    def _document(self) -> Document:
        wrong_first = sorted(self, key=lambda check: not check.problem)
        counts = Counter((check.function, check.argument, check.source, check.problem) for check in wrong_first)
        rows = [(*map(code, names), count, problem or "agrees") for (*names, problem), count in counts.items()]
        left_out = f"The block made too many calls to keep, so {self.unchecked:,} were not checked."
        arguments = table(("PythonOp", "argument", "source", "calls", "result"), rows, "Arguments")
        elements: list[Any] = [self._headline(), left_out if self.unchecked else "", arguments]
        return Document("PythonOps", "backward against finite differences", elements)


def check_backward(call: PythonOpCall) -> Iterator[BackwardCheck]:
    """One check for each argument that needed a gradient. No module or generator of the user's changes."""
    names = _argument_names(call)
    for at, argument in enumerate(call.arguments):
        if isinstance(argument, torch.Tensor) and argument.requires_grad and argument.is_floating_point():
            ratio, problem = _check_argument(call, at)
            yield BackwardCheck(call.name, names[at], call.module, call.source, ratio, problem)


def _argument_names(call: PythonOpCall) -> list[str]:
    parameters = list(inspect.signature(call.function.forward).parameters.values())
    takes_context = call.function.setup_context is torch.autograd.Function.setup_context
    own = parameters[1:] if takes_context else parameters
    named = [each.name for each in own if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [named[at] if at < len(named) else f"argument {at + 1}" for at in range(len(call.arguments))]


def _check_argument(call: PythonOpCall, at: int) -> tuple[float | None, str]:
    """Backward's slope over the true one, if that is one number, and what is wrong, or ""."""
    for dtype in torch.float64, torch.float32, *HALF.intersection([call.arguments[at].dtype]):
        try:
            # The Function may call modules, which would update their statistics and collect gradients.
            with private_autograd(), Snapshot(torch.nn.Module()) as snapshot, snapshot.taking_in_others():
                claimed, measured, precision = _slopes(call, at, dtype, snapshot)
        except Exception as error:  # the user's Function may well refuse float64
            failure = f"it could not be checked: it raised {type(error).__name__} ({first_line(error)})"
            continue
        return _verdict(claimed, measured, _TOLERANCE[precision])
    return None, failure


def _slopes(
    call: PythonOpCall, at: int, dtype: torch.dtype, snapshot: Snapshot
) -> tuple[torch.Tensor, torch.Tensor, torch.dtype]:
    """The slopes of a random sum of the outputs, along a few directions in one argument.

    The first result has those that backward claims. The second has a row of finite differences for each of `_STEPS`.
    The third is the precision that the Function computes in.
    """
    generator = torch.Generator().manual_seed(0)
    point = call.arguments[at].detach().to(torch.promote_types(dtype, torch.float32))
    weights: list[torch.Tensor] = []

    def random_like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.randn(tensor.shape, generator=generator, device=generator.device).to(tensor.device, point.dtype)

    def total(value: torch.Tensor) -> torch.Tensor:
        snapshot.rewind()  # so that each call draws the same random numbers
        arguments = [_copy_in(each, dtype) for each in call.arguments]
        arguments[at] = value.to(dtype, copy=True)  # the Function may write to it
        with torch.random.fork_rng([] if value.device.index is None else [value.device], device_type=value.device.type):
            outputs = [each for each in tensors_in(call.function.apply(*arguments)) if each.requires_grad]
        weights.extend(map(random_like, outputs[len(weights) :]))
        return sum(((each * weight).sum() for each, weight in zip(outputs, weights, strict=True)), value.new_zeros(()))

    leaf = point.clone().requires_grad_()
    spotter = HalfPrecisionSpotter()
    with spotter:
        result = total(leaf)
        (gradient,) = torch.autograd.grad(result, leaf, allow_unused=True) if result.requires_grad else (None,)
    precision = spotter.dtype or dtype
    gradient = torch.zeros_like(point) if gradient is None else gradient
    # Each entry moves by a share of its own size, so that none changes sign.
    sizes = point.abs().where(point != 0, 1e-3 * point.abs().mean().clamp(min=1e-9))
    directions = [random_like(point) * sizes for _ in range(_DIRECTIONS)]
    # Along the first direction all entries add to the slope, so that nothing cancels.
    directions[0] = directions[0].abs() * gradient.sign().nan_to_num().where(gradient != 0, 1)

    def difference(direction: torch.Tensor, step: float) -> float:
        above, below = (total((point + sign * step * direction).requires_grad_()).detach() for sign in (1, -1))
        return float(above - below) / (2 * step)

    claimed = torch.tensor([float((gradient * each).sum()) for each in directions], dtype=torch.float64)
    measured = [[difference(each, step) for each in directions] for step in _STEPS[precision]]
    return claimed, torch.tensor(measured, dtype=torch.float64), precision


def _copy_in(argument: Any, dtype: torch.dtype) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    copy = argument.detach().to(dtype if argument.is_floating_point() else argument.dtype)
    return copy.requires_grad_(argument.requires_grad).clone()


def _verdict(claimed: torch.Tensor, measured: torch.Tensor, tolerance: float) -> tuple[float | None, str]:
    def is_near(first: torch.Tensor, second: torch.Tensor) -> bool:
        return bool((first - second).norm() <= tolerance * max(first.norm(), second.norm()))

    if not claimed.isfinite().all():
        return None, "backward gives NaN or infinity"
    if any(is_near(claimed, each) for each in measured):
        return 1.0, ""
    for slopes in measured:
        if not slopes.any():
            return None, "forward is flat here, but backward gives a gradient, as a straight-through estimator does"
        ratio = float(claimed @ slopes / (slopes @ slopes))
        if is_near(claimed, ratio * slopes):
            problem = f"backward gives {ratio:.3g} times the true gradient" if ratio else "backward gives no gradient"
            return ratio, problem
    error = min(float((claimed - each).norm() / each.norm()) for each in measured)
    return None, f"backward differs from the true gradient by {error:.0%}"
