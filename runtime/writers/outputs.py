"""Write results in the chosen formats. A writer is imported only when it is used."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from flowinfer.runtime.errors import explained, unknown_name
from flowinfer.runtime.settings import split_list
from flowinfer.runtime.system.atomic import check_writable, flush

if TYPE_CHECKING:
    from flowinfer.runtime.data.result import Result

FORMATS = {
    "h5": ("writers.flow_h5:write_result", ("flow.h5",)),
    "nifti": (
        "writers.nifti:write_nifti",
        ("magnitude.nii.gz", "mask.nii.gz", "velocity.nii.gz", "velocity.json", "pcmra.nii.gz"),
    ),
    "report": ("writers.report:write_report", ("report.html",)),
    "png": ("writers.picture:write_picture", ("flow.png",)),
    "mrd": ("writers.mrd:write_mrd_images", ("flow.mrd",)),
    "dicom": ("writers.dicom:write_dicom", ("flow-dicom",)),
    "vtk": ("writers.vtk:write_vtk", ("flow.pvd", "flow-vtk")),
    "submission": ("writers.submission:write_submission", ()),
}
"""Each format has its writer, and the files and folders that it may make. A submission's are named by its case."""
DEFAULT_FORMATS = "h5,nifti,report"


def format_names(formats: str | Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(name.lower() for name in split_list(formats)))
    if not names:
        raise unknown_name("format", "", FORMATS)
    for name in names:
        if name not in FORMATS:
            raise unknown_name("format", name, FORMATS)
    return names


def output_paths(folder: Path, formats: str | Iterable[str]) -> list[Path]:
    return [folder / entry for name in format_names(formats) for entry in FORMATS[name][1]]


def write_outputs(
    result: "Result | Sequence[Result]",
    folder: str | Path,
    formats: str | Iterable[str] = DEFAULT_FORMATS,
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Write a result into ``folder``, or each of several into a folder there. All appear, or nothing does."""
    from concurrent.futures import ThreadPoolExecutor

    folder, names = Path(folder), format_names(formats)
    results = result if isinstance(result, Sequence) else [result]
    places = [each.series_name if len(results) > 1 else "" for each in results]
    replaced = [path for place in places for path in output_paths(folder / place, names)]
    check_writable(replaced, overwrite=overwrite)
    writers = [resolve_name(f"flowinfer.runtime.{FORMATS[name][0]}") for name in names]
    # HDF5 reports a full disk as RuntimeError when it closes a file.
    with explained(f"cannot write into {folder}", OSError, RuntimeError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name, ThreadPoolExecutor() as pool:
            staged = Path(name)
            for each, place in zip(results, places, strict=True):
                (staged / place).mkdir(exist_ok=True)
                for job in [pool.submit(writer, each, staged / place) for writer in writers]:
                    job.result()
            list(pool.map(flush, (path for path in staged.rglob("*") if path.is_file())))
            made = {
                folder / path.relative_to(staged): path
                for place in places
                for path in sorted((staged / place).iterdir())
            }
            check_writable(made, overwrite=overwrite)
            # An earlier result's files must not stay beside this one's, even where this one has none of that name.
            for path in replaced:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path not in made:
                    path.unlink(missing_ok=True)
            for path, source in made.items():
                path.parent.mkdir(exist_ok=True)
                source.replace(path)
    return list(made)
