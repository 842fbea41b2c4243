"""Raw data on disk from the moment it arrives until its images have been delivered."""

import contextlib
import os
import threading
from pathlib import Path

from flowinfer.runtime.errors import explained
from flowinfer.runtime.readers.mrd_messages import CLOSE, Message

END = bytes(CLOSE)


def private_folder(path: Path) -> Path:
    with explained(f"cannot use the folder {path}", OSError):
        path.mkdir(0o700, parents=True, exist_ok=True)
        path.chmod(0o700)
    return path


class Spool:
    """An owner-only folder with a size cap. Kept scans are never deleted to make room."""

    def __init__(self, folder: Path, cap_bytes: float) -> None:
        self.folder = private_folder(folder)
        self._cap_bytes = cap_bytes
        self._lock = threading.Lock()
        self._used_bytes = 0

    def survey(self) -> tuple[int, float]:
        """Return the number of files and the share of the cap that they fill, counted anew as people delete them."""
        sizes = []
        with self._lock:
            for path in self.folder.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(path.stat().st_size)
            self._used_bytes = sum(sizes)
        return len(sizes), sum(sizes) / self._cap_bytes

    def write(self, descriptor: int, data: bytes, offset: int) -> bool:
        """Write ``data`` and a CLOSE at ``offset``; False if the cap or the disk has no room."""
        # Each write covers the CLOSE of the one before.
        growth = len(data) if offset else len(data) + len(END)
        with self._lock:
            if self._used_bytes + growth > self._cap_bytes:
                return False
            self._used_bytes += growth
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data + END) == len(data) + len(END)


class Recording:
    """One scan as an MRD stream file. It ends in CLOSE after every message, so it is readable even after a kill."""

    def __init__(self, spool: Spool, name: str) -> None:
        self.path = spool.folder / f"{name}.mrd"
        self._spool = spool
        self._descriptor: int | None = None
        self._size = 0
        self._is_whole = True

    def append(self, message: Message) -> None:
        """Record a message. This never fails, as a scan that cannot be recorded can still be reconstructed."""
        if not self._is_whole:
            return
        data = bytes(message)
        try:
            if self._descriptor is None:
                self._spool.survey()
                self._spool.folder.mkdir(0o700, parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
                self._descriptor = os.open(self.path, flags, 0o600)
            self._is_whole = self._spool.write(self._descriptor, data, self._size)
        except OSError:
            self._is_whole = False
        if self._is_whole:
            self._size += len(data)

    def keep(self) -> str:
        """Make the file durable, and say what has been kept."""
        if self._descriptor is None or not self._size:
            self.discard()
            return "the raw data could NOT be kept: the server's folder is full or cannot be written"
        with contextlib.suppress(OSError), os.fdopen(self._descriptor, "wb") as file:
            self._descriptor = None
            # A write that hit a full disk may have left part of a message.
            file.seek(self._size)
            file.write(END)
            file.truncate()
            os.fsync(file.fileno())
        if not self._is_whole:
            return f"only the start of the raw data was kept, as {self.path.name}: the server's folder is full"
        return f"the raw data received is kept on the server as {self.path.name}"

    def discard(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            self.path.unlink(missing_ok=True)
