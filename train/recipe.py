"""Training recipes, which are TOML files."""

import tomllib
from itertools import accumulate
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from flowinfer.runtime.errors import FlowError, explained
from flowinfer.train.simulation.variety import Variety

SHIPPED_RECIPES = Path(__file__).parent / "recipes"


class Phase(Variety):
    steps: PositiveInt
    voxel_frames: int = Field(gt=0, le=1_000_000)
    """The size of each plane: voxels times frames."""
    batch: int = Field(default=1, ge=1, le=64)
    final_rate: float = Field(default=0, ge=0, le=1)
    """The share of the learning rates that is left at the phase's end."""


class Recipe(BaseModel):
    model_config = Variety.model_config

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

    def phase(self, step: int) -> Phase:
        return self.phases[int(np.searchsorted(self._phase_ends, step, side="right"))]

    def rate_factor(self, step: int) -> float:
        """Up over the warm-up, then linearly from 1 through each phase's ``final_rate``."""
        decay = np.interp(step, [0, *self._phase_ends], [1, *(phase.final_rate for phase in self.phases)])
        return min((step + 1) / self.warm_up_steps, float(decay))

    @property
    def _phase_ends(self) -> list[int]:
        return list(accumulate(phase.steps for phase in self.phases))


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
