"""A PyTorch model as an ONNX graph under the model contract."""

import logging
import warnings
from typing import Any

import torch
from torch import nn

from flowinfer.runtime.contract import INPUT_AXES, METADATA_KEY, OUTPUT_NAME, ModelInfo
from flowinfer.runtime.errors import FlowError

OPSET = 20
TRACE_SIZES = {"B": 2, "V": 3, "T": 7, "Z": 11, "M": 5, "X": 13, "C": 6, "Y": 17}
"""All different and above 1, so that tracing takes no axis for another, or for a constant."""


def export_graph(model: nn.Module, info: ModelInfo) -> bytes:
    shapes = {name: [TRACE_SIZES.get(str(axis), 2) for axis in axes] for name, axes in INPUT_AXES.items()}
    example = tuple(
        torch.ones(shape, dtype=torch.int64 if name == "ky" else torch.float32) for name, shape in shapes.items()
    )
    dynamic = [
        {place: axis for place, axis in enumerate(axes) if isinstance(axis, str)} for axes in INPUT_AXES.values()
    ]
    # The exporter remarks on every shared axis name and every optional package that is absent.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            model.eval(),
            example,
            input_names=list(INPUT_AXES),
            output_names=[OUTPUT_NAME],
            dynamic_shapes=dynamic,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for entry in proto.graph.input:
        for axis, dimension in zip(INPUT_AXES[entry.name], entry.type.tensor_type.shape.dim, strict=True):
            if isinstance(axis, str) and not dimension.dim_param:
                raise FlowError(f"the model fixes axis {axis} of '{entry.name}', so it would serve one size only")
    # These hold stack traces, with the paths of the machine that exported the model.
    graph = proto.graph
    parts: list[Any] = [proto, graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for part in parts:
        del part.metadata_props[:]
    proto.metadata_props.add(key=METADATA_KEY, value=info.model_dump_json())
    return proto.SerializeToString()
