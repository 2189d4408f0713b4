"""Finds the largest whole number that passes a test."""

import math
from collections.abc import Callable


def largest_where(passes: Callable[[int], bool], most: int, start: int = 1) -> int:
    """From 1 to `most`, or 0 if there is none. The result passes, and the next number fails or is past `most`."""
    low, high, guess, stride = 0, most + 1, min(max(start, 1), most), 1
    while high - low > 1:
        if passes(guess):
            low, guess = guess, guess + stride
        else:
            high, guess = guess, guess - stride
        stride *= 2
        if not low < guess < high:
            guess, stride = (low + high) // 2, most
    return low


def largest_within(peak_at: Callable[[int], float], limit: float, size: int, most: int) -> int:
    """A peak is nearly a straight line in a size, so a few secants come close before the exact search."""
    before, guess = size, min(2 * size, most)
    for _ in range(6):
        if guess == before:
            break
        slope = (peak_at(guess) - peak_at(before)) / (guess - before)
        spare = limit - peak_at(guess)
        aim = guess + spare / slope if slope > 0 else math.copysign(math.inf, spare)
        before, guess = guess, int(min(max(aim, guess / 16, 1), 16 * guess, most))
    return largest_where(lambda each: peak_at(each) <= limit, most, guess)
