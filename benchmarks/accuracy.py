"""Accuracy of the default model:  python benchmarks/accuracy.py [DATA]"""

import sys
from pathlib import Path

from reference_cases import IN_VIVO_VENC_CM_S, in_vivo_scan, peak_flow_errors, score_thorax

from flowinfer.runtime import reconstruct
from flowinfer.train.scores import VelocityScores, score_velocity
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Pattern, Protocol


def describe(scores: VelocityScores) -> str:
    return f"RelErr {scores.relative_error:.3f}, slope {scores.slope:.3f}, AngErr {scores.angle_deg:.1f}"


def phantom() -> None:
    for rate in (2, 10, 30, 50):
        scan, truth = simulate_scan(Protocol(matrix=(24, 84, 24), frames=20, rate=rate, seed=rate))
        velocity = reconstruct(scan).velocity
        print(
            f"phantom, R = {rate}:",
            describe(score_velocity(velocity[:, :, truth.roi], truth.velocity[:, :, truth.roi])),
        )


def reference_data(data: Path) -> None:
    for name, maps in (("estimated", None), ("true", data / "thorax" / "maps.npy")):
        scores, nrmse = score_thorax(reconstruct(data / "thorax" / "scan.h5", coil_maps=maps).images, data)
        print(f"thorax, {name} maps: {describe(scores)}, nRMSE {nrmse:.3f}")
    for pattern in (Pattern.KT_GAUSSIAN, Pattern.INTERLEAVED):
        for seed in range(3):
            scan, velocity = in_vivo_scan(data, pattern, 8, seed)
            errors = peak_flow_errors(reconstruct(scan, venc=IN_VIVO_VENC_CM_S, directions="slice"), velocity)
            print(
                f"in vivo, {pattern}, seed {seed}: peak flow",
                *(f"{name} {error:+.1%}" for name, error in errors.items()),
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        reference_data(Path(sys.argv[1]))
    phantom()
