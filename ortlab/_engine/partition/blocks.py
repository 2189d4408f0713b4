"""Finds the repeated blocks among traced operators."""

from collections.abc import Sequence

from ortlab._engine.recording import Origin, Scope
from ortlab._step.blocks import blocks_of, stack_of


def find_blocks(origins: Sequence[Origin]) -> list[str]:
    """For each operator of one graph the local name of its block, or "". Regions end at blocks."""
    blocks = blocks_of(origin.modules for origin in origins)
    return [blocks[origin.modules] for origin in origins]


def modules_in_blocks(runs: Sequence[tuple[Sequence[Origin], Scope]]) -> set[str]:
    """The paths of the modules that lie in a block. One graph may see only a part of a block, so it takes a step's."""
    classes = {
        scope.path(name): kind for origins, scope in runs for origin in set(origins) for name, kind in origin.modules
    }
    paths = [scope.path(origin.modules[-1][0]) for origins, scope in runs for origin in origins]
    stacks = {path: stack_of(path, classes) for path in set(paths)}
    blocks = blocks_of(stacks[path] for path in paths)
    return {path for path, stack in stacks.items() if blocks[stack]}
