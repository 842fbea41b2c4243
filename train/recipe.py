"""Training recipes, which are TOML files."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from flowinfer.runtime.errors import FlowError, explained

SHIPPED_RECIPES = Path(__file__).parent / "recipes"


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Phase(_Strict):
    steps: PositiveInt
    voxel_frames: int = Field(gt=0, le=1_000_000)
    """The size of each step's plane: voxels times frames."""


class Recipe(_Strict):
    format_version: Literal[1] = 1
    method: str
    architecture: dict[str, PositiveInt] = {}
    start_from: str | None = None
    """A checkpoint to fine-tune: a shipped one by name, or a file."""
    seed: NonNegativeInt = 0
    phases: list[Phase] = Field(min_length=1)
    learning_rate: PositiveFloat
    """Adam's, for biases and output layers."""
    matrix_learning_rate: PositiveFloat
    """Muon's, for all other weights."""
    warm_up_steps: PositiveInt = 100

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def voxel_frames(self, step: int) -> int:
        for phase in self.phases:
            if step < phase.steps:
                break
            step -= phase.steps
        return phase.voxel_frames

    def rate_factor(self, step: int) -> float:
        """Up over the warm-up, then down to zero at the end."""
        return min((step + 1) / self.warm_up_steps, 1 - step / self.steps)


def load_recipe(name: str) -> Recipe:
    """A shipped recipe by name, or a file."""
    shipped = {path.stem: path for path in SHIPPED_RECIPES.glob("*.toml")}
    with explained(f"cannot read the recipe {name}", OSError, ValueError):
        values = tomllib.loads(shipped.get(name, Path(name)).read_text("utf-8-sig"))
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise FlowError(f"in the recipe {name}: {'; '.join(problems)}") from None
