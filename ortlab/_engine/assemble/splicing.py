"""Copies one pass of a region into the graph of a file, with standard operators in the place of ORT's own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ortlab._engine.lower.rules.exact import clip
from ortlab._engine.providers.file import FILE
from ortlab._ir.builder import Builder, Term
from ortlab._ir.graph import SIZES, Body, Graph, Node, Type

from .file_builder import Author, FileBuilder


def splice(g: FileBuilder, graph: Graph, inputs: dict[str, Term], authors: Sequence[Author]) -> dict[str, Term]:
    """Returns what each value of `graph` is in the file. `authors` has an entry for each call of the region."""
    terms = dict(inputs)
    for node in graph.nodes:
        g.write_as(authors[node.place.call], node.place)
        if SIZES in node.inputs:  # a region is given its sizes, where a file computes them
            terms[node.outputs[0]] = g.sizes([graph.size_table[at] for at in graph.constants[node.inputs[1]]])
        elif node.op == "Identity":
            terms[node.outputs[0]] = _operand(g, graph, terms, node.inputs[0])
        else:
            _copy(g, graph, terms, node)
    return terms


def _operand(g: FileBuilder, graph: Graph, terms: dict[str, Term], name: str) -> Term:
    return terms.get(name) or g.constant(graph.constants[name], graph.types[name].dtype)


def _copy(g: FileBuilder, graph: Graph, terms: dict[str, Term], node: Node) -> None:
    operands = [_operand(g, graph, terms, name) if name else None for name in node.inputs]
    if node.domain:
        terms[node.outputs[0]] = FILE.in_standard_operators(node, operands)
        return
    attributes = dict(node.attributes)
    if node.bodies:
        own = len(operands) - len(node.bodies[0].captured)  # the operands after these are what its bodies capture
        outer = {name: term for name, term in zip(node.bodies[0].captured, operands[own:], strict=True) if term}
        bodies = {key: _body(g, graph, outer, each) for key, each in attributes.items() if isinstance(each, Body)}
        attributes |= bodies
        operands = operands[:own]
    results = _with_bodies(g, node.op, operands, [graph.types[name] for name in node.outputs], attributes)
    if node.op == "MaxPool" and operands[0]:
        results = _with_nan_and_infinity(operands[0], results, attributes)
    terms.update(zip(node.outputs, results, strict=True))


def _with_bodies(
    g: Builder, op: str, operands: Sequence[Term | None], results: Sequence[Type], attributes: dict[str, Any]
) -> list[Term]:
    """Appends a node. What its bodies read from outside, if it has any, follows its own operands."""
    bodies = {key: each for key, each in attributes.items() if isinstance(each, Body)}
    captured = tuple(dict.fromkeys(name for body in bodies.values() for name in body.outer_values()))
    attributes = attributes | {key: replace(body, captured=captured) for key, body in bodies.items()}
    return g.multi(op, [*operands, *map(g.term, captured)], results, **attributes)


def _with_nan_and_infinity(x: Term, pooled: list[Term], attributes: dict[str, Any]) -> list[Term]:
    """ORT's MaxPool skips NaN and -inf. If x holds any, a slower branch ranks its values and pools the ranks."""
    g, shape = x.g, pooled[0].shape
    types = [Type(x.dtype, shape), Type(torch.int64, shape)]
    is_finite = x.apply("ReduceSumSquare", keepdims=0, shape=()) < math.inf
    with g.nested() as nodes:
        copies = [each.apply("Identity").name for each in pooled]
    quick = Body(tuple(nodes), (), tuple(copies))
    with g.nested() as nodes:
        ranks = g.op("Where", x.apply("IsNaN"), g.lift(3.4e38, x.dtype), clip(x * 0.5, -3e38, 3e38))
        positions = g.multi("MaxPool", [ranks], types, **attributes)[1]
        values = g.op("Gather", x.reshape(-1), positions, shape=shape)
    exact = Body(tuple(nodes), (), (values.name, positions.name)[: len(pooled)])
    return _with_bodies(g, "If", [is_finite], types[: len(pooled)], {"then_branch": quick, "else_branch": exact})


def _body(g: FileBuilder, graph: Graph, outer: dict[str, Term], body: Body) -> Body:
    terms = outer | {name: g.parameter(graph.types[name]) for name in body.parameters}
    with g.nested() as nodes:
        for node in body.nodes:
            _copy(g, graph, terms, node)
    parameters, results = (tuple(terms[name].name for name in names) for names in (body.parameters, body.results))
    return Body(tuple(nodes), parameters, results)
