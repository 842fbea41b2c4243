"""Steps that calibrate or mix the coils of a scan."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.fft
from pydantic import PositiveInt

from flowinfer.runtime.data.readouts import joined_heads
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.coil_maps import estimate_maps, has_calibration
from flowinfer.runtime.steps.accumulate import gather
from flowinfer.runtime.steps.base import Context, Scan, Step

FAULTY_NOISE_RATIO = 4.0
"""Without a noise scan, a coil counts as faulty if its noise is this many times the median coil's."""


class CoilStep(Step):
    takes = gives = Scan
    activity = "coils"


def _mix(scan: Scan, matrices: np.ndarray) -> Scan:
    """Apply ``matrices (X, K, C)``, or one for all planes, to the samples and the maps."""
    matrices = matrices.astype(np.complex64)
    kept, readouts = matrices.shape[-2], scan.samples.transpose(1, 2, 0)
    for start in range(0, len(readouts), 256):  # In place, and in pieces that stay in the cache.
        piece = readouts[start : start + 256]
        piece[:, :kept] = matrices @ piece if matrices.ndim == 2 else (matrices @ piece.T.copy()).T
    maps = scan.maps
    if maps is not None:
        maps = (matrices @ maps.reshape(*maps.shape[:2], -1)).reshape(len(maps), kept, *maps.shape[2:])
    return replace(scan, samples=scan.samples[..., :kept], maps=maps)


class CalibrateFromReference(CoilStep):
    """Where the image data cannot give coil maps, take them from reference lines that were acquired apart."""

    def process(self, scan: Scan) -> Iterator[Scan]:
        context, coils = self.context, scan.samples.shape[2]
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
        is_used &= (
            counters[context.attributes["encoding_counter"]] == counters[context.attributes["encoding_counter"]].min()
        )
        index = np.unique(flat[is_used])
        peak = max(float(np.abs(block.data).max(initial=0)) for block in blocks) or 1.0
        samples = gather(blocks, np.where(is_used, np.searchsorted(index, flat), -1), peak)
        context.notes.append("the coil maps come from the separate reference lines")
        yield replace(scan, maps=estimate_maps(samples.swapaxes(1, 2), Sampling((1, 1, *plane), index)))

    def _shares_view(self) -> bool:
        """Whether all encoding spaces have one field of view."""
        texts = (self.context.header.texts(f"encoding/encodedSpace/fieldOfView_mm/{axis}") for axis in "yz")
        return all(len({text.removesuffix(".0") for text in each}) == 1 for each in texts)


class WhitenNoise(CoilStep):
    """Make the coils' noise equal and independent, at the level of the median coil."""

    def process(self, scan: Scan) -> Iterator[Scan]:
        covariance = self.context.noise.get(scan.samples.shape[2])
        usable = covariance is not None and np.median(covariance.diagonal().real) > 0
        self.context.attributes["noise_whitened"] = usable
        if covariance is None or not usable:
            if self.context.noise:
                self.context.warnings.append("the noise readouts are empty or from other coils, so they were not used")
            elif self.context.header.noise_measurement_id:
                self.context.notes.append(
                    "the noise measurement that the header names is not at hand: no whitening; see --noise-scan"
                )
            yield self._quieten_faulty_coils(scan)
            return
        variances, vectors = np.linalg.eigh(covariance / np.median(covariance.diagonal().real))
        # The floor keeps a dead coil, or too short a noise scan, from being amplified without bound.
        yield _mix(scan, vectors / np.sqrt(np.maximum(variances, 1e-2)) @ vectors.conj().T)

    def _quieten_faulty_coils(self, scan: Scan) -> Scan:
        """Take as a coil's noise what the others do not explain at the edge of k-space."""
        (_, _, partitions, lines), (_, _, kz, ky) = scan.sampling.shape, scan.sampling.coordinates
        outer = np.argsort(np.hypot(kz / partitions - 0.5, ky / lines - 0.5))[-min(2000, 1 + len(ky) // 4) :]
        readout, _, coils = scan.samples.shape
        values = scipy.fft.fft(scan.samples[:, outer], axis=0)[readout // 4 : readout - readout // 4].reshape(-1, coils)
        covariance = values.T.astype(np.complex128) @ values.conj()
        if coils < 3 or len(values) < 10 * coils or not (floor := 1e-4 * np.median(covariance.diagonal().real)):
            return scan
        deviations = np.linalg.inv(covariance + floor * np.eye(coils)).diagonal().real ** -0.5
        ratios = deviations / np.median(deviations)
        if not len(faulty := np.flatnonzero(ratios > FAULTY_NOISE_RATIO)) or scan.acquired.case:
            return scan
        self.context.notes.append(f"coil(s) {', '.join(map(str, faulty))} are very noisy, and were weighted down")
        return _mix(scan, np.diag(np.where(ratios > FAULTY_NOISE_RATIO, 1 / ratios, 1)))


class CompressCoils(CoilStep):
    """Keep each slab's strongest coil combinations. A plane sees few of a large array's coils, so little is lost."""

    def __init__(self, context: Context, *, coils: PositiveInt = 16) -> None:
        super().__init__(context)
        self._coils = coils

    def process(self, scan: Scan) -> Iterator[Scan]:
        if scan.samples.shape[2] <= self._coils:
            yield scan
            return
        pieces = (scan.samples[:, start : start + 1024].copy() for start in range(0, scan.samples.shape[1], 1024))
        grams = sum((piece.swapaxes(1, 2) @ piece.conj()).astype(np.complex128) for piece in pieces)
        vectors = np.linalg.eigh(np.sum(grams, 0) if scan.sampling.shape[2] == 1 else grams)[1]
        yield _mix(scan, vectors[..., -self._coils :].conj().swapaxes(-1, -2))
