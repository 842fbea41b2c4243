"""The accuracy of one model, on the reference data and on our own phantoms."""

import argparse
from dataclasses import replace
from pathlib import Path

import chest as chest_cases
import numpy as np
from reference_cases import flow_errors, in_vivo_images, in_vivo_scan, score_thorax
from stress_set import CASES, VENC_CM_S, stress_scan

from flowinfer.runtime import flow_through_plane, reconstruct
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.train.evaluation.scores import VelocityScores, score_velocity
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Pattern, Protocol

IN_VIVO_CASES = (
    (Pattern.KT_GAUSSIAN, 8, 126),
    (Pattern.INTERLEAVED, 8, 126),
    (Pattern.INTERLEAVED, 8, 96),
    (Pattern.REGULAR, 3, 96),
)
"""Pattern, R and lines. With 96 of the 126 lines, chest wall and back fold over."""
AORTA_PLANES = (((-4, -34, 15), (0, 0, 1)), ((0, 0, 79), (0.12, 1, 0)), ((4, 34, 0), (0, 0, -1)))
"""Point and normal in the phantom's ascending aorta, arch and descending aorta."""


def describe(scores: VelocityScores, nrmse: float | None = None) -> str:
    text = f"RelErr {scores.relative_error:.3f}, slope {scores.slope:.3f}, AngErr {scores.angle_deg:.1f}"
    return text if nrmse is None else f"{text}, nRMSE {nrmse:.3f}"


def phantom(data: Path, model: str) -> None:
    for rate in (10, 30, 50):
        scan, truth = simulate_scan(Protocol(matrix=(56, 84, 24), frames=20, rate=rate, seed=rate, offset_cm_s=2))
        result = reconstruct(scan, model=model)
        print(
            f"phantom, R = {rate}:",
            describe(score_velocity(*(each[:, :, truth.roi] for each in (result.velocity, truth.velocity)))),
        )
        for point, normal in AORTA_PLANES:
            found, true = (
                flow_through_plane(each, point, 17, normal, snap=False).summary()
                for each in (result, replace(result, velocity=truth.velocity, velocity_error_cm_s=0 * truth.velocity))
            )
            print(
                " ",
                ", ".join(
                    f"{name} {found[name] / true[name] - 1:+.1%}" for name in ("net_volume_ml", "peak_velocity_cm_s")
                ),
            )


def stress(data: Path, model: str) -> None:
    for name in CASES:
        figures = []
        for rate in (10, 30):
            scan, images, lumen = stress_scan(name, rate)
            solved = reconstruct(scan, model=model, directions="none").images
            found, true = (
                np.linalg.norm(flow_phase(each[:, :, lumen]), axis=0) * VENC_CM_S / np.pi for each in (solved, images)
            )
            peaks = [each.reshape(len(each), -1, lumen.shape[2]).max((0, 1)).mean() for each in (found, true)]
            figures.append(
                f"R = {rate}: peak {peaks[0]:.1f} of {peaks[1]:.0f}, rms {np.sqrt(np.square(found - true).mean()):.1f}"
            )
        print(f"{name} (cm/s): {'; '.join(figures)}")


def chest(data: Path, model: str) -> None:
    for case in chest_cases.CASES:
        result = reconstruct(chest_cases.chest_scan(data, case), model=model)
        print(f"chest, {case}: {chest_cases.score_chest(result, data)}")


def thorax(data: Path, model: str) -> None:
    for name, maps in (("estimated", None), ("true", data / "thorax" / "maps.npy")):
        images = reconstruct(data / "thorax" / "scan.h5", model=model, coil_maps=maps).images
        print(f"thorax, {name} maps: {describe(*score_thorax(images, data))}")


def in_vivo(data: Path, model: str) -> None:
    images = in_vivo_images(data)
    for pattern, rate, lines in IN_VIVO_CASES:
        for seed in range(3):
            result = reconstruct(in_vivo_scan(images, pattern, rate, seed, lines)[0], model=model, directions="none")
            errors = [f"{name} {peak:+.1%}, {net:+.1%}" for name, (peak, net) in flow_errors(result, images).items()]
            print(f"in vivo, {pattern}, {lines} lines, seed {seed}: peak flow and net volume:", "; ".join(errors))


if __name__ == "__main__":
    parts = {"chest": chest, "thorax": thorax, "in-vivo": in_vivo, "stress": stress, "phantom": phantom}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of reference data")
    parser.add_argument("--model", default="default")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments.data, arguments.model)
