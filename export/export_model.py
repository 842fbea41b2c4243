"""From a checkpoint to a verified ONNX file."""

from pathlib import Path

from flowinfer.export.graph import export_graph
from flowinfer.export.parity import TOLERANCE, parity_errors
from flowinfer.runtime.atomic import atomic_path
from flowinfer.runtime.contract import ModelInfo
from flowinfer.runtime.engine import OnnxModel
from flowinfer.runtime.errors import FlowError
from flowinfer.train.checkpoint import Checkpoint
from flowinfer.train.simulation import random_scan


def export_model(checkpoint: Checkpoint, path: Path) -> dict[str, float]:
    """Write the model only if it matches PyTorch in every case, and return the differences."""
    recipe = checkpoint.recipe
    origin = f", starting from {Path(recipe.start_from).name}" if recipe.start_from else ""
    info = ModelInfo(
        method=recipe.method,
        trained_on=f"simulated planes, {checkpoint.step} of {recipe.steps} steps{origin}",
        rates=random_scan.RATES,
        min_frames=random_scan.MIN_FRAMES,
        max_rate_2d=random_scan.MAX_RATE_2D,
        min_coverage=random_scan.MIN_COVERAGE,
        max_encodings=checkpoint.model.max_encodings,  # type: ignore[arg-type]
    )
    graph = export_graph(checkpoint.model, info)
    errors = parity_errors(checkpoint.model, OnnxModel(graph, path.name))
    for case, error in errors.items():
        if not error <= TOLERANCE:
            raise FlowError(
                f"not written: ONNX differs from PyTorch by {error:.1e} in the case '{case}' (limit {TOLERANCE:.0e})"
            )
    with atomic_path(path) as partial:
        partial.write_bytes(graph)
    return errors
