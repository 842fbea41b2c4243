"""Vessels found without coordinates, against the truth:  python benchmarks/vessels.py [DATA]"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from reference_cases import AORTAS, IN_VIVO_VENC_CM_S, in_vivo_images, in_vivo_scan

from flowinfer.runtime import Result, flow_through_plane, flow_through_region, reconstruct
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.flow.vessels import Vessel, find_vessels
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Orientation, Pattern, Protocol
from flowinfer.train.simulation.true_flow import true_flow

RATE = 30
PAPERS = Protocol(matrix=(108, 84, 18), frames=28, rate=RATE)
SMALL = Protocol(matrix=(56, 72, 28), frames=16, rate=RATE)
PHANTOMS = {
    "sagittal, the papers' size": PAPERS,
    "axial": replace(SMALL, matrix=(40, 72, 44), orientation=Orientation.AXIAL),
    "oblique": replace(SMALL, orientation=Orientation.OBLIQUE),
    "with regurgitation": replace(SMALL, matrix=(56, 72, 24), regurgitant_fraction=0.3),
}
CHEST_TRUTH = {"ascending aorta": ((-4, -42, 51), 51, 48), "descending aorta": ((20, 19, -6), 48, 109)}
"""A point, and the volume in mL and the peak in cm/s there, as stated with the scan. Its stored truth lacks the wall's
voxels, so elsewhere it gives peaks but no volumes."""
CHEST_VENC_CM_S = 150
DISC_MARGIN_MM = 5


def solve_and_find(name: str, scan: object, **settings: object) -> tuple[Result, list[Vessel]]:
    started = time.process_time()
    result = reconstruct(scan, **settings)
    solved = time.process_time()
    vessels = find_vessels(result)
    finding_s = time.process_time() - solved
    found = ", ".join(vessel.name for vessel in vessels) or "no vessel"
    print(f"{name}: {found}; {finding_s:.2f} s of CPU, {finding_s / (solved - started):.1%} of the reconstruction's")
    return result, vessels


def true_numbers(result: Result, velocity: np.ndarray, vessel: Vessel) -> dict[str, float]:
    """Sum the true velocity over a plain disc in the vessel's plane, so that the lumen that was found has no part."""
    flow, everywhere = vessel.flow, np.ones_like(result.mask)
    radius_mm = 10 * np.sqrt(flow.area_cm2 / np.pi) + DISC_MARGIN_MM
    truth = replace(result, velocity=velocity, velocity_error_cm_s=np.zeros_like(velocity), mask=everywhere)
    return flow_through_plane(truth, flow.centre_mm, radius_mm, flow.normal, snap=False).summary()


def of_true_images(result: Result, images: np.ndarray) -> Result:
    """Return what a perfect reconstruction would give, so that only the measurement's own error is left."""
    velocity = np.tensordot(result.acquired.encoding.cm_s_per_rad, flow_phase(images), 1)
    magnitude = np.sqrt(np.square(np.abs(images)).mean(0))
    return replace(result, magnitude=magnitude, velocity=velocity, velocity_error_cm_s=np.zeros_like(velocity))


def compare(vessel: Vessel, true: dict[str, float]) -> None:
    found = vessel.flow.summary()
    errors = (
        f"{name} {found[name]:.1f} for {true[name]:.1f} ({found[name] / true[name] - 1:+.1%})"
        for name in ("net_volume_ml", "peak_velocity_cm_s")
    )
    fraction = f"regurgitant_fraction {found['regurgitant_fraction']:.3f} for {true['regurgitant_fraction']:.3f}"
    print(f"  {vessel.name} at {vessel.flow.centre_mm.round().tolist()}:", ", ".join([*errors, fraction]))


def phantom() -> None:
    for name, protocol in PHANTOMS.items():
        scan, truth = simulate_scan(protocol)
        result, vessels = solve_and_find(f"phantom, {name}", scan)
        exact = of_true_images(result, truth.images)
        for vessel in vessels:
            true = true_flow(protocol, vessel.flow.centre_mm)
            compare(vessel, true)
            compare(Vessel.at("and in the true images", flow_through_region(exact, vessel.flow.region)), true)
    solve_and_find("phantom without flow", simulate_scan(replace(SMALL, matrix=(32, 64, 20), peak_cm_s=0))[0])


def chest(data: Path, background: int | str) -> None:
    result, vessels = solve_and_find(
        f"chest, background {background}", data / "chest" / "gated.h5", background=background
    )
    with np.load(data / "chest" / "truth.npz") as file:
        images, roi = file["images_in_roi"], file["roi"]
    along_axes = np.angle(images[1:] * images[0].conj()) * CHEST_VENC_CM_S / np.pi
    velocity = np.zeros_like(result.velocity)
    velocity[:, :, roi] = np.tensordot(result.affine[:3, :3] / result.voxel_mm, along_axes, 1)
    for vessel in vessels:
        if vessel.name in CHEST_TRUTH:
            point_mm, volume_ml, peak_cm_s = CHEST_TRUTH[vessel.name]
            true = true_numbers(result, velocity, vessel) | {"net_volume_ml": volume_ml}
            compare(vessel, true)
            at_point = Vessel.at("and from the stated point", flow_through_plane(result, point_mm))
            compare(at_point, true | {"peak_velocity_cm_s": peak_cm_s})


def in_vivo(data: Path) -> None:
    images = in_vivo_images(data)
    for rate in (1, 8):
        scan = in_vivo_scan(images, Pattern.INTERLEAVED, rate, 0)[0]
        _, vessels = solve_and_find(f"in vivo, R = {rate}", scan, venc=IN_VIVO_VENC_CM_S, directions="slice")
        for vessel, (row, column, _) in zip(vessels, AORTAS.values(), strict=False):
            _, found_row, found_column = vessel.flow.region.grid.indices(vessel.flow.centre_mm)
            print(f"  {vessel.name}: {np.hypot(found_row - row, found_column - column):.1f} pixels from its place")


if __name__ == "__main__":
    if sys.argv[1:]:
        chest(Path(sys.argv[1]), background=2)
        chest(Path(sys.argv[1]), background="off")
        in_vivo(Path(sys.argv[1]))
    phantom()
