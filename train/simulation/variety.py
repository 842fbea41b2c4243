"""How the random planes of a training phase vary."""

from pydantic import BaseModel, ConfigDict, Field


class Variety(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    share_2d: float = Field(default=0.45, ge=0, le=1)
    max_aspect_2d: float = Field(default=20, ge=1)
    """Lines over readout positions. A long, narrow strip of a 2D scan is cheap and folds like the whole."""
    max_inflow: float = Field(default=5, ge=1)
    """The most that inflow brightens a vessel of a 2D scan over the cycle."""
    share_dephased: float = Field(default=0.4, ge=0, le=1)
    """Of 2D planes whose dark voxels have a random phase in the flow encodings."""
