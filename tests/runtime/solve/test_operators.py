"""The forward model, in NumPy and in PyTorch, against the definition of the DFT."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowinfer.runtime.data.fourier import resize_centred, to_image, to_kspace
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense, normalise_maps
from flowinfer.runtime.solve.solvers import CG_DAMPING, CgSense
from flowinfer.train.models.planewise import data_step
from flowinfer.train.unrolling.fused_sense import FusedSense
from flowinfer.train.unrolling.operators import SampledSense, as_kspace

SIZES = st.tuples(*(st.integers(1, top) for top in (3, 4, 3, 6, 9, 4)))
"""V, T, X, Z, Y, C."""


def problem(sizes):
    encodings, frames, readout, partitions, lines, coils = sizes
    rng = np.random.default_rng(sizes)

    def normal(*shape):
        return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)

    mask = rng.random((encodings, frames, partitions, lines)) < 0.4
    mask[0, 0, 0, 0] = True
    sampling = Sampling.from_mask(mask)
    images, maps = normal(encodings, frames, partitions, lines, readout), normal(coils, partitions, lines, readout)
    return images, maps, sampling, normal(mask.sum(), coils, readout)


def by_definition(images, maps, sampling):
    def dft(size, voxels):
        return (
            np.exp(-2j * np.pi * np.outer(np.arange(size) - size // 2, np.arange(voxels) - voxels // 2) / size)
            / size**0.5
        )

    transforms = map(dft, sampling.shape[2:], maps.shape[1:3])
    return np.einsum("az,by,czyx,vtzyx->vtabcx", *transforms, maps, images, optimize=True)[sampling.mask]


def pairs(values):
    return torch.view_as_real(torch.from_numpy(np.ascontiguousarray(values)))[None]


def torch_operator(images, maps, sampling, operator=SampledSense):
    weights = sampling.pack(np.linspace(0.2, 1, len(sampling.index)))
    sense = operator(
        torch.from_numpy(sampling.pack(sampling.coordinates[3])),
        torch.from_numpy(weights)[None],
        pairs(np.moveaxis(maps, 3, 0)),
    )
    return sense, pairs(images).permute(0, 2, 1, 6, 5, 3, 4).flatten(4, 5)


def torch_kspace(sense, samples, sampling):
    return sense.weigh(as_kspace(pairs(sampling.pack(samples.swapaxes(1, 2)))))


@given(SIZES)
def test_numpy_operator_is_the_sampled_dft_with_its_adjoint(sizes):
    images, maps, sampling, samples = problem(sizes)
    sense = Sense(maps)
    np.testing.assert_allclose(sense.forward(images, sampling), by_definition(images, maps, sampling), atol=1e-10)
    assert np.vdot(sense.forward(images, sampling), samples) == pytest.approx(
        np.vdot(images, sense.adjoint(samples, sampling))
    )


@given(SIZES, st.sampled_from([SampledSense, FusedSense]))
def test_torch_operator_is_the_sampled_dft_with_its_adjoint(sizes, operator):
    images, maps, sampling, samples = problem(sizes)
    sense, x = torch_operator(images, maps, sampling, operator)
    torch.testing.assert_close(sense.forward(x), torch_kspace(sense, by_definition(images, maps, sampling), sampling))
    y = torch_kspace(sense, samples, sampling)
    torch.testing.assert_close((sense.forward(x) * y).sum(), (x * sense.adjoint(y)).sum())


@given(SIZES, st.floats(-6, 12), st.floats(0.01, 2))
def test_data_step_never_raises_a_frames_residual(sizes, log_variance, relaxation):
    images, maps, sampling, samples = problem(sizes)
    sense, x = torch_operator(images, maps, sampling)
    residual = torch_kspace(sense, samples, sampling)
    gradient = sense.adjoint(residual)
    step = data_step(sense, gradient, (log_variance + 3 * x).exp() * gradient, torch.tensor(relaxation))
    assert (sense.energy(residual - sense.forward(step)) <= sense.energy(residual) * (1 + 1e-9)).all()


@given(SIZES)
def test_pooling_sums_each_point_over_frames(sizes):
    _, _, sampling, samples = problem(sizes)
    repeats = 1 + np.arange(sampling.mask.size, dtype=np.float32).reshape(sampling.shape) % 3
    grid = np.zeros((*sampling.shape, *samples.shape[1:]), complex)
    grid[sampling.mask] = samples
    sums, counts = Sampling(sampling.shape, sampling.index, repeats[sampling.mask]).sum_over_frames(samples)
    np.testing.assert_allclose(sums, (repeats[..., None, None] * grid).sum(1), atol=1e-12)
    np.testing.assert_array_equal(counts, (repeats * sampling.mask).sum(1))


@given(SIZES, st.integers(0, 2), st.integers(0, 4))
def test_maps_wider_than_the_field_of_view_fold_the_body_in(sizes, beyond_z, beyond_y):
    _, _, sampling, samples = problem(sizes)
    images, maps, _, _ = problem((*sizes[:3], sizes[3] + 2 * beyond_z, sizes[4] + 2 * beyond_y, sizes[5]))
    sense = Sense(maps, sampling.shape[2:])
    np.testing.assert_allclose(sense.forward(images, sampling), by_definition(images, maps, sampling), atol=1e-10)
    assert np.vdot(sense.forward(images, sampling), samples) == pytest.approx(
        np.vdot(images, sense.adjoint(samples, sampling))
    )


@given(st.integers(1, 9), st.integers(1, 9))
def test_resizing_kspace_keeps_a_constant_image_constant(before, after):
    image = to_image(resize_centred(to_kspace(np.ones((before, 3))), (after, 3)))
    np.testing.assert_allclose(image, (before / after) ** 0.5, atol=1e-12)


def test_cg_sense_gives_the_damped_least_squares_solution():
    images, maps, _, _ = problem((1, 1, 1, 5, 12, 8))
    maps = normalise_maps(maps)[0]
    sampling = Sampling.from_mask(np.broadcast_to(np.arange(12) % 2 == 0, (1, 1, 5, 12)))
    samples = by_definition(images, maps, sampling)
    matrix = np.stack([by_definition(unit.reshape(images.shape), maps, sampling).ravel() for unit in np.eye(60)], 1)
    normal = matrix.conj().T @ matrix + CG_DAMPING / 2 * np.eye(60)
    expected = np.linalg.solve(normal, matrix.conj().T @ samples.ravel())
    ((estimate, _),) = CgSense(sampling, 1, 8).solve([(samples, maps)])
    np.testing.assert_allclose(estimate.images.ravel(), expected, atol=1e-4)
