"""Parsing settings, the order in which statements win, and what may overrule a scan's header."""

import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from support import from_images, with_header, with_parameters, with_section

from flowinfer.runtime import FlowError, reconstruct
from flowinfer.runtime.chain import Chain, read_scans
from flowinfer.runtime.data.header import Header
from flowinfer.runtime.settings import Origin, Settings
from flowinfer.runtime.settings.merging import Choices, merge_settings

ORDER = ["settings file", "chain", "peer", "header parameter", "message", "option"]
PHASE_RAD = 0.3


def steady(encodings=4, **parameters):
    """A small scan in which every encoding has ``PHASE_RAD`` against the first."""
    images = np.full((encodings, 1, 2, 4, 4), np.exp(1j * PHASE_RAD))
    images[0] = 1
    scan = with_parameters(from_images(images), **parameters)
    return replace(scan, blocks=list(scan.blocks))


def assert_venc(result, venc_cm_s):
    np.testing.assert_allclose(result.velocity[0], venc_cm_s * PHASE_RAD / np.pi, rtol=1e-3)


@pytest.fixture
def saved(tmp_path):
    def write(text):
        (tmp_path / "site.toml").write_text(text)
        return tmp_path / "site.toml"

    return write


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("venc", " 150; 100 ", (150, 100)),
        ("venc", np.array([80, 90]), (80, 90)),
        ("venc", "1.5cm/s", (1.5,)),
        ("venc", "1.1, 1.5 M/S", (110, 150)),
        ("engine", " CPU", "cpu"),
        ("unwrap", "Off", False),
        ("unwrap", 1, True),
        ("background", "on", 2),
        ("background", False, "off"),
        ("background", " 0", 0),
        ("retro_frames", "20.0", 20),
        ("scheme_scale", "0.5", 0.5),
    ],
)
def test_values_as_users_write_them(name, written, value):
    assert getattr(Settings().updated({name: written}), name) == value


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("venc", 1.5, "looks like m/s.*write 150, or 1.5cm/s"),
        ("venc", "150,1.5,150", "looks like m/s"),
        ("venc", "1,5", "looks like m/s"),
        ("venc", 1500, "looks like mm/s"),
        ("venc", "1.5m/s,150cm/s", "same unit"),
        ("engine", "cudda", "did you mean 'cuda'"),
        ("background", 4, "unknown background"),
        ("unwrap", "maybe", "on or off"),
        ("retro_frames", 2.5, "retro_frames"),
        ("retro_frames", 1000, "128"),
        ("scheme_scale", "nan", "scheme_scale"),
        ("noise_scan", 5, "noise_scan"),
        ("origins", "chain", "unknown setting"),
    ],
)
def test_bad_values_name_their_cause(name, written, message):
    with pytest.raises(FlowError, match=message):
        Settings().updated({name: written})


@pytest.mark.parametrize(("earlier", "later"), list(combinations(ORDER, 2)))
def test_the_later_statement_wins(earlier, later):
    said = dict.fromkeys(ORDER, ()) | {earlier: {"background": 1}, later: {"background": 2}}
    said = {place: dict(values) for place, values in said.items()}
    choices = Choices(Settings().updated(said["settings file"]), said["peer"], Settings().updated(said["option"]))
    header = Header(steady(**said["header parameter"]).header_xml)
    assert merge_settings(choices, Settings().updated(said["chain"]), header, said["message"]).background == 2


def test_a_result_says_where_each_setting_came_from(saved):
    scan = replace(steady(2, VENC_0=90), parameters={"Unwrap": "off"})
    result = reconstruct(scan, settings=saved('directions = "FH"'), model="cg-sense")
    assert result.attributes["setting_origins"] == {
        "venc": "header",
        "directions": "settings file",
        "unwrap": "scan's parameters",
        "model": "option",
    }


def test_an_option_replaces_a_bad_parameter():
    scan = replace(steady(2), parameters={"venc": "fast"})
    assert_venc(reconstruct(scan, venc=80, directions="FH"), 80)


@pytest.mark.parametrize("vencs", [{"VENC_0": 250}, {"VENC_0": 250, "VENC_1": 250, "VENC_2": 250}, {"VENC_2": 250}])
def test_only_a_deliberate_venc_overrules_the_header(vencs, saved):
    scan = steady(VelocityDirections="RL,AP,FH", **vencs)
    with pytest.raises(FlowError, match=r"the settings file sets venc to 150.*the header states 250"):
        reconstruct(scan, settings=saved("venc = 150"))
    with pytest.raises(FlowError, match="the chain sets venc"):
        reconstruct(scan, chain=Chain(settings=Settings().updated({"venc": 150}, Origin.CHAIN)))
    for chosen in (reconstruct(scan, venc=150), reconstruct(replace(scan, parameters={"venc": 150}))):
        assert_venc(chosen, 150)
        assert "the header states 250" in chosen.remarks.warnings[0]
    agreed = reconstruct(scan, settings=saved("venc = 250"))
    assert_venc(agreed, 250)
    assert not [line for line in agreed.remarks.warnings if "header" in line]


def test_saved_directions_are_compared_with_the_headers_as_vectors(saved):
    scan = steady(2, VENC_0=100, VelocityDirections="slice")
    assert_venc(reconstruct(scan, settings=saved('directions = "FH"')), 100)
    assert not len(reconstruct(scan, settings=saved('directions = "none"\nvenc = 50')).velocity)
    with pytest.raises(FlowError, match="the header states slice"):
        reconstruct(scan, settings=saved('directions = "HF"'))


def test_a_low_venc_in_a_header_counts_only_if_its_unit_is_known():
    scan = steady(2, VENC_0=5, VelocityDirections="FH")
    with pytest.raises(FlowError, match="in the header: a VENC of 5 looks like m/s"):
        reconstruct(scan)
    assert_venc(reconstruct(scan, venc="5cm/s"), 5)
    vendor = "<acquisitionSystemInformation><systemVendor>Siemens</systemVendor></acquisitionSystemInformation>"
    assert_venc(reconstruct(with_section(scan, vendor), fourier="standard"), 5)


@pytest.mark.parametrize(
    ("venc", "directions", "message"),
    [
        ("50,150", "read,read,phase,phase,slice,slice", "all six with --venc"),
        ("50,150,50,150,50,150", "read,phase,slice", "all six with --directions"),
    ],
)
def test_an_ambiguous_dual_venc_is_refused(venc, directions, message):
    with pytest.raises(FlowError, match=message):
        reconstruct(steady(7), venc=venc, directions=directions)


def test_a_scan_is_read_with_as_much_of_its_encoding_as_is_stated(full):
    (read,) = read_scans(with_header(with_header(full, "VelocityDirections", "Other"), ">150.0<", ">80<"))
    assert (read.acquired.encoding.venc_cm_s, read.acquired.encoding.directions) == ((80, 80, 80), ())
    assert "--directions" in read.acquired.encoding.problem
    assert read.samples.shape == (4 * 3 * 7 * 20, 6, 12)


def test_help_loads_no_heavy_library():
    code = "import sys, flowinfer.runtime.cli.infer; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "click" in loaded
    assert not loaded & {"pydantic", "numpy", "h5py", "scipy", "matplotlib"}
