"""How long to time for."""

import time

from ortlab._tools.comparison.speed import FEWEST_ROUNDS

_TURN_SECONDS = 0.04
_ROUNDS_SECONDS = 12.0
_MOST_ROUNDS = 15
_MOST_REPEATS = 20
_MOST_PROFILES = 4
_SETTLE_SECONDS = 0.01


def plan_rounds(step_seconds: float, contenders: int) -> int:
    return max(FEWEST_ROUNDS, min(_MOST_ROUNDS, int(_ROUNDS_SECONDS / (step_seconds * contenders))))


def plan_repeats(step_seconds: float) -> int:
    return max(1, min(_MOST_REPEATS, int(_TURN_SECONDS / step_seconds)))


def plan_profiles(step_seconds: float) -> int:
    return max(2, min(_MOST_PROFILES, int(1 / step_seconds)))


def settle() -> None:
    """Waits for the threads of the contender before to stop spinning."""
    time.sleep(_SETTLE_SECONDS)
