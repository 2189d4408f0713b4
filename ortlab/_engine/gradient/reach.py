"""Where a gradient flows."""

from dataclasses import replace

from ortlab._ir.graph import Graph, Node, OwnGradient, ancestors


def differentiable_part(graph: Graph, inputs: set[str]) -> tuple[list[Node], set[str]]:
    """The nodes between `inputs` and the result, and every value that has a gradient.

    A node with a gradient of its own reads just the values that its rules lead to.
    """
    live, nodes = set(inputs), []
    for node in graph.nodes:
        if node.gradient:
            pairs = [pair for pair in zip(node.gradient.inputs, node.gradient.rules, strict=True) if pair[0] in live]
            names, rules = tuple(name for name, _ in pairs), tuple(rule for _, rule in pairs)
            node = replace(node, inputs=names, gradient=OwnGradient(names, rules))
        if live.intersection(node.inputs) and graph.types[node.outputs[0]].dtype.is_floating_point:
            live.add(node.outputs[0])
            nodes.append(node)
    return ancestors(nodes, graph.outputs[:1]), live
