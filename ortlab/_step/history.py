"""What was measured of each layer over a run, in bounded memory, and which layers it shows to be in trouble."""

import math
from typing import Any

import numpy as np

from .units import first_few

ACTIVATION, GRADIENT, UPDATE = range(3)
_COLUMNS = "activation_rms", "gradient_rms", "update_ratio"
_MOST_STEPS = 500
_RECENT = 3  # measured steps, which are never thinned out, and by which a layer is judged
_VANISHED = 1e-6
_EXPLODED = 1e3
_STILL = 1e-8  # an update that float32 all but rounds away


class RunHistory:
    """Once it is full, every other step goes, so it always spans the whole run."""

    def __init__(self, model: str, layers: list[str], every: int) -> None:
        self.layers = {path: at for at, path in enumerate(layers)}
        # A bare number says little.
        self.names = [path if path[:1].isalpha() else f"{model}.{path}".removesuffix(".") for path in layers]
        self.every = every
        self.steps = 0  # that have ended
        self.losses: dict[int, float] = {}  # by measured step
        self.figures: dict[int, np.ndarray] = {}  # likewise: layers by columns, with NaN where there is no figure
        self._spacing = every

    @property
    def has_gradients(self) -> bool:
        return any(np.isfinite(table[:, GRADIENT]).any() for table in self.figures.values())

    def begin(self, step: int, loss: float | None) -> None:
        """`note` now writes to this step."""
        if step not in self.figures:
            self.figures[step] = np.full((len(self.layers), len(_COLUMNS)), math.nan)
            if len(self.figures) > _MOST_STEPS:
                self._spacing *= 2
            for old in [each for each in list(self.figures)[:-_RECENT] if each % self._spacing]:
                del self.figures[old]
                self.losses.pop(old, None)
        if loss is not None:
            self.losses[step] = loss

    def note(self, path: str, column: int, figure: float | None) -> None:
        if figure is not None and path in self.layers:
            next(reversed(self.figures.values()))[self.layers[path], column] = figure

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"step": step, "module": path}
            | {name: None if math.isnan(each) else each for name, each in zip(_COLUMNS, own, strict=True)}
            for step, table in self.figures.items()
            for path, own in zip(self.layers, table.tolist(), strict=True)
        ]

    def troubles(self) -> list[str]:
        """A sentence for each kind of trouble that the latest measured steps show."""
        tables = list(self.figures.values())
        if not (tables and self.layers):
            return []
        found = []
        for column, name in (ACTIVATION, "Activations"), (GRADIENT, "Gradients"):
            at_first = tables[0][np.isfinite(tables[0][:, column]), column]
            usual = max(1.0, float(np.median(at_first))) if at_first.size else 1.0
            latest = tables[-1][:, column]
            found.append(self._naming(f"{name} explode", latest > _EXPLODED * usual, -latest, "up to an RMS of {}"))
        activation, gradient, update = np.fmax.reduce(tables[-_RECENT:]).T  # so that one quiet step does not count
        largest = np.fmax.reduce(np.fmin.reduce(tables[-_RECENT:])[:, GRADIENT])  # nor one wild step
        for name, sizes, usual in ("Activations", activation, 1), ("Gradients", gradient, largest):
            is_faint = (sizes > 0) & (sizes < _VANISHED * usual)
            found.append(self._naming(f"{name} vanish", is_faint, sizes, "down to an RMS of {}"))
        if len(tables) > 1:  # a first step may have no learning rate yet, and an adapter starts from zero
            found.append(self._naming("Learning has stopped", gradient == 0, gradient, "where the gradient is 0"))
            is_still = (update < _STILL) & (gradient != 0)
            found.append(self._naming("Learning has stopped", is_still, update, "where the weights hardly change"))
        return list(filter(None, found))

    def _naming(self, trouble: str, mask: np.ndarray, figures: np.ndarray, detail: str) -> str:
        """The layer with the lowest figure comes first."""
        found = sorted(np.flatnonzero(mask), key=figures.__getitem__)
        if not found:
            return ""
        names = first_few([self.names[at] for at in found], 3)
        return f"{trouble} in {names}, {detail.format(f'{abs(figures[found[0]]):.2g}')}."
