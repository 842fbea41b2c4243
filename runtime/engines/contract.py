"""The contract between an exported model and the runtime: its inputs, their preparation, its output and metadata."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.errors import FlowError

FORMAT_VERSION = 2
METADATA_KEY = "flowinfer"
RATE_ALLOWANCE = 1.1
"""A scan may be this much sparser than any in training without a warning."""
THIN_FRAME_RATIO = 1.2
"""A frame is thin if its R is this many times the scan's."""

Axes = tuple[str | int, ...]
INPUT_AXES: dict[str, Axes] = {
    "samples": ("B", "V", "T", "Z", "M", "X", "C", 2),
    "ky": ("V", "T", "Z", "M"),
    "weights": ("B", "V", "T", "Z", "M"),
    "maps": ("B", "X", "C", "Z", "Y", 2),
    "start": ("B", "V", "X", "Z", "Y", 2),
    "rate": (1,),
    "noise": ("B", "V", "T", "Z", "M"),
}
"""B tiles of X readout positions, and M sample slots in each kz row. A last axis of 2 is real, imaginary."""
OUTPUT_NAME = "images"
OUTPUT_AXES = ("B", "V", "T", "X", "Z", "Y")
"""A last axis follows: real, imaginary and, from a model that ``states_error``, the phase's standard error."""

Inputs = dict[str, np.ndarray]
Scaling = Literal["static-noise", "static-image", "rms", "rms-per-encoding", "winsorised-rms", "peak"]
"""What ``preparation.prepare`` does to the inputs."""


def images_in(output: np.ndarray) -> np.ndarray:
    """Return a model's ``output`` as complex ``(B, V, T, X, Z, Y)``."""
    return output[..., :2].view(np.complex64)[..., 0]


def input_axes(scaling: Scaling) -> dict[str, Axes]:
    """Return the inputs that a model with this ``scaling`` takes."""
    return {name: axes for name, axes in INPUT_AXES.items() if name != "noise" or scaling == "static-noise"}


class PreparationConstants(BaseModel):
    """The numbers of the preparation that a model's weights depend on.

    The defaults are those of version 1 of the formats, which does not record them, so they must never change.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    coil_maps: Literal["each-plane", "whole-scan"] = "each-plane"
    """How maps are estimated where none are given. Only ``whole-scan`` undoes fold-over."""
    counts_repeats: bool = False
    """Whether a sample that averages several readouts counts for more."""
    coils: PositiveInt = 8
    """How many of each plane's strongest coil combinations the static scalings keep."""
    coil_damping: PositiveFloat = 0.03
    """Combinations that are weaker than this are no longer raised to equal strength."""
    phase_blur_voxels: PositiveFloat = 1.5
    """The width of the Gaussian that smooths the static image before its phase is divided out."""
    winsor_percentile: float = Field(default=99.5, gt=0, le=100)
    pooled_steps: int = Field(default=12, ge=1, le=200)
    pooled_damping: PositiveFloat = 2e-3
    """Conjugate gradients first give one static image for all encodings."""
    own_steps: int = Field(default=3, ge=1, le=200)
    own_damping: PositiveFloat = 0.05
    """From that they give each encoding its own."""


CONSTANTS = PreparationConstants(coil_maps="whole-scan", counts_repeats=True)
"""These are what new models are trained with, and what the methods without a model use."""


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Coverage(BaseModel):
    """The scans that a model was trained for."""

    trained_on: str
    min_rate: float
    max_rate_3d: float
    max_rate_2d: float
    """Either highest R is 0 if the model has never seen that kind of scan."""
    min_frames: int
    min_coverage: float
    """The share of k-space that an encoding's frames must cover between them."""


class ModelInfo(Coverage, _Versioned):
    method: str
    max_encodings: PositiveInt
    """Scans with more go through the model in groups that share the reference, or one at a time if this is 1."""
    scaling: Scaling
    preparation: PreparationConstants = PreparationConstants()
    states_error: bool = False
    falls_back: bool = False
    """Whether least squares takes over the scans that the model is unsuited to. Otherwise they get a warning."""
    readout_halo: NonNegativeInt
    """Neighbouring planes that a plane of a 3D scan needs on each side."""
    tile_planes: PositiveInt = 48
    """The most planes of a 3D scan that are solved together, halos included, if the model has a halo."""
    takes_small_tiles: bool = False
    """Whether the model loses little at a tile's edge, so that scans are cut finer and with less overlap."""
    readout_window: NonNegativeInt = 0
    """If not 0, the model runs on every run of this many planes, and the overlaps are averaged."""
    bytes_per_voxel_frame: PositiveInt
    """The working memory of one run."""
    half_precision: bool = False
    caution: str = ""
    """A warning for every result."""

    @classmethod
    def from_metadata(cls, metadata: dict[str, str], name: str) -> "ModelInfo":
        try:
            text = metadata[METADATA_KEY]
            if _Versioned.model_validate_json(text).format_version > FORMAT_VERSION:
                raise FlowError(f"{name} needs a newer flowinfer; upgrade to run it")
            info = cls.model_validate_json(text)
        except (KeyError, ValidationError):
            raise FlowError(f"{name} is not a flowinfer model; make one with flow-export") from None
        if info.format_version == 1 and info.method == "default":  # Version 1 tied the fallback to this name.
            return info.model_copy(update={"falls_back": True, "method": "planewise"})
        return info

    def unsuited_because(self, sampling: Sampling) -> str | None:
        """Say why least squares serves such a scan better than this model, if it does.

        A scan is judged by its thinnest frame, as least squares solves each frame on its own.
        """
        if (frames := sampling.shape[1]) < self.min_frames:
            return f"the scan has {frames} frame(s) and the model needs {self.min_frames}"
        has_thin_frame = sampling.frame_rates.max() >= max(self.min_rate, THIN_FRAME_RATIO * sampling.rate)
        if sampling.rate < self.min_rate and not has_thin_frame:
            is_full = sampling.rate < 2
            amount = "fully sampled or nearly so" if is_full else f"denser than the model's R = {self.min_rate:g}"
            return f"the scan is {amount} (R = {sampling.rate:.2f})"
        return None

    def exceeded_by(self, sampling: Sampling) -> str | None:
        """Say how a scan is sparser than any that the model was trained on, if it is."""
        kind, highest = ("2D", self.max_rate_2d) if sampling.shape[2] == 1 else ("3D", self.max_rate_3d)
        if not highest:
            return f"the model is not trained for {kind} scans"
        if sampling.rate > RATE_ALLOWANCE * highest:
            return f"R = {sampling.rate:.1f} is beyond the {highest:.0f} that the model is trained for in {kind}"
        if (coverage := sampling.mask.any(1).mean()) < self.min_coverage:
            return f"all frames together cover {coverage:.0%} of k-space; the model needs {self.min_coverage:.0%}"
        return None
