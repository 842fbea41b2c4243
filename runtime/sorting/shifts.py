"""Shifts that grow with the depth of breathing: fit them to repeated readouts, and undo them.

A shift is ``(3, C, X)``: voxels per unit of depth along z, y and x, for each coil and readout position. Each coil sees
its own part of the body, so this follows motion that is not rigid. C may be 1, for all coils alike.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.ndimage
import scipy.sparse

from flowinfer.runtime.data.fourier import TINY

LEVELS = 16
"""Depths are rounded to this many levels per unit, so that many readouts share one interpolation."""
LOBES = 3
"""The interpolation along the readout is Lanczos', with this many lobes. It keeps the noise nearly white."""
FIT_STEPS = 4
SMOOTHING_SHARE = 1 / 14
"""A shift is smoothed along the readout by a Gaussian whose deviation is this share of its length."""
WEAK_DAMPING = 0.02
"""This share of the mean curvature keeps a shift at 0 along an axis, or at a place, that shows nothing of it."""
PIECE_READOUTS = 1024


@dataclass(frozen=True)
class Repeats:
    """Readouts in groups whose members differ by breathing alone, as far as that can be had."""

    data: np.ndarray
    """complex64 ``(n, C, X)``."""
    group: np.ndarray
    """``(n,)``, numbered from 0 without gaps."""
    depth: np.ndarray
    frequencies: np.ndarray
    """``(2, n)``, kz and ky in radians per voxel."""


def by_level(depth: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Yield each rounded depth with the ascending numbers of readouts at it, in pieces of bounded size."""
    levels = np.rint(depth * LEVELS)
    for level in np.unique(levels):
        members = np.flatnonzero(levels == level)
        for start in range(0, len(members), PIECE_READOUTS):
            yield float(level) / LEVELS, members[start : start + PIECE_READOUTS]


def group_sums(group: np.ndarray, factors: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Return the sums ``(groups, C, X)`` of ``data (n, C, X)`` times the real ``factors (n,)``."""
    matrix = scipy.sparse.csr_array((factors.astype(np.float32), (group, np.arange(len(group)))))
    return (matrix @ data.reshape(len(data), -1).view(np.float32)).view(np.complex64).reshape(-1, *data.shape[1:])


def centred_in_groups(group: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return each depth ``(n,)`` less the mean of its group."""
    return depth - (np.bincount(group, depth) / np.bincount(group))[group]


def slope_along_x(data: np.ndarray) -> np.ndarray:
    return np.gradient(data, axis=-1) if data.shape[-1] > 1 else np.zeros_like(data)


def evening_weights(means: np.ndarray) -> np.ndarray:
    """Return weights ``(groups,)`` that keep the strongest of ``means (groups, C, X)`` from deciding a fit alone."""
    return 1 / np.maximum(np.linalg.norm(means.reshape(len(means), -1).view(np.float32), axis=1), TINY**0.5)


def shifted_back(data: np.ndarray, shift: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return ``data (n, C, X)`` as it was before it moved by ``shift``, given its ``frequencies (2, n)``."""
    if not shift.any():
        return data
    count, coils, readout = data.shape
    source = np.clip(np.arange(readout) + np.broadcast_to(shift[2], (coils, readout)), 0, readout - 1)[..., None]
    taps = np.floor(source) + np.arange(1 - LOBES, 1 + LOBES)
    weights = np.sinc(source - taps) * np.sinc((source - taps) / LOBES)
    weights /= weights.sum(-1, keepdims=True)
    columns = taps.clip(0, readout - 1).astype(np.int32) + readout * np.arange(coils, dtype=np.int32)[:, None, None]
    matrix = scipy.sparse.csr_array(
        (weights.astype(np.float32).ravel(), columns.ravel(), np.arange(0, columns.size + 1, 2 * LOBES)),
        shape=(coils * readout, coils * readout),
    )
    by_position = np.ascontiguousarray(data.reshape(count, -1).T).view(np.float32)
    moved = (matrix @ by_position).view(np.complex64).T.reshape(data.shape)
    # Across the readout, a shift is a phase that is linear in k.
    angles = np.tensordot(frequencies.T, shift[:2].astype(np.float32), 1)
    turns = np.empty(angles.shape, np.complex64)
    turns.real, turns.imag = np.cos(angles), np.sin(angles)
    return np.multiply(moved, turns, order="C")


def all_shifted_back(repeats: Repeats, shift: np.ndarray) -> np.ndarray:
    """Return the data ``(n, C, X)`` of ``repeats`` at depth 0."""
    moved = np.empty_like(repeats.data)
    for level, members in by_level(repeats.depth):
        moved[members] = shifted_back(repeats.data[members], level * shift, repeats.frequencies[:, members])
    return moved


def fit_shift(repeats: Repeats, *, per_coil: bool, caution: float = 0.0) -> np.ndarray:
    """Return the shift that makes each group's readouts most alike, by Gauss-Newton steps (Lucas and Kanade, 1981).

    A ``caution`` above 0 shrinks the shift, to ``1 / (1 + caution)`` of it where the data are clear.
    """
    group, (_, coils, readout) = repeats.group, repeats.data.shape
    counts = np.bincount(group)
    centred = centred_in_groups(group, repeats.depth)
    spread = np.bincount(group, centred**2).astype(np.float32)
    frequencies = repeats.frequencies[:, np.unique(group, return_index=True)[1], None, None]
    shift = np.zeros((3, coils if per_coil else 1, readout))
    for _ in range(FIT_STEPS):
        moved = all_shifted_back(repeats, shift)
        means, trends = group_sums(group, 1 / counts[group], moved), group_sums(group, centred, moved)
        # The change of each group's mean with a shift along z, y and x, as (C, X, 3, 2 * groups) real numbers.
        changes = -np.concatenate([1j * frequencies * means, slope_along_x(means)[None]])
        changes = np.ascontiguousarray(changes.transpose(2, 3, 0, 1)).view(np.float32)
        weighted = changes * np.repeat(evening_weights(means), 2)
        curvature = (weighted * np.repeat(spread, 2)) @ changes.swapaxes(2, 3)
        pull = weighted @ np.ascontiguousarray(trends.transpose(1, 2, 0)).view(np.float32)[..., None]
        pull = pull + curvature @ shift.transpose(1, 2, 0)[..., None]
        if not per_coil:
            curvature, pull = curvature.sum(0, keepdims=True), pull.sum(0, keepdims=True)
        curvature, pull = (
            scipy.ndimage.gaussian_filter1d(each.astype(np.float64), SMOOTHING_SHARE * readout, axis=1)
            for each in (curvature, pull)
        )
        weak = WEAK_DAMPING * curvature.diagonal(axis1=2, axis2=3).mean((1, 2))[:, None, None, None] + TINY
        damped = curvature + np.eye(3) * (caution * curvature + weak)
        shift = np.linalg.solve(damped, pull)[..., 0].transpose(2, 0, 1)
    return shift
