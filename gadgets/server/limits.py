"""What a server accepts and keeps. Light on imports, so that ``--help`` is quick."""

from dataclasses import dataclass
from pathlib import Path

import platformdirs

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 9002
STATE_VARIABLE = "FLOWINFER_STATE_DIR"
HEALTH_QUERY = "flowinfer::health"


@dataclass(frozen=True)
class Limits:
    scan_gb: float = 48.0
    """The largest scans in use are 17 GB when fully sampled, and twice that with readout oversampling."""
    connections: int = 32
    idle_s: float = 1800.0
    """A scanner may connect and then wait for its operator."""
    keep_gb: float = 100.0

    @property
    def brief_s(self) -> float:
        """The wait for what needs no operator: the header after connecting, and hanging up after CLOSE."""
        return min(self.idle_s, 60.0)


def default_state_folder() -> Path:
    return platformdirs.user_state_path("flowinfer")
