"""What a repeated block is, for regions, recompute, the checkpoint peer and folded module names alike.

A module repeats if it has layers inside it, and a sibling of its class whose name differs only in a final number.
A block is an outermost such module that is more than a list of others, as a stage of a ResNet is.
"""

import string
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate, takewhile

from ortlab._base.lists import added_up

Stack = tuple[tuple[str, str], ...]  # the name and class of each module around a layer or operator, outermost first

_MOSTLY = 0.9  # a module with this share of its work inside other repeated modules is only a list of them


def paths_to(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(accumulate(path.split("."), "{}.{}".format))


def stack_of(path: str, classes: Mapping[str, str]) -> Stack:
    """Modules whose class is not given count as being of one class."""
    return tuple((each, classes.get(each, "")) for each in paths_to(path))


def _repeated(stacks: Iterable[Stack], numbered: bool = True) -> set[str]:
    families: dict[tuple[str, str], set[str]] = {}
    for stack in stacks:
        for name, kind in stack[:-1]:
            stem = name.rstrip(string.digits) if numbered else name.rpartition(".")[0]
            families.setdefault((stem, kind), set()).add(name)
    return {name for family in families.values() if len(family) > 1 for name in family}


def blocks_of(stacks: Iterable[Stack], numbered: bool = True) -> dict[Stack, str]:
    """For each stack the name of its block, or "". Without `numbered`, siblings may have any names."""
    counts = Counter(stacks)
    repeated = _repeated(counts, numbered)
    sizes = Counter[str]()
    nested = Counter[str]()
    for stack, count in counts.items():
        around = [name for name, _ in stack if name in repeated]
        sizes.update(dict.fromkeys(around, count))
        nested.update(dict.fromkeys(around[:-1], count))
    blocks = {name for name in repeated if nested[name] < _MOSTLY * sizes[name]}
    return {stack: next((name for name, _ in stack if name in blocks), "") for stack in counts}


def patterns_of(paths: Iterable[str], classes: Mapping[str, str]) -> dict[str, str]:
    """Each path with a star for the number of every repeated module in it: "blocks.*.mlp", or "block*.mlp"."""
    stacks = {path: stack_of(path, classes) for path in paths}
    repeated = _repeated(stacks.values())

    def part(name: str) -> str:
        own = name.rpartition(".")[2]
        return own.rstrip(string.digits) + "*" if name in repeated else own

    return {path: ".".join(part(name) for name, _ in stack) for path, stack in stacks.items()}


def fold_numbers(paths: Iterable[str]) -> dict[str, str]:
    """For each module path, the pattern that it shares with its numbered siblings, or itself if it has none."""
    patterns = patterns_of(paths, classes={})
    counts = Counter(patterns.values())
    return {path: pattern if counts[pattern] > 1 else path for path, pattern in patterns.items()}


def fold_own_numbers(paths: Iterable[str]) -> dict[str, str]:
    """Likewise, where the paths may be those of the repeated modules themselves, with nothing listed inside them."""
    folded = fold_numbers(f"{path}.inside" for path in paths)
    return {path.removesuffix(".inside"): pattern.removesuffix(".inside") for path, pattern in folded.items()}


def summed(sizes: Mapping[str, int], patterns: Mapping[str, str]) -> Counter[str]:
    """The sizes of modules, added up under their patterns."""
    return added_up((patterns[module] or "(model)", size) for module, size in sizes.items())


def common_module(paths: Iterable[str]) -> str:
    """The innermost module that holds all of these."""
    columns = zip(*(path.split(".") for path in set(paths)), strict=False)
    return ".".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
