"""Pathlines in fields whose trajectories are known by formula."""

from dataclasses import replace

import numpy as np
import pytest
from analytic_vessels import TIMES_MS, axial, scan_of, straight
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from flowinfer.runtime import FlowError, Geometry
from flowinfer.runtime.data.geometry import voxel_positions_mm
from flowinfer.runtime.flow.pathlines import seeds_in, trace_pathlines
from flowinfer.runtime.flow.vessels import find_vessels

SHAPE = (14, 16, 18)


def field(velocity_cm_s, axes):
    """Return a result whose velocity is this function of the positions (3, Z, Y, X) and the time."""
    result = scan_of([], SHAPE, Geometry((4.0, 4.5, 5.0), axes))
    positions_mm = voxel_positions_mm(result.affine, SHAPE)
    return replace(result, velocity=np.stack([velocity_cm_s(positions_mm, time) for time in TIMES_MS], 1))


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 1000), st.sampled_from([1, -1]))
def test_a_quickening_vortex_turns_particles_by_the_integral_of_its_rate(seed, handedness):
    axes = Rotation.from_rotvec(np.random.default_rng(seed).normal(size=3)).as_matrix() * [[1], [1], [handedness]]
    rad_per_ms2, spin = 2e-4, np.array([0.6, 0, 0.8])
    result = field(lambda mm, ms: 100 * rad_per_ms2 * ms * np.cross(spin, mm, axisb=0, axisc=0), axes)
    seeds_mm = np.array([[0.0, 15, 0], [10, -5, 8]])
    lines = trace_pathlines(result, seeds_mm, 100, 200)
    turned = Rotation.from_rotvec(spin * rad_per_ms2 * (200**2 - 100**2) / 2).apply(seeds_mm)
    np.testing.assert_allclose(lines.positions_mm[-1], turned, atol=0.01)
    assert lines.speeds_cm_s[[0, -1], 0] == pytest.approx([30, 60], rel=0.01)


def test_particles_end_at_the_edge_and_where_there_is_no_signal():
    result = field(lambda mm, ms: np.ones_like(mm) * np.reshape([100, 0, 0], (3, 1, 1, 1)), np.eye(3))
    result.mask[:, :8, 12] = False
    lines = trace_pathlines(result, np.array([[0.0, 10, 0], [0, -10, 0]]), 100, 200)
    assert np.nanmax(lines.positions_mm[..., 0], 0) == pytest.approx([34, 10], abs=1.4)


def test_seeds_fill_the_lumen_and_stay_in_it():
    result = scan_of([straight((0, 0, 0), (0, 0, 1), 12, 70)], (20, 24, 24), Geometry((2.5, 2.5, 2.5)))
    distances_mm = np.linalg.norm(seeds_in(find_vessels(result), 300)[:, :2], axis=1)
    assert 8 < distances_mm.max() < 12


def test_a_slice_has_no_pathlines():
    with pytest.raises(FlowError, match="three velocity directions"):
        trace_pathlines(axial([]), np.zeros((1, 3)), 100, 200)
