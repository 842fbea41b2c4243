"""Half precision for the convolutions. Transforms and sums stay in single precision."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from flowinfer.export.graph import subgraphs


def halve_convolutions(proto: onnx.ModelProto) -> None:
    for graph in subgraphs(proto.graph):
        constants = {tensor.name: tensor for tensor in graph.initializer}
        halved: set[str] = set()
        nodes = []
        for node in onnx.GraphProto(node=graph.node).node:
            if node.op_type != "Conv":
                nodes.append(node)
                continue
            for place, name in enumerate(node.input):
                node.input[place] = half = f"{name}_half_{graph.name}"
                if name in constants and name not in halved:
                    values = numpy_helper.to_array(constants[name]).astype(np.float16)
                    graph.initializer.append(numpy_helper.from_array(values, half))
                elif name not in halved:
                    nodes.append(helper.make_node("Cast", [name], [half], to=TensorProto.FLOAT16))
                halved.add(name)
            output, node.output[0] = node.output[0], f"{node.output[0]}_unrounded"
            nodes += [node, helper.make_node("Cast", node.output, [output], to=TensorProto.FLOAT)]
        del graph.node[:]
        graph.node.extend(nodes)
    used = {name for graph in subgraphs(proto.graph) for node in graph.node for name in node.input}
    for graph in subgraphs(proto.graph):
        for tensor in [tensor for tensor in graph.initializer if tensor.name not in used]:
            graph.initializer.remove(tensor)
