"""The contract between an exported model and the runtime: its inputs, its output and its metadata."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.errors import FlowError

FORMAT_VERSION = 1
METADATA_KEY = "flowinfer"

INPUT_AXES: dict[str, tuple[str | int, ...]] = {
    "samples": ("B", "V", "T", "Z", "M", "X", "C", 2),
    "ky": ("V", "T", "Z", "M"),
    "weights": ("B", "V", "T", "Z", "M"),
    "maps": ("B", "X", "C", "Z", "Y", 2),
    "start": ("B", "V", "X", "Z", "Y", 2),
    "rate": (1,),
}
"""B slabs of X readout positions, and M sample slots in each kz row. A last axis of 2 is real, imaginary."""
OUTPUT_NAME = "images"
OUTPUT_AXES = ("B", "V", "T", "X", "Z", "Y", 2)
Scaling = Literal["static-image", "rms", "rms-per-encoding", "winsorised-rms", "peak"]
"""What ``preparation.prepare`` does to the inputs."""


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
    readout_halo: NonNegativeInt
    """Neighbouring planes that a plane of a 3D scan needs on each side."""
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
            return cls.model_validate_json(text)
        except (KeyError, ValidationError):
            raise FlowError(f"{name} is not a flowinfer model; make one with flow-export") from None

    def unsuited_because(self, frames: int, rate: float) -> str | None:
        """Why least squares serves such a scan better than this model, if it does."""
        if frames < self.min_frames:
            return f"the scan has {frames} frame(s) and the model needs {self.min_frames}"
        if rate < self.min_rate:
            amount = "fully sampled or nearly so" if rate < 2 else f"denser than the model's R = {self.min_rate:g}"
            return f"the scan is {amount} (R = {rate:.2f})"
        return None

    def exceeded_by(self, sampling: Sampling) -> str | None:
        """How a scan is sparser than any that the model was trained on, if it is."""
        kind, highest = ("2D", self.max_rate_2d) if sampling.shape[2] == 1 else ("3D", self.max_rate_3d)
        if not highest:
            return f"the model is not trained for {kind} scans"
        if sampling.rate > 1.1 * highest:
            return f"R = {sampling.rate:.1f} is beyond the {highest:.0f} that the model is trained for in {kind}"
        if (coverage := sampling.mask.any(1).mean()) < self.min_coverage:
            return f"all frames together cover {coverage:.0%} of k-space; the model needs {self.min_coverage:.0%}"
        return None
