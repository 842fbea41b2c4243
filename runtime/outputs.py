"""The output formats. A writer is imported only when it is used."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flowinfer.runtime.atomic import atomic_path
from flowinfer.runtime.errors import unknown_name
from flowinfer.runtime.settings import split_list

if TYPE_CHECKING:
    from flowinfer.runtime.result import Result

FORMATS = {
    "h5": ("flow.h5", "flowinfer.runtime.result:write_result"),
    "png": ("flow.png", "flowinfer.runtime.picture:write_picture"),
    "mrd": ("flow.mrd", "flowinfer.runtime.mrd_images:write_mrd_images"),
}
DEFAULT_FORMATS = "h5,png"


def output_paths(folder: Path, formats: str | Iterable[str]) -> dict[str, Path]:
    names = [name.lower() for name in split_list(formats)]
    for name in names or [""]:
        if name not in FORMATS:
            raise unknown_name("format", name, FORMATS)
    return {name: folder / FORMATS[name][0] for name in names}


def write_outputs(result: "Result", folder: str | Path, formats: str | Iterable[str] = DEFAULT_FORMATS) -> list[Path]:
    """Write ``result`` into ``folder``, replacing files of the same name. None appears unless all were written."""
    paths = output_paths(Path(folder), formats)
    with ExitStack() as pending:
        for name, path in paths.items():
            resolve_name(FORMATS[name][1])(result, pending.enter_context(atomic_path(path)))
    return list(paths.values())
