"""What a model, an engine or a checkpoint holds."""

from collections import Counter
from pathlib import Path

import onnx

from flowinfer.export.graph import subgraphs
from flowinfer.runtime.engines.model import load_model
from flowinfer.runtime.engines.plans import read_plan, record_path
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import installed_models
from flowinfer.train.checkpoints.checkpoint import load_checkpoint


def describe(name: str) -> dict[str, object]:
    """``name`` is a shipped model's, or a file's."""
    if name.lower().endswith(".engine"):
        if not (found := read_plan(Path(name))):
            raise FlowError(f"{name} is missing or damaged, or {record_path(Path(name)).name} is not its record")
        sizes = {f"profile {number}, up to": each.most for number, each in enumerate(found[1].profiles)}
        return found[1].model_dump(exclude={"profiles"}) | sizes | {"bytes": len(found[0])}
    if name.lower().endswith(".onnx") or name in installed_models():
        model = load_model(name)
        parts = subgraphs(onnx.load_from_string(model.graph).graph)
        operators = Counter(node.op_type for part in parts for node in part.node)
        error = model.self_check.require_passed(model.engine("cpu"), model.info.half_precision)
        return model.info.model_dump() | {
            "sha256": model.sha256,
            "bytes": len(model.graph),
            "nodes": operators.total(),
            "operators": ", ".join(f"{kind} {count}" for kind, count in operators.most_common()),
            "self-check on the CPU": f"{error:.1e}",
        }
    checkpoint = load_checkpoint(name)
    return checkpoint.info().model_dump() | {
        "architecture": checkpoint.recipe.architecture,
        "real parameters": sum(values.numel() for values in checkpoint.model.parameters()),
    }
