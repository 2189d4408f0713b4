"""Finds a GELU that a model writes out as arithmetic, as GPT-2 does. As one operator it saves passes and stash."""

import math
import operator
from collections.abc import Callable

from ortlab._ir.fragment import Call, Fragment, Slot

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": lambda a, b, alpha: a + alpha * b,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": math.pow,
    "tanh": math.tanh,
    "erf": math.erf,
}
# By the operator at their heart: `approximate`, and the function.
_GELUS: dict[str, tuple[str, Callable[[float], float]]] = {
    "tanh": ("tanh", lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "erf": ("none", lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2)))),
}
_PROBES = (-1e6, -40.0, -3.1, -1.7, -0.6, -0.02, 0.0, 0.3, 1.1, 2.3, 4.9, 55.0, 1e6)
_MOST_CALLS = 16  # from the operand to the result, with any others in between
_TOLERANCE = 2e-8  # which allows for constants that are written with eight digits


def _is_arithmetic(call: Call, fragment: Fragment) -> bool:
    are_plain = all(isinstance(each, Slot | int | float) for each in call.args)
    is_alike = all(fragment.metas[slot.index] == call.meta for slot in call.slots)
    return call.name in _ARITHMETIC and are_plain and is_alike


def _values_at(x: float, operand: int, calls: dict[int, Call]) -> dict[int, float]:
    """Of the calls that depend on the operand alone."""
    values = {operand: x}
    for index, call in calls.items():
        if all(slot.index in values for slot in call.slots):
            arguments = [values[each.index] if isinstance(each, Slot) else each for each in call.args]
            try:
                values[index] = _ARITHMETIC[call.name](*arguments)
            except (ArithmeticError, ValueError):  # which no part of a GELU raises
                continue
    return values


def written_gelus(fragment: Fragment) -> dict[int, tuple[int, str]]:
    """For each slot that holds a GELU, the slot of its operand and its `approximate`. Values show it, not spelling."""
    found, numbered = {}, list(enumerate(fragment.calls, len(fragment.inputs)))
    for at, (index, heart) in enumerate(numbered):
        if heart.name not in _GELUS:
            continue
        approximate, gelu = _GELUS[heart.name]
        around = numbered[max(at - _MOST_CALLS, 0) : at + _MOST_CALLS]
        calls = {slot: call for slot, call in around if _is_arithmetic(call, fragment)}
        earlier = {slot.index for call in calls.values() for slot in call.slots if slot.index < index}
        for operand in sorted(earlier, reverse=True):
            matching = set(calls)
            for x in _PROBES:
                values = _values_at(x, operand, calls).items()
                matching &= {slot for slot, y in values if abs(y - gelu(x)) <= _TOLERANCE * abs(x)}
                if not matching:
                    break
            found.update(dict.fromkeys(matching, (operand, approximate)))
    return found
