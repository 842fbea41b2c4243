import errno
import json
import resource
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

import h5py
import numpy as np
import pytest
import support
from click.testing import CliRunner
from matplotlib.image import imread
from support import BIN, as_stream, assert_images_show, decode

from flowinfer.runtime import FlowError, read_result
from flowinfer.runtime.cli.infer import main
from flowinfer.runtime.settings import SHIPPED_MODELS
from flowinfer.runtime.writers import outputs
from flowinfer.train.cli.simulate import main as simulate_main

PROJECT = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]


def infer(*arguments):
    return support.run(main, *arguments)


def test_the_result_is_stored_whole(scan_file, result, tmp_path):
    run = infer(scan_file, "-o", tmp_path, "--format", "h5, PNG,mrd")
    assert run.exit_code == 0
    assert "Time: " in run.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flow.h5", "flow.mrd", "flow.png"]
    with h5py.File(tmp_path / "flow.h5") as file:
        assert (file["images"].shape, file["images"].dtype) == ((4, 6, 10, 24, 4), np.complex64)
        assert (file["velocity"].shape, file["velocity"].dtype) == ((3, 6, 10, 24, 4), np.float32)
        np.testing.assert_allclose(file["times_ms"], np.arange(6) * 150)
        assert file.attrs["format_version"] == 1
        assert json.loads(file.attrs["settings"])["venc"] == [150] * 3
    stored = read_result(tmp_path / "flow.h5")
    np.testing.assert_array_equal(stored.velocity, result.velocity)
    assert stored.attributes | {"source": None} == result.attributes | {"source": None}
    assert_images_show(decode((tmp_path / "flow.mrd").read_bytes()), result)
    assert imread(tmp_path / "flow.png").std() > 0.1


def test_a_newer_result_is_not_misread(scan_file, tmp_path):
    infer(scan_file, "-o", tmp_path, "--format", "h5")
    with h5py.File(tmp_path / "flow.h5", "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(FlowError, match="newer flowinfer"):
        read_result(tmp_path / "flow.h5")


def test_standard_input(scan, result, tmp_path):
    subprocess.run([BIN / "flow-infer", "-", "-o", tmp_path, "--format", "h5"], input=as_stream(scan), check=True)
    np.testing.assert_array_equal(read_result(tmp_path / "flow.h5").velocity, result.velocity)


def test_a_result_is_replaced_only_on_request(scan_file, tmp_path):
    (tmp_path / "flow.h5").write_text("earlier")
    assert "--overwrite" in infer(scan_file, "-o", tmp_path).stderr
    assert (tmp_path / "flow.h5").read_text() == "earlier"
    assert infer(scan_file, "-o", tmp_path, "--overwrite").exit_code == 0
    assert infer(scan_file, "-o", tmp_path, "--overwrite", "--directions", "none").exit_code == 0
    assert not (tmp_path / "velocity.nii.gz").exists()
    assert read_result(tmp_path / "flow.h5").velocity.shape[0] == 0


def test_a_settings_file_states_the_protocol_and_options_override_it(scan, result, tmp_path):
    (tmp_path / "scan.mrd").write_bytes(as_stream(support.with_header(scan, "<name>V", "<name>Other")))
    protocol = '\ufeff# ours\r\nVENC = 75\r\nDirections = ["Read", " PHASE", "slice"]\r\nformat = "h5"\r\n'
    (tmp_path / "site.toml").write_text(protocol, "utf-8")
    for folder, options, factor in (("a", [], 0.5), ("b", ["--venc", 150], 1)):
        infer(tmp_path / "scan.mrd", "-o", tmp_path / folder, "--settings", tmp_path / "site.toml", *options)
        assert [path.name for path in (tmp_path / folder).iterdir()] == ["flow.h5"]
        np.testing.assert_allclose(
            read_result(tmp_path / folder / "flow.h5").velocity, factor * result.velocity, atol=1e-3
        )


def test_inspect_says_what_is_there_and_what_is_missing(scan, scan_file, tmp_path):
    shown = infer(scan_file, "--inspect", "-o", tmp_path).stdout
    for fact in ("(4, 6, 10, 24, 4), R = 5.00", "frame: 5 5 5 5 5 5", "64 noise", "150, 150, 150 cm/s", "Nothing more"):
        assert fact in shown
    assert [path.name for path in tmp_path.iterdir()] == ["sampling.png"]
    named = support.with_section(scan, "<subjectInformation><patientName>Private</patientName></subjectInformation>")
    (tmp_path / "scan.mrd").write_bytes(as_stream(support.with_header(named, "VENC_1", "Other")))
    shown = infer(tmp_path / "scan.mrd", "--inspect").stdout
    assert "Still needed: the header does not state VENC" in shown
    assert "Private" not in shown


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_while_writing_leaves_nothing(stop, result, tmp_path, monkeypatch):
    def interrupt(path):
        raise stop

    monkeypatch.setattr(outputs, "flush", interrupt)
    with pytest.raises(stop):
        outputs.write_outputs(result, tmp_path, "h5,nifti,vtk")
    assert not list(tmp_path.iterdir())


def test_absurd_sizes_are_refused_under_a_memory_cap(scan, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))

    huge = support.with_header(support.with_header(scan, "<y>24</y>", "<y>1024</y>"), "<z>10</z>", "<z>256</z>")
    command = [BIN / "flow-infer", "-", "-o", tmp_path / "out"]
    run = subprocess.run(command, input=as_stream(huge), preexec_fn=cap, capture_output=True)
    assert (run.returncode, run.stderr.count(b"\n")) == (1, 1)
    assert b"GB are free" in run.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.h5"], "No such file"),
        (["nothing"], "holds no"),
        (["text.txt"], "not MRD"),
        (["empty"], "empty"),
        (["scan.h5", "--model", "defualt"], "did you mean 'default'"),
        (["scan.h5", "--model", "cut.onnx"], "damaged"),
        (["scan.h5", "--model", "absent.onnx"], "No such file"),
        (["scan.h5", "--engine", "cuda", "--model", "llr"], "not available"),
        (["scan.h5", "--settings", "text.txt"], "not TOML"),
        (["scan.h5", "--noise-scan", "text.txt"], "in the noise scan"),
        (["scan.h5", "--scheme", "balanced"], "--scheme-scale"),
        (["scan.h5", "--coil-maps", "text.txt"], "coil maps"),
        (["scan.h5", "--coil-maps", "empty"], "coil maps"),
        (["scan.h5", "--directions", "-slice"], "1 value"),
        (["scan.h5", "--format", "tiff"], "unknown format"),
    ],
)
def test_bad_input_gets_one_line_and_no_result(arguments, message, scan_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scan.h5").symlink_to(scan_file)
    (tmp_path / "text.txt").write_text("This is no scan.")
    (tmp_path / "empty").touch()
    (tmp_path / "nothing").mkdir()
    (tmp_path / "cut.onnx").write_bytes((SHIPPED_MODELS / "default.onnx").read_bytes()[:5000])
    run = infer(*arguments, "-o", "out")
    assert run.exit_code == 1
    assert message in run.stderr
    assert run.stderr.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_failed_write_leaves_nothing(scan_file, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))

    command = [BIN / "flow-infer", scan_file, "-o", tmp_path, "--format", "png,h5"]
    run = subprocess.run(command, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert run.returncode == 1
    assert "cannot write" in run.stderr
    assert run.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_flow_simulate_writes_a_scan_with_its_truth(tmp_path):
    arguments = ["-o", tmp_path / "a.h5", "--matrix", "56x40x1", "--encodings", 2, "--pattern", "full", "--snr", 500]
    assert CliRunner().invoke(simulate_main, list(map(str, arguments))).exit_code == 0
    assert infer(tmp_path / "a.h5", "-o", tmp_path, "--format", "h5").exit_code == 0
    result, truth = read_result(tmp_path / "flow.h5"), np.load(tmp_path / "a.truth.npz")
    np.testing.assert_allclose(result.velocity[:, :, truth["roi"]], truth["velocity"][:, :, truth["roi"]], atol=2)
    np.testing.assert_allclose(result.affine, truth["affine"], atol=1e-4)
    # Blood rises in front and descends at the back.
    systole = result.velocity[0, 3, 0] * truth["roi"][0]
    assert systole[:20].max() > 80 > -80 > systole[20:].min()


def test_a_writers_fault_costs_only_its_own_format(scan_file, tmp_path, monkeypatch):
    def fail_halfway(result, folder):
        (folder / "flow-vtk").mkdir()
        (folder / "flow.pvd").write_text("half")
        raise ZeroDivisionError

    monkeypatch.setattr("flowinfer.runtime.writers.vtk.write_vtk", fail_halfway)
    run = infer(scan_file, "-o", tmp_path, "--format", "vtk,h5", "--model", "zero-filled")
    assert run.exit_code == 1
    assert "vtk was not written: an internal error occurred (ZeroDivisionError); the other formats were" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["flow.h5"]
    # A stored result loses nothing by a fault, so its folder stays as it is.
    with pytest.raises(ZeroDivisionError):
        outputs.write_outputs(read_result(tmp_path / "flow.h5"), tmp_path, "vtk,mrd")
    assert [path.name for path in tmp_path.iterdir()] == ["flow.h5"]


def test_a_full_disk_leaves_the_earlier_result(scan_file, result, tmp_path, monkeypatch):
    def no_room(result, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    outputs.write_outputs(result, tmp_path, "h5")
    monkeypatch.setattr("flowinfer.runtime.writers.flow_h5.write_result", no_room)
    run = infer(scan_file, "-o", tmp_path, "--format", "mrd,h5", "--model", "zero-filled", "--overwrite")
    assert "No space left" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["flow.h5"]


@pytest.mark.parametrize("script", PROJECT["scripts"].values())
def test_every_command_states_its_version(script):
    assert version("flowinfer") in support.run(resolve_name(script), "--version").stdout
