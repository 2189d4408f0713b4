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

    def __init__(self, layers: list[str], every: int) -> None:
        self.layers = {path: at for at, path in enumerate(layers)}
        self.every = every
        self.steps = 0  # that have ended
        self.losses: dict[int, float] = {}  # by measured step
        self.figures: dict[int, np.ndarray] = {}  # likewise: layers by columns, with NaN where there is no figure
        self._spacing = every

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
        recent = np.fmax.reduce(tables[-_RECENT:])  # so that one quiet step does not count
        activation, gradient, update = recent.T
        found = []
        for column, name in (ACTIVATION, "Activations"), (GRADIENT, "Gradients"):
            at_first = tables[0][:, column]
            usual = max(1.0, float(np.nanmedian(at_first))) if np.isfinite(at_first).any() else 1.0
            latest = tables[-1][:, column]
            found.append(self._naming(f"{name} explode", latest > _EXPLODED * usual, latest, is_high=True))
        is_faint = (gradient > 0) & (
            gradient < _VANISHED * np.fmax.reduce(np.fmin.reduce(tables[-_RECENT:])[:, GRADIENT])
        )
        found.append(self._naming("Activations vanish", (activation > 0) & (activation < _VANISHED), activation))
        found.append(self._naming("Gradients vanish", is_faint, gradient))
        if len(tables) > 1:  # a first step may have no learning rate yet, and an adapter starts from zero
            found.append(self._naming("Learning has stopped", gradient == 0, gradient))
            is_still = (update < _STILL) & (gradient != 0)
            found.append(self._naming("Learning has stopped", is_still, update, "update is", " of the weights"))
        return list(filter(None, found))

    def _naming(
        self,
        trouble: str,
        mask: np.ndarray,
        figures: np.ndarray,
        measure: str = "RMS is",
        unit: str = "",
        is_high: bool = False,
    ) -> str:
        paths = [path or "the model" for path in self.layers]
        worst_first = sorted(np.flatnonzero(mask), key=figures.__getitem__, reverse=is_high)
        if not worst_first:
            return ""
        names = first_few([paths[at] for at in worst_first], 3)
        worst = figures[worst_first[0]]
        detail = f"{measure} {worst:.2g}{unit}" if worst or unit else "gradient is 0"
        where = f"In {paths[worst_first[0]]} the" if len(worst_first) > 1 else "Its"
        return f"{trouble} in layer{'s' * (len(worst_first) > 1)} {names}. {where} {detail}."
