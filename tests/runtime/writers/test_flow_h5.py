"""``flow.h5`` holds a result whole, and files of release 0.1.0 open whole."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from flowinfer.runtime import FlowError, read_result, write_outputs
from flowinfer.runtime.data.corrections import BackgroundCorrection, Unwrapping

RELEASED = Path(__file__).parents[2] / "released"
JSON_IN_RELEASE = ("settings", "corrections", "checks", "series", "heartbeats", "notes", "warnings")


def contents(path):
    """The datasets and attributes of a file, as release 0.1.0 documents them."""
    with h5py.File(path) as file:
        attributes = {name: json.loads(text) if name in JSON_IN_RELEASE else text for name, text in file.attrs.items()}
        return {name: file[name][()] for name in file}, attributes


@pytest.mark.parametrize("name", ["volume", "stack", "unwrapped", "magnitude"])
def test_a_released_result_opens_whole(name, tmp_path):
    path = RELEASED / f"flow-{name}.h5"
    (arrays, attributes), result = contents(path), read_result(path)
    np.testing.assert_equal({key: getattr(result, key) for key in arrays}, arrays)
    assert result.attributes | {"format_version": 1} == attributes
    write_outputs(result, tmp_path, "h5,nifti,report,mrd")
    np.testing.assert_equal(contents(tmp_path / "flow.h5"), (arrays, attributes))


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
