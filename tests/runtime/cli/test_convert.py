"""``flow-convert``: arrays as BART, NumPy and MATLAB store them, and stored results."""

import shutil
import subprocess

import h5py
import numpy as np
import pydicom
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from support import assert_refused, run

from flowinfer.runtime import FlowError, reconstruct, write_outputs
from flowinfer.runtime.cli.convert import main
from flowinfer.runtime.readers import array_scan
from flowinfer.runtime.readers.array_scan import axis_sizes, name_axes
from flowinfer.runtime.readers.sources import open_scan

SIZES = {"V": 4, "T": 3, "C": 2, "Z": 5, "Y": 7, "X": 6}
STATED = ("--voxel-mm", "2,2.5,3", "--frame-ms", 40)
KSPACE = (np.random.default_rng(0).normal(size=(*SIZES.values(), 2)) @ [1, 1j]).astype(np.complex64)
KSPACE[:, 1, :, 2, ::2] = 0


def ordered(axes, kspace=KSPACE):
    return kspace.transpose([list(SIZES).index(name) for name in axes])


def save_bart(path, array):
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, (*array.shape, *[1] * 16)[:16]))} \n")
    path.write_bytes(array.astype("<c8").tobytes("F"))


def save_matlab_73(path, array, name="kspace"):
    with h5py.File(path, "w", userblock_size=512) as file:
        parts = np.ascontiguousarray(array.T, np.complex128).view([("real", "f8"), ("imag", "f8")])
        file.create_dataset(name, data=parts, compression="gzip")
        file["venc"] = [[150.0]]
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def save_hdf5(path, array):
    with h5py.File(path, "w") as file:
        file["kspace"] = array


WRITERS = {
    "k.cfl": save_bart,
    "k.npy": lambda path, array: np.save(path, np.ascontiguousarray(array)),
    "fortran.npy": lambda path, array: np.save(path, np.asfortranarray(array, ">c16")),
    "k.npz": lambda path, array: np.savez_compressed(path, kspace=array, times=np.arange(3)),
    "v5.mat": lambda path, array: scipy.io.savemat(path, {"kspace": array, "venc": 150}, do_compression=True),
    "v73.mat": save_matlab_73,
    "k.h5": save_hdf5,
}


def dense(path, shape=KSPACE.shape):
    """The file's readouts on the grid ``(V, T, C, Z, Y, X)``."""
    kspace = np.zeros(shape, np.complex64)
    with open_scan(path) as scan:
        for block in scan.blocks:
            assert block.data.any((1, 2)).all()
            index = block.head["idx"]
            kz, ky = index["kspace_encode_step_2"], index["kspace_encode_step_1"]
            kspace[index["set"], index["phase"], :, kz, ky] += block.data
    return kspace


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("axes", ["XYZCTV", "TXVYZC"])
@pytest.mark.parametrize("part_bytes", [300, 2**20])
def test_every_sample_keeps_its_place(name, axes, part_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(array_scan, "BLOCK_BYTES", part_bytes)
    WRITERS[name](tmp_path / name, ordered(axes))
    assert run(main, tmp_path / name, "-o", tmp_path / "scan.h5", "--axes", ",".join(axes), *STATED).exit_code == 0
    np.testing.assert_array_equal(dense(tmp_path / "scan.h5"), KSPACE)


@pytest.mark.parametrize("axes", ["X,Y,C,T,V", "x,y,z,c,t,v"])
def test_a_2d_array_in_barts_own_order(axes, tmp_path):
    plane = KSPACE[:, :, :, :1]
    save_bart(tmp_path / "k.cfl", np.expand_dims(ordered("XYZCTV", plane), (4, 5, 6, 7, 8, 9)))
    finished = run(main, tmp_path / "k", "-o", tmp_path / "scan.h5", "--axes", axes, *STATED)
    assert "Z = 1 partitions, C = 2 coils, T = 3 frames, V = 4 encodings" in finished.stdout
    np.testing.assert_array_equal(dense(tmp_path / "scan.h5", plane.shape), plane)


@given(st.permutations("XYZCTV"), st.sets(st.sampled_from("ZCTV")), st.booleans())
def test_axes_of_size_1_may_be_named_or_left_out(order, single, are_named):
    sizes = {name: 1 if name in single else SIZES[name] for name in order}
    names = [name for name in order if are_named or name not in single]
    shape = [*sizes.values(), 1, 1]
    assert axis_sizes(shape, name_axes(shape, names)) == sizes


def test_a_name_that_could_be_any_of_several_axes_is_refused():
    with pytest.raises(FlowError, match="name exactly its 5 axes"):
        name_axes([8, 8, 8, 4, 1, 1, 1, 1, 1, 1, 5], "XYZCTV")


@pytest.mark.skipif(not shutil.which("bart"), reason="needs BART")
def test_barts_own_kspace_gives_barts_own_image(tmp_path):
    for command in ("phantom -x 24 image", "resize -c 1 30 image wide", "fft -u 3 wide k"):
        subprocess.run(["bart", *command.split()], cwd=tmp_path, check=True)
    run(main, tmp_path / "k.hdr", "-o", tmp_path / "scan.h5", "--axes", "X,Y,Z,C,T,V", "--voxel-mm", "2,2,5")
    image = np.fromfile(tmp_path / "wide.cfl", np.complex64).reshape(30, 24)
    assert np.corrcoef(reconstruct(tmp_path / "scan.h5").magnitude.ravel(), np.abs(image).ravel())[0, 1] > 0.999


def test_what_is_stated_reaches_the_result(tmp_path):
    phases = np.pi * np.array([0, 30 / 150, -20 / 100, 10 / 50])
    images = np.exp(1j * phases).reshape(4, 1, 1, 1, 1, 1) * (2 + np.abs(KSPACE[0, 0, 0])) * np.ones((3, 1, 1, 1, 1))
    axes = (3, 4, 5)
    np.save(tmp_path / "k.npy", np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(images, axes), axes=axes), axes))
    encoding = ("--orientation", "HF,AP,RL", "--venc", "150,100,50", "--directions", "read,-phase,slice")
    finished = run(main, tmp_path / "k.npy", "-o", tmp_path / "scan.h5", "--axes", "V,T,C,Z,Y,X", *STATED, *encoding)
    assert (finished.exit_code, finished.stderr) == (0, "")
    result = reconstruct(tmp_path / "scan.h5", model="cg-sense", background="off")
    np.testing.assert_allclose(result.affine[:3, :3], [[0, 0, 3], [0, 2.5, 0], [-2, 0, 0]], atol=1e-6)
    np.testing.assert_allclose(result.times_ms, [0, 40, 80])
    np.testing.assert_allclose(result.velocity[:, 1, 2, 3, 3], [10, 20, -30], atol=0.1)


@pytest.fixture
def arguments(tmp_path):
    np.save(tmp_path / "k.npy", KSPACE)
    return (tmp_path / "k.npy", "-o", tmp_path / "scan.h5")


def test_no_orientation_is_made_up(arguments, tmp_path):
    assert "without --orientation" in run(main, *arguments, "--axes", "V,T,C,Z,Y,X", *STATED).stderr
    with open_scan(tmp_path / "scan.h5") as scan:
        assert not next(iter(scan.blocks)).head["read_dir"].any()
    result = reconstruct(tmp_path / "scan.h5", venc=150, directions="read,phase,slice", model="zero-filled")
    assert any("no orientation" in warning for warning in result.attributes["warnings"])


def test_a_low_venc_needs_its_unit_only_once(arguments, tmp_path):
    options = ("--axes", "V,T,C,Z,Y,X", *STATED, "--directions", "read,phase,slice", "--venc")
    assert_refused(run(main, *arguments, *options, "5"), "m/s")
    assert run(main, *arguments, *options, "5cm/s").exit_code == 0
    np.testing.assert_allclose(reconstruct(tmp_path / "scan.h5", model="zero-filled").velocity_range_cm_s, 5, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "the array is 4 x 3 x 2 x 5 x 7 x 6; name its axes"),
        ("--axes V,T,C,Z,Y,X", "add --voxel-mm X,Y,Z --frame-ms MS"),
        ("--axes V,T,C,Y,X", "name exactly its 6 axes"),
        ("--axes V,T,C,Y,Y,X", "each once"),
        ("--axes V,T,C,Z,Y,X --frame-ms 0.04 --voxel-mm 2,2,2", "must be in ms"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 0.002,0.002,0.002", "three numbers in mm"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 2,5", "three numbers in mm"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm fine", "--voxel-mm is"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 2,2,2 --orientation FH,HF,RL", "three axes once"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 2,2,2 --venc 150,100", "3 velocity direction"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 2,2,2 --directions slice", "3 velocity direction"),
        ("--axes V,T,C,Z,Y,X --frame-ms 40 --voxel-mm 2,2,2 --directions RL,AP,FH", "need --orientation"),
        ("--format dicom", "--format cannot be used with an array"),
    ],
)
def test_what_is_missing_or_unclear_is_refused(options, message, arguments, tmp_path):
    assert_refused(run(main, *arguments, *options.split()), message)
    assert [path.name for path in tmp_path.iterdir()] == ["k.npy"]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (KSPACE.real, "must be complex"),
        (0 * KSPACE, "nothing but zeros"),
        (np.where(KSPACE.flat[-1] == KSPACE, np.nan, KSPACE), "NaN"),
        (np.repeat(KSPACE, 5, 0), "V would count 20 encodings"),
    ],
)
def test_unusable_arrays_leave_no_file(array, message, arguments, tmp_path):
    np.save(tmp_path / "k.npy", array)
    assert_refused(run(main, *arguments, "--axes", "V,T,C,Z,Y,X", *STATED), message)
    assert [path.name for path in tmp_path.iterdir()] == ["k.npy"]


@pytest.mark.parametrize("name", WRITERS)
def test_cut_arrays_are_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name, ordered("XYZCTV"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_refused(run(main, path, "-o", tmp_path / "scan.h5", "--axes", "X,Y,Z,C,T,V", *STATED), name)
    assert not (tmp_path / "scan.h5").exists()


def test_one_of_several_variables_must_be_named(tmp_path):
    scipy.io.savemat(tmp_path / "two.mat", {"maps": ordered("XYZCTV")[..., 0, 0], "data": ordered("XYZCTV")})
    save_matlab_73(tmp_path / "struct.mat", ordered("XYZCTV"), "scan/data")
    options = ("-o", tmp_path / "scan.h5", "--axes", "X,Y,Z,C,T,V", *STATED, "--overwrite")
    assert_refused(run(main, tmp_path / "two.mat", *options), '--variable: "maps", "data"')
    for name, variable in (("two.mat", "data"), ("struct.mat", "scan.data")):
        assert run(main, tmp_path / name, *options, "--variable", variable).exit_code == 0
        np.testing.assert_array_equal(dense(tmp_path / "scan.h5"), KSPACE)


def test_nothing_is_replaced_unasked(arguments, scan_file, tmp_path):
    (tmp_path / "scan.h5").write_text("mine")
    assert_refused(run(main, *arguments, "--axes", "V,T,C,Z,Y,X", *STATED), "--overwrite")
    assert (tmp_path / "scan.h5").read_text() == "mine"
    save_hdf5(tmp_path / "k.h5", KSPACE)
    assert_refused(run(main, tmp_path / "k.h5", "-o", tmp_path / "k.h5", "--overwrite"), "the input itself")
    assert_refused(run(main, scan_file, "-o", tmp_path / "other.h5"), "ISMRMRD already")


def test_a_stored_result_gives_the_dicom_of_the_fresh_one(result, tmp_path):
    def pixels(folder):
        return [pydicom.dcmread(path).pixel_array for path in sorted(folder.rglob("*.dcm"))]

    write_outputs(result, tmp_path / "fresh", "h5,dicom")
    stored = tmp_path / "fresh" / "flow.h5"
    assert run(main, stored, "-o", tmp_path / "later", "--format", "dicom").exit_code == 0
    assert len(pixels(tmp_path / "later")) == 4 * 6 * 10
    np.testing.assert_array_equal(pixels(tmp_path / "later"), pixels(tmp_path / "fresh"))
    assert_refused(run(main, stored, "-o", tmp_path / "later"), "needs --format")


def test_formats_can_be_added_beside_the_result(result, tmp_path):
    write_outputs(result, tmp_path, "h5,nifti")
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    for options in ((), ("--overwrite",)):
        assert run(main, tmp_path / "flow.h5", "-o", tmp_path, "--format", "png", *options).exit_code == 0
    assert (tmp_path / "flow.png").exists()
    assert {path: path.read_bytes() for path in before} == before
