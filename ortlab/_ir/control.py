"""Branches and loops inside a graph. Each takes a Python function that writes the nodes of its body.

No optimization reaches into a body, and no gradient flows through one: a rule that uses one brings its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .builder import Builder, Term
from .dims import Dim, Shape
from .graph import Body, Type
from .precision import COMPUTE

Writer = Callable[..., Sequence[Term]]


def body_of(g: Builder, parameters: Sequence[Type], write: Writer) -> Body:
    """The nodes that `write` adds, given a term for each parameter."""
    with g.nested() as nodes:
        given = [g.parameter(each) for each in parameters]
        results: list[str] = []
        for term in write(*given):  # a body's results must be distinct, and made in it
            is_own = term.name not in results and any(term.name in node.outputs for node in nodes)
            results.append((term if is_own else term.apply("Identity")).name)
    return Body(tuple(nodes), tuple(term.name for term in given), tuple(results))


def node_with_bodies(
    g: Builder, op: str, operands: Sequence[Term | None], results: Sequence[Type], **attributes: Any
) -> list[Term]:
    """Appends a node. What the bodies among its attributes read from outside follows its own operands."""
    bodies = {key: each for key, each in attributes.items() if isinstance(each, Body)}
    captured = tuple(dict.fromkeys(name for body in bodies.values() for name in body.outer_values()))
    attributes |= {key: replace(body, captured=captured) for key, body in bodies.items()}
    return g.multi(op, [*operands, *map(g.term, captured)], results, **attributes)


def branch(condition: Term, if_true: Callable[[], Term], if_false: Callable[[], Term]) -> Term:
    """An `If`, of which only the side that is taken runs."""
    g = condition.g
    first, second = body_of(g, [], lambda: [if_true()]), body_of(g, [], lambda: [if_false()])
    results = [g.graph.types[first.results[0]]]
    return node_with_bodies(g, "If", [condition], results, then_branch=first, else_branch=second)[0]


def scan(write: Writer, rows: Sequence[Term], state: Sequence[Term] = (), flops: Dim = 0) -> list[Term]:
    """Runs `write(*state, *one row of each)` along the first axis. Returns the last state, then the other results.

    Rows are read, and results are stacked, without a copy. `flops` is the most that the whole scan computes.
    """
    g, count = rows[0].g, rows[0].shape[0]
    parameters = [Type(each.dtype, each.shape) for each in state] + [Type(each.dtype, each.shape[1:]) for each in rows]
    body = replace(body_of(g, parameters, write), flops=flops)
    stacked = [g.graph.types[name] for name in body.results[len(state) :]]
    results = parameters[: len(state)] + [Type(each.dtype, (count, *each.shape)) for each in stacked]
    return node_with_bodies(g, "Scan", [*state, *rows], results, body=body, num_scan_inputs=len(rows))


def concatenated(g: Builder, count: Dim, write: Callable[[Term], Term], shape: Shape, flops: Dim) -> Term:
    """`write(index)` for each index, joined along the first axis. The parts may differ in length."""
    parts = Type(COMPUTE, shape, is_list=True)

    def append(index: Term, going: Term, so_far: Term) -> list[Term]:
        return [going, *g.multi("SequenceInsert", [so_far, write(index)], [parts])]

    body = replace(body_of(g, [Type(torch.int64, ()), Type(torch.bool, ()), parts], append), flops=flops)
    operands = [g.lift(count, torch.int64), g.lift(True, torch.bool), *g.multi("SequenceEmpty", [], [parts])]
    (whole,) = node_with_bodies(g, "Loop", operands, [parts], body=body)
    return g.multi("ConcatFromSequence", [whole], [Type(parts.dtype, shape)], axis=0)[0]
