"""How the examples of a training phase vary."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from flowinfer.train.simulation.protocol import Pattern


class Variety(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    readout: PositiveInt = 1
    """Readout positions in a tile of a 3D scan."""
    frames: PositiveInt | None = None
    pattern: Pattern | None = Field(default=None, strict=False)
    rates: list[Annotated[float, Field(ge=1)]] | None = Field(default=None, min_length=1)
    """Each of these three is drawn from a wide range unless it is stated."""
    share_2d: float = Field(default=0.45, ge=0, le=1)
    max_aspect_2d: float = Field(default=20, ge=1)
    """Lines over readout positions. A long, narrow strip of a 2D scan is cheap and folds like the whole."""
    max_inflow: float = Field(default=5, ge=1)
    """The most that inflow brightens a vessel of a 2D scan over the cycle."""
    share_dephased: float = Field(default=0.4, ge=0, le=1)
    """Of 2D planes whose dark voxels have a random phase in the flow encodings."""
    share_troubled: float = Field(default=0.2, ge=0, le=1)
    """How often each of these is drawn: fold-over, breathing, thin frames, and noise that differs between coils."""
