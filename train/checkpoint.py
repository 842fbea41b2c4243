"""Checkpoints: tensors and plain values only, so they load with ``weights_only=True``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flowinfer.runtime.atomic import atomic_path
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.train.models import build_model
from flowinfer.train.recipe import Recipe

FORMAT_VERSION = 1
SHIPPED_WEIGHTS = Path(__file__).parent / "weights"


@dataclass(frozen=True)
class Checkpoint:
    model: nn.Module
    recipe: Recipe
    step: int
    optimisers: list[dict[str, Any]]
    """Their states while training is unfinished; empty afterwards."""


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    contents = {
        "format_version": FORMAT_VERSION,
        "recipe": checkpoint.recipe.model_dump(),
        "step": checkpoint.step,
        "state_dict": checkpoint.model.state_dict(),
        "optimisers": checkpoint.optimisers,
    }
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(contents, file)


def load_checkpoint(name: str | Path) -> Checkpoint:
    """A shipped checkpoint by name, or a file. The model is on the CPU, in evaluation mode."""
    path = {path.stem: path for path in SHIPPED_WEIGHTS.glob("*.pt")}.get(str(name), Path(name))
    with explained(f"cannot read the checkpoint {name}", OSError), path.open("rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # Unpickling fails in many ways, and PyTorch's advice is to load unsafely.
            raise FlowError(f"{name} is damaged, or not a checkpoint of plain tensors") from None
    with explained(f"{name} is not a flowinfer checkpoint", KeyError, IndexError, TypeError, ValueError, RuntimeError):
        if contents["format_version"] > FORMAT_VERSION:
            raise FlowError(f"{name} was written by a newer flowinfer; upgrade to read it")
        recipe = Recipe.model_validate(contents["recipe"])
        model = build_model(recipe.method, recipe.architecture)
        model.load_state_dict(contents["state_dict"])
        return Checkpoint(model.eval(), recipe, contents["step"], contents["optimisers"])
