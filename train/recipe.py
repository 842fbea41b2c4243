"""Training recipes, which are TOML files."""

import hashlib
import math
import tomllib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from flowinfer.runtime.engines.contract import CONSTANTS, PreparationConstants, Scaling
from flowinfer.runtime.errors import FlowError, explained, unknown_name
from flowinfer.runtime.settings import FILE_SETTINGS
from flowinfer.train.simulation.variety import Variety

SHIPPED_RECIPES = Path(__file__).parent / "recipes"
SIMULATOR = "simulator"
DATA_KEYS = ("data", "self_supervised_data", "validation_data")
READING_FILES = ("settings", *FILE_SETTINGS)
"""These keys of ``reading`` name files."""


class Phase(Variety):
    """A stretch of training with one kind of example."""

    steps: PositiveInt
    voxel_frames: int = Field(default=64000, gt=0, le=10_000_000)
    """The size of each simulated tile, and of the strip that is cut from a recorded 2D scan: voxels times frames."""
    crop: tuple[PositiveInt, PositiveInt] | None = None
    """The most partitions and lines of a fully sampled recorded tile."""
    one_encoding: bool = False
    share_estimated_maps: float = Field(default=0.6, ge=0, le=1)
    batch: int = Field(default=1, ge=1, le=64)
    uses: int = Field(default=1, ge=1, le=16)
    """The steps that each example serves, mirrored and reordered anew, where making examples would hold a GPU up."""
    first_rate: float | None = Field(default=None, ge=0, le=1)
    """The share of the learning rates at the phase's start; by default the last phase's ``final_rate``, or 1."""
    final_rate: float = Field(default=0, ge=0, le=1)
    """The share of the learning rates that is left at the phase's end."""
    cosine_part: tuple[float, float] = (0, 1)
    """The part of the half cosine that a cosine schedule follows. It is less than all where a run was extended."""

    @field_validator("cosine_part")
    @classmethod
    def _check_cosine_part(cls, part: tuple[float, float]) -> tuple[float, float]:
        if not 0 <= part[0] < part[1] <= 1:
            raise ValueError("it must rise, from at least 0 to at most 1")
        return part

    def cosine_place(self, share: float) -> float:
        """The place on the half cosine, from 0 to 1, after this ``share`` of the phase's steps."""
        first, last = self.cosine_part
        return min(last, first + share * (last - first))


class SelfSupervision(BaseModel):
    """How samples are withheld for SSDU (Yaman et al., 2020, doi:10.1002/mrm.28378)."""

    model_config = Variety.model_config

    withheld_share: float = Field(default=0.2, gt=0, lt=1)
    kept_radius: NonNegativeFloat = 3
    """Points nearer than this to the centre of k-space always stay in the input."""
    splits: PositiveInt | None = None
    """How many different splits each scan gets; by default a new one every time."""
    one_encoding: bool = False
    weight: PositiveFloat = 1


class Recipe(BaseModel):
    """All that decides a run's weights. The manual's page on training explains each key."""

    model_config = Variety.model_config

    format_version: Literal[1] = 1
    method: str = ""
    architecture: dict[str, Any] = {}
    scaling: Scaling = "static-image"
    preparation: PreparationConstants = CONSTANTS
    start_from: str | None = None
    """A checkpoint to fine-tune. Where the recipe has no ``method``, the keys above and ``loss`` come from it."""
    seed: NonNegativeInt = 0
    caution: str = ""
    """A warning that every result of the model carries."""

    data: list[str] = [SIMULATOR]
    self_supervised_data: list[str] = []
    validation_data: list[str] = [SIMULATOR]
    reading: dict[str, Any] = {}
    """How every recorded scan is read: the keywords of ``read_scans``, such as ``venc``."""
    self_supervision: SelfSupervision = SelfSupervision()
    augment: bool = False
    loss: dict[str, Any] = {}

    phases: list[Phase] = Field(min_length=1)
    learning_rate: PositiveFloat
    """AdamW trains at this rate all that Muon does not."""
    matrix_learning_rate: PositiveFloat | None = None
    """If this is given, Muon trains the inner kernels at this rate."""
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "cosine"] = "linear"
    warm_up_steps: PositiveInt = 100
    plateau_factor: float = Field(default=1, gt=0, le=1)
    plateau_patience: NonNegativeInt = 2
    """The rates are multiplied by the factor when more periods of ``validate_every`` steps in a row bring no gain."""
    plateau_on: Literal["validation", "training"] = "validation"
    """The loss that must fall: that of the validation examples, or the mean of the period's training losses."""
    clip: bool | Literal["sum"] = True
    """Whether each example's gradient is cut to length 1. With "sum", that of the whole step is cut instead."""
    max_loss: PositiveFloat | None = None
    """A step with a higher loss is skipped, and the weights go back to a recent snapshot."""
    average_steps: PositiveInt | None = None
    """If given, the checkpoint's weights are an exponential moving average over about this many steps."""
    validate_every: PositiveInt = 500
    validation_examples: NonNegativeInt = 8

    @field_validator("method")
    @classmethod
    def _renamed(cls, method: str) -> str:
        """Recipes and checkpoints of version 1 call the plane-by-plane model ``default``."""
        return "planewise" if method == "default" else method

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    def phase(self, step: int) -> Phase:
        return self.phases[bisect_right(self._phase_ends, step)]

    def rate_factor(self, step: int) -> float:
        """The share of the learning rates at ``step``: it rises over the warm-up, and then follows the phases."""
        number = min(bisect_right(self._phase_ends, step), len(self.phases) - 1)
        share_left = max(0, self._phase_ends[number] - step) / self.phases[number].steps
        return min((step + 1) / self.warm_up_steps, self._rate_within(number, 1 - share_left))

    def _rate_within(self, number: int, share: float) -> float:
        """The share of the learning rates after this ``share`` of a phase's steps."""
        phase = self.phases[number]
        first_rate = phase.first_rate
        if first_rate is None:
            first_rate = self.phases[number - 1].final_rate if number else 1
        if self.schedule == "cosine":
            first, now, last = (math.cos(math.pi * phase.cosine_place(each)) for each in (0, share, 1))
            share = (first - now) / (first - last)
        return first_rate * (1 - share) + phase.final_rate * share

    def phases_between(self, first: int, last: int) -> list[Phase]:
        """The steps from ``first`` up to ``last`` as phases of their own, with the same examples and learning rates."""
        parts = []
        for number, (phase, end) in enumerate(zip(self.phases, self._phase_ends, strict=True)):
            start = end - phase.steps
            begin, stop = max(first, start) - start, min(last, end) - start
            if begin >= stop:
                continue
            shares = begin / phase.steps, stop / phase.steps
            first_rate, final_rate = (self._rate_within(number, share) for share in shares)
            changes: dict[str, Any] = {"steps": stop - begin, "first_rate": first_rate, "final_rate": final_rate}
            if self.schedule == "cosine":
                changes["cosine_part"] = tuple(map(phase.cosine_place, shares))
            parts.append(phase.model_copy(update=changes))
        return parts

    @property
    def _phase_ends(self) -> list[int]:
        return list(accumulate(phase.steps for phase in self.phases))

    def shortened(self, steps: int) -> "Recipe":
        """The recipe with ``steps`` in all, fewer or more. The warm-up takes a tenth of them at most."""
        counts = np.diff(np.rint(np.array([0, *self._phase_ends]) * steps / self.steps)).astype(int).tolist()
        phases = [each.model_copy(update={"steps": n}) for each, n in zip(self.phases, counts, strict=True) if n]
        return self.model_copy(update={"phases": phases, "warm_up_steps": min(self.warm_up_steps, 1 + steps // 10)})

    def with_rates(self, rates: Sequence[float]) -> "Recipe":
        """The recipe with every phase undersampled at these accelerations R alone."""
        phases = [phase.model_copy(update={"rates": list(rates)}) for phase in self.phases]
        return self.model_copy(update={"phases": phases})

    def without_paths(self) -> "Recipe":
        """The recipe as a checkpoint stores it. The names of scans and their folders may be patients'."""
        changes: dict[str, Any] = {key: [_digest(name) for name in getattr(self, key)] for key in DATA_KEYS}
        digests = {key: _digest(str(self.reading[key])) for key in READING_FILES if key in self.reading}
        changes["reading"] = self.reading | digests
        return self.model_copy(update=changes | {"start_from": self.start_from and Path(self.start_from).name})


def _digest(name: str) -> str:
    if name == SIMULATOR or name.startswith("sha256:"):
        return name
    return f"sha256:{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()[:8]}"


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED_RECIPES.glob("*.toml"))}


def load_recipe(name: str, **overrides: Any) -> Recipe:
    """Read a shipped recipe by name, or a file. ``overrides`` replace its keys."""
    shipped = shipped_recipes()
    if name not in shipped and not Path(name).suffix and not Path(name).exists():
        raise unknown_name("recipe", name, shipped)
    with explained(f"cannot read the recipe {name}", OSError, ValueError):
        values = tomllib.loads(shipped.get(name, Path(name)).read_text("utf-8-sig"))
    try:
        return Recipe.model_validate(values | overrides)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise FlowError(f"in the recipe {name}: {'; '.join(problems)}") from None
