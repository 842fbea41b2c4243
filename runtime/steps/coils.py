"""Steps that calibrate or mix the coils of a scan."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.fft
from pydantic import PositiveInt

from flowinfer.runtime.data.ownership import owned
from flowinfer.runtime.data.readouts import joined_heads
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.solve.calibration import has_calibration
from flowinfer.runtime.sorting.held import gather
from flowinfer.runtime.steps.base import Context, Step

FAULTY_NOISE_RATIO = 4.0
"""Without a noise scan, a coil counts as faulty if its noise is this many times the median coil's."""
MIN_NOISE_VARIANCE = 1e-2
"""This share of the median coil's variance keeps a dead coil, or a short noise scan, from unbounded gain."""
EDGE_READOUTS = 2000
"""At most this many readouts at the edge of k-space stand in for a noise scan."""
MIN_COILS_TO_COMPARE = 3
MIN_SAMPLES_PER_COIL = 10
"""A covariance from fewer samples is too uncertain to invert."""
COVARIANCE_FLOOR = 1e-4
"""This share of the median coil's power is added to each coil's, so that the covariance can be inverted."""
PIECE_READOUTS = 256
"""The samples are worked through in pieces of this many readouts, which stay in the cache."""


class CoilStep(Step):
    takes = gives = Scan
    activity = "coils"


def _mix(scan: Scan, matrices: np.ndarray) -> Scan:
    """Apply ``matrices (X, K, C)``, or one ``(K, C)`` for all planes, to the samples and the maps."""
    matrices = matrices.astype(np.complex64)
    kept = matrices.shape[-2]

    def mixed(values: np.ndarray) -> np.ndarray:
        """Turn ``(n, C, X)`` into ``(n, K, X)``."""
        return matrices @ values if matrices.ndim == 2 else (matrices @ values.T.copy()).T

    samples = owned(scan.samples[:, :kept])
    for start in range(0, len(samples), PIECE_READOUTS):
        piece = slice(start, start + PIECE_READOUTS)
        samples[piece] = mixed(scan.samples[piece])
    maps = scan.maps
    if maps is not None:
        coils, *volume = maps.shape
        rows = maps.reshape(coils, -1, volume[-1]).swapaxes(0, 1)
        maps = np.ascontiguousarray(mixed(rows).swapaxes(0, 1)).reshape(kept, *volume)
    calibration = scan.calibration and (mixed(scan.calibration[0]), scan.calibration[1])
    return replace(scan, samples=samples, maps=maps, calibration=calibration)


class CalibrateFromReference(CoilStep):
    """Where the image data cannot give coil maps, take them from reference lines that were acquired apart."""

    def process(self, scan: Scan) -> Iterator[Scan]:
        context, coils = self.context, scan.samples.shape[1]
        own_slice = scan.acquired.frame_heads["idx"]["slice"][0]
        blocks = [
            block.where(block.head["idx"]["slice"] == own_slice)
            for block in context.reference
            if block.data.shape[1] == coils
        ]
        if (
            scan.maps is not None
            or not sum(map(len, blocks))
            or has_calibration(scan.sampling)
            or not self._shares_view()
        ):
            yield scan
            return
        counters, plane = joined_heads(block.head for block in blocks)["idx"], scan.sampling.shape[2:]
        # Their numbering is their own. A centre that is a line off only tilts the phase of all maps alike.
        steps = np.array([counters["kspace_encode_step_2"], counters["kspace_encode_step_1"]], np.int64).T
        offsets = (steps - (steps.min(0) + steps.max(0) + 1) // 2) * (-1 if context.is_mirrored else 1)
        points = offsets + np.array(plane) // 2
        flat = np.ravel_multi_index(tuple(points.T), plane, mode="clip")
        # Other encodings' lines have other phases, and are not averaged in.
        is_used = ((points >= 0) & (points < plane)).all(1)
        encoding = counters[scan.acquired.reading.encoding_counter]
        is_used &= encoding == encoding.min()
        index = np.unique(flat[is_used])
        peak = max(float(np.abs(block.data).max(initial=0)) for block in blocks) or 1.0
        samples = gather(blocks, np.where(is_used, np.searchsorted(index, flat), -1), peak)
        yield replace(scan, calibration=(samples, Sampling((1, 1, *plane), index))).noted(
            "the coil maps come from the separate reference lines"
        )

    def _shares_view(self) -> bool:
        """Whether all encoding spaces have one field of view."""
        texts = (self.context.header.texts(f"encoding/encodedSpace/fieldOfView_mm/{axis}") for axis in "yz")
        return all(len({text.removesuffix(".0") for text in each}) == 1 for each in texts)


class WhitenNoise(CoilStep):
    """Make the coils' noise equal and independent, at the level of the median coil."""

    def process(self, scan: Scan) -> Iterator[Scan]:
        covariance = self.context.noise.get(scan.samples.shape[1])
        if covariance is not None and (level := np.median(covariance.diagonal().real)) > 0:
            variances, vectors = np.linalg.eigh(covariance / level)
            whitening = vectors / np.sqrt(np.maximum(variances, MIN_NOISE_VARIANCE)) @ vectors.conj().T
            yield _mix(scan, whitening).recorded(noise_whitened=True)
            return
        if self.context.noise:
            scan = scan.warned("the noise readouts are empty or from other coils, so they were not used")
        elif self.context.header.noise_measurement_id:
            scan = scan.noted(
                "the noise measurement that the header names is not at hand: no whitening; see --noise-scan"
            )
        # A challenge case is scored against images of its coils as they are.
        yield scan if scan.acquired.case else _quieten_faulty_coils(scan)


def _quieten_faulty_coils(scan: Scan) -> Scan:
    """Take as a coil's noise what the others do not explain in the outer quarter of k-space."""
    _, _, partitions, lines = scan.sampling.shape
    _, _, kz, ky = scan.sampling.coordinates
    _, coils, readout = scan.samples.shape
    count = min(EDGE_READOUTS, 1 + len(ky) // 4)
    outer = np.argsort(np.hypot(kz / partitions - 0.5, ky / lines - 0.5))[-count:]
    # An unshifted transform has the high frequencies in its middle.
    edge = scipy.fft.fft(scan.samples[outer])[..., readout // 4 : readout - readout // 4]
    values = edge.swapaxes(0, 1).reshape(coils, -1)
    covariance = values.astype(np.complex128) @ values.conj().T
    floor = COVARIANCE_FLOOR * np.median(covariance.diagonal().real)
    if coils < MIN_COILS_TO_COMPARE or values.shape[1] < MIN_SAMPLES_PER_COIL * coils or not floor:
        return scan
    deviations = np.linalg.inv(covariance + floor * np.eye(coils)).diagonal().real ** -0.5
    ratios = deviations / np.median(deviations)
    is_faulty = ratios > FAULTY_NOISE_RATIO
    if not is_faulty.any():
        return scan
    note = f"coil(s) {', '.join(map(str, np.flatnonzero(is_faulty)))} are very noisy, and were weighted down"
    return _mix(scan, np.diag(np.where(is_faulty, 1 / ratios, 1))).noted(note)


class CompressCoils(CoilStep):
    """Keep the strongest coil combinations of each plane along the readout (Zhang et al., MRM 2013).

    A plane sees few of a large array's coils, so little is lost. A 2D scan is one plane.
    """

    def __init__(self, context: Context, *, coils: PositiveInt = 16) -> None:
        super().__init__(context)
        self._coils = coils

    def process(self, scan: Scan) -> Iterator[Scan]:
        if scan.samples.shape[1] <= self._coils:
            yield scan
            return
        _, coils, readout = scan.samples.shape
        grams = np.zeros((readout, coils, coils), np.complex128)
        for start in range(0, len(scan.samples), PIECE_READOUTS):
            planes = scan.samples[start : start + PIECE_READOUTS].transpose(2, 0, 1).copy()
            grams += planes.swapaxes(1, 2) @ planes.conj()
        is_2d = scan.sampling.shape[2] == 1
        vectors = np.linalg.eigh(grams.sum(0) if is_2d else grams)[1]
        matrices = vectors[..., -self._coils :].conj().swapaxes(-1, -2)
        yield _mix(scan, matrices if is_2d else _aligned(matrices, grams))


def _aligned(matrices: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Turn each plane's combinations ``(X, K, C)`` among themselves, so that the maps stay smooth along the readout.

    Each plane's become as like as they can be to those that serve the whole scan.
    """
    shared = np.linalg.eigh(grams.sum(0))[1][:, -matrices.shape[1] :].conj().T
    left, _, right = np.linalg.svd(shared @ matrices.conj().swapaxes(1, 2))
    return left @ right @ matrices
