"""Checkpoints: tensors and plain values only, so they load with ``weights_only=True``."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from flowinfer.runtime.engines.contract import Coverage, ModelInfo
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.checkpoints.importers import imported_contents
from flowinfer.train.checkpoints.migrations import FORMAT_VERSION, migrated
from flowinfer.train.models import build_model
from flowinfer.train.recipe import Recipe
from flowinfer.train.unrolling.method import Method

SHIPPED_WEIGHTS = Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Checkpoint:
    """A model after ``step`` steps of its ``recipe``."""

    model: Method
    recipe: Recipe
    step: int
    coverage: Coverage | None
    """The scans that the model has been trained on. It is None until training has begun."""
    progress: dict[str, Any] = field(default_factory=dict)
    """What carrying on needs: the optimisers' state and, where ``model`` is a moving average, the raw weights."""

    def without_progress(self) -> "Checkpoint":
        """The checkpoint as it is shipped, which is a fraction of the size."""
        return replace(self, progress={})

    def info(self) -> ModelInfo:
        """What an exported model states about itself."""
        assert self.coverage
        model, recipe = self.model, self.recipe
        coverage = self.coverage.model_dump()
        if self.step < recipe.steps:
            coverage["trained_on"] += f" (stopped after {self.step} steps)"
        return ModelInfo(
            **coverage,
            method=recipe.method,
            scaling=recipe.scaling,
            preparation=recipe.preparation,
            states_error=model.states_error,
            falls_back=model.falls_back,
            tile_planes=model.tile_planes,
            takes_small_tiles=model.takes_small_tiles,
            caution=recipe.caution,
            max_encodings=model.max_encodings,
            readout_halo=model.readout_halo,
            readout_window=model.readout_window,
            bytes_per_voxel_frame=model.bytes_per_voxel_frame,
        )


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    assert checkpoint.coverage
    contents = {
        "format_version": FORMAT_VERSION,
        "recipe": checkpoint.recipe.without_paths().model_dump(mode="json"),
        "step": checkpoint.step,
        "coverage": checkpoint.coverage.model_dump(),
        "state_dict": checkpoint.model.state_dict(),
        "progress": checkpoint.progress,
    }
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(contents, file)


def load_checkpoint(name: str | Path) -> Checkpoint:
    """Read a shipped checkpoint by name, or a file of ours or of a paper's authors. The model is set to evaluate."""
    path = {path.stem: path for path in SHIPPED_WEIGHTS.glob("*.pt")}.get(str(name), Path(name))
    with explained(f"cannot read the checkpoint {name}", OSError), path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # Unpickling fails in many ways, and PyTorch's advice is to load unsafely.
            raise FlowError(f"{name} is damaged, or not a checkpoint of plain tensors") from None
    problems = (KeyError, IndexError, TypeError, ValueError, RuntimeError, AttributeError)
    with explained(f"{name} is not a checkpoint of flowinfer or of a paper that it knows", *problems):
        if "format_version" not in contents:
            contents = imported_contents(contents) | {"format_version": FORMAT_VERSION}
        if contents["format_version"] > FORMAT_VERSION:
            raise FlowError(f"{name} was written by a newer flowinfer; upgrade to read it")
        contents = migrated(contents)
        recipe = Recipe.model_validate(contents["recipe"])
        model = build_model(recipe.method, recipe.architecture)
        model.load_state_dict(contents["state_dict"])
        coverage = Coverage.model_validate(contents["coverage"])
        return Checkpoint(model.eval(), recipe, contents["step"], coverage, contents["progress"])
