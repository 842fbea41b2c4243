"""The largest scans that are accepted."""

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.header import Header, Space

MAX_ENCODINGS = 7
MAX_FRAMES = 128
MAX_COILS = 128
MAX_MATRIX = (2048, 1024, 256)
"""x, y, z; x may include oversampling."""


def checked_spaces(header: Header) -> tuple[Space, Space]:
    """The header's encodedSpace and reconSpace."""
    encoded, recon = header.space("encodedSpace"), header.space("reconSpace")
    padded = tuple(round(fov / voxel) for fov, voxel in zip(encoded.fov_mm, recon.voxel_mm, strict=True))
    for matrix in (encoded.matrix, recon.matrix, padded):
        if any(size > limit for size, limit in zip(matrix, MAX_MATRIX, strict=True)):
            raise FlowError(f"the header asks for a matrix of {matrix}; the limit is {MAX_MATRIX}")
    return encoded, recon
