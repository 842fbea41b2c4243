"""Find the vessels of a result, choose where to measure each, and measure it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.flow.cautions import FLOWS, Caution
from flowinfer.runtime.flow.centre_line import centre_lines, lengths_mm
from flowinfer.runtime.flow.field import FRAMES_FOR_SMOOTH_FLOW, FlowField, component_weights
from flowinfer.runtime.flow.lumen import Section
from flowinfer.runtime.flow.naming import ASCENDING, DESCENDING, Aorta, Limb, find_aorta
from flowinfer.runtime.flow.quantities import DOUBTFUL_SCATTER, Flow, along_net_flow, cycle_shares, flow_through_region
from flowinfer.runtime.flow.regions import Region, lumen_region, lumen_velocities_cm_s

STRETCH_IN_RADII = 1.5
"""Planes up to this far before and after a vessel's plane are measured with it."""
STRETCH_IN_LENGTHS = 0.25
"""On a short vessel they keep within this share of its length, so that there is still a choice of place."""
OFF_CENTRE_COST = 0.08
"""Between equally good places the middle one wins: an end counts like this much scatter."""
STRAY_COST = 0.3
SHORTEST_IN_RADII = 2.5
"""A shorter piece is a heart chamber or an eddy, unless it runs right through the slab."""
SURELY_TUBE_IN_RADII = 8
"""No chamber is this long, so such a piece is listed even if it measures badly."""
THINNEST_IN_VOXELS = 2.5
USUAL_STRAYS = 0.2
"""Most sections of a tube have fewer stray rays than this, and those of a heart chamber more."""
WORST_SCATTER = 0.15
TRUNK_SHARE = 0.7
ROUGHEST_FLOW = 1.4
"""The mean square of a velocity's steps in time over that of its values is 2 for noise, and far less for flow."""
SMALLEST_SHARE = 0.05
"""Vessels are listed down to this share of the largest one's systolic flow."""
ARTERIAL_PULSE = 2.4
"""An artery's peak flow is at least this many times its mean; a caval vein's is about twice."""


@dataclass(frozen=True)
class Vessel:
    name: str
    flow: Flow
    """The curve, the numbers, the plane and the contour."""
    centre_line_mm: np.ndarray
    """``(n, 3)``, LPS, in the direction of the systolic flow. In a single slice it is one point."""
    radii_mm: np.ndarray
    """``(n,)``, of circles with the lumen's area."""

    @classmethod
    def along(cls, name: str, flow: Flow, sections: Sequence[Section]) -> "Vessel":
        centres_mm = np.array([section.centre_mm for section in sections])
        return cls(name, flow, centres_mm, np.array([section.radius_mm for section in sections]))

    @classmethod
    def at(cls, name: str, flow: Flow) -> "Vessel":
        """Return a vessel of which only one plane is known."""
        return cls(name, flow, flow.centre_mm[None], 10 * np.sqrt([flow.area_cm2 / np.pi]))


def find_vessels(result: Result) -> list[Vessel]:
    """Return the ascending and descending aorta, if they can be told, and then the other vessels by falling flow."""
    field = FlowField.of(result)
    if field.fixed_normal is not None and component_weights(result, field.fixed_normal) is None:
        raise FlowError("the scan did not measure the velocity through its slice, so it has no flow to measure")
    lines = centre_lines(field)
    found = [(line, flow) for line in lines if (flow := _flow_if_vessel(result, field, line))]
    found.sort(key=lambda entry: -np.abs(entry[1].flow_ml_s).max())
    largest_ml_s = np.abs(found[0][1].flow_ml_s).max() if found else 0
    found = [(line, flow) for line, flow in found if np.abs(flow.flow_ml_s).max() >= SMALLEST_SHARE * largest_ml_s]
    lines = [line for line, _ in found]

    def is_artery(limb: Limb) -> bool:
        middle = limb.sections[len(limb.sections) // 2]
        flow = flow_through_region(result, lumen_region(field.grid, middle, ()))
        return bool(flow.flow_ml_s.max() >= ARTERIAL_PULSE * (flow.flow_ml_s @ cycle_shares(flow.times_ms)))

    aorta = find_aorta(lines, is_artery) if result.is_placed else None
    named = _aortas(result, field, aorta, lines) if aorta else []
    used = (aorta.ascending.line, aorta.descending.line) if aorta else ()
    others = [entry for number, entry in enumerate(found) if number not in used]
    if result.is_placed and not aorta and find_aorta(lines, is_artery, up=-1):
        caution = Caution("what looks like the aorta flows backwards; are all the velocity directions reversed?", FLOWS)
        others = [(line, flow.with_caution(caution)) for line, flow in others]
    return named + [Vessel.along(f"vessel {number}", flow, line) for number, (line, flow) in enumerate(others, 1)]


def best_place(sections: Sequence[Section]) -> tuple[Section, list[Section]]:
    """Return the section round which the flow is best conserved and the wall is clearest, and its neighbours."""
    whole = _uncut(sections)
    along_mm = lengths_mm(whole)
    flows, radii_mm, strays = np.transpose([(each.flow_ml_s, each.radius_mm, each.stray_share) for each in whole])
    spacing_mm = along_mm[-1] / max(1, len(whole) - 1)
    half_mm = min(STRETCH_IN_RADII * np.median(radii_mm), STRETCH_IN_LENGTHS * along_mm[-1])
    half = min(max(1, round(half_mm / (spacing_mm or 1))), (len(whole) - 1) // 2)
    middles = np.arange(half, len(whole) - half)
    windows = middles[:, None] + np.arange(-half, half + 1)
    costs = flows[windows].std(1) / np.abs(flows[windows]).mean(1) + STRAY_COST * strays[windows].mean(1)
    costs += OFF_CENTRE_COST * np.square(2 * (middles + 0.5) / len(whole) - 1)
    middle = middles[costs.argmin()]
    return whole[middle], [whole[middle + side * away] for away in range(1, half + 1) for side in (-1, 1)]


def _uncut(sections: Sequence[Section]) -> list[Section]:
    """Return the sections that lie wholly in the images; failing that, those that nearly do, or else all."""
    whole = [section for section in sections if not section.is_grazed]
    return whole or [section for section in sections if not section.is_cut] or list(sections)


def _flow_if_vessel(result: Result, field: FlowField, line: Sequence[Section]) -> Flow | None:
    """Measure a centre line at its best place, or return None if it is a chamber, a ghost or noise."""
    # A line may run on from a trunk into one of its branches. The trunk is what is measured.
    trunk_ml_s = np.percentile([section.flow_ml_s for section in line], 85, method="lower")
    section, neighbours = best_place([section for section in line if section.flow_ml_s >= TRUNK_SHARE * trunk_ml_s])
    step_mm = 2 * field.grid.spacing_mm(section.normal[None])
    ends_mm = [line[0].centre_mm - step_mm * line[0].normal, line[-1].centre_mm + step_mm * line[-1].normal]
    runs_through = not field.grid.contains(np.array(ends_mm)).any()
    length_in_radii = lengths_mm(_uncut(line))[-1] / section.radius_mm
    is_thin = 2 * section.radius_mm < THINNEST_IN_VOXELS * section.voxel_mm
    is_slow = max(each.speed_cm_s for each in line) < field.slowest_cm_s
    if is_thin or is_slow or (length_in_radii < SHORTEST_IN_RADII and not runs_through):
        return None
    flow = along_net_flow(result, lumen_region(field.grid, section, neighbours))
    is_ragged = flow.scatter > WORST_SCATTER or np.median([each.stray_share for each in line]) > USUAL_STRAYS
    is_chamber = bool(neighbours) and is_ragged and length_in_radii < SURELY_TUBE_IN_RADII
    return None if is_chamber or is_noise(result, flow.region) else flow


def is_noise(result: Result, region: Region) -> bool:
    """Say whether the velocities in a lumen jump from frame to frame, as those in the lungs and in air do."""
    if len(result.times_ms) < FRAMES_FOR_SMOOTH_FLOW:
        return False
    through = lumen_velocities_cm_s(result, region.patches[0])
    return bool(np.square(np.diff(through, axis=0)).mean() > ROUGHEST_FLOW * np.square(through).mean())


def _aortas(result: Result, field: FlowField, aorta: Aorta, lines: Sequence[Sequence[Section]]) -> list[Vessel]:
    """Measure both limbs. Forward is the way of the systolic flow, whatever comes back in diastole."""
    up, down = aorta.ascending, aorta.descending
    up_flow, down_flow = (
        flow_through_region(result, lumen_region(field.grid, *best_place(limb.sections))) for limb in (up, down)
    )
    if not aorta.is_sure:
        up_flow = up_flow.with_caution(
            Caution("named by its place, as the right one of two rising arteries; see the picture")
        )
    up_ml, down_ml = (flow.summary()["net_volume_ml"] for flow in (up_flow, down_flow))
    doubt_ml = np.hypot(up_flow.uncertainty["net_volume_ml"], down_flow.uncertainty["net_volume_ml"])
    if down_ml - up_ml > max(2 * doubt_ml, DOUBTFUL_SCATTER * abs(up_ml)):
        caution = Caution(f"the descending aorta carries {down_ml - up_ml:.0f} mL more than the ascending one", FLOWS)
        up_flow, down_flow = up_flow.with_caution(caution), down_flow.with_caution(caution)
    up_line, down_line = lines[up.line], lines[down.line]
    if up.line == down.line:
        top = (up.start + len(up.sections) + down.start) // 2
        up_line, down_line = up_line[: top + 1], down_line[top:]
    return [Vessel.along(ASCENDING, up_flow, up_line), Vessel.along(DESCENDING, down_flow, down_line)]
