"""The chest scans, which have real anatomy, as they are and with more noise or with spikes."""

from dataclasses import dataclass, replace
from pathlib import Path

import ismrmrd
import numpy as np
import scipy.ndimage
from reference_cases import magnitude_nrmse

from flowinfer.runtime import Result
from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.readouts import RawScan, Readouts, flag_mask
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.train.evaluation.scores import VelocityScores, score_velocity
from flowinfer.train.simulation.coils import complex_noise

CASES = ("gated", "snr-8", "spikes", "folded", "breathing")
ADDED_NOISE = 2.29
"""This many times the scan's own noise takes its SNR from 20 to 8."""
INTERVAL_90 = 1.645


@dataclass(frozen=True)
class ChestScores:
    velocity: VelocityScores
    nrmse: float
    net_volume_errors: np.ndarray
    """One for each cut of the aorta across the readout that carries over half the largest flow."""
    within_interval: float
    """The share of the aorta's velocities whose truth lies in the stated 90% interval."""

    def __str__(self) -> str:
        errors = np.abs(self.net_volume_errors)
        return (
            f"RelErr {self.velocity.relative_error:.3f}, slope {self.velocity.slope:.3f}, nRMSE {self.nrmse:.3f}, "
            f"net volume {np.median(errors):.1%} (worst {errors.max():.1%}), in interval {self.within_interval:.0%}"
        )


def chest_scan(data: Path, case: str) -> RawScan:
    """Read one of the ``CASES`` into memory."""
    with open_scan(data / "chest" / f"{case if case in ('folded', 'breathing') else 'gated'}.h5") as scan:
        blocks = list(scan.blocks)
    head, samples = (np.concatenate([getattr(block, part) for block in blocks]) for part in ("head", "data"))
    rng = np.random.default_rng(0)
    if case == "snr-8":
        sigma = float(np.load(data / "chest" / "truth.npz")["noise_sigma"])
        samples += ADDED_NOISE * sigma * 2**0.5 * complex_noise(samples.shape, rng)
    if case == "spikes":
        is_noise = head["flags"] & flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
        for row in rng.choice(np.flatnonzero(is_noise == 0), 3):
            samples[row, :, rng.integers(samples.shape[2])] += np.abs(samples).max() / 2
    return replace(scan, blocks=[Readouts(head, samples)])


def score_chest(result: Result, data: Path) -> ChestScores:
    """Score the images of ``result``, before any phase correction, in the aorta."""
    with np.load(data / "chest" / "truth.npz") as file:
        roi, truth = file["roi"], file["images_in_roi"]
    cut = (roi.shape[1] - result.mask.shape[1]) // 2
    roi = roi[:, cut : roi.shape[1] - cut]
    images = result.images[:, :, roi]
    phase, true_phase = flow_phase(images), flow_phase(truth)

    within_plane = np.zeros((3, 3, 3), bool)
    within_plane[..., 1] = scipy.ndimage.generate_binary_structure(2, 1)
    cuts = scipy.ndimage.label(roi, within_plane)[0][roi]
    sums, true_sums = (np.bincount(cuts, each[0].sum(0)) for each in (phase, true_phase))
    is_large = np.abs(true_sums) > np.abs(true_sums).max() / 2

    within = np.nan
    if result.velocity_error_cm_s is not None and result.acquired:
        error_cm_s = np.tensordot(result.acquired.encoding.cm_s_per_rad, phase - true_phase, 1)
        within = (np.abs(error_cm_s) <= INTERVAL_90 * result.velocity_error_cm_s[:, :, roi]).mean()
    volume_errors = sums[is_large] / true_sums[is_large] - 1
    return ChestScores(score_velocity(phase, true_phase), magnitude_nrmse(images, truth), volume_errors, float(within))
