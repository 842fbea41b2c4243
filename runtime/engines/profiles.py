"""The sizes that a TensorRT engine is built for."""

import math
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from flowinfer.runtime.engines.base import Sizes
from flowinfer.runtime.engines.contract import ModelInfo
from flowinfer.runtime.errors import FlowError

AXIS_NAMES = {"T": "frames", "Z": "partitions", "Y": "lines", "X": "readout", "C": "coils"}
"""The axes whose limits users may raise."""
MAX_ELEMENTS = 2**31 - 1
"""TensorRT's convolutions take no larger tensor, and before 10.11 none of its layers does."""


class Profile(BaseModel):
    least: dict[str, int]
    usual: dict[str, int]
    most: dict[str, int]

    def holds(self, sizes: Sizes) -> bool:
        return all(self.least[axis] <= size <= self.most[axis] for axis, size in sizes.items())

    @property
    def is_2d(self) -> bool:
        return self.most["Z"] <= 2

    def peak(self, largest_tensor: Callable[[Sizes], int]) -> int:
        """Return the most elements that a tensor can have. A model may lay a scan of one partition out otherwise."""
        partitions = {1, self.most["Z"]} if self.is_2d else {self.most["Z"]}
        return max(largest_tensor(self.most | {"Z": count}) for count in partitions)

    def up_to(self, limits: Sizes) -> "Profile":
        most = self.most | dict(limits)
        return Profile(
            least=self.least, usual={axis: min(size, most[axis]) for axis, size in self.usual.items()}, most=most
        )


def default_profiles(info: ModelInfo, raised: Sizes | None = None) -> list[Profile]:
    """One for 3D scans, up to the largest of the CMRx4DFlow challenge, and one for 2D scans.

    These are the sizes that are wished for. ``fitted`` holds them to what TensorRT can do with a graph.
    """
    is_tiled = info.readout_halo > 0 and not info.readout_window
    # However few planes a model asks for, a tile keeps four between its halos.
    planes = max(info.tile_planes, 2 * info.readout_halo + 4) if is_tiled else info.readout_window or 1
    coils = info.preparation.coils if info.scaling.startswith("static") else 16
    shared = {"V": info.max_encodings, "C": coils, "T": 64}
    volumes = shared | {"B": 1 if is_tiled else 16, "X": planes, "Z": 104, "Y": 200}
    # TensorRT-RTX fails to compile the default model where Z is fixed at 1, so newer graphs get a spare partition.
    slices = shared | {"B": 1, "X": 320, "Z": 1 if info.format_version == 1 else 2, "Y": 320}
    usual = {"B": 8, "V": 4, "T": 16, "C": 8, "Z": 36, "Y": 112, "M": 12}
    profiles = []
    for most, readout, fixed in ((volumes, 16, "X"), (slices, 160, "Z")):
        most = most | {axis: max(size, most[axis]) for axis, size in (raised or {}).items() if axis != fixed}
        most["M"] = most["Y"]
        least = dict.fromkeys(most, 1) | {"Y": 2}
        profiles.append(Profile(least=least, usual=usual | {"X": readout}, most=most).up_to({}))
    return profiles


def fitted(profiles: Sequence[Profile], largest_tensor: Callable[[Sizes], int]) -> list[Profile]:
    """Return profiles in which ``largest_tensor`` stays within ``MAX_ELEMENTS``, even with every size at its limit.

    Smaller batches cost only time. If that is not enough, a profile becomes two, since only small scans have wide
    tiles: one with fewer readout positions or slots, and one with fewer frames and partitions.
    """
    narrow, wide = [], []
    for profile in profiles:
        narrow.append(_shrunk(profile, ["B", "X", "M"], largest_tensor))
        if any(narrow[-1].most[axis] < profile.most[axis] for axis in "XM"):
            wide.append(_shrunk(profile, ["B", "T" if profile.is_2d else "TZ"], largest_tensor))
    return narrow + wide


def _shrunk(profile: Profile, choices: Sequence[str], largest_tensor: Callable[[Sizes], int]) -> Profile:
    """Lower the axes of the first of ``choices`` that helps, again and again, until the tensors fit."""
    elements = profile.peak(largest_tensor)
    while elements > MAX_ELEMENTS:
        for axes in choices:
            # A tensor can grow as the square of an axis, so this closes in from above.
            factor = (MAX_ELEMENTS / elements) ** (1 / (2 * len(axes)))
            smaller = profile.up_to({axis: max(1, math.floor(factor * profile.most[axis])) for axis in axes})
            if smaller != profile and (fewer := smaller.peak(largest_tensor)) < elements:
                profile, elements = smaller, fewer
                break
        else:
            raise FlowError("at these sizes the model has a tensor of 2^31 elements, which is too large for TensorRT")
    return profile


def profile_for(profiles: Sequence[Profile], sizes: Sizes) -> int:
    for number, profile in enumerate(profiles):
        if profile.holds(sizes):
            return number
    most = profiles[sizes["Z"] == 1].most
    axes = [axis for axis in AXIS_NAMES if sizes[axis] > most[axis] and (axis != "X" or sizes["Z"] == 1)]
    wanted = ",".join(f"{AXIS_NAMES[axis]}={sizes[axis]}" for axis in axes)
    remedy = f"build one with flow-export MODEL --tensorrt --max-size {wanted}, or " if wanted else ""
    raise FlowError(f"this scan is outside the sizes of the TensorRT engine; {remedy}use --engine cuda")
