"""The cheapest checkpoints for each size of stash, found by dynamic programming over the tree of modules.

The savings of modules side by side nearly add up, so each module offers its own checkpoints, or any mixture of what
the modules inside it offer.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortlab._engine.tape import TapeSizes
from ortlab._step.plans import Checkpoints

from .modules import modules_around
from .options import Option
from .savings import Savings

_MOST_POINTS = 400  # so a budget is met within a 400th of the stash
_NEAR_TIE = 1e-3  # of the largest saving
_EARLIER_FIRST = 0.01  # of its time. Early blocks are rebuilt last, when most of the stash is gone.


class _Offer(NamedTuple):
    """One checkpoint, with the bytes that it saves and the time that it adds."""

    saved: float
    seconds: float
    option: Option


class _Offers(NamedTuple):
    """Sets of checkpoints, none of which is both slower and less saving than another. The first is the empty set."""

    saved: np.ndarray
    seconds: np.ndarray
    options: list[tuple[Option, ...]]


_NO_OFFER = _Offers(np.zeros(1), np.zeros(1), [()])


def _best(saved: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The indices of those that nothing beats, by rising saving, and no more than can be told apart."""
    order = np.lexsort((-saved, seconds))
    best = order[np.diff(np.maximum.accumulate(saved[order]), prepend=-1) > 0]
    if len(best) <= _MOST_POINTS:
        return best
    bands = (saved[best] * (_MOST_POINTS / saved[best[-1]])).astype(int)
    return best[np.unique([0, *np.flatnonzero(np.diff(bands, append=bands[-1] + 1))])]


def _side_by_side(first: _Offers, second: _Offers) -> _Offers:
    saved = np.add.outer(first.saved, second.saved).ravel()
    seconds = np.add.outer(first.seconds, second.seconds).ravel()
    best = _best(saved, seconds)
    pairs = (divmod(at, len(second.options)) for at in best.tolist())
    return _Offers(saved[best], seconds[best], [first.options[one] + second.options[other] for one, other in pairs])


def _own_offers(options: Sequence[Option], savings: Savings, sizes: TapeSizes) -> dict[str, list[_Offer]]:
    """By module. What many modules side by side would keep, such as a mask, is paid for once, so each bears a share."""
    depths = {each.path: len(modules_around(each.path)) for each in options}
    kept_by_module = {(index, each.path) for each in options for index in each.kept}
    keepers = Counter((index, depths[path]) for index, path in kept_by_module)
    stashed, offers = savings.stash({}), dict[str, list[_Offer]]()
    for at, option in enumerate(options):
        # Two keepers may be the module that makes a buffer and the one that reads it, so only further ones count.
        sharers = {index: max(1, keepers[index, depths[option.path]] - 1) for index in option.kept - stashed}
        newly_kept = sum(sizes.nbytes[index] / count for index, count in sharers.items())
        saved = sizes.nbytes[list(option.freed)].sum() - newly_kept
        seconds = sum(savings.seconds_of(call, option.keeps_products, sizes) for call in savings.calls[option.path])
        seconds *= 1 + _EARLIER_FIRST * at / len(options)
        offers.setdefault(option.path, []).append(_Offer(saved, seconds, option))
    return offers


class Front:
    """Of one tape at one size."""

    def __init__(self, options: Sequence[Option], savings: Savings, sizes: TapeSizes) -> None:
        self._savings, self._sizes = savings, sizes
        self._own = _own_offers(options, savings, sizes)
        self._inside: dict[str, list[str]] = {}  # the nearest modules with offers inside each
        for path in filter(None, self._own):
            parent = next(each for each in reversed(modules_around(path)) if each in self._own or not each)
            self._inside.setdefault(parent, []).append(path)
        self._offers = self._offers_of("")

    def _offers_of(self, path: str) -> _Offers:
        mixed = _NO_OFFER
        for child in self._inside.get(path, ()):
            mixed = _side_by_side(mixed, self._offers_of(child))
        own = self._own.get(path, [])
        saved = np.append(mixed.saved, [each.saved for each in own])
        seconds = np.append(mixed.seconds, [each.seconds for each in own])
        options = mixed.options + [(each.option,) for each in own]
        best = _best(saved, seconds)
        return _Offers(saved[best], seconds[best], [options[at] for at in best])

    def _checkpoints(self, at: int) -> Checkpoints:
        return {each.path: each.keeps_products for each in self._offers.options[at]}

    def smallest(self) -> Checkpoints:
        """The least stash and, among near ties, the least time."""
        saved = self._offers.saved
        return self._checkpoints(int(np.searchsorted(saved, (1 - _NEAR_TIE) * saved[-1])))

    def cheapest(self, budget: float) -> Checkpoints | None:
        """The least time whose true stash fits, or None if none does."""

        def fits(at: int) -> bool:
            return self._savings.stash_bytes(self._checkpoints(at), self._sizes) <= budget

        count = len(self._offers.options)
        at = bisect.bisect_left(range(count), True, key=fits)
        return self._checkpoints(at) if at < count else None
