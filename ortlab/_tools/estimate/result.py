"""What `ortlab.estimate` returns."""

import functools
from typing import TYPE_CHECKING

import torch

from ortlab._tools.views.document import Displayable, Document, Figures

from .advice import WeightSizes, advise
from .allowance import Allowance
from .assumptions import assumptions_in_words
from .peaks import PredictedPeaks
from .prediction import Predictor
from .summary import document_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Estimate(Displayable, PredictedPeaks):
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
        self.advice = []
        self.assumptions = assumptions_in_words(predictor)
        if allowance:
            self.advice = advise(self, WeightSizes.of(model, predictor.blocks), predictor.longest)
            self.assumptions.append(str(allowance))

    @functools.cached_property
    def figures(self) -> dict[str, "Figure"]:
        """Matplotlib figures: the peak against "batch" and "length", and the "timeline" of a step."""
        from .plots import draw_all

        return draw_all(self, lambda setting, **sizes: self._at(setting, **sizes).peak, self._predictor.longest)

    def _document(self) -> Document:
        return document_of(self, self.advice, self.assumptions, Figures(lambda: self.figures.values()))
