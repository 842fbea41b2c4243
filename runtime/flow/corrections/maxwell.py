"""The phase of concomitant (Maxwell) fields (Bernstein et al., MRM 1998), from a converted Siemens header."""

import numpy as np

from flowinfer.runtime.data.header import Header

HEADER_COEFFICIENTS = 16
TERMS = 4
"""The first four coefficients are those of z^2, x^2 + y^2, xz and yz."""
MM_PER_M = 1000
MAGNET_AXES = {
    "HFS": ("L", "-P", "-S"),
    "FFS": ("-L", "-P", "S"),
    "HFP": ("-L", "P", "-S"),
    "FFP": ("L", "P", "S"),
    "HFDL": ("-P", "-L", "-S"),
    "FFDL": ("P", "-L", "S"),
    "HFDR": ("P", "L", "-S"),
    "FFDR": ("-P", "L", "S"),
}
"""The magnet's x, y and z, by how the patient lies."""


def stated_coefficients(header: Header) -> list[float]:
    """Return the coefficients in cycles per square metre, or none if all are 0."""
    coefficients = [header.user_number(f"MaxwellCoefficient_{number}") for number in range(HEADER_COEFFICIENTS)]
    return coefficients if any(coefficients) else []


def maxwell_correction_rad(coefficients: list[float], position_mm: np.ndarray, patient_position: str) -> np.ndarray:
    """Return what is added to the phase difference of two encodings at the LPS ``position_mm (3, ...)``."""
    x, y, z = (
        position_mm["LPS".index(name[-1])] / (-MM_PER_M if name.startswith("-") else MM_PER_M)
        for name in MAGNET_AXES[patient_position]
    )
    terms = (z * z, x * x + y * y, x * z, y * z)
    return 2 * np.pi * np.tensordot(coefficients[:TERMS], terms, 1)
