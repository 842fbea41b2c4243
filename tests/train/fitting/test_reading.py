"""How flow-train reads recorded scans."""

import re
from dataclasses import replace

import pytest
from support import assert_refused, run, simulate

from flowinfer.runtime import FlowError
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.data.batches import Batches
from flowinfer.train.data.training_data import TrainingData
from flowinfer.train.recipe import load_recipe
from flowinfer.train.simulation.protocol import Pattern

RECIPE = """
method = "flowmodl"
architecture = { cascades = 1, width = 2, blocks = 1, cg_steps = 1 }
learning_rate = 1e-3
validation_examples = 0
phases = [{ steps = 1 }]
"""


def written_without(names, path, **choices):
    """The phantom at a VENC of 80 cm/s, without the header's user parameters whose names match ``names``."""
    scan, _ = simulate(matrix=(2, 24, 10), frames=3, venc_cm_s=80, **{"pattern": Pattern.FULL, "rate": 1} | choices)
    entry = rf"<(userParameter\w+)>\s*<name>[^<]*({names})[^<]*</name>.*?</\1>"
    header, count = re.subn(entry.encode(), b"", scan.header_xml, flags=re.DOTALL | re.IGNORECASE)
    assert count
    write_hdf5(replace(scan, header_xml=header), path)
    return str(path)


def vencs(scan, cache, **reading):
    recipe = load_recipe("flowmodl", data=[scan], reading=reading, phases=[{"steps": 1}])
    (example,) = Batches(recipe, TrainingData(recipe, cache, print).supervised, [])[0]
    return example.venc_cm_s.tolist()


def test_the_headers_venc_counts_without_directions(tmp_path):
    assert vencs(written_without("dir", tmp_path / "scan.h5"), tmp_path / "cache") == [80, 80, 80]


def test_a_missing_venc_is_asked_for_and_the_cache_follows_the_settings(tmp_path):
    scan, cache, file = written_without("dir|venc", tmp_path / "scan.h5"), tmp_path / "cache", tmp_path / "site.toml"
    with pytest.raises(FlowError, match="--venc"):
        vencs(scan, cache)
    assert vencs(scan, cache, venc="60,70,90") == [60, 70, 90]
    for venc in (100, 120):
        file.write_text(f"venc = {venc}")
        assert vencs(scan, cache, settings=str(file)) == [venc] * 3


def test_self_supervision_needs_no_venc(tmp_path):
    scan = written_without("dir|venc", tmp_path / "scan.h5", pattern=Pattern.KT_GAUSSIAN, rate=3)
    recipe = load_recipe("self-supervised", self_supervised_data=[scan])
    assert len(TrainingData(recipe, tmp_path / "cache", print).self_supervised) == 1


def test_the_command_takes_the_settings_and_holds_a_run_to_them(one_core, tmp_path):
    (recipe := tmp_path / "tiny.toml").write_text(RECIPE)
    (site := tmp_path / "patient-name.toml").write_text("venc = 80")
    command = train_main, recipe, "--data", written_without("venc", tmp_path / "scan.h5"), "-o", tmp_path / "run.pt"
    assert_refused(run(*command), "--venc")
    for steps in (1, 1, 2):
        assert run(*command, "--settings", site, "--steps", steps).exit_code == 0
    assert b"patient-name" not in (tmp_path / "run.pt").read_bytes()
    assert_refused(run(*command, "--venc", 150, "--steps", 3), "'reading' differs")
