"""Turn the one traced pass of each ``flowinfer.train.unrolling.repeat`` into an ONNX ``Loop``."""

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from flowinfer.train.unrolling.repeat import MARKER_DOMAIN


def roll_up_loops(graph: GraphProto) -> None:
    nodes = list(graph.node)
    # An inner loop starts later, and so has the higher number.
    for loop in sorted({_attribute(node, "loop") for node in nodes if node.domain == MARKER_DOMAIN}, reverse=True):
        nodes = _roll_up(graph, nodes, loop)
    _set_nodes(graph, nodes)
    _sink_initializers(graph)


def _attribute(node: NodeProto, name: str) -> int:
    return helper.get_node_attr_value(node, name)


def _reads(node: NodeProto) -> set[str]:
    """With what a loop's body takes from outside."""
    inner = [each for attribute in node.attribute if attribute.HasField("g") for each in attribute.g.node]
    return set(node.input).union(*map(_reads, inner))


def _roll_up(graph: GraphProto, nodes: list[NodeProto], loop: int) -> list[NodeProto]:
    markers = [node for node in nodes if node.domain == MARKER_DOMAIN and _attribute(node, "loop") == loop]
    enter, leave = (
        {_attribute(node, "slot"): node for node in markers if node.op_type == kind} for kind in ("Enter", "Leave")
    )
    varying, results = {node.output[0] for node in enter.values()}, {node.output[0] for node in leave.values()}
    before, body, after = (list[NodeProto]() for _ in range(3))
    for node in nodes:
        if any(node is marker for marker in markers):
            continue
        reads = _reads(node)
        part, made = (after, results) if reads & results else (body, varying) if reads & varying else (before, set())
        part.append(node)
        made.update(node.output)

    slots = sorted(enter.keys() - {0})
    times, always, proceed = f"times{loop}", f"always{loop}", f"proceed{loop}"
    graph.initializer.append(numpy_helper.from_array(np.array(_attribute(markers[0], "times"), np.int64), times))
    graph.initializer.append(numpy_helper.from_array(np.array(True), always))
    ends = next(iter(leave.values())).input
    inputs = [
        helper.make_tensor_value_info(enter[0].output[0] if 0 in enter else f"index{loop}", TensorProto.INT64, []),
        helper.make_tensor_value_info(proceed, TensorProto.BOOL, []),
        *(helper.make_tensor_value_info(enter[slot].output[0], TensorProto.FLOAT, None) for slot in slots),
    ]
    outputs = [helper.make_tensor_value_info(f"next{loop}_0", TensorProto.BOOL, [])]
    outputs += [helper.make_tensor_value_info(f"next{loop}_{slot}", TensorProto.FLOAT, None) for slot in slots]
    for source, output in zip([proceed, *(ends[slot - 1] for slot in slots)], outputs, strict=True):
        body.append(helper.make_node("Identity", [source], [output.name]))
    rolled = helper.make_node(
        "Loop",
        [times, always, *(enter[slot].input[0] for slot in slots)],
        [leave[slot].output[0] if slot in leave else f"unused{loop}_{slot}" for slot in slots],
        body=helper.make_graph(body, f"body{loop}", inputs, outputs),
    )
    return [*before, rolled, *after]


def _set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _sink_initializers(graph: GraphProto) -> None:
    """Move weights into the one loop that reads them: ONNX Runtime tunes a convolution only if they are beside it."""
    reads = [(node, _reads(node)) for node in graph.node]
    for tensor in list(graph.initializer):
        readers = [node for node, names in reads if tensor.name in names]
        if len(readers) == 1 and readers[0].op_type == "Loop" and tensor.name not in readers[0].input:
            readers[0].attribute[0].g.initializer.append(tensor)
            graph.initializer.remove(tensor)
    for node in graph.node:
        if node.op_type == "Loop":
            _sink_initializers(node.attribute[0].g)
