"""A PyTorch model as a compact ONNX graph under the model contract."""

import io
import warnings

import onnx
import onnx_ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from flowinfer.export.loops import roll_up_loops
from flowinfer.runtime.engines.contract import OUTPUT_AXES, OUTPUT_NAME, Axes, Scaling, input_axes
from flowinfer.runtime.errors import FlowError
from flowinfer.train.unrolling.method import Method

OPSET = 20
TRACE_SIZES = {"B": 2, "V": 3, "T": 7, "Z": 11, "M": 5, "X": 9, "C": 6, "Y": 13}
"""These are all different and above 1, so that tracing takes no axis for another, or for a constant."""
GPU_OPERATORS = frozenset(
    [
        "Abs",
        "Add",
        "ArgMin",
        "AveragePool",
        "BatchNormalization",
        "Cast",
        "Clip",
        "Concat",
        "ConstantOfShape",
        "Conv",
        "Cos",
        "DepthToSpace",
        "Div",
        "Equal",
        "Exp",
        "Expand",
        "Flatten",
        "Gather",
        "GatherElements",
        "Gemm",
        "Greater",
        "Identity",
        "InstanceNormalization",
        "Less",
        "Log",
        "Loop",
        "MatMul",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Pow",
        "Range",
        "Reciprocal",
        "ReduceMean",
        "ReduceProd",
        "ReduceSum",
        "Relu",
        "Reshape",
        "Resize",
        "Shape",
        "Sigmoid",
        "Sin",
        "Slice",
        "Softmax",
        "Softplus",
        "Split",
        "Sqrt",
        "Squeeze",
        "Sub",
        "Tanh",
        "Transpose",
        "Unsqueeze",
        "Where",
    ]
)
"""This is what both TensorRT and ONNX Runtime's CUDA provider run on the GPU at this opset. Pad, ConvTranspose and
DFT are absent, as releases of the provider lack them."""


def export_graph(model: Method, scaling: Scaling) -> onnx.ModelProto:
    """Trace ``model`` with the inputs of ``scaling``, and simplify the graph."""
    inputs = input_axes(scaling)
    graph = onnx_ir.from_proto(_trace(model, inputs))
    # Folding only: the full optimiser drops the small constants that guard divisions.
    onnxscript.optimizer.fold_constants(
        graph, input_size_limit=2**24, output_size_limit=2**24, should_fold=lambda node: True
    )
    for simplify in (
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    ):
        simplify(graph)
    proto = onnx_ir.to_proto(graph)
    _strip(proto, inputs, 3 if model.states_error else 2)
    roll_up_loops(proto.graph)
    if foreign := operators_of(proto.graph) - GPU_OPERATORS:
        raise FlowError(f"the model needs {', '.join(sorted(foreign))}, which not every GPU engine runs")
    return proto


def _trace(model: Method, inputs: dict[str, Axes]) -> onnx.ModelProto:
    """Use the TorchScript exporter, which takes seconds; ``torch.export`` needs minutes for the symbolic sizes."""
    example = tuple(
        torch.ones(
            [TRACE_SIZES.get(str(axis)) or int(axis) for axis in axes], dtype=torch.int64 if name == "ky" else None
        )
        for name, axes in inputs.items()
    )
    file = io.BytesIO()
    # It warns of every size that becomes a constant, as a kernel's do. The parity check finds any that should not.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            model.cpu().eval(),
            example,
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=[OUTPUT_NAME],
            dynamic_axes={
                name: {place: axis for place, axis in enumerate(axes) if isinstance(axis, str)}
                for name, axes in inputs.items()
            },
            opset_version=OPSET,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _strip(proto: onnx.ModelProto, inputs: dict[str, Axes], output_parts: int) -> None:
    """Keep only what computes, under short names: the exporter's hold module paths. Declare the whole contract."""
    graph = proto.graph
    names = {name: name for name in ("", *inputs, OUTPUT_NAME)}

    def short(name: str) -> str:
        return names.setdefault(name, f"v{len(names)}")

    for tensor in graph.initializer:
        tensor.name = short(tensor.name)
        del tensor.metadata_props[:]
    for node in graph.node:
        node.input[:], node.output[:] = map(short, list(node.input)), map(short, list(node.output))
        node.name = node.doc_string = ""
        del node.metadata_props[:]
    del graph.value_info[:], graph.input[:], graph.output[:], proto.opset_import[:]
    proto.opset_import.add(version=OPSET)
    for name, axes in (inputs | {OUTPUT_NAME: (*OUTPUT_AXES, output_parts)}).items():
        kind = onnx.TensorProto.INT64 if name == "ky" else onnx.TensorProto.FLOAT
        (graph.output if name == OUTPUT_NAME else graph.input).append(
            onnx.helper.make_tensor_value_info(name, kind, axes)
        )


def subgraphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Return ``graph`` and the bodies of its loops."""
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [graph, *(inner for body in bodies for inner in subgraphs(body))]


def operators_of(graph: onnx.GraphProto) -> set[str]:
    return {node.op_type for part in subgraphs(graph) for node in part.node}
