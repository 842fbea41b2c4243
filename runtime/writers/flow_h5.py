"""``flow.h5``, which stores a result whole: its arrays as datasets, and its records as attributes."""

import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import TypeAdapter

from flowinfer.runtime.data.corrections import Checks, StoredCorrection
from flowinfer.runtime.data.provenance import Provenance
from flowinfer.runtime.data.records import Reading, Remarks, Solution, Topic
from flowinfer.runtime.data.result import STORED_ARRAYS, Result
from flowinfer.runtime.errors import FlowError, explained

FORMAT_VERSION = 1
"""New datasets and attributes do not raise it, as readers pass over those that they do not know."""
FLAT_RECORDS = (Reading, Solution, Remarks, Provenance)
"""Each field of these records is an attribute of its own."""
FIRST_RELEASE_WORDS = {
    "THE DIRECTIONS ARE PROBABLY WRONG": Topic.DIRECTIONS,
    "the images leave a data residual": Topic.FIT,
    "the images are aliased": Topic.METHOD,
    "the velocities are not reliable": Topic.METHOD,
    "the background phase was not corrected": Topic.BACKGROUND,
    "the readouts state no orientation": Topic.ORIENTATION,
}
"""Release 0.1.0 stored only the words of its warnings, and said in no other way that an orientation was missing."""


def write_result(result: Result, folder: Path) -> None:
    # Through a Python file, so that a full disk is a plain OSError.
    with (folder / "flow.h5").open("w+b") as stream, h5py.File(stream, "w") as file:
        for name, entry in STORED_ARRAYS.items():
            values = getattr(result, name)
            if values is None or (entry.metadata["needs_velocity"] and not len(result.velocity)):
                continue
            # Counts and labels are nearly all 0, while measured values hardly compress.
            is_sparse = values.dtype.kind in "iu" and values.ndim > 0
            options = {"compression": "gzip", "compression_opts": 1} if is_sparse else {}
            file.create_dataset(name, data=values, **options)
        file.attrs["format_version"] = FORMAT_VERSION
        for name, value in result.attributes.items():
            file.attrs[name] = json.dumps(value) if isinstance(value, dict | list) else value


def read_result(path: str | Path) -> Result:
    """Open a ``flow.h5``."""
    with explained(f"{path} is not a readable flow.h5", OSError, KeyError, TypeError, ValueError):
        with h5py.File(path, "r") as file:
            if file.attrs["format_version"] > FORMAT_VERSION:
                raise FlowError(f"{path} was written by a newer flowinfer; upgrade to read it")
            attributes = {name: _plain(name, value) for name, value in file.attrs.items() if name != "format_version"}
            arrays = {name: file[name][()] for name in STORED_ARRAYS if name in file}
        if "velocity" not in arrays:
            arrays |= _no_velocity(arrays["magnitude"].shape)
        return Result(**arrays, **_records(_upgraded(attributes)))


def stored_series_name(path: Path) -> str | None:
    """Return the ``series_name`` of a stored result without reading its arrays, or None if the file holds none."""
    try:
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            return "_".join(f"{name}-{value}" for name, value in json.loads(file.attrs["series"]).items())
    except (OSError, KeyError, ValueError):
        return None


def _plain(name: str, value: Any) -> Any:
    """Return an attribute as a Python value. Text is JSON, unless the attribute's field is text itself."""
    if not isinstance(value, str):
        return np.asarray(value).tolist()
    types = [record.model_fields[name].annotation for record in FLAT_RECORDS if name in record.model_fields]
    is_json = name in ("corrections", "checks") or any(each not in (str, str | None) for each in types)
    return json.loads(value) if is_json else value


def _upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """Add what a result of release 0.1.0 says only in the words of its warnings."""
    if "has_orientation" in attributes:
        return attributes
    topics = {
        line: topic for line in attributes["warnings"] for words, topic in FIRST_RELEASE_WORDS.items() if words in line
    }
    unplaced = {"has_orientation": False} if Topic.ORIENTATION in topics.values() else {}
    return {"warning_topics": topics} | unplaced | attributes


def _records(attributes: dict[str, Any]) -> dict[str, Any]:
    """Sort attributes into their records. Those that no record knows stay with the provenance."""
    left = dict(attributes)

    def take(record: Any) -> Any:
        return record(**{name: left.pop(name) for name in record.model_fields if name in left})

    return {
        "corrections": TypeAdapter(tuple[StoredCorrection, ...]).validate_python(left.pop("corrections")),
        "checks": Checks(**left.pop("checks")),
        "reading": take(Reading),
        "solution": take(Solution),
        "remarks": take(Remarks),
        "provenance": Provenance(**left),
    }


def _no_velocity(shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Return the arrays that a result without velocity does not store, for a magnitude of ``shape (T, Z, Y, X)``."""
    shapes = {
        "velocity": (0, *shape),
        "directions": (0, 3),
        "velocity_range_cm_s": (0,),
        "velocity_noise_cm_s": (0,),
        "pcmra": shape[1:],
    }
    return {name: np.zeros(each, np.float32) for name, each in shapes.items()}
