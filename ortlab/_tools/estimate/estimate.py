"""`ortlab.estimate`, which predicts the memory of a step without running it, and the result that it gives."""

import functools
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ortlab._base.nested import Inputs
from ortlab._base.torch_internals.as_on_cuda import cuda_autocast_dtype
from ortlab._capture.rehearsal.fake_model import FakeModel
from ortlab._capture.rehearsal.optimizers import AdamW8bit
from ortlab._capture.rehearsal.quantized import FORMATS
from ortlab._capture.state import is_wrapped, state_of
from ortlab._engine import providers
from ortlab._engine.fitness import main_kind
from ortlab._engine.options import check_options
from ortlab._engine.recompute.spec import parse_size
from ortlab._tools.arguments import given_inputs, plain_model
from ortlab._tools.views.document import Displayable, Document, side_by_side

from .advice import Advice, advise
from .allowance import Allowance
from .peaks import PredictedPeaks
from .prediction import Predictor
from .summary import assumptions_in_words, document_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def estimate(
    model: torch.nn.Module,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Any = None,
    within: str | float | None = None,
    device: str | torch.device | None = None,
    weights: str | None = None,
) -> "Estimate":
    """Predicts the peak memory of a training step at any batch and length, without running it.

        >>> estimate = ortlab.estimate(model, kwargs=batch, optimizer=optimizer, within="4GB")
        >>> estimate.peak("layers", batch=8, length=2048)
        2816419840
        >>> estimate.choice.setting
        'layers'

    The model may be plain or wrapped, on any device, and on the meta device too. It is left as it was. The call may be
    a small one, or the one that does not fit. For a wrapper it defaults to the last.

    optimizer: yours, or a class such as `torch.optim.AdamW`, or "adamw_8bit". Without one, no state is counted.
    within: the memory that the process may use, such as "4GB". The result then says what fits, and what to choose.
    device: "cuda" estimates for a GPU, which this machine need not have. By default it is the model's device.
    weights: "nf4" or "int8" estimates as if bitsandbytes had quantized the linear layers.
    """
    return estimate_for_variable("model", model, args, kwargs, optimizer, within, device, weights)


def estimate_for_variable(
    variable: str, model: Any, args: Any, kwargs: Any, optimizer: Any, within: Any, device: Any, weights: Any
) -> "Estimate":
    """The lines of code in the result call the model by this name."""
    if ddp := model if isinstance(model, DistributedDataParallel) else None:
        model = ddp.module
        variable = f"{variable}.module"
    plain = plain_model(model, "estimate")
    limit = None if within is None else parse_size(within, "within")
    if weights is not None and weights not in FORMATS:
        raise ValueError(f"weights must be {' or '.join(map(repr, FORMATS))}, or None, not {reprlib.repr(weights)}")
    optimizers = _optimizers(optimizer, plain)
    options = state_of(model).engine.options if is_wrapped(model) else check_options()
    inputs = _inputs(model, args, kwargs)
    fake_model = FakeModel(plain, _other_device(device, plain), weights)
    if weights and not fake_model.quantized:
        raise ValueError(f"{type(plain).__name__} has no linear layer that weights={weights!r} would quantize")
    predictor = Predictor(fake_model, inputs, options, optimizers, ddp)
    allowance = None if limit is None else Allowance(limit, plain, optimizers, fake_model.device)
    return Estimate(plain, predictor, allowance, variable, is_wrapped(model))


def _other_device(given: Any, model: torch.nn.Module) -> torch.device | None:
    """None for the model's own. CUDA's autocast around a meta model asks for a GPU too."""
    own, _ = main_kind(model)
    others = {each.type: each for each in (providers.default().device, providers.ABSENT_GPU)}
    if given is None:
        return providers.ABSENT_GPU if own.type == "meta" and cuda_autocast_dtype() else None
    kind = str(given).partition(":")[0]
    if kind not in (*others, own.type):
        raise ValueError(f"device must be {' or '.join(map(repr, others))}, or None for the model's, not {given!r}")
    return None if kind == own.type else others[kind]


class Estimate(Displayable, PredictedPeaks):
    """The predicted memory of a model's training step. It displays itself, and holds no weights.

    `rows` has a row for each setting, `choice` is the one to take, and `advice` says so in words. `batch` and `length`
    are the call's, or None if it has no such axis. `assumptions` names what the figures take for granted.
    """

    @functools.cached_property
    def advice(self) -> list[Advice]:
        return advise(self)

    @functools.cached_property
    def assumptions(self) -> list[str]:
        return assumptions_in_words(self.predictor, self._allowance)

    @functools.cached_property
    def figures(self) -> dict[str, "Figure"]:
        """Matplotlib figures: the peak against "batch" and "length", and the "timeline" of a step."""
        from .plots import draw_growth, draw_timeline

        return {axis: draw_growth(self, axis) for axis in self.predictor.call.axes} | {"timeline": draw_timeline(self)}

    def _document(self) -> Document:
        return document_of(self, self.advice, self.assumptions, lambda: side_by_side(self.figures))


def _inputs(model: torch.nn.Module, args: Any, kwargs: Any) -> Inputs:
    if any(inputs := given_inputs(args, kwargs)):
        return inputs
    if is_wrapped(model) and (last := state_of(model).last_inputs):
        return last
    raise ValueError("an estimate needs a call of the model, as in estimate(model, (x, y)) or %ort_estimate model(x)")


def _optimizers(given: Any, model: torch.nn.Module) -> list[Optimizer]:
    if isinstance(given, list | tuple | None):
        return [each for part in given or () for each in _optimizers(part, model)]
    if isinstance(given, str):
        classes = {name.lower(): each for name, each in vars(torch.optim).items() if isinstance(each, type)}
        given = (classes | {"adamw_8bit": AdamW8bit}).get(given.lower(), given)
    if isinstance(given, type) and issubclass(given, Optimizer):
        trainable = [each for each in model.parameters() if each.requires_grad]
        if issubclass(given, torch.optim.Muon):  # it takes only matrices, and is used with AdamW for the rest
            matrices, others = ([each for each in trainable if (each.dim() == 2) is fits] for fits in (True, False))
            return [_made(given, matrices), _made(torch.optim.AdamW, others)]
        return [_made(given, trainable)]
    given = getattr(given, "optimizer", given)  # accelerate and Lightning wrap theirs
    if not isinstance(given, Optimizer):
        raise TypeError(f"optimizer is an optimizer or its class, such as torch.optim.AdamW, not {reprlib.repr(given)}")
    own = {id(each) for each in model.parameters()}
    if own.isdisjoint(id(each) for group in given.param_groups for each in group["params"]):
        raise ValueError("the optimizer holds none of this model's weights; was it made for an earlier model?")
    return [given]


def _made(kind: Any, weights: list[torch.nn.Parameter]) -> Optimizer:
    """On the meta device, since some optimizers allocate their state at once."""
    made = kind([torch.nn.Parameter(torch.empty(1, 1, device="meta"))], lr=1e-3)
    made.param_groups[0]["params"] = weights
    return made
