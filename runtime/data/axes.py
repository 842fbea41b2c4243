"""The names of the axes that velocity is encoded along. It imports nothing, so that ``--help`` stays quick."""

IMAGE_AXES = ("read", "phase", "slice")
PATIENT_AXES = ("RL", "AP", "FH")
"""These point to the patient's left, back and head, which are +L, +P and +S."""
LPS_TO_RAS = (-1.0, -1.0, 1.0)
"""The signs that turn either into the other."""
