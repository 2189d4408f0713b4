"""Copies one pass of a region into the graph of a file, with standard operators in the place of ORT's own."""

from collections.abc import Sequence
from dataclasses import replace

from ortlab._engine.gradient.portable import in_standard_operators
from ortlab._ir.builder import Term
from ortlab._ir.graph import SIZES, Body, Graph, Node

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
        terms[node.outputs[0]] = in_standard_operators(node, operands)
        return
    attributes = dict(node.attributes)
    if node.bodies:
        own = len(operands) - len(node.bodies[0].captured)  # the operands after these are what its bodies capture
        outer = {name: term for name, term in zip(node.bodies[0].captured, operands[own:], strict=True) if term}
        bodies = {key: _body(g, graph, outer, each) for key, each in attributes.items() if isinstance(each, Body)}
        captured = tuple(dict.fromkeys(name for body in bodies.values() for name in body.outer_values()))
        attributes |= {key: replace(body, captured=captured) for key, body in bodies.items()}
        operands[own:] = map(g.term, captured)
    results = g.multi(node.op, operands, [graph.types[name] for name in node.outputs], **attributes)
    terms.update(zip(node.outputs, results, strict=True))


def _body(g: FileBuilder, graph: Graph, outer: dict[str, Term], body: Body) -> Body:
    terms = outer | {name: g.parameter(graph.types[name]) for name in body.parameters}
    with g.nested() as nodes:
        for node in body.nodes:
            _copy(g, graph, terms, node)
    parameters, results = (tuple(terms[name].name for name in names) for names in (body.parameters, body.results))
    return Body(tuple(nodes), parameters, results)
