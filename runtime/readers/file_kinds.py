"""Say what a file is, and for one that cannot be reconstructed as it stands, how to convert it.

Only the standard library is imported, so that the commands start quickly.
"""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from flowinfer.runtime.errors import FlowError

START_BYTES = 4096
"""So much of a file's start is enough to tell its kind."""
FIRST_TWIX_BUFFER = b"Config\0"
MAX_TWIX_MEASUREMENTS = 64
TWIX_TABLE_BYTES = 8 + 152 * MAX_TWIX_MEASUREMENTS
MAX_TWIX_OFFSET = 2**20
"""The first measurement follows the table of contents closely; scanners put it at byte 10,240."""
FIRST_MESSAGE_IDS = (1, 2, 3, 4, 5, 6, 1008, 1026)
"""An MRD stream of raw data starts with one of these, even if it lacks its header."""


@dataclass(frozen=True)
class FileKind:
    name: str
    advice: str = ""
    """What to do with such a file. It is empty for the kinds that are read directly."""

    def refusal(self) -> FlowError:
        return FlowError(f"this is {self.name}; {self.advice}")


TWIX = FileKind("Siemens twix raw data")
HDF5 = FileKind("an HDF5 file")
MRD_STREAM = FileKind("an MRD stream")

_CONVERT_ARRAY = "convert k-space with flow-convert FILE -o scan.h5 --axes X,Y,Z,C,T,V --voxel-mm X,Y,Z --frame-ms MS"
_EXPORT_ARRAY = f"export its k-space as a MATLAB or NumPy array, and {_CONVERT_ARRAY}"
_NEEDS_RAW_DATA = "a reconstruction needs the raw k-space, so export that from the scanner"
_CONVERT_GE = f"ge2ismrmrd converts it only with a plug-in for your flow sequence, or else {_EXPORT_ARRAY}"

BART = FileKind("a BART array", _CONVERT_ARRAY)
NUMPY = FileKind("a NumPy array", _CONVERT_ARRAY)
NUMPY_ARCHIVE = FileKind("a NumPy archive", _CONVERT_ARRAY)
MATLAB = FileKind("a MATLAB file", _CONVERT_ARRAY)
RESULT = FileKind(
    "a result of flowinfer, not raw data",
    "measure it with flow-measure, or write other formats with flow-convert FILE -o DIR --format dicom",
)
MRD_IMAGES = FileKind("an ISMRMRD file of images", _NEEDS_RAW_DATA)
MRD_2 = FileKind("an MRD version 2 file", "only version 1 (ISMRMRD) is read, so convert it with mrd_to_ismrmrd")
PHILIPS_RAW = FileKind(
    "Philips raw data (.raw, .lab and .sin)",
    "convert it with philips_to_ismrmrd -f NAME -x IsmrmrdPhilips.xsl -o scan.h5",
)
PHILIPS_LIST = FileKind("Philips exported k-space (.data and .list)", _EXPORT_ARRAY)
PHILIPS_IMAGES = FileKind("Philips images (PAR/REC)", _NEEDS_RAW_DATA)
GE_P_FILE = FileKind("a GE P-file", _CONVERT_GE)
GE_ARCHIVE = FileKind("a GE ScanArchive", _CONVERT_GE)
BRUKER = FileKind("Bruker ParaVision data", _EXPORT_ARRAY)
DICOM = FileKind("DICOM", _NEEDS_RAW_DATA)
NIFTI = FileKind("a NIfTI image", _NEEDS_RAW_DATA)
NRRD = FileKind("an NRRD image", _NEEDS_RAW_DATA)
PACKED = FileKind("a compressed file or an archive", "unpack it first")
UNKNOWN = FileKind("not MRD, twix or any other known kind of file", "convert raw data to ISMRMRD first")

SIGNATURES = (
    (rb"\x93NUMPY", NUMPY),
    (rb"MATLAB \d", MATLAB),
    (rb"# Dimensions", BART),
    (rb"yardl", MRD_2),
    (rb"NRRD000", NRRD),
    (rb".{128}DICM", DICOM),
    (rb".{344}n[+i]1\0|.{4}n[+i]2\0", NIFTI),
    (rb".{0,256}GE_MED_NMR", GE_P_FILE),
    (rb"##TITLE=.{0,80}ParaVision", BRUKER),
)
"""What files start with."""
NAMES = (
    (r".*\.cfl", BART),
    (r".*\.npz", NUMPY_ARCHIVE),
    (r".*\.mat", MATLAB),
    (r".*\.(raw|lab|sin)", PHILIPS_RAW),
    (r".*\.(data|list)", PHILIPS_LIST),
    (r".*\.(par|rec)", PHILIPS_IMAGES),
    (r"p\d+.*\.7", GE_P_FILE),
    (r"fid|ser|rawdata\.job\d+|acqp|method|2dseq|.*\.pvdatasets", BRUKER),
    (r".*\.(dcm|ima)|dicomdir", DICOM),
    (r".*\.nii(\.gz)?", NIFTI),
    (r".*\.(zip|gz|tgz|tar|7z|xz|bz2|zst)", PACKED),
)
"""The names, in lower case, of files whose content has no signature of its own."""


def kind_of(start: bytes, name: str = "") -> FileKind:
    """Return the kind of a file that starts with these bytes. Its ``name`` counts only where they do not tell."""
    if start.startswith(b"\x89HDF"):
        return HDF5
    if _is_twix(start):
        return TWIX
    for signature, kind in SIGNATURES:
        if re.match(signature, start, re.DOTALL):
            return kind
    is_message = int.from_bytes(start[:2], "little") in FIRST_MESSAGE_IDS
    # Two bytes are too few to overrule a name: a file of bare samples may start with them by chance.
    if not (is_message and b"ismrmrdHeader" in start):
        for pattern, kind in NAMES:
            if re.fullmatch(pattern, name.lower(), re.DOTALL):
                return kind
    return MRD_STREAM if is_message else UNKNOWN


def kind_of_file(path: Path) -> FileKind:
    with path.open("rb") as file:
        return kind_of(file.read(START_BYTES), path.name)


def _is_twix(start: bytes) -> bool:
    """A VB file starts with its protocol, and later ones with a table of their measurements."""
    if start[8:].startswith(FIRST_TWIX_BUFFER):
        return True
    table_start = struct.Struct("<4xI8xQ")
    if len(start) < table_start.size:
        return False
    count, first_offset = table_start.unpack_from(start)
    return 1 <= count <= MAX_TWIX_MEASUREMENTS and TWIX_TABLE_BYTES <= first_offset <= MAX_TWIX_OFFSET
