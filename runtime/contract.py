"""The contract between an exported model and the runtime: its inputs, its output and its metadata."""

from pydantic import BaseModel, Field, ValidationError

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.sampling import Sampling

FORMAT_VERSION = 1
METADATA_KEY = "flowinfer"

INPUT_AXES: dict[str, tuple[str | int, ...]] = {
    "samples": ("B", "V", "T", "Z", "M", "X", "C", 2),
    "ky": ("V", "T", "Z", "M"),
    "weights": ("B", "V", "T", "Z", "M"),
    "maps": ("B", "X", "C", "Z", "Y", 2),
    "start": ("B", "V", "X", "Z", "Y", 2),
}
"""B slabs of X readout positions, and M sample slots in each kz row. A last axis of 2 is real, imaginary."""
OUTPUT_NAME = "images"
OUTPUT_AXES = ("B", "V", "T", "X", "Z", "Y", 2)
SCALING = "static-image"
"""The name of what ``preparation.prepare`` does to the inputs."""


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class ModelInfo(_Versioned):
    method: str
    trained_on: str
    rates: tuple[float, float]
    """The range of R that the model is valid for."""
    max_rate_2d: float
    min_frames: int
    min_coverage: float
    """The share of k-space that an encoding's frames must cover between them."""
    max_encodings: int = Field(ge=2)
    """Scans with more go through the model in groups that share the reference."""
    scaling: str = SCALING
    readout_halo: int = 0
    """Neighbouring planes that a plane of a 3D scan needs on each side."""

    @classmethod
    def from_metadata(cls, metadata: dict[str, str], name: str) -> "ModelInfo":
        newer = FlowError(f"{name} needs a newer flowinfer; upgrade to run it")
        try:
            text = metadata[METADATA_KEY]
            if _Versioned.model_validate_json(text).format_version > FORMAT_VERSION:
                raise newer
            info = cls.model_validate_json(text)
        except (KeyError, ValidationError):
            raise FlowError(f"{name} is not a flowinfer model; make one with flow-export") from None
        if info.scaling != SCALING or info.readout_halo:
            raise newer
        return info

    def unsuited_because(self, frames: int, rate: float) -> str | None:
        """Why least squares serves such a scan better than this model, if it does."""
        if frames < self.min_frames:
            return f"the scan has {frames} frame(s) and the model needs {self.min_frames}"
        if rate < self.rates[0]:
            return f"the scan is fully sampled or nearly so (R = {rate:.2f})"
        return None

    def exceeded_by(self, sampling: Sampling) -> str | None:
        """How a scan is sparser than any that the model was trained on, if it is."""
        kind, highest = ("2D", self.max_rate_2d) if sampling.shape[2] == 1 else ("3D", self.rates[1])
        if sampling.rate > 1.1 * highest:
            return f"R = {sampling.rate:.1f} is beyond the {highest:.0f} that the model is trained for in {kind}"
        if (coverage := sampling.mask.any(1).mean()) < self.min_coverage:
            return f"all frames together cover {coverage:.0%} of k-space; the model needs {self.min_coverage:.0%}"
        return None
