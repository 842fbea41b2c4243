"""Files that are not raw data are named for what they are, alone and in a cohort."""

import gzip
import io

import h5py
import ismrmrd
import nibabel
import numpy as np
import pytest
import scipy.io
from support import as_stream
from twix_files import flow_lines, flow_twix

from flowinfer.runtime import FlowError, reconstruct, write_outputs
from flowinfer.runtime.readers.inputs import find_scans, skipped_files
from flowinfer.runtime.readers.sources import open_scan

SAMPLES = b"\x03\0" + np.random.default_rng(0).bytes(1000)
"""These start like an MRD header message, as bare samples may."""
DICOM = bytes(128) + b"DICM" + SAMPLES


def holding(data):
    return lambda path: path.write_bytes(data)


def ge_archive(path):
    with h5py.File(path, "w") as file:
        file.attrs["H5ArchiveVersion"] = 1
        file.create_group("Acquisition")


def mrd_images(path):
    with ismrmrd.Dataset(path) as dataset:
        dataset.append_image("image_0", ismrmrd.Image.from_array(np.ones((3, 4), np.float32)))


def nifti(path):
    nibabel.save(nibabel.Nifti1Image(np.ones((2, 2, 2), np.float32), np.eye(4)), path)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("scan.raw", holding(SAMPLES), "Philips raw data.*philips_to_ismrmrd"),
        ("scan.LAB", holding(SAMPLES), "Philips raw data"),
        ("raw_001.list", holding(b"# === GENERAL INFORMATION"), "Philips exported k-space.*flow-convert"),
        ("P12345.7", holding(SAMPLES), "GE P-file.*ge2ismrmrd"),
        ("renamed.h5", holding(bytes(110) + b"GE_MED_NMR" + SAMPLES), "GE P-file"),
        ("renamed.h5", ge_archive, "GE ScanArchive"),
        ("rawdata.job0", holding(SAMPLES), "Bruker"),
        ("IM_0001", holding(DICOM), "DICOM.*raw k-space"),
        ("image.nii", nifti, "NIfTI"),
        ("image.nii.gz", nifti, "NIfTI"),
        ("k.cfl", holding(SAMPLES), "BART.*flow-convert"),
        ("k.npy", lambda path: np.save(path, np.ones(3)), "NumPy.*flow-convert"),
        ("k.mat", lambda path: scipy.io.savemat(path, {"k": 1}), "MATLAB.*flow-convert"),
        ("out.h5", mrd_images, "ISMRMRD file of images"),
        ("new.mrd", holding(b"yardl\x01" + SAMPLES), "version 2.*mrd_to_ismrmrd"),
        ("meas.dat.gz", holding(gzip.compress(SAMPLES)), "unpack it"),
        ("notes.dat", holding(b"1 2 3\n"), "any other known kind"),
    ],
)
def test_a_file_is_named_for_what_it_is(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(FlowError, match=message) as refusal:
        reconstruct(tmp_path / name)
    assert "damaged" not in str(refusal.value)


def test_a_result_is_known_under_any_name(result, tmp_path):
    write_outputs(result, tmp_path, "h5")
    with pytest.raises(FlowError, match=r"a result of flowinfer.*flow-measure"):
        reconstruct(io.BytesIO((tmp_path / "flow.h5").read_bytes()))


def test_content_overrules_the_name(scan, tmp_path):
    (tmp_path / "stream.raw").write_bytes(as_stream(scan))
    with open_scan(tmp_path / "stream.raw") as opened:
        assert opened.header_xml == scan.header_xml


def test_a_folder_gives_its_scans_and_lists_the_rest(scan_file, tmp_path):
    twix = flow_twix(lines=flow_lines()[:1])
    files = {"a.dat": twix, "b.dat": twix, "b.h5": scan_file.read_bytes(), "c.bin": twix, "table.dat": b"1 2 3"}
    files |= {"p.raw": SAMPLES, "p.lab": SAMPLES, ".hidden": b"", "out/summary.csv": b""}
    files |= {f"series/{number}": DICOM for number in range(9)}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    ge_archive(tmp_path / "ScanArchive_1.h5")

    scans = find_scans(tmp_path)
    assert scans == [tmp_path / "a.dat", tmp_path / "b.h5"]
    skipped = skipped_files([tmp_path], scans, tmp_path / "out")
    assert [(name.removeprefix(f"{tmp_path}/"), reason.split(";")[0]) for name, reason in skipped] == [
        ("ScanArchive_1.h5", "a GE ScanArchive"),
        ("b.dat", "twix with an ISMRMRD file of the same name beside it"),
        ("c.bin", "possibly raw data, but with an unusual ending"),
        ("p.lab, p.raw", "Philips raw data (.raw, .lab and .sin)"),
        ("series/0, 1, 2, 3, 4 and 4 more", "DICOM"),
        ("table.dat", "not MRD, twix or any other known kind of file"),
    ]
    with pytest.raises(FlowError, match="0 is DICOM"):
        find_scans(tmp_path / "series")
