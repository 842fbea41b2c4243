"""The output formats: what writes each, and how its files are told from a user's own of the same name."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flowinfer.runtime.errors import unknown_name
from flowinfer.runtime.settings import split_list


@dataclass(frozen=True)
class Format:
    writer: str
    """The module and function in this package, which is imported only when it is used."""
    files: Mapping[str, bytes]
    """For each glob, a pattern that the start of our file holds, in every release. Gzip files are unpacked for it."""


def _nifti(description: bytes) -> bytes:
    """Return the pattern of a NIfTI header whose ``descrip``, at byte 148, starts like this."""
    return rb"\A.{148}" + description


DICOM_FILES = "[1-4]-*/[0-9][0-9][0-9][0-9][0-9].dcm"
DICOM_START = rb"DICM.*\x18\x00\x20\x10LO..flowinfer "
"""This is the element ``SoftwareVersions``."""

FORMATS = {
    "h5": Format("flow_h5:write_result", {"flow.h5": b""}),  # It is told by its attributes.
    "nifti": Format(
        "nifti:write_nifti",
        {
            "magnitude.nii.gz": _nifti(b"magnitude"),
            "mask.nii.gz": _nifti(b"1 where there is signal"),
            "velocity.nii.gz": _nifti(b"velocity in cm/s"),
            "velocity-error.nii.gz": _nifti(b"standard error"),
            "velocity.json": rb'"FormatVersion".*"ComponentDirectionsRAS"',
            "pcmra.nii.gz": _nifti(b"PC-MRA"),
        },
    ),
    "report": Format("report:write_report", {"report.html": rb"<title>[^<]*flowinfer"}),
    # Release 0.1.0 left only Matplotlib's name, and its resolution of 4331 pixels to the metre.
    "png": Format("picture:write_picture", {"flow.png": rb"Software\0flowinfer|Matplotlib.*pHYs\0\0\x10\xeb"}),
    "mrd": Format("mrd:write_mrd_images", {"flow.mrd": rb"\A\xfe\x03.*<value>flow magnitude"}),
    "dicom": Format("dicom:write_dicom", {f"flow-dicom/{DICOM_FILES}": DICOM_START}),
    "dicom-slab": Format("dicom:write_slab_dicom", {f"flow-dicom-slab/{DICOM_FILES}": DICOM_START}),
    "vtk": Format(
        "vtk:write_vtk",
        {"flow.pvd": rb'file="flow-vtk/flow_000\.vts"', "flow-vtk/flow_[0-9][0-9][0-9].vts": rb'Name="points"'},
    ),
    "nrrd": Format(
        "nrrd:write_nrrd", dict.fromkeys(("magnitude.seq.nrrd", "velocity*.seq.nrrd"), rb"\ANRRD0005\n# flowinfer")
    ),
    # A submission's files are named by its case, and those of several rates share a folder.
    "submission": Format("submission:write_submission", {}),
}
DEFAULT_FORMATS = "h5,nifti,report"


def format_names(formats: str | Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(name.lower() for name in split_list(formats)))
    if not names:
        raise unknown_name("format", "", FORMATS)
    for name in names:
        if name not in FORMATS:
            raise unknown_name("format", name, FORMATS)
    return names


def entry_patterns(formats: Iterable[str]) -> list[str]:
    """Return the globs of the files and folders that these formats put directly into a result's folder."""
    return [pattern.partition("/")[0] for name in formats for pattern in FORMATS[name].files]


def submission_names(label: str) -> tuple[str, str]:
    """Return the names of a submission's images and time, for a challenge case's sampling such as ``ktGaussian30``."""
    return f"img_{label}.npz", f"recontime_{label}.csv"
