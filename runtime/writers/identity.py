"""The id that a result's files carry, by which they are known to belong together."""

import hashlib
import json

import numpy as np
from isal.isal_zlib import crc32

from flowinfer.runtime.data.result import Result

ID_DIGITS = 16
IDENTIFYING_ARRAYS = ("magnitude", "velocity", "directions", "affine", "times_ms")


def id_of(result: Result) -> str:
    """Return an id that follows from the result's numbers and source, so that it survives storing and reading."""
    source = result.provenance.source
    checksums = [crc32(np.ascontiguousarray(getattr(result, name)).ravel()) for name in IDENTIFYING_ARRAYS]
    described = [checksums, result.series_name, source.as_plain() if source else None]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def signature(result: Result) -> str:
    return f"flowinfer {id_of(result)}"
