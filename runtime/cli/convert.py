"""``flow-convert``."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowinfer.runtime.cli.command_line import POSITIVE, Command
from flowinfer.runtime.errors import FlowError, explained, quoted
from flowinfer.runtime.readers import file_kinds
from flowinfer.runtime.readers.file_kinds import FileKind
from flowinfer.runtime.readers.inputs import SCAN_SUFFIXES
from flowinfer.runtime.settings import DOUBTFUL_VENC_FROM, DOUBTFUL_VENC_UP_TO, Settings, split_list
from flowinfer.runtime.system.atomic import atomic_path, check_writable
from flowinfer.runtime.writers.outputs import FORMATS, format_names, write_outputs

if TYPE_CHECKING:
    from flowinfer.runtime.data.readouts import RawScan

ARRAY_OPTIONS = ("axes", "voxel_mm", "frame_ms", "orientation", "variable", "venc", "directions")
TWIX_OPTIONS = ("measurement", "keep_patient", "directions")
RESULT_OPTIONS = ("format", "patient_from", "measurement")
RESULT_FORMATS = [name for name in FORMATS if name != "submission"]
"""A submission needs the challenge case, which a stored result does not hold."""


@click.command(cls=Command)
@click.argument("source", metavar="INPUT", type=Path)
@click.option("-o", "--output", metavar="PATH", required=True, type=Path, help="FILE.h5, or for a result a folder.")
@click.option(
    "--axes",
    metavar="LIST",
    help="The array's axes as its own program orders them: X readout, Y lines, Z partitions, C coils, T frames, "
    "V encodings. Axes of size 1 may be left out.",
)
@click.option("--voxel-mm", metavar="X,Y,Z", help="The field of view over the array's size. In 2D, Z is the thickness.")
@click.option("--frame-ms", metavar="MS", type=POSITIVE, help="The time from one frame to the next.")
@click.option("--orientation", metavar="X,Y,Z", help="Where the array's X, Y and Z point, such as FH,AP,RL.")
@click.option("--variable", metavar="NAME", help="The k-space, in a file of several arrays.")
@click.option("--venc", metavar="CM_S", help="One VENC, or one for each direction, to store with an array.")
@click.option("--directions", metavar="LIST", help="The velocity directions to store, such as read,phase,-slice.")
@click.option("--measurement", metavar="N", type=click.IntRange(1), help="Of a twix file. Default: the flow scan.")
@click.option("--keep-patient", is_flag=True, help="Keep a twix file's patient details and study date.")
@click.option("--format", metavar="LIST", help=f"For a result: any of {', '.join(RESULT_FORMATS)}.")
@click.option("--patient-from", metavar="RAW", type=Path, help="For a result's DICOM: the raw file of its scan.")
@click.option("--overwrite", is_flag=True, help="Replace existing files.")
def main(source: Path, output: Path, overwrite: bool, **options: Any) -> None:
    """Convert k-space to ISMRMRD, or write a result in other formats without solving again.

    INPUT is a BART, NumPy or MATLAB array, a Siemens twix file, or a flow.h5.

    \b
      flow-convert k.cfl -o scan.h5 --axes X,Y,Z,C,T,V --voxel-mm 2.5,2.5,2.5 --frame-ms 40
      flow-convert meas.dat -o scan.h5
      flow-convert flow.h5 -o DIR --format dicom --patient-from meas.dat
    """
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    source = _input_file(source)
    with explained(click.format_filename(source), FlowError):
        kind = _kind(source)
        if kind is file_kinds.RESULT:
            _require_only(RESULT_OPTIONS, given, "a result")
            _export_result(source, output, given, overwrite)
            return
        opened = _twix(source, given) if kind is file_kinds.TWIX else _array(source, kind, given)
        _write_scan(opened, source, output, overwrite)


def _input_file(source: Path) -> Path:
    """A result may be named by its folder, and a BART array without its ending, as BART itself names it."""
    if source.is_dir() and (source / "flow.h5").exists():
        return source / "flow.h5"
    bart_samples = Path(f"{source}.cfl")
    return bart_samples if not source.exists() and bart_samples.exists() else source


def _kind(source: Path) -> FileKind:
    from flowinfer.runtime.readers.array_files import ARRAY_KINDS
    from flowinfer.runtime.readers.mrd_hdf5 import kind_of_hdf5_file, open_hdf5

    with explained("cannot read the file", OSError):
        kind = file_kinds.kind_of_file(source)
    if kind is file_kinds.HDF5:
        kind = kind_of_hdf5_file(source)
    if kind in (file_kinds.RESULT, file_kinds.TWIX, *ARRAY_KINDS):
        return kind
    if kind.advice:
        raise kind.refusal()
    if kind is file_kinds.HDF5:
        with source.open("rb") as stream, open_hdf5(stream):
            pass  # This names the damage if there is any.
    raise FlowError("this is ISMRMRD already; flow-infer reconstructs raw data, and writes any --format")


def _require_only(allowed: tuple[str, ...], given: dict[str, Any], what: str) -> None:
    """An option that was ignored would leave the user believing that it had been applied."""
    if others := [f"--{name.replace('_', '-')}" for name in given if name not in allowed]:
        raise FlowError(f"{' and '.join(others)} cannot be used with {what}")


def _export_result(source: Path, folder: Path, given: dict[str, Any], overwrite: bool) -> None:
    from flowinfer.runtime import read_result
    from flowinfer.runtime.writers.patient import NO_PATIENT, UNCONFIRMED, with_patient

    formats, raw = given.get("format"), given.get("patient_from")
    if formats is None or "submission" in (names := format_names(formats)):
        raise FlowError(f"a result needs --format with any of {','.join(RESULT_FORMATS)}")
    if "h5" in names and (folder / "flow.h5").resolve() == source.resolve():
        raise FlowError("--format h5 would replace the input itself; leave it out, or choose another folder")
    has_dicom = any(name.startswith("dicom") for name in names)
    if raw is not None and not has_dicom:
        raise FlowError("--patient-from is for --format dicom, as no other format holds patient details")
    if raw is None and "measurement" in given:
        raise FlowError("with a result, --measurement chooses among those in the file of --patient-from")
    result = read_result(source)
    if raw is not None:
        with explained(f"--patient-from {click.format_filename(raw)}", FlowError):
            result = with_patient(result, raw, given.get("measurement"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", NO_PATIENT)
        paths = write_outputs(result, folder, names, overwrite=overwrite)
    if has_dicom and raw is None:
        click.echo(f"Warning: {NO_PATIENT}; --patient-from RAW takes both from the scan's raw file", err=True)
    if raw is not None and UNCONFIRMED in result.remarks.notes:
        click.echo(f"Warning: {UNCONFIRMED}", err=True)
    click.echo(f"Wrote {', '.join(path.name for path in paths)} into {click.format_filename(folder)}")


def _write_scan(opened: AbstractContextManager["RawScan"], source: Path, output: Path, overwrite: bool) -> None:
    from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5

    if output.suffix.lower() not in SCAN_SUFFIXES or output.is_dir():
        raise FlowError("-o must name the ISMRMRD file to write, such as scan.h5")
    if output.exists() and output.samefile(source):
        raise FlowError("-o names the input itself; choose another file")
    check_writable([output], overwrite=overwrite)
    with opened as scan, atomic_path(output) as partial:
        write_hdf5(scan, partial)
    name = click.format_filename(output)
    click.echo(f"Wrote {name}. flow-infer {name} --inspect shows what it holds and lacks.")


@contextmanager
def _twix(source: Path, given: dict[str, Any]) -> Iterator["RawScan"]:
    from flowinfer.runtime.readers.mrd_header import encoding_parameters
    from flowinfer.runtime.readers.sources import open_scan
    from flowinfer.runtime.readers.twix_header import edited_header

    _require_only(TWIX_OPTIONS, given, "a twix file")
    stated = encoding_parameters((), _settings(given).directions or (), 0)
    with open_scan(source, given.get("measurement")) as scan:
        yield replace(scan, header_xml=edited_header(scan.header_xml, stated, keep_patient="keep_patient" in given))


@contextmanager
def _array(source: Path, kind: FileKind, given: dict[str, Any]) -> Iterator["RawScan"]:
    from flowinfer.runtime.readers.array_files import open_array
    from flowinfer.runtime.readers.array_scan import AXES, array_scan, axis_sizes, name_axes, shape_text
    from flowinfer.runtime.readers.arrays import stated_geometry

    _require_only(ARRAY_OPTIONS, given, "an array")
    with open_array(source, kind, given.get("variable")) as array:
        if "axes" not in given:
            raise FlowError(f"the array is {shape_text(array.shape)}; name its axes, such as --axes X,Y,Z,C,T,V")
        axes = name_axes(array.shape, split_list(given["axes"]))
        sizes = axis_sizes(array.shape, axes)
        missing = [] if "voxel_mm" in given else ["--voxel-mm X,Y,Z"]
        if sizes["T"] > 1 and "frame_ms" not in given:
            missing.append("--frame-ms MS")
        if missing:
            raise FlowError(f"an array states no sizes or times; add {' '.join(missing)}, with your protocol's values")
        with explained(f"--voxel-mm is {quoted(given['voxel_mm'])}", ValueError):
            voxel_mm = [float(size) for size in split_list(given["voxel_mm"])]
        geometry = stated_geometry(voxel_mm, split_list(given.get("orientation", "")))
        yield array_scan(array, axes, geometry, given.get("frame_ms", 0.0), _stated_encoding(given, sizes["V"]))
    click.echo(", ".join(f"{name} = {sizes[name]} {counted}" for name, (counted, _) in AXES.items()))
    if "orientation" not in given:
        click.echo("Warning: without --orientation, the images will not be placed in the patient", err=True)


def _settings(given: dict[str, Any]) -> Settings:
    return Settings().updated({name: given[name] for name in ("venc", "directions") if name in given})


def _stated_encoding(given: dict[str, Any], encodings: int) -> dict[str, float | str]:
    """Return the header's parameters for ``--venc`` and ``--directions``, which must fit the array."""
    from flowinfer.runtime.readers.arrays import names_patient_axes
    from flowinfer.runtime.readers.mrd_header import encoding_parameters

    settings = _settings(given)
    venc, directions = settings.venc or (), settings.directions or ()
    if names_patient_axes(directions) and "orientation" not in given:
        raise FlowError("directions in patient terms need --orientation; without it, use read, phase and slice")
    count = encodings - 1
    counts = {count, 3} if encodings == 5 else {count}  # The five-point scheme has three directions.
    is_venc_usable = not venc or (count > 0 and len(venc) in {1, *counts})
    if not is_venc_usable or (directions and len(directions) not in counts):
        raise FlowError(
            f"the array's {encodings} encoding(s) have {count} velocity direction(s), so --directions needs as many "
            "values, and --venc as many or one; check them, and V in --axes"
        )
    parameters = encoding_parameters(venc, directions, count)
    for name, value in parameters.items():
        # Such a VENC was accepted only because it came with its unit, and a reader of the file will ask the same.
        if isinstance(value, float) and not DOUBTFUL_VENC_UP_TO < value < DOUBTFUL_VENC_FROM:
            parameters[name] = f"{value:g} cm/s"
    return parameters
