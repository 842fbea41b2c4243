"""A user's own mask, as different programs save it."""

import h5py
import numpy as np
import pytest
import scipy.io

from flowinfer.runtime import FlowError
from flowinfer.runtime.chain import read_scans
from flowinfer.train.evaluation.undersampling import OwnPattern, undersample
from flowinfer.train.simulation.patterns import sampling_mask

MASK = sampling_mask("kt-gaussian", (4, 3, 7, 20), 6, np.random.default_rng(0))


@pytest.fixture(scope="module")
def series(full):
    return next(read_scans(full))


def test_every_program_gives_the_same_samples(series, tmp_path):
    np.save(tmp_path / "whole.npy", MASK)
    np.save(tmp_path / "frames.npy", MASK[0].astype(float))
    scipy.io.savemat(tmp_path / "old.mat", {"mask": MASK[0].T, "rate": 6})
    with h5py.File(tmp_path / "usmask_ktGaussian6.mat", "w", userblock_size=512) as file:
        file["usmask_ktGaussian"] = MASK[:1, :, None, :, :, None].astype(np.float32)
    MASK[0].astype(np.complex64).tofile(tmp_path / "bart.cfl")
    (tmp_path / "bart.hdr").write_text("# Dimensions\n1 20 7 1 1 1 1 1 1 1 3\n")
    for path in tmp_path.iterdir():
        scan = undersample(series, OwnPattern.read(path))
        np.testing.assert_array_equal(scan.sampling.mask, MASK)
        np.testing.assert_array_equal(scan.samples, series.samples[MASK.ravel()])


def test_a_mask_is_numbered_like_the_scanners_lines_where_k_space_is_mirrored(full, tmp_path):
    def acquired(block):
        counters = block.head["idx"]
        places = (counters[name] for name in ("set", "phase", "kspace_encode_step_2", "kspace_encode_step_1"))
        return block.where(MASK[tuple(places)])

    fast = type(full)(full.header_xml, [full.blocks[0], *map(acquired, full.blocks[1:])])
    np.save(tmp_path / "mask.npy", MASK)
    expected, whole = (next(read_scans(scan, fourier="mirrored")) for scan in (fast, full))
    found = undersample(whole, OwnPattern.read(tmp_path / "mask.npy"))
    np.testing.assert_array_equal(found.sampling.mask, expected.sampling.mask)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK[0].T, "has the shape"),
        (MASK[:, :2], "has the shape"),
        (np.fft.ifftshift(MASK, (2, 3)), "densest at its edges"),
        (0.5 * MASK, "holds 1 where"),
        (MASK * np.nan, "holds 1 where"),
        (0 * MASK, "holds 1 where"),
        (MASK * np.array([1, 1, 0, 1])[:, None, None, None], "an encoding without samples"),
    ],
)
def test_unclear_masks_are_refused(mask, message, series, tmp_path):
    np.save(tmp_path / "mask.npy", mask)
    with pytest.raises(FlowError, match=message):
        undersample(series, OwnPattern.read(tmp_path / "mask.npy"))
