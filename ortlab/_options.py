"""The options of `wrap`, checked once."""

from dataclasses import dataclass

from ._model.plans import Spec


@dataclass(frozen=True, slots=True)
class Options:
    recompute: Spec = "off"
    fast: bool = False
    strict: bool = False
    gradients: str = "ort"
