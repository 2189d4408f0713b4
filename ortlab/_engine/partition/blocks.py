"""Finds the repeated blocks among traced operators."""

from collections.abc import Sequence

from ortlab._engine.recording import Origin
from ortlab._step.blocks import blocks_of


def find_blocks(origins: Sequence[Origin]) -> list[str]:
    """For each operator of one graph the local name of its block, or "". Regions end at blocks."""
    blocks = blocks_of(origin.modules for origin in origins)
    return [blocks[origin.modules] for origin in origins]
