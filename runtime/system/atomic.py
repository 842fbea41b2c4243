"""Files that appear whole or not at all."""

import contextlib
import os
import platform
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from flowinfer.runtime.errors import FlowError, explained

PARTIAL = ".partial-"
"""Whatever is still being written has a name that starts like this."""


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of ``path`` if the block ends without an error."""
    partial = path.with_name(f"{_host_prefix()}{os.getpid()}-{secrets.token_hex(4)}{path.suffix}")
    _remove_abandoned(path.absolute().parent)
    # HDF5 reports a full disk as RuntimeError when it closes a file.
    with explained(f"cannot write {path}", OSError, RuntimeError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _host_prefix() -> str:
    return f"{PARTIAL}{zlib.crc32(platform.node().encode()):08x}-"


@cache
def _remove_abandoned(folder: Path) -> None:
    """Remove the partial files of this machine's processes that were killed, as they may hold patient details."""
    import psutil

    for path in folder.glob(f"{_host_prefix()}*"):
        found = re.match(r"(\d{1,9})-[0-9a-f]{8}", path.name.removeprefix(_host_prefix()))
        if found and not psutil.pid_exists(int(found[1])):
            with contextlib.suppress(OSError):
                path.unlink()


def flush(path: Path) -> None:
    """Wait until the file is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def check_writable(paths: Iterable[Path], *, overwrite: bool) -> None:
    """Fail now, not after the work, where ``paths`` are taken or cannot be made."""
    for path in paths:
        if path.exists() and not overwrite:
            raise FlowError(f"{path} exists; choose another place, or add --overwrite")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise FlowError(f"cannot write {path}: {folder} is not a folder that you may write to")
