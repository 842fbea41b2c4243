"""A folder holds one result, whatever stops a run, and nothing that is not ours is ever deleted."""

import itertools
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
from support import as_stream, assert_refused, run

from flowinfer.runtime import FlowError, read_result, write_outputs
from flowinfer.runtime.cli.infer import main
from flowinfer.runtime.system.swap import locked, staging
from flowinfer.runtime.writers.folder import result_files, tidy
from flowinfer.runtime.writers.formats import FORMATS

RELEASED = Path(__file__).parents[2] / "released"
ALL_FORMATS = [name for name in FORMATS if name != "submission"]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def entries(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def old(clean):
    """Two slices of two frames, so that it has few files."""
    arrays = {name: getattr(clean, name)[..., :2, :2, :, :] for name in ("images", "magnitude", "velocity")}
    volumes = {name: getattr(clean, name)[:2] for name in ("mask", "pcmra", "times_ms")}
    return replace(clean, **arrays, **volumes, wraps=None, velocity_error_cm_s=abs(arrays["velocity"]))


@pytest.fixture(scope="module")
def new(old):
    return replace(old, velocity=2 * old.velocity)


def repetitions(result, count):
    return [replace(result, reading=result.reading.changed(series={"repetition": number})) for number in range(count)]


def test_every_file_that_we_write_is_known_as_ours(clean, tmp_path):
    write_outputs(replace(clean, velocity_error_cm_s=abs(clean.velocity)), tmp_path, ALL_FORMATS)
    assert sorted(path.relative_to(tmp_path).as_posix() for path in result_files(tmp_path)) == sorted(
        contents(tmp_path)
    )


def test_a_released_folder_is_replaced_whole(new, tmp_path):
    shutil.unpack_archive(RELEASED / "result-folder.zip", tmp_path)
    assert len(contents(tmp_path)) > 12
    with pytest.raises(FlowError, match="holds one result"):
        write_outputs(new, tmp_path, "nrrd")
    write_outputs(read_result(tmp_path / "flow.h5"), tmp_path, "nrrd")
    assert (tmp_path / "flow-dicom").exists()
    write_outputs(new, tmp_path, "h5", overwrite=True)
    assert entries(tmp_path) == ["flow.h5"]


def test_a_users_files_stay_wherever_they_lie(old, new, tmp_path):
    write_outputs(repetitions(old, 3), tmp_path, "h5,nifti,dicom,vtk")
    theirs = [
        "notes.txt",
        "report.html",
        "flow.png",
        "velocity.json",
        "flow-dicom/1-magnitude/00001.dcm",
        "repetition-1/roi.nii.gz",
        "repetition-1/flow-dicom/1-magnitude/key image.dcm",
        "repetition-1/flow-vtk/flow_099.vts",
        "repetition-9/flow.pvd",
        ".partial-download/scan.dat",
    ]
    for name in theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("theirs")
    mask = nibabel.load(edited := tmp_path / "repetition-1" / "mask.nii.gz")
    nibabel.save(nibabel.Nifti1Image(np.ones(mask.shape), mask.affine, mask.header), edited)
    write_outputs(old, tmp_path / "slice-1", "h5")  # This is another run, whose name only looks like a series'.
    write_outputs(new, tmp_path, "h5", overwrite=True)
    assert set(contents(tmp_path)) == {*theirs, "repetition-1/mask.nii.gz", "slice-1/flow.h5", "flow.h5"}
    assert not (tmp_path / "repetition-0").exists()

    before = contents(tmp_path)
    for name in ("report", "nifti", "dicom"):
        with pytest.raises(FlowError, match="not as flowinfer wrote it"):
            write_outputs(old, tmp_path, name, overwrite=True)
    assert contents(tmp_path) == before


def test_links_are_not_followed(old, new, tmp_path):
    write_outputs(old, archive := tmp_path / "archive", "h5,dicom")
    before = contents(archive)
    (folder := tmp_path / "out").mkdir()
    (folder / "flow-dicom").symlink_to(archive / "flow-dicom")
    (folder / "repetition-0").symlink_to(archive)
    write_outputs(new, folder, "h5", overwrite=True)
    with pytest.raises(FlowError, match="not as flowinfer wrote it"):
        write_outputs(new, folder, "dicom", overwrite=True)
    assert contents(archive) == before


@pytest.mark.parametrize("name", ["flow.h5", "flow.mrd"])
@pytest.mark.parametrize("form", ["hdf5", "stream"])
def test_raw_data_with_a_results_name_is_never_replaced(name, form, scan, scan_file, tmp_path):
    (tmp_path / name).write_bytes(raw := scan_file.read_bytes() if form == "hdf5" else as_stream(scan))
    assert_refused(run(main, tmp_path / name, "-o", tmp_path, "--format", "h5,mrd", "--overwrite"), "is kept")
    assert contents(tmp_path) == {name: raw}


@pytest.mark.parametrize("first", ["h5", "nifti", "dicom", "vtk", "nrrd", "mrd"])
def test_only_the_same_result_may_add_formats(first, old, new, tmp_path):
    write_outputs(old, tmp_path, first)
    before = contents(tmp_path)
    with pytest.raises(FlowError, match="holds one result"):
        write_outputs(new, tmp_path, "dicom-slab")
    write_outputs(old, tmp_path, "dicom-slab")
    write_outputs(old, tmp_path, "dicom-slab", overwrite=True)
    assert before.items() < contents(tmp_path).items()


def test_flow_infer_refuses_or_replaces_a_result_in_other_formats(scan_file, tmp_path):
    arguments = (scan_file, "-o", tmp_path, "--model", "zero-filled", "--format")
    run(main, *arguments, "h5,nifti")
    assert_refused(run(main, *arguments, "dicom"), "--overwrite")
    run(main, *arguments, "h5", "--overwrite")
    assert entries(tmp_path) == ["flow.h5"]


def test_results_that_would_replace_each_other_are_refused(old, new, tmp_path):
    for results in ([old, new], [], repetitions(old, 1) * 2):
        with pytest.raises(FlowError, match="a folder of its own"):
            write_outputs(results, tmp_path, "h5")
    write_outputs(both := repetitions(old, 2), tmp_path, "h5")
    with pytest.raises(FlowError, match="holds all series"):
        write_outputs(both[0], tmp_path, "nifti", overwrite=True)


def stop_at_move(number, stop, monkeypatch):
    moves, real = itertools.count(), Path.replace

    def counted(path, target):
        if next(moves) == number:
            stop()
        return real(path, target)

    monkeypatch.setattr(Path, "replace", counted)


def venc_ratio(folder, old):
    return float(read_result(folder / "flow.h5").velocity.max() / old.velocity.max())


def fail():
    raise OSError


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("how", ["Ctrl-C", "error", "kill"])
def test_a_swap_that_is_stopped_anywhere_leaves_one_whole_result(how, old, new, tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
    write_outputs(old, tmp_path / "old", "h5,dicom,vtk")
    write_outputs(new, tmp_path / "new", "h5,dicom")
    outcomes, old_files = set(), contents(tmp_path / "old")
    for number in (0, 1, 9, len(old_files) - 1, len(old_files), len(old_files) + 1, len(old_files) + 2):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(number))
        with monkeypatch.context() as patch:
            if how != "kill":
                stop_at_move(number, fail if how == "error" else lambda: signal.raise_signal(signal.SIGINT), patch)
                with pytest.raises(FlowError if how == "error" else KeyboardInterrupt):
                    write_outputs(new, folder, "h5,dicom", overwrite=True)
            elif child := os.fork():
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
                assert any(folder.glob(".partial-*"))
                tidy(folder)
            else:
                try:
                    stop_at_move(number, lambda: os._exit(9), patch)
                    write_outputs(new, folder, "h5,dicom", overwrite=True)
                finally:
                    os._exit(0)
        outcomes.add(ratio := venc_ratio(folder, old))
        assert entries(folder) == entries(tmp_path / ("old" if ratio == 1 else "new"))
        unchanged = contents(folder).items() & old_files.items()
        assert len(unchanged) == (len(old_files) if ratio == 1 else 0)
    assert outcomes == ({2} if how == "Ctrl-C" else {1, 2})


def test_a_killed_runs_folder_goes_but_a_running_ones_stays(old, scan_file, tmp_path):
    write_outputs(old, tmp_path, "h5")
    write_outputs(old, tmp_path / ".partial-release0", "dicom")
    assert_refused(run(main, scan_file, "-o", tmp_path), "--overwrite")
    assert entries(tmp_path) == ["flow.h5"]
    with locked(tmp_path), staging(tmp_path) as staged:
        tidy(tmp_path)
        assert staged.exists()
