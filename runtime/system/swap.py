"""Replace many files of a folder together: all the old ones stay, or all the new ones appear.

The work is done in a hidden folder, whose subfolders say how far it got. New files are written to ``new``. The old ones
then move to ``old``, and renaming ``new`` to ``ready`` decides the swap. An interrupted swap is undone before that
point and finished after it, by the process itself or, if that was killed, by the next one to lock the folder.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flowinfer.runtime.system.atomic import PARTIAL

STAGES = NEW, OLD, READY = "new", "old", "ready"


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Keep other writers out of ``folder``. Yield False if one is at work there and ``wait`` is not set."""
    if sys.platform == "win32":  # Windows cannot lock a folder.
        yield wait
        return
    import fcntl

    descriptor, is_free = os.open(folder, os.O_RDONLY), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # It is taken, or this file system has no locks.
            is_free = wait
        yield is_free
    finally:
        os.close(descriptor)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield an empty folder for the new files, which ``swap`` puts into ``folder``. Only its owner can read it."""
    work = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=folder))
    try:
        (work / NEW).mkdir()
        yield work / NEW
    finally:
        settle(work)


def swap(staged: Path, outdated: Iterable[Path]) -> None:
    """Put the ``staged`` files in the place of the ``outdated`` ones. Folders that this empties go too."""
    work, folder = staged.parent, staged.parent.parent
    with _uninterrupted():
        for path in outdated:
            aside = work / OLD / path.relative_to(folder)
            aside.parent.mkdir(parents=True, exist_ok=True)
            path.replace(aside)
        staged.replace(work / READY)
        _finish(work)


def settle(work: Path) -> None:
    """Finish or undo the swap in the hidden folder ``work``, and remove that."""
    with _uninterrupted():
        if (work / READY).exists():
            _finish(work)
        elif (work / OLD).exists():
            _move_into(work / OLD, work.parent)
        # While the old files are deleted, an empty ``ready`` still says that they are not to come back.
        shutil.rmtree(work / OLD, ignore_errors=True)
        shutil.rmtree(work)


def _finish(work: Path) -> None:
    for name, _, _ in os.walk(work / OLD, topdown=False):
        with contextlib.suppress(OSError):  # It still holds something.
            (work.parent / Path(name).relative_to(work / OLD)).rmdir()
    _move_into(work / READY, work.parent)


def _move_into(source: Path, folder: Path) -> None:
    for path in list(source.iterdir()):
        target = folder / path.name
        if path.is_dir() and target.is_dir():
            _move_into(path, target)
        elif not os.path.lexists(target):  # A file that somebody has put there since a kill stays.
            path.replace(target)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block has ended."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handlers = {
        kind: signal.signal(kind, lambda number, _: held.append(number)) for kind in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for kind, handler in handlers.items():
            signal.signal(kind, handler)
        for number in held[:1]:
            signal.raise_signal(number)
