"""The largest scans that are accepted."""

MAX_ENCODINGS = 7
MAX_FRAMES = 128
MAX_SERIES = 256
"""A scan has as many series as slices times repetitions."""
MAX_COILS = 128
MAX_MATRIX = (2048, 1024, 256)
"""These are the sizes along x, y and z, of which x may include oversampling."""
