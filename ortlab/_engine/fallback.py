"""The one way out to PyTorch: why some work runs there, and what follows from that for the user."""

from dataclasses import dataclass
from enum import Enum, auto

from ortlab._base.errors import OrtlabWarning, StrictError, warn


class Cause(Enum):
    """The kinds of reason. `strict=True` refuses the first three."""

    UNSUPPORTED = auto()  # ortlab knows that it cannot do this in ORT
    REJECTED = auto()  # ORT failed at something that the allowlist let through; the user is warned
    OWN_FAULT = auto()  # ortlab's own code failed; the user is warned
    VALUES = auto()  # on this call's values, only PyTorch gives PyTorch's result or error
    DEBUGGING = auto()  # the user's tool must see PyTorch's own operators
    SPEED = auto()  # PyTorch is quicker, so this counts as no shortcoming


_REFUSED_BY_STRICT = {Cause.UNSUPPORTED, Cause.REJECTED, Cause.OWN_FAULT}


class RegionRejected(OrtlabWarning):
    """The allowlist let through something that ORT could not do."""


@dataclass(frozen=True, slots=True)
class Fallback:
    """Why PyTorch runs a call, a region or an operator."""

    cause: Cause
    reason: str  # completes "left in PyTorch because ..."

    @classmethod
    def rejected(cls, reason: str) -> "Fallback":
        warn(f"ortlab left a region in PyTorch because {reason}", RegionRejected)
        return cls(Cause.REJECTED, reason)

    def permit(self, strict: bool, complaint: str) -> None:
        """Raises if `strict=True` forbids it. The error gives the complaint, and then the reason."""
        if strict and self.cause in _REFUSED_BY_STRICT:
            raise StrictError(f"{complaint}: {self.reason}")
