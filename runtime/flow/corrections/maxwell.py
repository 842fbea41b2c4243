"""The phase of concomitant (Maxwell) fields, from the coefficients in a converted Siemens header."""

import numpy as np

from flowinfer.runtime.data.header import Header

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
    """In cycles per square metre; none if all are 0."""
    coefficients = [header.user_number(f"MaxwellCoefficient_{number}") for number in range(16)]
    return coefficients if any(coefficients) else []


def maxwell_correction_rad(coefficients: list[float], position_mm: np.ndarray, patient_position: str) -> np.ndarray:
    """What is added to the phase difference of two encodings at the LPS ``position_mm (3, ...)``."""
    x, y, z = (
        position_mm["LPS".index(name[-1])] / (-1000 if name[0] == "-" else 1000)
        for name in MAGNET_AXES[patient_position]
    )
    terms = (z * z, x * x + y * y, x * z, y * z)
    return 2 * np.pi * np.tensordot(coefficients[:4], terms, 1)
