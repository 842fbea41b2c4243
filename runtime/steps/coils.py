"""Steps that mix the coils of a scan, and its maps with them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import PositiveInt

from flowinfer.runtime.steps.base import Context, Scan, Step


class CoilStep(Step):
    takes = gives = Scan
    activity = "coils"


def _mix(scan: Scan, matrices: list[np.ndarray]) -> Scan:
    """Apply one matrix ``(K, C)`` to each slab, in place."""
    kept = len(matrices[0])
    for slab, matrix in zip(scan.slabs(), matrices, strict=True):
        matrix = matrix.astype(np.complex64)
        scan.samples[slab, :, :kept] = scan.samples[slab] @ matrix.T
        if scan.maps is not None:
            scan.maps[slab, :kept] = np.moveaxis(np.tensordot(matrix, scan.maps[slab], (1, 1)), 0, 1)
    return replace(scan, samples=scan.samples[..., :kept], maps=None if scan.maps is None else scan.maps[:, :kept])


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
                self.context.notes.append("the noise measurement that the header names is not at hand: no whitening")
            yield scan
            return
        variances, vectors = np.linalg.eigh(covariance / np.median(covariance.diagonal().real))
        # The floor keeps a dead coil, or too short a noise scan, from being amplified without bound.
        whitening = vectors / np.sqrt(np.maximum(variances, 1e-2)) @ vectors.conj().T
        yield _mix(scan, [whitening] * len(scan.slabs()))


class CompressCoils(CoilStep):
    """Keep each slab's strongest coil combinations. A plane sees few of a large array's coils, so little is lost."""

    def __init__(self, context: Context, *, coils: PositiveInt = 16) -> None:
        super().__init__(context)
        self._coils = coils

    def process(self, scan: Scan) -> Iterator[Scan]:
        if scan.samples.shape[2] <= self._coils:
            yield scan
            return
        matrices = []
        for slab in scan.slabs():
            values = scan.samples[slab].reshape(-1, scan.samples.shape[2])
            vectors = np.linalg.eigh((values.T @ values.conj()).astype(np.complex128))[1]
            matrices.append(vectors[:, -self._coils :].conj().T)
        yield _mix(scan, matrices)
