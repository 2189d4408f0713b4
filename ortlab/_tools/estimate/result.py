"""What `ortlab.estimate` returns."""

import functools
from typing import TYPE_CHECKING

import torch

from ortlab._step.units import printable

from .advice import WeightSizes, advise
from .allowance import Allowance
from .assumptions import assumptions_in_words
from .page import as_html, as_text
from .peaks import PredictedPeaks
from .prediction import Predictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Estimate(PredictedPeaks):
    """The predicted memory of a model's training step. It displays itself, and holds no weights and no inputs.

    `rows` has a row for each setting, `choice` is the one to take, and `advice` says so in words. `batch` and `length`
    are the call's, or None if it has no such axis. `assumptions` names what the figures take for granted.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        predictor: Predictor,
        allowance: Allowance | None,
        variable: str,
        is_wrapped: bool,
    ) -> None:
        super().__init__(model, predictor, allowance, variable, is_wrapped)
        self.advice, self.assumptions = [], assumptions_in_words(predictor)
        if allowance:
            self.advice = advise(self, WeightSizes.of(model, predictor.blocks), predictor.longest)
            self.assumptions.append(str(allowance))

    @functools.cached_property
    def figures(self) -> dict[str, "Figure"]:
        """Matplotlib figures: the peak against "batch" and "length", and the "timeline" of a step."""
        from .figures import draw_all

        return draw_all(self, lambda setting, **sizes: self._at(setting, **sizes).peak, self._predictor.longest)

    def __repr__(self) -> str:
        return printable(as_text(self, self.advice, self.assumptions))

    def _repr_html_(self) -> str:
        return as_html(self, self.advice, self.assumptions, self.figures.values())
