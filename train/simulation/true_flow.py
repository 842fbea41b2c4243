"""The true flow numbers of the aorta phantom, integrated from its definition. No image and no measuring goes in."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flowinfer.runtime.system.spreadsheet import write_csv
from flowinfer.train.simulation import aorta
from flowinfer.train.simulation.orientations import SLICE_HEIGHT_MM
from flowinfer.train.simulation.protocol import Protocol
from flowinfer.train.simulation.schedule import frame_times_ms
from flowinfer.train.simulation.waveform import FINE_CYCLE, HEARTBEAT_MS, forward_wave, swirl_wave

NEAR_AORTAS_MM = {
    "ascending aorta": (0, -aorta.ARCH_RADIUS_MM, SLICE_HEIGHT_MM),
    "descending aorta": (0, aorta.ARCH_RADIUS_MM, SLICE_HEIGHT_MM),
}
"""The table's planes pass through these points, so they are those of the axial slice."""
RADII = np.linspace(0, 1, 201)[:, None]
MM2_PER_CM2, MS_PER_S = 100, 1000
OVER_THE_CYCLE = ("net_volume_ml", "regurgitant_fraction", "peak_flow_ml_s", "peak_velocity_cm_s")


def true_flow(protocol: Protocol, point_mm: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Return the plane square to the aorta nearest to an LPS point, and its numbers, under ``flow-measure``'s names.

    They are for the scan's frames. Those that begin with ``cycle_`` are for continuous time.
    """
    point = np.array(point_mm, float)
    across_mm, tangent, along_mm = aorta.centre_line(point)
    place = dict(zip(("point_l_mm", "point_p_mm", "point_s_mm"), (point - across_mm).round(3).tolist(), strict=True))
    place |= dict(zip(("normal_l", "normal_p", "normal_s"), tangent.round(6).tolist(), strict=True))
    continuous = _numbers(protocol, along_mm, FINE_CYCLE * HEARTBEAT_MS)
    in_frames = _numbers(protocol, along_mm, frame_times_ms(protocol))
    return place | in_frames | {f"cycle_{name}": continuous[name] for name in OVER_THE_CYCLE}


def write_true_flows(protocol: Protocol, path: Path) -> None:
    """Write a row for each aorta. ``flow-measure --points`` reads the table, and then measures in the same planes."""
    rows = [{"vessel": name, **true_flow(protocol, point_mm)} for name, point_mm in NEAR_AORTAS_MM.items()]
    write_csv(path, [rows[0], *(row.values() for row in rows)])


def _numbers(protocol: Protocol, along_mm: np.ndarray, times_ms: np.ndarray) -> dict[str, float]:
    """Return the numbers from evenly spaced ``times_ms`` that cover one heartbeat."""
    cycle = aorta.place_in_cycle(times_ms, along_mm)
    forward = forward_wave(cycle, protocol.regurgitant_fraction)
    centre_cm_s = protocol.peak_cm_s * float(aorta.root_share(along_mm))
    area_cm2 = np.pi * float(aorta.lumen_radius_mm(along_mm)) ** 2 / MM2_PER_CM2
    # The mean of 1 - r^n over a disc is n / (n + 2).
    flow_ml_s = centre_cm_s * aorta.PROFILE_POWER / (aorta.PROFILE_POWER + 2) * area_cm2 * forward
    speeds = (1 - RADII**aorta.PROFILE_POWER) * np.hypot(forward, aorta.SWIRL_SHARE * RADII * swirl_wave(cycle))
    forward_ml, backward_ml = (
        float(np.maximum(sign * flow_ml_s, 0).mean()) * HEARTBEAT_MS / MS_PER_S for sign in (1, -1)
    )
    return {
        "net_volume_ml": forward_ml - backward_ml,
        "forward_volume_ml": forward_ml,
        "backward_volume_ml": backward_ml,
        "regurgitant_fraction": backward_ml / forward_ml if forward_ml else np.nan,
        "mean_flow_ml_s": float(flow_ml_s.mean()),
        "peak_flow_ml_s": float(flow_ml_s.max()),
        "peak_velocity_cm_s": centre_cm_s * float(speeds.max()),
        "area_cm2": area_cm2,
    }
