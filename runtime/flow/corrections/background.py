"""The smooth phase that eddy currents add, fitted to static tissue (Walker et al., JMRI 1993).

Steady flow is as constant as static tissue, and may fill more of the image. So the still voxels are split into groups
that each follow one smooth surface, by random sample consensus (as in Fischer et al., MRM 2022). A group counts as
static if it lies round flow, as tissue or a bath does round a vessel. Failing that, it must not look like flow itself.

Phases are those of the encodings against the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.corrections.polynomial import Polynomials, biweight, robust_fit
from flowinfer.runtime.flow.corrections.stillness import FLOW_RAD, MIN_FRAMES, Stillness, solid
from flowinfer.runtime.flow.corrections.unwrapping import wrapped

MIN_VOXELS = 100
MIN_SHARE = 0.03
"""Static tissue must fill this share of the image."""
MIN_SPAN = 0.35
"""It must span this share of the field of view along two axes."""
SAMPLE_SIZE = 5_000
"""The fit uses between one and two times this many voxels."""
MAX_GROUPS = 4
GROUP_ORDER = 2
"""Groups are found with surfaces of at least this order, whichever order is then subtracted."""
TRIALS, TRIAL_VOXELS, JUDGING_VOXELS = 60, 8, 600
"""So many planes, each through so many random voxels, compete on so many voxels to start a group."""
PASSES = 3
WALL_VOXELS = 2
"""The fit keeps this far from flow."""
TUKEY_CUTOFF = 4.685
"""A voxel that lies more standard deviations than this from the surface has no weight."""
SMOOTHING_GAIN = 2.5
"""Averaging 3 x 3 voxels lowers the noise threefold, and by less at an edge."""
LEAST_DEVIATION_RAD = 0.012
"""However clean the scan is, static tissue may scatter by this much about the surface."""
WIDE_SHARE = 0.3
"""A group that fills this share of the image lies round flow even if it is on both sides along only one axis."""
NEGLIGIBLE_RAD = 0.015 * np.pi
WALL_SHARE = 0.6
"""A phase above ``NEGLIGIBLE_RAD`` that falls to this share at the edge of the object is flow that clings to a wall."""
OWN_EDGE_SHARE = 0.25
"""A group that reaches this share of the edge is judged by that part, as the rest may be a tube that touches it."""
USUAL_RAD, USUAL_BESIDE_FLOW_RAD, LARGEST_RAD = 0.05 * np.pi, 0.07 * np.pi, 0.25 * np.pi
"""In a group that lies round no flow, an even phase is an offset up to the first of these, or up to the second if
something else flows. One that varies over the group, as plug flow does not, is an offset up to the third."""
VARYING_SHARE = 0.8
"""A phase varies over a group if its range is this share of its mean."""


@dataclass(frozen=True)
class Background:
    offset_rad: np.ndarray
    """``(V - 1, Z, Y, X)``."""
    order: int
    static: np.ndarray
    """Boolean ``(Z, Y, X)``, the voxels that it was fitted to."""


def fit_background(stillness: Stillness, signal: np.ndarray, frames: int, order: int) -> Background | str:
    """Return the offset, or the reason why no fit is safe.

    The order is lowered where the static tissue would not pin the polynomial down.
    """
    if (count := int(stillness.is_still.sum())) < _fewest_voxels(signal):
        return f"only {count} voxels of static tissue were found, so what is constant may be steady flow"
    rng = np.random.default_rng(0)
    everywhere = _sample(signal, rng)
    reason = "the static tissue lies in too small a part of the field of view"
    plausible = []
    for group in _groups(stillness, max(order, GROUP_ORDER), rng):
        is_off = np.abs(wrapped(stillness.smooth_rad - group.offset_rad)).max(0) > max(FLOW_RAD, _cutoff_rad(stillness))
        pulsing, flow = solid(stillness.is_pulsing), solid(stillness.is_pulsing | (signal & is_off))
        if not _lies_round(group.static, pulsing) and _clings_to_wall(group.static, stillness.mean_rad, signal):
            reason = "what seems static is fastest in its middle, as steady flow is"
        elif _lies_round(group.static, flow):
            return _refitted(stillness, group, flow, signal, everywhere, order, rng)
        elif frames < MIN_FRAMES:
            reason = f"in under {MIN_FRAMES} frames, only what lies round a vessel can be taken for static"
        elif _is_too_large(group, USUAL_BESIDE_FLOW_RAD if flow.any() else USUAL_RAD):
            reason = "what seems static lies round no vessel, and is fast enough to be steady flow"
        else:
            plausible.append((group, flow))
    if not plausible:
        return reason
    group, flow = min(plausible, key=lambda each: np.abs(each[0].offset_rad[:, each[0].static]).mean())
    return _refitted(stillness, group, flow, signal, everywhere, order, rng)


def _fewest_voxels(image: np.ndarray) -> float:
    return max(MIN_VOXELS, MIN_SHARE * image.size)


def _cutoff_rad(stillness: Stillness) -> float:
    return TUKEY_CUTOFF * max(stillness.noise_rad / SMOOTHING_GAIN, LEAST_DEVIATION_RAD)


def _groups(stillness: Stillness, order: int, rng: np.random.Generator) -> Iterator[Background]:
    """Yield the groups of still voxels that are large and wide enough for a fit, the largest first."""
    left, cutoff_rad = stillness.is_still.copy(), _cutoff_rad(stillness)
    for _ in range(MAX_GROUPS):
        if left.sum() < _fewest_voxels(left):
            return
        points, patches = _sample(left, rng), scipy.ndimage.label(left)[0]
        values_rad, owners = stillness.smooth_rad[:, *points].T.astype(np.float64), patches[*points]
        fitted_rad = _best_plane(Polynomials(left.shape, 1).design(points), values_rad, owners, cutoff_rad, rng)
        # Each pass can raise the order, once the last has drawn in more of a curved offset.
        for _ in range(PASSES):
            is_near = biweight(wrapped(values_rad - fitted_rad), cutoff_rad) > 0
            # A surface that merely cuts through a patch must not be bent towards it.
            near_counts = np.bincount(owners, is_near, patches.max() + 1)
            is_on = (2 * near_counts > np.bincount(owners, minlength=len(near_counts))) | (
                near_counts == near_counts.max()
            )
            used, known = is_on[owners], is_near & is_on[owners]
            raw_rad = fitted_rad + wrapped(stillness.mean_rad[:, *points].T - fitted_rad)
            polynomials = Polynomials(left.shape, order).pinned_down(points[:, known], points[:, known], raw_rad[known])
            design = polynomials.design(points)
            weights = robust_fit(design[used], values_rad[used], fitted_rad[used], cutoff_rad)
            fitted_rad = design @ weights
        offset_rad = polynomials.image(weights)
        members = left & is_on[patches] & (np.abs(wrapped(stillness.smooth_rad - offset_rad)).max(0) < cutoff_rad)
        left &= ~members
        if members.sum() >= _fewest_voxels(members) and _is_wide(_sample(members, rng), members.shape):
            yield Background(offset_rad, polynomials.order, members)


def _best_plane(
    design: np.ndarray, values_rad: np.ndarray, patches: np.ndarray, cutoff_rad: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the values ``(n, V - 1)`` of the plane that most of ``values_rad`` lie near."""
    draws = rng.integers(len(values_rad), size=(TRIALS, TRIAL_VOXELS))
    # Every second plane comes from one connected patch, which seldom holds both tissue and flow.
    for draw in draws[::2]:
        draw[:] = rng.choice(np.flatnonzero(patches == patches[draw[0]]), TRIAL_VOXELS)
    planes = np.linalg.pinv(design[draws]) @ values_rad[draws]
    some = slice(None, None, 1 + len(design) // JUDGING_VOXELS)
    support = biweight(wrapped(design[some] @ planes - values_rad[some]), cutoff_rad).sum(1)
    return design @ planes[support.argmax()]


def _refitted(
    stillness: Stillness,
    group: Background,
    flow: np.ndarray,
    signal: np.ndarray,
    everywhere: np.ndarray,
    order: int,
    rng: np.random.Generator,
) -> Background:
    """Fit the order that was asked for, without the slow flow along the walls of vessels."""
    static, fit, cutoff_rad = group.static, group, _cutoff_rad(stillness)
    for _ in range(PASSES):
        # Each pass straightens the surface, which shows more of the slow flow that had bent it.
        is_off = signal & (np.abs(wrapped(stillness.smooth_rad - fit.offset_rad)).max(0) > cutoff_rad)
        flow = scipy.ndimage.binary_propagation(flow, mask=flow | solid(is_off))
        clear = static & ~scipy.ndimage.maximum_filter(flow, 2 * WALL_VOXELS + 1)
        if clear.sum() >= max(MIN_VOXELS, group.static.sum() / 4):
            static = clear
        points = _sample(static, rng)
        surface_rad = group.offset_rad[:, *points].T
        values_rad = surface_rad + wrapped(stillness.mean_rad[:, *points].T - surface_rad)
        root = np.sqrt(biweight(wrapped(stillness.smooth_rad[:, *points].T - surface_rad), cutoff_rad))[:, None]
        polynomials = Polynomials(static.shape, max(order, GROUP_ORDER)).pinned_down(points, everywhere, values_rad)
        weights = np.linalg.lstsq(root * polynomials.design(points), root * values_rad)[0]
        fit = Background(polynomials.image(weights), polynomials.order, static)
    if order >= fit.order:
        return fit
    polynomials = Polynomials(static.shape, order)
    weights = np.linalg.lstsq(root * polynomials.design(points), root * values_rad)[0]
    return Background(polynomials.image(weights), order, static)


def _sample(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices ``(3, n)`` of some voxels of ``mask``."""
    # The share moves in powers of two, so that a small change of the mask changes few of the voxels.
    share = SAMPLE_SIZE / 2 ** int(np.log2(mask.sum()))
    return np.array(np.nonzero(mask & (rng.random(mask.shape, np.float32) < share)))


def _is_wide(points: np.ndarray, shape: tuple[int, ...]) -> bool:
    low, high = np.percentile(points, (2, 98), axis=1)
    sizes = np.array(shape)
    return bool(((sizes > 1) & ((high - low + 1) / sizes > MIN_SPAN)).sum() >= 2)


def _lies_round(static: np.ndarray, flow: np.ndarray) -> bool:
    """Say whether some of the ``flow`` has ``static`` voxels on both sides, along two axes."""
    axes_between = np.zeros(static.shape, np.int8)
    for axis in range(3):
        is_after = np.logical_or.accumulate(static, axis)
        is_before = np.flip(np.logical_or.accumulate(np.flip(static, axis), axis), axis)
        axes_between += is_after & is_before
    return bool(solid(flow & ~static & (axes_between >= (1 if static.mean() > WIDE_SHARE else 2))).any())


def _clings_to_wall(static: np.ndarray, mean_rad: np.ndarray, signal: np.ndarray) -> bool:
    """Say whether the phase falls towards zero from the ``static`` voxels to the edge of the objects that hold them."""
    objects = scipy.ndimage.binary_propagation(static, mask=signal)
    filled = np.stack([scipy.ndimage.binary_fill_holes(each) for each in objects])
    edge = objects & ~scipy.ndimage.minimum_filter(filled, 3)
    own_edge = edge & scipy.ndimage.maximum_filter(static, 3)
    if own_edge.sum() > OWN_EDGE_SHARE * edge.sum():
        edge = own_edge
    inside_rad = mean_rad[:, static].mean(1)
    if not edge.any() or np.linalg.norm(inside_rad) < NEGLIGIBLE_RAD:
        return False
    return bool(np.median(inside_rad @ mean_rad[:, edge]) < WALL_SHARE * inside_rad @ inside_rad)


def _is_too_large(group: Background, usual_rad: float) -> bool:
    low, middle, high = np.percentile(group.offset_rad[:, group.static], (5, 50, 95), axis=1)
    allowed_rad = np.clip((high - low) / VARYING_SHARE, usual_rad, LARGEST_RAD)
    return bool((np.maximum(np.abs(middle), (high - low) / 2) > allowed_rad).any())
