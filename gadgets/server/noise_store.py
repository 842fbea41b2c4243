"""Noise measurements that came in a connection of their own, kept for the scans that name them."""

import hashlib
import threading
from pathlib import Path

from flowinfer.gadgets.server.spool import private_folder
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.readers.mrd_messages import CLOSE, Message, read_messages
from flowinfer.runtime.system.atomic import atomic_path

MAX_MEASUREMENTS = 64
MAX_MEASUREMENT_BYTES = 16 * 2**20


class NoiseStore:
    """Keeps them on disk, so that they outlive a restart and reach a stage that Gadgetron starts for each scan."""

    def __init__(self, folder: Path) -> None:
        self._folder = private_folder(folder)
        self._lock = threading.Lock()

    def _path(self, measurement_id: str) -> Path:
        # The ID is the peer's text, so it never becomes part of a path.
        return self._folder / f"{hashlib.sha256(measurement_id.encode()).hexdigest()}.mrd"

    def save(self, measurement_id: str, readouts: list[Message]) -> None:
        with self._lock:
            with atomic_path(self._path(measurement_id)) as partial:
                partial.touch(0o600)
                partial.write_bytes(b"".join(map(bytes, [*readouts, CLOSE])))
            by_age = sorted(self._folder.glob("[0-9a-f]*.mrd"), key=lambda path: path.stat().st_mtime_ns)
            for path in by_age[:-MAX_MEASUREMENTS]:
                path.unlink(missing_ok=True)

    def load(self, measurement_id: str) -> list[Message]:
        """Return the noise readouts of a measurement, or none if it is unknown or its file is damaged."""
        try:
            with self._path(measurement_id).open("rb") as file:
                return list(read_messages(file))
        except (OSError, FlowError):
            return []
