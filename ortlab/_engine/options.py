"""The options of `wrap`, checked once."""

from dataclasses import dataclass
from typing import Any

from ortlab._base.errors import OrtlabError
from ortlab._base.ort_internals import HAS_TRAINING

from . import providers
from .providers.base import Provider
from .recompute.spec import OFF, RecomputeSpec, parse_spec


@dataclass(frozen=True, slots=True)
class Options:
    """What the user asked of one wrapper. Its engine holds them, and replaces them whole."""

    recompute: RecomputeSpec  # as the user gave it; the engine's policy has the spec in force
    fast: bool
    strict: bool
    gradients: str | None  # None: ORT's training engine where it is installed, so that a pickle opens anywhere
    provider: str | None  # None: the best that is installed, for each fragment

    @property
    def source(self) -> str:
        return self.gradients or ("ort" if HAS_TRAINING else "torch")

    def heeds_handicap_of(self, provider: Provider) -> bool:
        """Whether work on which PyTorch is known to be far quicker is left to it."""
        is_asked_for = self.provider and not provider.must_be_named
        return self.recompute == OFF and not (is_asked_for or self.strict or self.fast)


def check_options(
    recompute: Any = "off", fast: Any = False, strict: Any = False, gradients: Any = None, provider: Any = None
) -> Options:
    for name, flag in ("fast", fast), ("strict", strict):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if gradients not in (None, "ort", "torch"):
        raise ValueError(f"gradients must be 'ort' or 'torch', not {gradients!r}")
    if gradients == "ort" and not HAS_TRAINING:
        raise OrtlabError("gradients='ort' needs ONNX Runtime's training build, and this one has no gradient builder")
    providers.check_name(provider)
    return Options(parse_spec(recompute), fast, strict, gradients, provider)
