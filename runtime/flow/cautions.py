"""Warnings about one measurement, each with the numbers that it touches.

To add a warning, write a function of the result and the region, and list it in ``CHECKS``. The command, the table and
the pictures then show it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.axes import PATIENT_AXES
from flowinfer.runtime.data.corrections import STILL_ALIASED
from flowinfer.runtime.data.records import COVERED_SHARES, Topic
from flowinfer.runtime.data.result import Result
from flowinfer.runtime.flow.regions import BEYOND_THE_IMAGES, Region, lumen_velocities_cm_s
from flowinfer.runtime.flow.timing import frame_durations_ms, timing_problem

VOLUMES = ("net_volume_ml", "forward_volume_ml", "backward_volume_ml", "regurgitant_fraction", "mean_flow_ml_s")
FLOWS = (*VOLUMES, "peak_flow_ml_s")
VELOCITIES = (*FLOWS, "peak_velocity_cm_s")
NUMBERS = (*VELOCITIES, "area_cm2")

FEWEST_VOXELS_ACROSS = 4
"""Below this, most of the lumen's voxels lie on its wall."""
DOUBTFUL_STRAY_SHARE = 0.25
DOUBTFUL_DARK_SHARE = 0.05
FEW_FRAMES = 12
"""In this many frames or fewer, a jet can gain more than the VENC from one to the next."""
PLUG_SHARE, PLUG_PERCENTILES = 0.75, (25, 90)
"""In plug flow, the first percentile of the lumen's velocities is over this share of the second. A profile that falls
with the eighth power of the radius has 0.68."""


@dataclass(frozen=True)
class Caution:
    text: str
    numbers: tuple[str, ...] = NUMBERS
    """The names in ``Flow.summary()`` that it touches."""
    withholds: bool = False
    """Whether those numbers are known to be wrong, and so are given as NaN."""
    topic: str | None = None
    """The ``Topic`` of a warning that programs act on."""


def cautions_for(result: Result, region: Region) -> list[Caution]:
    return [caution for check in CHECKS for caution in check(result, region)]


def count_in_lumen(is_marked: np.ndarray, region: Region) -> int:
    """Return how many of the lumen's voxels, in all its planes, are marked anywhere in ``(..., Z, Y, X)``."""
    voxels = np.unique(np.concatenate([patch.voxels[patch.is_lumen] for patch in region.patches]))
    return int(is_marked.reshape(-1, np.prod(region.grid.shape))[:, voxels].any(0).sum())


def _timing(result: Result, region: Region) -> Iterator[Caution]:
    longest_ms = COVERED_SHARES[1] * (result.reading.cycle_ms or np.inf)
    if problem := timing_problem(result.times_ms):
        yield Caution(f"{problem}, so there are no volumes", VOLUMES, withholds=True)
    elif result.reading.real_time or frame_durations_ms(result.times_ms).sum() > longest_ms:
        yield Caution("the frames are not those of one heartbeat, so there are no volumes", VOLUMES, withholds=True)


def _placement(result: Result, region: Region) -> Iterator[Caution]:
    """Flow is velocity across a plane, so the two must be known in the same axes."""
    stated = result.provenance.settings.get("directions") or ()
    if not result.is_placed and any(name.lstrip("-") in PATIENT_AXES for name in stated):
        advice = "state the directions as read, phase and slice"
        yield Caution(f"the velocity is in patient axes and the images are not; {advice}", FLOWS, withholds=True)


def _inferred_frames(result: Result, region: Region) -> Iterator[Caution]:
    if frames := result.reading.inferred_frames:
        listed = ", ".join(map(str, frames))
        yield Caution(f"these frames, counted from 0, are mostly inferred from their neighbours: {listed}", VELOCITIES)


def _lumen(result: Result, region: Region) -> Iterator[Caution]:
    if not (section := region.section):
        return
    if section.is_cut:
        yield Caution(f"the lumen {BEYOND_THE_IMAGES}", (*FLOWS, "area_cm2"), withholds=True)
    elif section.is_grazed:
        yield Caution("the lumen touches the edge of the images, so a little flow may be missed", (*FLOWS, "area_cm2"))
    if section.stray_share > DOUBTFUL_STRAY_SHARE:
        yield Caution(f"{section.stray_share:.0%} of the wall is unclear and was filled in; check the picture")
    if (across := 2 * section.radius_mm / section.voxel_mm) < FEWEST_VOXELS_ACROSS:
        yield Caution(f"the lumen is only {across:.1f} voxels across")


def _signal(result: Result, region: Region) -> Iterator[Caution]:
    """Warn of noise in a region that the user drew. The lumen that is found ends where the image turns dark."""
    lumen = np.concatenate([patch.voxels[patch.is_lumen] for patch in region.patches])
    if not region.section and (share := 1 - result.mask.flat[lumen].mean()) > DOUBTFUL_DARK_SHARE:
        yield Caution(f"{share:.0%} of the region's voxels have no signal, so their velocity is noise", VELOCITIES)


def _unwrapping(result: Result, region: Region) -> Iterator[Caution]:
    if result.wraps is not None and (count := count_in_lumen(result.wraps, region)):
        yield Caution(f"the velocity passed the VENC in {count} of the lumen's voxels, and was unwrapped", VELOCITIES)


def _aliasing(result: Result, region: Region) -> Iterator[Caution]:
    if result.unresolved_wraps is not None and (count := count_in_lumen(result.unresolved_wraps, region)):
        yield Caution(f"{count} of the lumen's voxels {STILL_ALIASED}", VELOCITIES, topic=Topic.ALIASING)


def _plug_flow(result: Result, region: Region) -> Iterator[Caution]:
    """Aliasing shows in the slower blood at the wall, or in the frames before and after. Such a scan has neither."""
    if (frames := len(result.times_ms)) > FEW_FRAMES:
        return
    through_cm_s = lumen_velocities_cm_s(result, region.patches[0])
    # Each frame counts by its mean velocity, so the profile is that of systole, with less noise.
    slow, fast = np.percentile(through_cm_s.mean(1) @ through_cm_s, PLUG_PERCENTILES)
    if slow > PLUG_SHARE * fast:
        text = (
            f"the flow is as fast at the wall as in the middle, so in {frames} frame(s) aliasing could leave no trace"
        )
        yield Caution(f"{text}; check that the VENC is high enough", VELOCITIES)


def _reconstruction(result: Result, region: Region) -> Iterator[Caution]:
    for line in result.remarks.warnings:
        topic = result.remarks.warning_topics.get(line)
        if topic != Topic.ALIASING:  # Aliasing touches only the vessels that hold it.
            yield Caution(line, topic=topic)


CHECKS = (_timing, _placement, _inferred_frames, _lumen, _signal, _unwrapping, _aliasing, _plug_flow, _reconstruction)
