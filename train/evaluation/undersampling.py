"""Undersample a fully sampled scan, with one of our patterns or with the user's own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.data.series import Scan
from flowinfer.runtime.errors import FlowError, explained
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.array_files import READ_ERRORS, open_array
from flowinfer.runtime.readers.inputs import case_label
from flowinfer.train.data.recorded import FULL_RATE
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern

MASK_SUFFIXES = (".npy", ".mat", ".cfl", ".hdr")
OF_ONE_SCAN = ("measurement", "coil_maps", "noise_scan", "venc", "directions")
"""These reading options describe the fully sampled scan, and not the one that lends its pattern."""
UNSHIFTED_RATIO = 2
"""No scan samples the corners of k-space this many times as densely as the centre."""


def is_fully_sampled(scan: Scan) -> bool:
    """Say whether the scan can be its own reference. One thin frame would spoil it, whatever the others hold."""
    return bool(scan.sampling.frame_rates.max() < FULL_RATE)


@dataclass(frozen=True)
class DrawnPattern:
    pattern: Pattern
    rate: float
    seed: int

    @property
    def name(self) -> str:
        return str(self.pattern)

    @property
    def title(self) -> str:
        return f"R = {self.rate:g}"

    def mask_for(self, scan: Scan) -> np.ndarray:
        rng = np.random.default_rng([self.seed, round(self.rate)])
        mask = sampling_mask(self.pattern, scan.sampling.shape, self.rate, rng)
        if not (mask & scan.sampling.mask).any((2, 3)).all():
            raise FlowError(f"R = {self.rate:g} leaves a frame without samples; lower --rates")
        return mask


@dataclass(frozen=True)
class OwnPattern:
    name: str
    values: np.ndarray
    """Boolean, with the lines along the last axis that is longer than 1."""
    follows_counters: bool
    """Whether it is numbered like the scanner's lines. The pattern of a raw file is on the solver's grid already."""

    @property
    def title(self) -> str:
        return self.name

    @classmethod
    def read(cls, path: Path, **reading: Any) -> "OwnPattern":
        """Read a mask, or take the pattern of an undersampled scan, which is read with the keywords in ``reading``."""
        with explained(f"cannot take the sampling from {path}", FlowError, *READ_ERRORS):
            if path.suffix.lower() not in MASK_SUFFIXES or case_label(path):
                shared = {name: value for name, value in reading.items() if name not in OF_ONE_SCAN}
                first_series, *_ = read_scans(path, **shared)
                return cls(path.name, first_series.sampling.mask, follows_counters=False)
            values = _read_mask(path)
            if values.dtype.kind not in "biuf" or not values.any() or (values % 1).any() or values.min() < 0:
                raise FlowError("a mask holds 1 where a readout is acquired, and 0 elsewhere")
        return cls(path.name, values > 0, follows_counters=True)

    def mask_for(self, scan: Scan) -> np.ndarray:
        mask = self._on_grid(scan.sampling.shape)
        density = mask.mean((0, 1))
        middle = tuple(slice(size // 2 - size // 8, size // 2 + size // 8 + 1) for size in density.shape)
        if np.fft.fftshift(density)[middle].mean() > UNSHIFTED_RATIO * density[middle].mean():
            raise FlowError(f"{self.name} is densest at its edges; put the centre of k-space at size // 2")
        if self.follows_counters and scan.acquired.reading.fourier == "mirrored":
            kz, ky = ((2 * (size // 2) - np.arange(size)) % size for size in density.shape)
            mask = mask[:, :, kz[:, None], ky]
        if not (mask & scan.sampling.mask).any((1, 2, 3)).all():
            raise FlowError(f"{self.name} leaves an encoding without samples")
        return mask

    def _on_grid(self, shape: tuple[int, int, int, int]) -> np.ndarray:
        """Return the mask as ``(V, T, Z, Y)``. A file may have more or fewer axes of size 1 than that."""
        encodings, frames, *plane = shape
        if self.values.shape == (encodings, 1, *plane):
            return np.broadcast_to(self.values, shape)
        for leading in ((encodings, frames), (1, frames), (1, 1)):
            if self.values.squeeze().shape == tuple(size for size in (*leading, *plane) if size > 1):
                return np.broadcast_to(self.values.reshape(*leading, *plane), shape)
        raise FlowError(
            f"the sampling of {self.name} has the shape {self.values.shape}, but the scan has (encodings, frames, "
            f"partitions, lines) = {shape}; a mask may leave out the first two, "
            "and MATLAB and BART order them backwards"
        )


Undersampling = DrawnPattern | OwnPattern


def undersample(scan: Scan, undersampling: Undersampling) -> Scan:
    """Return the scan with only those of its samples that the pattern takes."""
    keep = undersampling.mask_for(scan)[scan.sampling.coordinates]
    acquired = replace(scan.acquired, sampling=scan.sampling.where(keep))
    return replace(scan, samples=scan.samples[keep], acquired=acquired)


def _read_mask(path: Path) -> np.ndarray:
    """Return the array of a NumPy, BART or MATLAB file, with the axes of the last two reversed."""
    if path.suffix.lower() == ".npy":
        return np.asarray(np.load(path))
    if path.suffix.lower() != ".mat":
        with open_array(path, file_kinds.BART) as array:
            return np.abs(array.values)
    if h5py.is_hdf5(path):
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            arrays = [item[()] for item in file.values() if isinstance(item, h5py.Dataset)]
    else:
        arrays = [value.T for value in scipy.io.loadmat(path).values() if isinstance(value, np.ndarray)]
    arrays = [array for array in arrays if array.size > 1]
    if len(arrays) != 1:
        raise FlowError(f"it holds {len(arrays)} arrays; save the mask alone")
    return np.asarray(arrays[0])
