import numpy as np
import pytest
from serving import config, serve, wait_for
from support import as_stream, assert_refused, decode, run

from flowinfer.gadgets.chain_file import SHIPPED_CHAINS, installed_chains, load_chain
from flowinfer.runtime import FlowError, read_result, reconstruct
from flowinfer.runtime.chain import Chain
from flowinfer.runtime.cli.infer import main

MODEL = '<property name="model" value="default"/>'
FLOW = (SHIPPED_CHAINS / "flow.xml").read_text().replace("Reconstruct</classname>", f"Reconstruct</classname>{MODEL}")
COMPRESS = "<classname>CompressCoils</classname>"

SITE_GADGET = """
from dataclasses import replace
from flowinfer.runtime import Result
from flowinfer.runtime.steps.base import Step

class Brighten(Step):
    takes = gives = Result

    def __init__(self, context, *, factor: float = 1.0):
        super().__init__(context)
        self.factor = factor

    def process(self, result):
        if self.factor < 0:
            raise ValueError("a site's own fault")
        yield replace(result, magnitude=self.factor * result.magnitude)
"""


@pytest.fixture
def changed(tmp_path):
    def write(old, new):
        assert old in FLOW
        (tmp_path / "site.xml").write_text(FLOW.replace(old, new))
        return tmp_path / "site.xml"

    return write


def test_the_flow_chain_is_the_one_flow_infer_runs():
    assert installed_chains()["flow"] == Chain()


def test_a_sites_chain_becomes_the_default(changed):
    path = changed(MODEL, "<property><name>model</name><value> ours.onnx </value></property>")
    chains = installed_chains([path])
    assert chains["flow"] is chains["site"]
    assert chains["flow"].settings.model == str(path.parent / "ours.onnx")


@pytest.fixture
def brightening(changed, tmp_path, monkeypatch):
    (tmp_path / "site_gadgets.py").write_text(SITE_GADGET)
    (tmp_path / "site_gadgets-1.dist-info").mkdir()
    (tmp_path / "site_gadgets-1.dist-info" / "METADATA").write_text("Name: site_gadgets\nVersion: 1\n")
    (tmp_path / "site_gadgets-1.dist-info" / "entry_points.txt").write_text(
        "[flowinfer.gadgets]\nBrighten = site_gadgets:Brighten\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    gadget = '<gadget><classname>Brighten</classname><property name="factor" value="{}"/></gadget></stream>'
    return lambda factor: changed("</stream>", gadget.format(factor))


def test_a_site_adds_a_gadget_through_an_entry_point(brightening, scan, result):
    np.testing.assert_array_equal(reconstruct(scan, chain=load_chain(brightening(2))).magnitude, 2 * result.magnitude)


def test_flow_infer_runs_a_chain_and_records_it(brightening, scan_file, result, tmp_path):
    assert run(main, scan_file, "-o", tmp_path / "a", "--format", "h5", "--chain", brightening(2)).exit_code == 0
    stored = read_result(tmp_path / "a" / "flow.h5")
    np.testing.assert_array_equal(stored.magnitude, 2 * result.magnitude)
    chain = stored.attributes["chain"]
    assert (chain["name"], chain["gadgets"][0]) == ("site", {"name": "CollectNoise"})
    assert chain["gadgets"][-1] == {"name": "Brighten", "package": "site_gadgets 1", "properties": {"factor": 2}}
    run(main, scan_file, "-o", tmp_path / "b", "--format", "h5", "--chain", "magnitude")
    assert not len(read_result(tmp_path / "b" / "flow.h5").velocity)
    assert_refused(run(main, scan_file, "-o", tmp_path / "c", "--chain", "magnitdue"), "did you mean 'magnitude'")


def test_a_gadgets_fault_gets_one_line_or_its_traceback(brightening, scan_file, tmp_path):
    arguments = (scan_file, "-o", tmp_path / "out", "--chain", brightening(-1), "--model", "zero-filled")
    assert_refused(run(main, *arguments), "ValueError in the gadget Brighten: a site's own fault; --verbose")
    copy = tmp_path / "copy.h5"
    copy.symlink_to(scan_file)
    for others in ((), (copy,)):
        verbose = run(main, *arguments, *others, "--verbose")
        assert verbose.exit_code == 1
        assert 'site_gadgets.py", line' in verbose.stderr


def test_the_server_names_its_files_and_results_by_the_id_in_its_log(changed, scan, tmp_path):
    properties = f'<property name="folder" value="{tmp_path}/out"/><property name="format" value="h5"/>'
    chain = changed("</stream>", f"<gadget><name>WriteFiles</name>{properties}</gadget></stream>")
    abandoned = tmp_path / "out" / "20270101-000000-abcdef" / ".partial-killed00" / "flow-dicom"
    abandoned.mkdir(parents=True)
    with serve(tmp_path, "--chain", chain) as server:
        image = decode(server.exchange(config() + as_stream(scan)))[-1]
        (path,) = tmp_path.glob("out/*/flow.h5")
        wait_for(lambda: f"scan {path.parent.name}: " in server.log())
    provenance = read_result(path).provenance
    assert provenance.scan_id == image.meta["FlowinferScan"] == path.parent.name
    assert (provenance.source.kind, provenance.chain.gadgets[-1].properties["folder"]) == ("server", "given")
    assert not abandoned.parent.exists()


def test_a_chain_can_write_files(changed, scan, result, tmp_path):
    properties = f'<property name="folder" value="{tmp_path}/out"/><property name="format" value="h5"/>'
    reconstruct(
        scan, chain=load_chain(changed("</stream>", f"<gadget><name>WriteFiles</name>{properties}</gadget></stream>"))
    )
    (path,) = tmp_path.glob("out/*/flow.h5")
    np.testing.assert_array_equal(read_result(path).velocity, result.velocity)
    assert path.parent.stat().st_mode & 0o077 == 0


def test_saved_settings_hold_where_a_chain_states_none(full, tmp_path):
    (tmp_path / "site.toml").write_text('model = "zero-filled"\nunwrap = false')
    result = reconstruct(full, chain=installed_chains()["flow-cg-sense"], settings=tmp_path / "site.toml")
    assert (result.solution.model, result.provenance.settings["unwrap"]) == ("cg-sense", False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("WhitenNoise", "WitenNoise", "did you mean 'WhitenNoise'"),
        ('"model"', '"modle"', "did you mean 'model'"),
        ('"default"', '"cgsense"', "did you mean 'cg-sense'"),
        (MODEL, MODEL.replace("property", "proprety"), "did you mean 'property'"),
        (MODEL, MODEL * 2, "set twice"),
        (MODEL, '<property name="venc" value="150"/>', "belongs to Accumulate"),
        (COMPRESS, COMPRESS + '<property name="coils" value="0"/>', "greater than 0"),
        ("CompressCoils", "ResampleImages", "takes Images, but at its place gets Scan"),
        ("</stream>", "<gadget><name>WriteFiles</name></gadget></stream>", "'folder' is needed"),
        (FLOW[FLOW.index("<gadget><classname>DecodeVelocity") : FLOW.index("</stream>")], "", "must end with a Result"),
        ("<version>2", "<version>3", "reads version 2"),
        ("</stream>", "", "not valid XML"),
    ],
)
def test_mistakes_are_reported_when_the_chain_is_loaded(old, new, message, changed):
    with pytest.raises(FlowError, match=message):
        load_chain(changed(old, new))
