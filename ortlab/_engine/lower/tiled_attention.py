"""Attention in memory that is linear in length: one tile of queries and a few heads at a time.

A tile meets only the keys between the first and the last that its mask lets through, which is found from the mask's
values. So a causal mask, a sliding window and padding all save their share. Backward computes the weights again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch

from ortlab._base.flops import attention_backward_flops, attention_flops
from ortlab._ir.builder import Builder, Term
from ortlab._ir.control import scan
from ortlab._ir.dims import Dim, LargestDivisor, ceil_div, numel, replaced, tidy
from ortlab._ir.precision import COMPUTE

_FEWEST_QUERIES, _MOST_QUERIES = 128, 256  # in a tile: more make quicker products, and fewer skip more
_SCORES_IN_CACHE = 1 << 20
_HIDING = 1e30  # a key whose mask is this far below the best of its row gets no weight
# The parts of a mask, if any, each with four axes, and the function that makes it, so that one tile can be made alone.
Mask = tuple[Sequence[Term], Callable[[Sequence[Term]], Term]]


@dataclass(frozen=True, slots=True)
class _Tile:
    """Some queries of one sample, and the keys that they see."""

    start: Dim
    queries: Dim
    first_key: Dim
    keys: Dim
    bias: Term | None = None  # [heads or 1, queries or 1, keys], added to the scores
    alive: Term | None = None  # [heads or 1, queries or 1, 1]: 0 where a query sees nothing

    def of_queries(self, x: Term) -> Term:
        return x.narrow(1, self.start, self.queries)

    def of_keys(self, x: Term) -> Term:
        return x.narrow(1, self.first_key, self.keys)

    def silenced(self, x: Term) -> Term:
        return x * self.alive if self.alive else x


def _piece(x: Term, axis: int, start: Dim, length: Dim) -> Term:
    return x if x.shape[axis] == 1 else x.narrow(axis, start, length)


class TiledAttention:
    """Writes one attention and its gradient as loops over tiles.

    Every tensor is [batch, heads, length, width]. `keep` is a dropout mask, and `boost` what it scales by.
    """

    def __init__(
        self, query: Term, key: Term, value: Term, mask: Mask, keep: Term | None, boost: float, scale: float
    ) -> None:
        self.g: Builder = query.g
        self.query = query
        self.key = key
        self.value = value
        self.parts, self.combine = mask
        self.keeps = [keep] if keep else []
        self.boost = boost
        self.scale = scale
        self.batch, self.heads, self.length, _ = query.shape
        self.keys = key.shape[2]
        wanted = sympy.Min(_MOST_QUERIES, sympy.Max(_FEWEST_QUERIES, self.keys // 8))
        self.tiles = ceil_div(self.length, wanted)
        self.tile_length = ceil_div(self.length, self.tiles)
        self.together = tidy(LargestDivisor(self.heads, _SCORES_IN_CACHE // (self.tile_length * self.keys)))

    def lower(self) -> Term:
        """The result as [batch, length, heads, width]."""
        with self.g.standing_for("Attention"):
            mixed = self._forward()

        def gradients(dy: Term) -> list[Term]:
            with self.g.standing_for("AttentionGrad"):
                return self._backward(dy, mixed)

        return mixed.with_gradients([self.query, self.key, self.value], gradients)

    def _flops(self, count: Callable[..., Dim]) -> Dim:
        return tidy(count(self.query.shape, self.key.shape, self.value.shape))

    def _tile(self, sample: Term, index: Term) -> _Tile:
        g = self.g
        start = index * self.tile_length
        begin = g.measure(start)
        queries = g.measure(g.op("Min", self.length - start, g.lift(self.tile_length, start.dtype)))
        if not self.parts:
            return _Tile(begin, queries, 0, self.keys)
        own = g.measure(sample)
        parts = [_piece(_piece(part, 0, own, 1), 2, begin, queries) for part in self.parts]
        mask = self.combine(parts)
        mask = mask.reshape(*mask.shape[1:]).expand(replaced(mask.shape[1:], 2, self.keys))
        best = None if mask.dtype == torch.bool else mask.reduce("ReduceMax", [2])
        is_seen = ~(mask < best - _HIDING) if best else mask
        # 0 where a key is seen. It is finite elsewhere, so that a row which sees nothing passes through Softmax.
        hiding = (is_seen.cast(COMPUTE) - 1) * _HIDING
        columns = hiding.reshape(numel(hiding.shape[:2]), self.keys).reduce("ReduceMax", [0]).reshape(self.keys)
        first, last = (columns.apply("ArgMax", select_last_index=end, dtype=torch.int64, shape=(1,)) for end in (0, 1))
        first_key, keys = g.measure(first), g.measure(last - first + 1)
        if best:
            is_alive = ~best.equals(-math.inf)
            bias = g.op("Where", is_alive, mask.narrow(2, first_key, keys), g.lift(0, COMPUTE))
        else:
            bias = hiding.narrow(2, first_key, keys)
            is_alive = bias.reduce("ReduceMax", [2]).equals(0)
        return _Tile(begin, queries, first_key, keys, bias, is_alive.cast(COMPUTE))

    def _by_heads(
        self, tile: _Tile, write: Callable[..., Sequence[Term]], query: Term, key: Term, others: Sequence[Term]
    ) -> list[Term]:
        """Runs `write(weights, query, key, *others)` for a few heads at a time."""
        own_bias = [tile.bias] if tile.bias and tile.bias.shape[0] != 1 else []

        def some_heads(query: Term, key: Term, *rest: Term) -> Sequence[Term]:
            scores = query.matmul(key, alpha=self.scale, transB=1)
            bias = rest[-1] if own_bias else tile.bias
            weights = (scores + bias if bias else scores).apply("Softmax", axis=-1)
            return write(weights, query, key, *rest[: len(others)])

        groups = tidy(self.heads // self.together), self.together
        results = scan(some_heads, [x.reshape(*groups, *x.shape[1:]) for x in (query, key, *others, *own_bias)])
        return [x.reshape(self.heads, *x.shape[2:]) for x in results]

    def _dropped(self, weights: Term, keeps: Sequence[Term]) -> Term:
        for keep in keeps:
            weights = weights * self.g.op("DequantizeLinear", keep, self.g.lift(self.boost, COMPUTE), dtype=COMPUTE)
        return weights

    def _keeps_of(self, tile: _Tile, keeps: Sequence[Term]) -> list[Term]:
        return [tile.of_queries(keep).narrow(2, tile.first_key, tile.keys) for keep in keeps]

    def _filled(self, tile: _Tile, x: Term) -> Term:
        """As [queries, heads, width], the order in which the next layer reads it. The last tile may be short."""
        return x.swap(0, 1).pad_axis(0, 0, self.tile_length - tile.queries)

    def _joined(self, tiles: Term) -> Term:
        whole = tiles.reshape(self.batch, self.tiles * self.tile_length, *tiles.shape[3:])
        return whole.narrow(1, 0, self.length)

    def _forward(self) -> Term:
        g = self.g

        def mix(weights: Term, query: Term, key: Term, value: Term, *keeps: Term) -> list[Term]:
            return [g.op("MatMul", self._dropped(weights, keeps), value)]

        def one_sample(sample: Term, query: Term, key: Term, value: Term, *keeps: Term) -> list[Term]:
            def one_tile(index: Term) -> list[Term]:
                tile = self._tile(sample, index)
                others = tile.of_keys(value), *self._keeps_of(tile, keeps)
                (mixed,) = self._by_heads(tile, mix, tile.of_queries(query), tile.of_keys(key), others)
                return [self._filled(tile, tile.silenced(mixed))]

            return scan(one_tile, [g.arange(self.tiles)])

        operands = [g.arange(self.batch), self.query, self.key, self.value, *self.keeps]
        return self._joined(scan(one_sample, operands, flops=self._flops(attention_flops))[0])

    def _backward(self, dy: Term, mixed: Term) -> list[Term]:
        g, width = self.g, self.value.shape[3]

        def differentiate(
            weights: Term, query: Term, key: Term, value: Term, dy: Term, shift: Term, *keeps: Term
        ) -> list[Term]:
            dropped = self._dropped(weights, keeps)
            # These two come out as [width, keys], since ORT is slow on a transposed left operand as large as a tile.
            d_value = dy.swap(1, 2).matmul(dropped)
            if keeps:
                d_scores = dropped * dy.matmul(value, transB=1) + weights * shift
            else:  # the values have a column of ones, through which the product adds the shift itself
                d_scores = weights * g.concat([dy, shift], 2).matmul(value, transB=1)
            d_query = d_scores.matmul(key, alpha=self.scale)
            return [d_query, query.swap(1, 2).matmul(d_scores, alpha=self.scale), d_value]

        def one_sample(sample: Term, query: Term, key: Term, value: Term, *rest: Term) -> list[Term]:
            dy, shift, *keeps = rest

            def one_tile(d_key: Term, d_value: Term, index: Term) -> list[Term]:
                tile = self._tile(sample, index)
                seeds = [tile.silenced(tile.of_queries(each)) for each in (dy, shift)]
                others = tile.of_keys(value), *seeds, *self._keeps_of(tile, keeps)
                d_query, *shares = self._by_heads(
                    tile, differentiate, tile.of_queries(query), tile.of_keys(key), others
                )
                around = [tile.first_key], [tidy(self.keys - tile.first_key - tile.keys)]
                return [d_key + shares[0].pad(*around), d_value + shares[1].pad(*around), self._filled(tile, d_query)]

            zeros = [g.full((self.heads, each, self.keys), 0) for each in (key.shape[2], width)]
            return scan(one_tile, [g.arange(self.tiles)], zeros)

        shift = -(dy * mixed).reduce("ReduceSum", [3])  # what Softmax's gradient takes from each row
        value = self.value if self.keeps else self.value.pad([0], [1], 1)
        operands = [g.arange(self.batch), self.query, self.key, value, dy.swap(1, 2), shift.swap(1, 2), *self.keeps]
        d_key, d_value, d_query = scan(one_sample, operands, flops=self._flops(attention_backward_flops))
        return [self._joined(d_query).swap(1, 2), d_key.swap(2, 3), d_value.swap(2, 3)]
