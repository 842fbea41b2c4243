"""Encoding schemes and phase corrections, against velocities that are written down here."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import from_images, simulate, with_parameters, with_section

from flowinfer.runtime import Geometry, reconstruct
from flowinfer.runtime.flow.corrections.unwrapping import coherent_voxels, turns_by_continuity, wrapped

Z, Y, X = np.indices((8, 24, 20))
RADIUS = np.hypot(Y - 9, X - 12)
PULSE = np.array([0.05, 0.4, 0.85, 1, 0.7, 0.25, -0.1, 0])[:, None, None, None]
TUBE = np.clip(1 - (RADIUS / 5) ** 2, 0, 1)
HADAMARD = np.array([[-1, -1, -1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])


def solved(phases, magnitude=1, noise=0, **options):
    rng = np.random.default_rng(0)
    images = magnitude * np.exp(1j * (phases + 0.1 * X))
    images = images + noise * (rng.standard_normal(images.shape) + 1j * rng.standard_normal(images.shape))
    return reconstruct(from_images(images), **options)


def one_direction(velocity_cm_s, **options):
    phase = np.broadcast_to(np.pi * velocity_cm_s / 100, (len(PULSE), *Z.shape))
    return solved(np.stack([0 * phase, phase]), venc=100, directions="FH", **options)


def record(result, name):
    return next(entry for entry in result.attributes["corrections"] if entry["name"] == name)


@pytest.mark.parametrize(
    ("rows", "options", "peak_cm_s"),
    [
        (np.vstack([[0, 0, 0], np.eye(3)]) / [100, 80, 120], {"venc": "100,80,120"}, 70),
        (0.35 * HADAMARD / [100, 80, 120], {"venc": "100,80,120", "scheme": "balanced", "scheme_scale": 0.35}, 60),
        (0.35 * HADAMARD / 100, {"venc": 100, "scheme": "balanced", "scheme_scale": 0.35}, 140),
        (
            0.58 * np.vstack([[0, 0, 0], HADAMARD]) / 100,
            {"venc": 100, "scheme": "five-point", "scheme_scale": 0.58},
            120,
        ),
        (np.vstack([[0, 0, 0], np.eye(3) / 40, np.eye(3) / 200]), {"venc": "40,200"}, 190),
        (
            np.vstack([[0, 0, 0], np.repeat(np.eye(3), 2, 0) / np.tile([[40], [200]], (3, 1))]),
            {"venc": "40,200,40,200,40,200", "directions": "RL,RL,AP,AP,FH,FH"},
            190,
        ),
        (np.vstack([[0, 0, 0], np.eye(3) / 200, np.eye(3) / 40]), {"venc": "200,200,200,40,40,40"}, 190),
    ],
)
def test_every_scheme_gives_the_same_velocity_even_where_it_wraps(rows, options, peak_cm_s):
    velocity = np.multiply.outer([0.3, -0.5, 1], peak_cm_s * PULSE * TUBE)
    result = solved(np.pi * np.tensordot(rows, velocity, 1), **{"directions": "RL,AP,FH"} | options)
    np.testing.assert_allclose(result.velocity, velocity, atol=0.3)


def test_the_spare_encoding_of_five_point_unwraps_a_lone_voxel():
    velocity = np.zeros((3, 1, *Z.shape))
    velocity[:, 0, 3, 4, 5] = 70, -70, 70
    rows = 0.58 * np.pi / 100 * np.vstack([[0, 0, 0], HADAMARD])
    result = solved(
        np.tensordot(rows, velocity, 1), venc=100, directions="RL,AP,FH", scheme="five-point", scheme_scale=0.58
    )
    np.testing.assert_allclose(result.velocity, velocity, atol=0.1)


@pytest.mark.parametrize(("lying", "signs"), [("HFS", (1, -1, -1)), ("FFP", (1, 1, 1))])
def test_maxwell_terms_of_two_encodings_are_removed(lying, signs):
    geometry = Geometry(
        (9.0, 8.0, 7.0), np.array([[0, 0.6, 0.8], [0, -0.8, 0.6], [-1, 0, 0]]), np.array([30.0, -20, 60])
    )
    offsets = np.stack([9 * (X - 10), 8 * (Y - 12), 7 * (Z - 4)], -1) @ geometry.axes
    x, y, z = np.moveaxis((geometry.centre_mm + offsets) / 1000 * signs, -1, 0)
    cycles = 3 * z * z + 2 * (x * x + y * y) - 4 * x * z + 5 * y * z
    scan = from_images(np.exp(-2j * np.pi * np.multiply.outer([[0], [1]], cycles)), geometry)
    scan = with_parameters(scan, **{f"MaxwellCoefficient_{n}": value for n, value in enumerate((3, 2, -4, 5))})
    scan = with_section(
        scan, f"<measurementInformation><patientPosition>{lying}</patientPosition></measurementInformation>"
    )
    scan = replace(scan, blocks=list(scan.blocks))
    corrected, plain = (reconstruct(scan, venc=100, directions="slice", maxwell=switch) for switch in ("on", "off"))
    assert np.abs(corrected.velocity).max() < 0.01 < 10 < np.abs(plain.velocity).max()
    assert (record(corrected, "maxwell")["applied"], record(plain, "maxwell")["applied"]) == (True, False)


def test_maxwell_terms_of_four_encodings_are_not_guessed(scan, result):
    stated = reconstruct(with_parameters(scan, MaxwellCoefficient_0=3))
    np.testing.assert_array_equal(stated.velocity, result.velocity)
    assert "only for two encodings" in record(stated, "maxwell")["reason"]


def test_the_background_is_removed_despite_a_vein():
    offset = 3 + 0.2 * X - 0.02 * (Y - 8) ** 2 + 0.03 * X * Z
    flow = 80 * PULSE * TUBE + 12 * (np.hypot(Y - 18, X - 5) < 3.5)
    result = one_direction(flow + offset, noise=0.02)
    assert np.abs((result.velocity[0] - flow).mean((0, 1))).max() < 0.6
    assert record(result, "background")["before_cm_s"][0] == pytest.approx(np.median(offset), abs=0.5)
    assert result.velocity_noise_cm_s[0] == pytest.approx(2**0.5 * 0.02 * 100 / np.pi, rel=0.2)
    np.testing.assert_allclose(np.angle(result.images[1] / result.images[0]), np.pi * (flow + offset) / 100, atol=0.2)
    assert not record(one_direction(flow + offset, background="off"), "background")["applied"]


@pytest.mark.parametrize(
    ("flow", "magnitude"),
    [
        (80 * PULSE * (0.2 + 0.8 * TUBE), 1),
        (15 * TUBE, RADIUS < 3.4),
        (np.full(Z.shape, 40), 1),
        (70 * PULSE * TUBE, RADIUS < 5),
    ],
    ids=["all moves", "steady flow in a lone tube", "steady flow everywhere", "pulsing flow in a lone tube"],
)
def test_without_static_tissue_nothing_is_fitted(flow, magnitude):
    result = one_direction(flow, magnitude=magnitude, noise=0.003)
    assert "was not corrected" in result.attributes["warnings"][0]
    assert np.abs(result.velocity[0] - flow)[:, result.mask].max() < 1


@pytest.mark.parametrize(
    "flow",
    [170 * PULSE * TUBE, -215 * PULSE * TUBE, (130 + 30 * PULSE) * TUBE, 145 * PULSE * (RADIUS < 5)],
    ids=["once", "beyond twice the VENC", "all cycle long", "plug flow"],
)
def test_aliased_flow_is_unwrapped(flow):
    result = one_direction(flow, noise=0.02)
    assert np.abs(result.velocity[0] - flow).max() < 6
    plain = one_direction(flow, noise=0.02, unwrap="off")
    np.testing.assert_allclose(result.velocity, plain.velocity + 200.0 * result.wraps, atol=1e-3)


@pytest.mark.parametrize(
    "flow",
    [
        96 * PULSE * (RADIUS < 5),
        90 * PULSE * (RADIUS < 6) * np.sign(X - 11.5),
        95 * (PULSE == 1) * (RADIUS < 1),
        np.where((PULSE == 1) & (RADIUS < 1) & (Z == 3), -95, 25 * PULSE * (RADIUS < 5)),
    ],
    ids=["plug flow", "counterflow", "a spike", "an outlier"],
)
def test_unaliased_flow_gets_no_wraps(flow):
    assert one_direction(flow, magnitude=Y < 20, noise=0.01).wraps is None


@given(st.integers(0, 1000))
def test_unwrapping_never_makes_the_phase_rougher(seed):
    phase = wrapped(np.random.default_rng(seed).normal(0, 2, (4, 3, 5, 6))).astype(np.float32)
    unwrapped = phase + 2 * np.pi * turns_by_continuity(phase, np.ones(phase.shape[1:], bool))
    phase = phase.astype(float)  # Both sums must round alike where nothing is added.
    before, after = (sum(np.square(np.diff(each, axis=axis)).sum() for axis in range(4)) for each in (phase, unwrapped))
    assert after <= before


def test_the_angiogram_and_the_mask():
    flow, magnitude = 80 * PULSE * TUBE, 2.0 * (Y < 20)
    result = one_direction(flow, magnitude=magnitude, noise=0.002)
    np.testing.assert_array_equal(result.mask, Y < 20)
    np.testing.assert_allclose(result.pcmra, magnitude * np.sqrt(np.square(flow).mean(0)), atol=0.5)


def test_aliasing_and_offset_through_the_default_model():
    scan, truth = simulate(matrix=(8, 56, 18), frames=16, coils=10, rate=8, peak_cm_s=225, offset_cm_s=4)
    result = reconstruct(scan)
    aliased = truth.roi & (np.abs(np.tensordot(result.acquired.geometry.axes, truth.velocity, 1)) > 150).any(0)
    assert aliased.sum() > 100
    assert result.unresolved_wraps is None
    assert (np.linalg.norm(result.velocity - truth.velocity, axis=0)[aliased] < 50).mean() > 0.9
    static = (truth.magnitude[0] > 0.3) & ~truth.velocity.any((0, 1))
    for half in (slice(28), slice(28, None)):
        assert np.abs(np.median(result.velocity.mean(1)[:, :, half][:, static[:, half]], 1)).max() < 0.6


@pytest.fixture(scope="module")
def arch():
    return simulate(matrix=(56, 52, 16), frames=4, coils=1, encodings=4, pattern="full", rate=1)[0]


@pytest.mark.parametrize("stated", ["-read,phase,slice", "phase,read,slice", "read,phase,-slice", "slice,read,-phase"])
def test_wrong_directions_are_called_out(stated, arch):
    assert (
        reconstruct(arch, directions=stated)
        .attributes["warnings"][0]
        .startswith("THE DIRECTIONS ARE PROBABLY WRONG: --directions read,phase,slice,")
    )


def test_a_dual_venc_scan_in_pairs_is_checked(arch):
    single = reconstruct(arch)
    scan = from_images(single.images[[0, 1, 1, 2, 2, 3, 3]], single.acquired.geometry)
    scan, venc = replace(scan, blocks=list(scan.blocks)), single.acquired.encoding.venc_cm_s[0]
    right = reconstruct(scan, venc=[venc] * 6, directions="read,read,phase,phase,slice,slice")
    assert not right.checks.divergence.is_suspect
    wrong = reconstruct(scan, venc=[venc] * 6, directions="phase,phase,read,read,slice,slice")
    assert wrong.checks.divergence.best_other == "read,read,phase,phase,slice,slice"


def test_a_check_that_fails_does_not_cost_the_result(full, clean, monkeypatch):
    def fail(*_):
        raise np.linalg.LinAlgError

    monkeypatch.setattr("flowinfer.runtime.steps.velocity.check_directions", fail)
    result = reconstruct(full)
    np.testing.assert_array_equal(result.velocity, clean.velocity)
    assert result.checks.peak_cm_s == clean.checks.peak_cm_s
    assert "the directions could not be checked (LinAlgError)" in result.remarks.warnings


def test_right_directions_pass(arch):
    result = reconstruct(arch)
    assert not result.attributes["checks"]["divergence"]["is_suspect"]
    assert result.attributes["warnings"] == []


def test_noise_is_kept_from_the_graph_cuts_but_a_thin_aliased_vessel_in_it_is_not():
    phase = np.random.default_rng(0).uniform(-np.pi, np.pi, (20, 12, 24, 24)).astype(np.float32)
    vessel = (slice(None), slice(5, 7), slice(11, 13))
    phase[vessel] = wrapped(5 * np.exp(-(((np.arange(20) - 8) / 3) ** 2)))[:, None, None, None]
    coherent = coherent_voxels(phase, np.ones(phase.shape[1:], bool))
    assert coherent[vessel[1:]].all()
    assert coherent.mean() < 0.02
    assert (turns_by_continuity(phase, coherent)[8][vessel[1:]] == 1).all()
