"""A graph pass that moves each node into the one branch of an If that uses it."""

import onnx_ir as ir


def sink_into_branches(graph: ir.Graph) -> None:
    """A value that only one branch needs is then not computed when the other runs."""
    attributes = (attribute for node in graph for attribute in node.attributes.values())
    branches = {x.as_graph() for x in attributes if x.type == ir.AttributeType.GRAPH}
    for node in reversed(list(graph)):
        users = {use.node.graph for value in node.outputs for use in value.uses()}
        is_output = any(value.is_graph_output() for value in node.outputs)
        if len(users) == 1 and not is_output:
            for branch in branches & users:
                graph.remove(node)
                branch.insert_before(branch[0], node)
