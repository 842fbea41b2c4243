"""The error that a solver states reaches the result, against the scatter of noise that is drawn here."""

from dataclasses import replace

import numpy as np
import pytest
from support import from_images

from flowinfer.runtime import Geometry, reconstruct
from flowinfer.runtime.chain import STANDARD_STEPS, Chain, Link
from flowinfer.runtime.steps.base import Images, Step
from flowinfer.runtime.steps.images import ResampleImages
from flowinfer.runtime.writers.flow_h5 import read_result, write_result

SHAPE = (4, 6, 20, 18)


def stating(error_rad):
    """The standard chain, in which the images come with the error ``error_rad(values)``."""

    class State(Step):
        takes = gives = Images

        def process(self, images):
            stated = np.broadcast_to(error_rad(images.values), images.values[1:].shape)
            yield replace(images, phase_error_rad=stated.astype(np.float32))

    place = STANDARD_STEPS.index(ResampleImages)
    return Chain(tuple(map(Link, (*STANDARD_STEPS[:place], State, *STANDARD_STEPS[place:]))))


@pytest.mark.parametrize(
    ("encodings", "options"),
    [
        (2, {"venc": 100, "directions": "slice"}),
        (4, {"venc": "50,100,200"}),
        (4, {"venc": 100, "scheme": "balanced", "scheme_scale": 0.35}),
        (5, {"venc": 100, "scheme": "five-point", "scheme_scale": 0.58}),
    ],
)
def test_the_error_is_the_scatter_of_the_velocity(encodings, options):
    images = np.exp(0.05j * np.random.default_rng(0).standard_normal((encodings, *SHAPE)))
    scan = from_images(images, Geometry(axes=np.eye(3)[[2, 0, 1]]))
    chain = stating(lambda _: 0.05 * 2**0.5)
    result = reconstruct(scan, chain=chain, **{"directions": "read,phase,slice"} | options)
    assert result.velocity_error_cm_s.shape == result.velocity.shape
    assert result.velocity_error_cm_s.dtype == np.float32
    np.testing.assert_allclose((result.velocity / result.velocity_error_cm_s).std((1, 2, 3, 4)), 1, atol=0.04)


def test_the_noise_figure_is_the_error_in_blood_and_the_error_is_stored(tmp_path):
    is_blood = np.indices(SHAPE)[2] < 4
    images = np.exp(1j * np.stack([0 * is_blood, is_blood * np.arange(4)[:, None, None, None] / 2]))
    chain = stating(lambda _: np.where(is_blood, 0.1, 0.01))
    result = reconstruct(from_images(images), chain=chain, venc=100, directions="FH")
    assert result.velocity_noise_cm_s == pytest.approx([10 / np.pi])
    write_result(result, tmp_path)
    np.testing.assert_array_equal(read_result(tmp_path / "flow.h5").velocity_error_cm_s, result.velocity_error_cm_s)
    write_result(replace(result, velocity_error_cm_s=None), tmp_path)
    assert read_result(tmp_path / "flow.h5").velocity_error_cm_s is None


@pytest.mark.parametrize(("lines", "fov_share"), [(40, 1), (10, 0.5)], ids=["interpolated", "cropped"])
def test_the_error_stays_with_its_voxels_on_the_final_grid(lines, fov_share):
    magnitude = 1 + np.exp(-np.square((np.indices(SHAPE)[2] - 12) / 2))
    scan = from_images(np.stack([magnitude, magnitude]) + 0j, Geometry((1.0, 1.0, 1.0)))
    encoded, recon = scan.header_xml.decode().split("<reconSpace>")
    recon = recon.replace("<y>20</y>", f"<y>{lines}</y>", 1).replace("<y>20.0</y>", f"<y>{20 * fov_share}</y>", 1)
    scan = replace(scan, header_xml=f"{encoded}<reconSpace>{recon}".encode())
    result = reconstruct(scan, chain=stating(lambda values: 0.1 / np.abs(values[0])), venc=np.pi * 10, directions="FH")
    assert result.magnitude.shape[2] == lines
    error, magnitude = result.velocity_error_cm_s[0, ..., :: lines // 20 or 1, :], result.magnitude
    np.testing.assert_allclose(error * magnitude[..., :: lines // 20 or 1, :], 1, atol=0.01)


def test_a_result_has_a_short_repr(clean):
    assert repr(clean).startswith("<Result: 12 x 20 x 7 voxels of ")
    assert len(repr(clean)) < 160
