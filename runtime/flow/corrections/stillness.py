"""Which voxels may be static tissue: those whose phase changes neither over the frames nor from voxel to voxel."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.corrections.unwrapping import neighbour_pairs, wrapped

MIN_FRAMES = 3
"""A second difference over time needs three frames."""
STILL_RAD = 0.02
"""A phase that varies by less than this is static, however clean the scan is."""
MAX_VARIANCE_RAD2 = 0.25
"""A phase that varies by more than this is of no use to the fit, even if only noise moves it."""
FLOW_RAD = 0.05 * np.pi
"""A phase that pulses by this much, or stands this far off its surroundings, is flow."""
STEEPEST_RAD_PER_IMAGE = 1.5 * np.pi
"""A phase that would change by more than this over the width of the image is shear, and no offset."""
STEEP_IN_MEDIANS = 4
"""So is one that is this many times as steep as most."""
WALL_SHEAR_RAD, MOST_SIDES = 0.02, 0.65
"""An object is a tube if its phase changes by this much within two voxels of this share of its surface."""
SMOOTHING = (1, 3, 3)
DEVIATION_PER_MEDIAN_CURVATURE = 1 / (0.6745 * 6**0.5)
"""This turns the median absolute second difference of white noise into its standard deviation."""


@dataclass(frozen=True)
class Stillness:
    mean_rad: np.ndarray
    """``(V - 1, Z, Y, X)``, the mean over the frames."""
    smooth_rad: np.ndarray
    """The same, averaged with the steady neighbours in the slice."""
    noise_rad: float
    """The standard deviation of ``mean_rad`` in a typical steady voxel."""
    is_still: np.ndarray
    """``(Z, Y, X)``. Besides static tissue, this holds the flat middle of steady flow."""
    is_pulsing: np.ndarray

    @classmethod
    def of(cls, phases_rad: np.ndarray, magnitude: np.ndarray, signal: np.ndarray) -> "Stillness":
        """Judge ``phases_rad (V - 1, T, Z, Y, X)`` by the mean ``magnitude`` and the ``signal (Z, Y, X)``."""
        is_steady, is_pulsing = _over_the_frames(phases_rad, magnitude, signal)
        mean_rad = phases_rad.mean(1)
        noise_rad = _noise_rad(mean_rad, is_steady)
        is_still = _without_shear(mean_rad, is_steady, noise_rad)
        is_still &= ~_tubes_in_air(mean_rad, signal, is_pulsing)
        sine, cosine = (_local_mean(part(mean_rad), is_steady, SMOOTHING) for part in (np.sin, np.cos))
        return cls(mean_rad, np.where(is_steady, np.arctan2(sine, cosine), mean_rad), noise_rad, is_still, is_pulsing)


def solid(mask: np.ndarray) -> np.ndarray:
    """Return ``mask (Z, Y, X)`` without specks and thin rims: what squares of 3 x 3 voxels within a slice cover."""
    return scipy.ndimage.maximum_filter(scipy.ndimage.minimum_filter(mask, (1, 3, 3)), (1, 3, 3))


def _local_mean(values: np.ndarray, mask: np.ndarray, size: tuple[int, int, int]) -> np.ndarray:
    """Average ``values (V - 1, Z, Y, X)`` over the voxels of ``mask`` in a box. It is 0 where the box has none."""
    share = scipy.ndimage.uniform_filter(mask.astype(np.float32), size)
    return scipy.ndimage.uniform_filter(values * mask, (1, *size)) / np.where(share > 1e-3, share, np.inf)


def _tubes_in_air(mean_rad: np.ndarray, signal: np.ndarray, is_pulsing: np.ndarray) -> np.ndarray:
    """Return the objects whose phase grows from the surface inwards on most sides, as flow does from a wall."""
    inner = scipy.ndimage.minimum_filter(signal, 3)
    deeper = scipy.ndimage.minimum_filter(inner, 3)
    below = deeper & ~scipy.ndimage.minimum_filter(deeper, 3)
    surface = signal & ~inner & scipy.ndimage.maximum_filter(below, 5)
    if not surface.any():
        return surface
    objects = scipy.ndimage.label(signal)[0]
    owners = objects[surface]
    outer_rad, inner_rad = (_local_mean(mean_rad, shell, (5, 5, 5))[:, surface] for shell in (surface, below))
    is_wall = np.zeros(len(owners), bool)
    # An offset can hide that the speed grows, but not that the phase changes.
    for change in (*(inner_rad - outer_rad), *(outer_rad - inner_rad), *(np.abs(inner_rad) - np.abs(outer_rad))):
        is_sheared = change > WALL_SHEAR_RAD
        is_wall |= is_sheared & (np.bincount(owners, is_sheared) > MOST_SIDES * np.bincount(owners))[owners]
    is_wall &= ~np.isin(owners, objects[solid(is_pulsing)])
    if not is_wall.any():
        return np.zeros_like(signal)
    # Tissue that touches a tube is part of the same object, but lies nearer to a surface without shear.
    wall = np.zeros_like(signal)
    wall[surface] = is_wall
    other = surface & ~scipy.ndimage.maximum_filter(wall, 7)
    nearest = scipy.ndimage.distance_transform_cdt(~(wall | other), return_distances=False, return_indices=True)
    return wall[*nearest] & np.isin(objects, owners[is_wall])


def _over_the_frames(phases_rad: np.ndarray, magnitude: np.ndarray, signal: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the voxels whose phase varies little and only as noise does, and those in which it clearly pulses."""
    if phases_rad.shape[1] < MIN_FRAMES or not signal.any():
        return signal, np.zeros_like(signal)
    variance, roughness = np.zeros((2, *signal.shape), np.float32)
    for phase in phases_rad:
        variance += phase.var(0)
        # For white noise, second differences have 6 times the variance.
        roughness += np.square(np.diff(phase, 2, axis=0)).mean(0) / 6
    # The phase of dim tissue is noisier, and must not lose to bright steady flow for that.
    power = np.square(magnitude / magnitude.max())
    usual = np.median((variance * power)[signal])
    is_quiet = (variance <= max(np.median(variance[signal]), STILL_RAD**2)) | (variance * power <= 2 * usual)
    is_like_noise = variance <= 2 * roughness + len(phases_rad) * STILL_RAD**2
    is_pulsing = signal & (variance > FLOW_RAD**2) & ((variance * power > 10 * usual) | ~is_like_noise)
    return signal & is_quiet & is_like_noise & (variance < MAX_VARIANCE_RAD2), is_pulsing


def _noise_rad(mean_rad: np.ndarray, is_steady: np.ndarray) -> float:
    """Return the scatter along Y, from second differences, which leave out a smooth offset."""
    curvature_rad = np.diff(mean_rad, 2, axis=2)[:, is_steady[:, :-2] & is_steady[:, 1:-1] & is_steady[:, 2:]]
    if not curvature_rad.size:
        return 0.0
    return DEVIATION_PER_MEDIAN_CURVATURE * float(np.median(np.abs(curvature_rad), 1).max())


def _without_shear(mean_rad: np.ndarray, is_steady: np.ndarray, noise_rad: float) -> np.ndarray:
    if not is_steady.any():
        return is_steady
    slope_rad = _slope_rad(mean_rad, is_steady)
    usual_rad = max(STEEP_IN_MEDIANS * float(np.median(slope_rad[is_steady])), STILL_RAD)
    return is_steady & (slope_rad < max(min(usual_rad, STEEPEST_RAD_PER_IMAGE / max(is_steady.shape)), noise_rad))


def _slope_rad(mean_rad: np.ndarray, is_steady: np.ndarray) -> np.ndarray:
    """Return the steepest change per voxel ``(Z, Y, X)`` of any encoding along any axis, over three voxels each way."""
    steepest_rad = np.zeros(is_steady.shape, np.float32)
    for first, second in map(neighbour_pairs, np.flatnonzero(np.array(is_steady.shape) > 1).tolist()):
        for phase in mean_rad:
            step_rad = np.zeros_like(phase)
            step_rad[first] = wrapped(phase[second] - phase[first]) * (is_steady[first] & is_steady[second])
            np.maximum(steepest_rad, np.abs(scipy.ndimage.uniform_filter(step_rad, 3)), out=steepest_rad)
    return steepest_rad
