"""The coil sensitivities that reference lines allow in each voxel (ESPIRiT; Uecker et al., MRM 2014).

Regular undersampling turns any error of the maps into coherent ghosts, and fat that folds over is ten times as bright
as the lungs. Smooth fields are not exact enough for that. These subspaces are, as they assume nothing of the body.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from flowinfer.runtime.data.fourier import TINY, resize_centred
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.calibration import scaled_centre
from flowinfer.runtime.solve.scan_maps import MIN_COILS_TO_UNFOLD
from flowinfer.runtime.solve.smooth_fields import cosines, positions
from flowinfer.runtime.solve.wide_maps import ScanMaps

KERNEL_2D = (1, 7, 7)
KERNEL_3D = (4, 5, 2)
"""The points along kz and ky, and the cosines along X."""
MAX_BLOCK = (20, 32)
MIN_BLOCK = (6, 11)
"""Fewer partitions or lines than this leave the subspaces less exact than the smooth fields."""
GROUP_PLANES = 4
GROUP_HALO = 2
"""Coils change much along a slab, so a few planes are calibrated at a time, with some neighbours on each side."""
SPAN_X = 1.1
FLOOR = 1e-5
NOISE_RATIO = 5
"""A direction among the patches is signal if it has this share of the strongest's energy, and stands out of noise."""
SQUARINGS = 7
"""The operator is squared this often, which parts an eigenvalue of 1 from those just below it."""
FURTHER_2D = 1
FURTHER_3D = 2
"""The sets of maps beside the first. A slab may fold along both Y and Z."""
FADE = (0.98, 0.996)
"""A further set fades in between these eigenvalues. Whatever the reference lines hold has an eigenvalue of 1."""
KEPT = 0.02
"""This share of the smooth maps is added, and takes over in air, where no sensitivity is allowed."""
VOXELS_AT_ONCE = 2048
"""Each voxel has a matrix, so only about this many are held at a time."""


@dataclass(frozen=True)
class SubspaceMaps:
    """Smooth maps, and the reference lines that correct and complete them."""

    smooth: ScanMaps
    kspace: np.ndarray
    """The fully sampled centre, ``(Z, Y, C, X)``."""

    def __call__(self, x: slice = slice(None)) -> np.ndarray:
        """Return the maps ``(C, Z, sets * Y, X)`` of the readout positions ``x``.

        The first set fills the field of view. The others lie beyond it, each where it folds onto its own voxel.
        """
        partitions, lines, readout = self.smooth.shape
        guess, planes = np.moveaxis(self.smooth.in_view(x), 0, -1), np.arange(readout)[x]
        size, kernel, further = (
            (readout, KERNEL_2D, FURTHER_2D) if partitions == 1 else (GROUP_PLANES, KERNEL_3D, FURTHER_3D)
        )
        sets = np.empty((partitions, (1 + further) * lines, *guess.shape[2:]), np.complex64)
        for first in np.unique(planes // size) * size:
            known = slice(max(first - GROUP_HALO, 0), first + size + GROUP_HALO)
            series, basis = _calibrate(self.kspace[..., known], kernel)
            group = np.flatnonzero(planes // size == first // size)
            for piece in np.array_split(group, min(len(group), 1 + len(group) * partitions * lines // VOXELS_AT_ONCE)):
                operator = _operator(series, basis[planes[piece] - known.start], (partitions, lines))
                sets[:, :, piece] = _sets(operator, guess[:, :, piece], further)
        return np.roll(np.moveaxis(sets, -1, 0), sets.shape[1] // 2 - lines // 2, 2)


def with_subspaces(smooth: ScanMaps, samples: np.ndarray, sampling: Sampling) -> SubspaceMaps | ScanMaps:
    """Correct ``smooth`` maps from the fully sampled centre of ``samples (N, C, X)``, unless that is too small."""
    # A slab has few reference lines along each axis, so that smooth maps serve it better as long as nothing folds.
    if smooth.shape[0] > 1 and smooth.beyond is None:
        return smooth
    block = _full_block(sampling.mask.max((0, 1)))
    if block is None or samples.shape[1] < MIN_COILS_TO_UNFOLD:
        return smooth
    return SubspaceMaps(smooth, scaled_centre(samples, sampling, block)[0])


def _calibrate(kspace: np.ndarray, kernel: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the series ``(lags along kz, lags along ky, terms, terms, C, C)`` and its basis ``(X, terms)``.

    Cosines along X stand in for the usual points along kx, so that any few readout positions can be calibrated.
    """
    partitions, lines, coils, readout = kspace.shape
    height, width, terms = np.minimum(kernel, ((partitions + 1) // 2, (lines + 1) // 2, readout)).tolist()
    basis = np.linalg.qr(cosines(positions(readout), terms, SPAN_X))[0]
    projector = _signal_projector(kspace, (height, width), basis)
    series = np.zeros((2 * height - 1, 2 * width - 1, terms, terms, coils, coils), np.complex64)
    for z, y in np.ndindex(height, width):
        series[z : z + height, y : y + width] += projector[:, z, y, :, :, ::-1, ::-1].transpose(3, 4, 0, 2, 1, 5)
    return series / (height * width), _unit(basis)


def _operator(series: np.ndarray, basis: np.ndarray, plane: tuple[int, int]) -> np.ndarray:
    """Return a matrix for each voxel, ``(Z, Y, X, C, C)``, which keeps the sensitivities that are allowed there."""
    operator = np.tensordot(_pairs(basis), series, ((1, 2), (2, 3)))
    for size in reversed(plane):
        lags = np.arange(operator.shape[2]) - operator.shape[2] // 2
        waves = np.exp(2j * np.pi * np.outer(positions(size), lags)).astype(np.complex64)
        operator = np.tensordot(waves, operator, (1, 2))
    return operator


def _full_block(acquired: np.ndarray) -> tuple[int, int] | None:
    """Return the size of the largest centred block of ``acquired (Z, Y)`` that has no hole."""
    most_z, most_y = np.minimum(acquired.shape, MAX_BLOCK).tolist()
    sizes = [(z, y) for z in range(min(MIN_BLOCK[0], most_z), most_z + 1) for y in range(MIN_BLOCK[1], most_y + 1)]
    return max((size for size in sizes if resize_centred(acquired, size).all()), key=np.prod, default=None)


def _signal_projector(kspace: np.ndarray, kernel: tuple[int, int], basis: np.ndarray) -> np.ndarray:
    """Return the projector onto the patches of ``kspace (Z, Y, C, X)``, with the axes ``(terms, kz, ky, C)`` twice."""
    patches = np.lib.stride_tricks.sliding_window_view(kspace, kernel, (0, 1)).transpose(3, 4, 5, 2, 0, 1)
    shape = (basis.shape[1], *patches.shape[1:4])
    patches = patches.reshape(len(basis), np.prod(shape[1:]), -1)
    gram = np.tensordot(_pairs(basis), patches @ patches.conj().swapaxes(1, 2), (0, 0))
    energies, vectors = scipy.linalg.eigh(gram.swapaxes(1, 2).reshape(np.prod(shape), -1), driver="evd")
    # Only as many directions as there are patches hold anything. The weakest third of them is taken for noise.
    filled = energies[-len(patches) * patches.shape[2] :]
    signal = vectors[:, energies > max(FLOOR * energies[-1], NOISE_RATIO * filled[len(filled) // 3])]
    return (signal @ signal.conj().T).reshape(shape * 2)


def _sets(operator: np.ndarray, guess: np.ndarray, further: int) -> np.ndarray:
    """Return ``(Z, sets * Y, X, C)``: the allowed maps nearest to ``guess (Z, Y, X, C)``, and ``further`` ones.

    Powers of the ``operator`` find its leading eigenvectors many times faster than a decomposition of each voxel's.
    """
    for _ in range(SQUARINGS):
        # The offset keeps vanishing values from turning subnormal, which processors are slow at.
        operator = operator @ operator + 1e-9
    found = _unit(_applied(operator, guess) + KEPT * guess)
    sets = [found]
    for _ in range(further):
        # This leaves P G P, where P projects out the set that was found last.
        image = _applied(operator, found)
        image -= found * (np.vecdot(found, image) / 2)[..., None]
        pair = np.stack([found, image], -1)
        operator = operator - pair @ pair[..., ::-1].conj().swapaxes(-1, -2)
        strongest = np.einsum("...cc->...c", operator).real.argmax(-1)
        found = np.take_along_axis(operator, strongest[..., None, None], -1)[..., 0]
        for _ in range(2):
            found = _applied(operator, _unit(found))
        eigenvalue = np.linalg.norm(found, axis=-1, keepdims=True) ** (1 / 2**SQUARINGS)
        found = _unit(found)
        sets.append(found * np.clip((eigenvalue - FADE[0]) / (FADE[1] - FADE[0]), 0, 1))
    return np.concatenate(sets, 1)


def _pairs(basis: np.ndarray) -> np.ndarray:
    return (basis[:, :, None] * basis[:, None]).astype(np.complex64)


def _applied(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors).real + TINY)[..., None]
