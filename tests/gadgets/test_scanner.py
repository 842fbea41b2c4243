"""What Siemens scanners and their packagers really send and expect."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import ismrmrd
import pytest
from serving import END, config, error_of, serve, text, wait_for
from support import as_stream, assert_images_show, assert_refused, decode, run, with_header

from flowinfer.gadgets.cli import openrecon, send
from flowinfer.runtime import reconstruct
from flowinfer.runtime.data.readouts import Readouts, flag_mask
from flowinfer.runtime.readers.mrd_messages import Kind

DEPLOY = Path(openrecon.__file__).parents[1] / "deploy"


def with_measurement(scan, own, noise=None, protocol="flow"):
    about = f"<measurementID>{own}</measurementID><protocolName>{protocol}</protocolName>"
    if noise:
        named = f"<dependencyType>Noise</dependencyType><measurementID>{noise}</measurementID>"
        about += f"<measurementDependency>{named}</measurementDependency>"
    return with_header(scan, "<encoding>", f"<measurementInformation>{about}</measurementInformation><encoding>")


def test_noise_from_its_own_connection_is_used_by_the_scan_that_names_it(server, scan, result):
    noise, rest = replace(scan, blocks=scan.blocks[:1]), replace(scan, blocks=scan.blocks[1:])
    assert server.exchange(config() + as_stream(with_measurement(noise, "../7_1"))) == END
    for name in ("../7_1", "1"):
        assert_images_show(
            decode(server.exchange(config() + as_stream(with_measurement(rest, "../7_2", name)))), result
        )
    reply = decode(server.exchange(config() + as_stream(with_measurement(rest, "7_3", "7_9"))))
    assert "noise measurement" in reply[0]
    assert_images_show(reply, reconstruct(rest))


def coil_survey(scan):
    """The scan's noise and the body coil's, and then lines of the array and of the body coil in turn."""
    noise, lines = scan.blocks[:2]
    body_noise = Readouts.of(noise.data[:, :2])
    body_noise.head["flags"] = flag_mask(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
    mixed = [Readouts.of(lines.data[row : row + 1, : 2 if row % 2 else None]) for row in range(8)]
    return replace(scan, blocks=[noise, body_noise, *mixed])


@pytest.mark.parametrize("protocol", ["AdjCoilSens", "AdjQuietCoilSens"])
def test_a_coil_survey_gives_its_noise_and_is_no_failed_scan(protocol, server, scan, result):
    before = server.kept()
    assert server.exchange(as_stream(with_measurement(coil_survey(scan), protocol, protocol=protocol))) == END
    assert server.kept() <= before
    rest = with_measurement(replace(scan, blocks=scan.blocks[1:]), "8_2", protocol)
    assert_images_show(decode(server.exchange(config() + as_stream(rest))), result)


def test_any_other_measurement_with_mixed_coils_is_kept_and_its_noise_too(server, scan, result):
    error = error_of(server.exchange(as_stream(with_measurement(coil_survey(scan), "9_1", protocol="Adjusted flow"))))
    assert server.kept_file(error).exists()
    rest = with_measurement(replace(scan, blocks=scan.blocks[1:]), "9_2", "9_1")
    assert_images_show(decode(server.exchange(config() + as_stream(rest))), result)


@pytest.mark.parametrize("place", ["header", "configuration"])
def test_an_xml_declaration_does_not_reach_the_log(place, server, scan):
    xml = b'<?xml version="1.0" encoding="Confidential"?><a/>'
    if place == "header":
        stream = as_stream(replace(scan, header_xml=xml))
    else:
        stream = text(Kind.CONFIG_TEXT, xml) + as_stream(scan)
    name = server.kept_file(error_of(server.exchange(stream))).stem
    (line,) = wait_for(lambda: [line for line in server.log().splitlines() if name in line])
    assert "not valid XML" in line
    assert "confidential" not in server.log().lower()


def test_the_openrecon_packager_finds_its_modules_and_starts_the_server(scan, result, tmp_path, monkeypatch):
    openrecon.lay_out(code := tmp_path / "code")
    choice = json.loads((DEPLOY / "openrecon.json").read_text())["parameters"][0]
    for value in choice["values"]:
        assert callable(runpy.run_path(code / f"{value['id']}.py")["process"])
    monkeypatch.setenv("FLOWINFER_STATE_DIR", str(tmp_path / "state"))
    command = [sys.executable, code / "main.py", "-v", "-H=127.0.0.1", "-p=0", f"-l={tmp_path / 'their.log'}"]
    with serve(tmp_path, command=command) as server:
        assert_images_show(decode(server.exchange(as_stream(scan))), result)
    assert "listening" in (tmp_path / "their.log").read_text()


def test_only_the_openrecon_image_runs_as_root():
    *_, for_openrecon, default = (DEPLOY / "Containerfile").read_text().split("\nFROM ")
    assert for_openrecon.startswith("installed AS openrecon")
    assert ("USER" in for_openrecon, "\nUSER flowinfer" in default) == (False, True)


def test_flow_send_offers_only_what_a_server_accepts(server, scan_file, tmp_path):
    shown = run(send.main, "--help").stdout
    assert not [word for word in (".onnx", "--coil-maps", "--noise-scan") if word in shown]
    before, arguments = server.kept(), (scan_file, "--port", server.port, "-o")
    assert_refused(run(send.main, *arguments, tmp_path / "images.mrd", "--model", "ours.onnx"), "unknown model")
    assert_refused(run(send.main, *arguments, scan_file, "--overwrite"), "the input itself")
    assert server.kept() <= before
