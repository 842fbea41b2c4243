"""The sizes that a TensorRT engine is built for."""

from collections.abc import Sequence

from pydantic import BaseModel

from flowinfer.runtime.engines.base import Sizes
from flowinfer.runtime.engines.contract import ModelInfo
from flowinfer.runtime.errors import FlowError

AXIS_NAMES = {"T": "frames", "Z": "partitions", "Y": "lines", "X": "readout", "C": "coils"}
"""The axes whose limits users may raise."""


class Profile(BaseModel):
    least: dict[str, int]
    usual: dict[str, int]
    most: dict[str, int]

    def holds(self, sizes: Sizes) -> bool:
        return all(self.least[axis] <= size <= self.most[axis] for axis, size in sizes.items())


def default_profiles(info: ModelInfo, raised: Sizes | None = None) -> list[Profile]:
    """One for 3D scans, up to the largest of the CMRx4DFlow challenge, and one for 2D scans."""
    is_tiled = info.readout_halo > 0
    shared = {"V": info.max_encodings, "C": 16, "T": 64}
    volumes = shared | {"B": 1 if is_tiled else 16, "X": info.tile_planes if is_tiled else 1, "Z": 104, "Y": 200}
    # TensorRT-RTX fails to compile the default model where Z is fixed at 1, so newer graphs get a spare partition.
    slices = shared | {"B": 1, "X": 320, "Z": 1 if info.format_version == 1 else 2, "Y": 320}
    usual = {"B": 8, "V": 4, "T": 16, "C": 8, "Z": 36, "Y": 112, "M": 12}
    profiles = []
    for most, readout, fixed in ((volumes, 16, "X"), (slices, 160, "Z")):
        most = most | {axis: max(size, most[axis]) for axis, size in (raised or {}).items() if axis != fixed}
        most["M"] = most["Y"]
        profiles.append(
            Profile(
                least=dict.fromkeys(most, 1) | {"Y": 2},
                usual={axis: min(size, most[axis]) for axis, size in (usual | {"X": readout}).items()},
                most=most,
            )
        )
    return profiles


def profile_for(profiles: Sequence[Profile], sizes: Sizes) -> int:
    for number, profile in enumerate(profiles):
        if profile.holds(sizes):
            return number
    most = profiles[sizes["Z"] == 1].most
    wanted = ",".join(f"{name}={sizes[axis]}" for axis, name in AXIS_NAMES.items() if sizes[axis] > most[axis])
    remedy = f"build one with flow-export MODEL --tensorrt --max-size {wanted}, or " if wanted else ""
    raise FlowError(f"this scan is outside the sizes of the TensorRT engine; {remedy}use --engine cuda")
