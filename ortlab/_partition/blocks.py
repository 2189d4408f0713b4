"""Finds the repeated blocks of a model, at which regions end."""

import string
from collections import Counter
from collections.abc import Sequence

from .._recording import Origin

_MOSTLY = 0.9


def find_blocks(origins: Sequence[Origin]) -> list[str]:
    """For each operator the local name of its block, or "".

    A block is the outermost module that has numbered siblings of its class and is more than a list of such modules.
    """
    stacks = Counter(origin.modules for origin in origins)
    sizes: Counter[str] = Counter()
    families: dict[tuple[str, str], set[str]] = {}
    for stack, count in stacks.items():
        sizes.update(dict.fromkeys((name for name, _ in stack), count))
        for name, kind in stack[:-1]:  # a block has layers inside it
            families.setdefault((name.rstrip(string.digits), kind), set()).add(name)
    repeated = {name for family in families.values() if len(family) > 1 for name in family}

    nested: Counter[str] = Counter()
    for stack, count in stacks.items():
        nested.update(dict.fromkeys([name for name, _ in stack if name in repeated][:-1], count))
    blocks = {name for name in repeated if nested[name] < _MOSTLY * sizes[name]}
    chosen = {stack: next((name for name, _ in stack if name in blocks), "") for stack in stacks}
    return [chosen[origin.modules] for origin in origins]
