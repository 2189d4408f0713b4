"""Conditions on sizes are said as ranges."""

import pytest
import sympy
from sympy import Eq, Mod, Ne, floor

from ortlab._tools.export.conditions import Limits

batch, length = sympy.symbols("batch length", integer=True)
padded = length + Mod(8 - Mod(length, 8), 8)


@pytest.mark.parametrize(
    ("formulas", "said"),
    [
        ([-length <= -4], ["length >= 4"]),
        ([8 * batch <= 4096, batch <= 4096], ["batch <= 512"]),
        ([length - 1 > 2, floor(length / 2) < 100, Ne(2 * length, 64)], ["4 <= length <= 199", "length is not 32"]),
        ([Eq(Mod(length, 4), 0), length <= 30], ["length <= 28", "length is a multiple of 4"]),
        (
            [padded > length, padded > 8, Ne(padded, 64), Ne(batch * padded, 8), Eq(Mod(padded, 8), 0)],
            ["length >= 9", "length is not 57 to 63", "length is not a multiple of 8"],
        ),
        ([Eq(Mod(length, 2), 1)], ["length % 2 is 1"]),
        ([-8 * batch * length >= -4096, batch * length < 2000], ["batch*length <= 512"]),
        ([2 * length < 2**21], ["length <= 1048575"]),
        ([batch + 1 <= length], ["batch <= length - 1"]),
        ([batch * padded <= 4096], ["length <= 2048 where batch is 2"]),
    ],
)
def test_conditions_are_merged_into_ranges(formulas, said):
    assert Limits({batch: 2, length: 12}).of_all(dict.fromkeys(formulas, "")) == said
