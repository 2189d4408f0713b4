"""The gradient of a table from which rows were looked up, as by an embedding.

Rows are added with ScatterElements. ScatterND would move whole rows, but its threads race where an index occurs twice.
"""

from itertools import pairwise

import torch

from ortlab._engine.lower.rules.indexing import index_add
from ortlab._ir.builder import Term
from ortlab._ir.dims import Shape, numel, replaced

_STRIPS = 8
_VAST = 32  # times the size of what is looked up
_LARGEST_LOOKUP = 1 << 17  # elements that count; a scatter holds its table twice, which for a large one sets the peak
_SHORTEST_ROW = 8  # elements, below which a place for each row takes more memory than the table


def table_gradient(shape: Shape, axis: int, index: Term, dy: Term) -> Term:
    """`index` is a vector, as long as that axis of `dy`."""
    if not _is_vast(shape, axis, dy):
        return _added_up(shape, axis, index, dy)
    # Each index is summed at one of the places where it occurs. A last row stays zero, for those that do not occur.
    g, (count,) = dy.g, index.shape
    places = g.op("ScatterElements", g.full([shape[axis]], count, torch.int64), index, g.arange(count), axis=0)
    sums = _added_up(replaced(shape, axis, count + 1), axis, g.op("Gather", places, index, shape=(count,)), dy)
    return g.op("Gather", sums, places, axis=axis, shape=shape)


def _is_vast(shape: Shape, axis: int, dy: Term) -> bool:
    table, looked_up = numel(shape), numel(dy.shape)
    counted = min(looked_up, _LARGEST_LOOKUP) if isinstance(looked_up, int) else _LARGEST_LOOKUP
    return isinstance(table, int) and table > _VAST * counted and numel(shape[axis + 1 :]) >= _SHORTEST_ROW


def _added_up(shape: Shape, axis: int, index: Term, dy: Term) -> Term:
    g, last, width = dy.g, len(shape) - 1, shape[-1]
    if axis == last or not isinstance(width, int) or width < _STRIPS * 16:
        return index_add(g, g.full(shape, 0), axis, index, dy, 1)
    # The scatter keeps eight bytes an element outside the arena, so it is given one strip at a time.
    edges = [width * at // _STRIPS for at in range(_STRIPS + 1)]
    strips = (dy.narrow(last, start, end - start) for start, end in pairwise(edges))
    return g.concat(
        [index_add(g, g.full(replaced(s.shape, axis, shape[axis]), 0), axis, index, s, 1) for s in strips], last
    )
