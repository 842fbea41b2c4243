"""The largest scans that are accepted."""

MAX_ENCODINGS = 7
MAX_FRAMES = 128
MAX_SERIES = 256
"""Slices times repetitions."""
MAX_COILS = 128
MAX_MATRIX = (2048, 1024, 256)
"""x, y, z; x may include oversampling."""
