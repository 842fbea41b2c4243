"""Vessels as rows of sections, each found a step along the flow from the one before."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy.ndimage

from flowinfer.runtime.flow.field import BRIGHTNESS, FLUX, FlowField
from flowinfer.runtime.flow.grid import unit
from flowinfer.runtime.flow.lumen import Section, outline, settle

STEP_IN_RADII = 0.25
MOST_STRAYS = 0.4
"""A section with a larger share of stray rays is no vessel's."""
THINNEST_RADIUS_VOXELS = 1.0
SHARPEST_TURN_DEG = 40
LARGEST_CHANGE = 1.5
"""From one step to the next the radius changes by less than this factor, and the flow by less than its square."""
MOST_MISSES = 3
"""So many steps in a row may fail, as they do where a branch leaves or an artefact lies."""
WEAKEST_SEED = 0.08
"""Vessels are looked for down to this share of the strongest flux."""
DIMMEST_SEED = 0.35
"""Blood is no darker than this share of the median tissue; noise and ghosts in the lungs are."""
ORDERLY_SHARE = 0.6
"""In a vessel, smoothing leaves at least this share of the flux."""
MOST_SEEDS = 150
"""This bounds the time that a scan full of noise can take."""
LONGEST_VESSEL_MM = 700


def is_vessel(field: FlowField, section: Section) -> bool:
    """Say whether a section has walls all round, more than a voxel or two inside them, and flow through it."""
    return (
        section.stray_share <= MOST_STRAYS
        and section.radius_mm >= THINNEST_RADIUS_VOXELS * section.voxel_mm
        and abs(section.speed_cm_s) > field.slowest_cm_s / 2
    )


def lengths_mm(sections: Sequence[Section]) -> np.ndarray:
    """Return each section's distance from the first along the centre line."""
    steps_mm = np.diff([section.centre_mm for section in sections], axis=0)
    return np.r_[0, np.linalg.norm(steps_mm, axis=1).cumsum()]


def follow(
    field: FlowField, start: Section, length_mm: float, *, may_turn: bool, taken: np.ndarray | None = None
) -> list[Section]:
    """Return the sections up to ``length_mm`` before and after ``start``, in the order of its normal.

    The vessel ends at the voxels that are ``taken (Z * Y * X,)`` by another.
    """
    before = _march(field, start, -1, length_mm, may_turn, taken, [])
    after = _march(field, start, 1, length_mm, may_turn, taken, before)
    return [*before[::-1], start, *after]


def _march(
    field: FlowField,
    start: Section,
    sense: int,
    length_mm: float,
    may_turn: bool,
    taken: np.ndarray | None,
    other_half: list[Section],
) -> list[Section]:
    sections, misses, travelled_mm = [start], 0, 0.0
    origin_mm, normal = start.centre_mm, start.normal
    visited_mm = [section.centre_mm for section in (*other_half, start)]
    while misses <= MOST_MISSES:
        last = sections[-1]
        step_mm = field.grid.spacing_mm(normal[None])
        # Parallel planes keep to the slices; the others need not lie closer than the vessel can change.
        if may_turn:
            step_mm = max(step_mm, STEP_IN_RADII * last.radius_mm)
            origin_mm = origin_mm + sense * step_mm * normal
        else:
            origin_mm = origin_mm + sense * step_mm * _heading(field, last)
        travelled_mm += step_mm
        if travelled_mm > length_mm or not field.grid.contains(origin_mm):
            break
        section = outline(field, origin_mm, normal, last.radius_mm)
        is_loop = np.linalg.norm(np.subtract(visited_mm, section.centre_mm), axis=1).min() < step_mm / 2
        if is_loop or (taken is not None and taken[field.grid.nearest_voxels(section.centre_mm)]):
            break
        if is_vessel(field, section) and _continues(section, last, may_turn):
            sections.append(section)
            visited_mm.append(section.centre_mm)
            origin_mm, misses = section.centre_mm, 0
            normal = unit(section.velocity_cm_s) if may_turn else normal
        else:
            misses += 1
    return sections[1:]


def _heading(field: FlowField, section: Section) -> np.ndarray:
    """Return the move along the vessel that advances 1 mm along the section's normal."""
    if field.fixed_normal is None and abs(section.speed_cm_s) > np.linalg.norm(section.velocity_cm_s) / 3:
        return section.velocity_cm_s / section.speed_cm_s
    return section.normal


def _continues(section: Section, last: Section, may_turn: bool) -> bool:
    straightness = section.speed_cm_s / np.linalg.norm(section.velocity_cm_s)
    return bool(
        (not may_turn or straightness > np.cos(np.radians(SHARPEST_TURN_DEG)))
        and 1 / LARGEST_CHANGE < section.radius_mm / last.radius_mm < LARGEST_CHANGE
        and LARGEST_CHANGE**-2 < section.flow_ml_s / last.flow_ml_s < LARGEST_CHANGE**2
        and np.linalg.norm(section.centre_mm - section.origin_mm) < last.radius_mm * 0.7
    )


def seeds_mm(field: FlowField, within: np.ndarray | bool = True) -> np.ndarray:
    """Return the positions ``(n, 3)`` where the flux has a peak that may be a vessel's, the strongest first.

    Only the voxels ``within (Z, Y, X)`` are searched, so a vessel that just reaches into them has a peak at their edge.
    """
    if not field.signal.any():
        return np.empty((0, 3))
    # Flux that points every way, as noise does, cancels in the smoothing. Slices may lie far apart, so each is its own.
    across = 0 if field.fixed_normal is not None else 1
    smoothed = partial(scipy.ndimage.gaussian_filter, sigma=(across, 1, 1), truncate=2, axes=(0, 1, 2))
    strength = np.linalg.norm(smoothed(field.maps[..., FLUX]), axis=-1)
    is_orderly = strength > ORDERLY_SHARE * smoothed(np.linalg.norm(field.maps[..., FLUX], axis=-1))
    brightness = field.maps[..., BRIGHTNESS]
    is_blood = field.signal & (brightness > DIMMEST_SEED * np.median(brightness[field.signal]))
    strength *= within & is_blood & is_orderly & (strength > field.slowest_cm_s * brightness)
    is_peak = strength == scipy.ndimage.maximum_filter(strength, (1 + 2 * across, 3, 3))
    voxels = np.flatnonzero(is_peak & (strength > WEAKEST_SEED * strength.max()))
    return field.grid.centres_mm(voxels[np.argsort(-strength.flat[voxels])])


def centre_lines(field: FlowField) -> list[list[Section]]:
    """Follow the flow from each seed that no earlier line has passed. The sections of a line face along the flow."""
    taken = np.zeros(field.signal.size, bool)
    lines, tried = [], 0
    for seed_mm in seeds_mm(field):
        if taken[field.grid.nearest_voxels(seed_mm)]:
            continue
        if (tried := tried + 1) > MOST_SEEDS:
            break
        normal = field.fixed_normal
        if normal is not None and field.grid.sample(field.maps, seed_mm)[FLUX] @ normal < 0:
            normal = -normal
        start = settle(field, seed_mm, normal)
        if is_vessel(field, start) and start.speed_cm_s > 0 and not taken[field.grid.nearest_voxels(start.centre_mm)]:
            lines.append(follow(field, start, LONGEST_VESSEL_MM, may_turn=normal is None, taken=taken))
            taken[field.grid.nearest_voxels(_filling_mm(field, lines[-1]))] = True
    return lines


def _filling_mm(field: FlowField, sections: Sequence[Section]) -> np.ndarray:
    """Return positions ``(n, 3)`` that lie close enough together to touch the voxels inside the sections."""
    points = []
    for section in sections:
        shares = np.linspace(0, 0.9, int(section.radius_mm / section.voxel_mm) + 2)[:, None, None]
        disc = (section.centre_mm + shares * (section.contour_mm - section.centre_mm)).reshape(-1, 3)
        half_step_mm = max(section.voxel_mm, STEP_IN_RADII * section.radius_mm) / 2
        shifts_mm = (-half_step_mm, 0, half_step_mm) if field.fixed_normal is None else (0,)
        points += [disc + shift_mm * section.normal for shift_mm in shifts_mm]
    return np.concatenate(points)
