"""``flow.h5`` holds a result whole, and files of release 0.1.0 open whole."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from flowinfer.runtime import FlowError, read_result, write_outputs
from flowinfer.runtime.data.corrections import BackgroundCorrection, Unwrapping
from flowinfer.runtime.data.records import Topic

RELEASED = Path(__file__).parents[2] / "released"
JSON = ("warning_topics", "settings", "corrections", "checks", "series", "heartbeats", "notes", "warnings")


def contents(path):
    """The datasets and attributes of a file."""
    with h5py.File(path) as file:
        attributes = {name: json.loads(text) if name in JSON else text for name, text in file.attrs.items()}
        return {name: file[name][()] for name in file}, attributes


@pytest.mark.parametrize("name", ["volume", "stack", "unwrapped", "magnitude"])
def test_a_released_result_opens_whole(name, tmp_path):
    path = RELEASED / f"flow-{name}.h5"
    (arrays, attributes), result = contents(path), read_result(path)
    np.testing.assert_equal({key: getattr(result, key) for key in arrays}, arrays)
    if name == "stack":
        attributes["warning_topics"] = {attributes["warnings"][0]: "background"}
    assert result.attributes | {"format_version": 1} == attributes
    write_outputs(result, tmp_path, "h5,nifti,report,mrd")
    np.testing.assert_equal(contents(tmp_path / "flow.h5"), (arrays, attributes))


def test_a_released_result_tells_of_a_missing_orientation_only_in_words(tmp_path):
    path = shutil.copy(RELEASED / "flow-volume.h5", tmp_path / "old.h5")
    assert read_result(path).is_placed
    with h5py.File(path, "r+") as file:
        warning = "the readouts state no orientation, so the affine does not place the images in the patient"
        file.attrs["warnings"] = json.dumps([warning])
    write_outputs(read_result(path), tmp_path, "h5")
    assert not read_result(path).is_placed
    assert not read_result(tmp_path / "flow.h5").is_placed


def test_a_new_result_is_not_judged_by_its_words(result, tmp_path):
    warned = result.warned("the readouts state no orientation").warned("it is too fast", topic=Topic.ALIASING)
    write_outputs(warned, tmp_path, "h5")
    stored = read_result(tmp_path / "flow.h5")
    assert stored.is_placed
    assert stored.remarks == warned.remarks


def test_stored_corrections_have_their_types():
    maxwell, background, unwrapping = read_result(RELEASED / "flow-unwrapped.h5").corrections
    assert (maxwell.applied, type(background), type(unwrapping)) == (False, BackgroundCorrection, Unwrapping)
    assert background.before_cm_s == pytest.approx([100 * 0.1 / np.pi], abs=0.01)


def test_what_a_sites_gadget_stored_is_kept(tmp_path):
    path = shutil.copy(RELEASED / "flow-volume.h5", tmp_path / "site.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["site"], file.attrs["threshold"] = "[Zurich", 0.05
        file.attrs["corrections"] = '[{"name": "warp", "applied": true, "shift_mm": 2}]'
        file.attrs["checks"] = '{"ours": [1, null]}'
    write_outputs(read_result(path), tmp_path, "h5,report")
    assert contents(tmp_path / "flow.h5")[1] == contents(path)[1]


def test_a_file_that_lacks_a_dataset_is_refused(tmp_path):
    path = shutil.copy(RELEASED / "flow-volume.h5", tmp_path / "flow.h5")
    with h5py.File(path, "r+") as file:
        del file["directions"]
    with pytest.raises(FlowError, match="not a readable"):
        read_result(path)
