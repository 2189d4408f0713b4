"""The result of testing a custom Function's backward."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BackwardCheck:
    """Whether a custom Function's backward is right, for one argument of one call."""

    function: str
    argument: str
    module: str
    source: str
    ratio: float | None  # of the gradient that backward gives to the true one, if it is a multiple of that
    problem: str  # "" if they agree
