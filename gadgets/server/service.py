"""What all connections of a server share."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

from flowinfer.gadgets.chain_file import installed_chains
from flowinfer.gadgets.server.limits import Limits
from flowinfer.gadgets.server.memory_gate import MemoryGate
from flowinfer.gadgets.server.noise_store import NoiseStore
from flowinfer.gadgets.server.spool import Spool
from flowinfer.runtime.settings_file import read_settings_file

NEARLY_FULL = 0.9


class Service:
    def __init__(
        self,
        state_folder: Path,
        chain_files: Sequence[Path] = (),
        limits: Limits | None = None,
        settings_file: Path | None = None,
    ) -> None:
        self.limits = limits or Limits()
        self.chains = installed_chains(chain_files, read_settings_file(settings_file)[0] if settings_file else {})
        self.spool = Spool(state_folder / "scans", self.limits.keep_gb * 1e9)
        self.noise = NoiseStore(state_folder / "noise")
        self.memory = MemoryGate(psutil.virtual_memory().total / 4)

    def health(self) -> str:
        """One line that starts with ``ok`` or ``degraded``."""
        files, share = self.spool.survey()
        state = "ok" if share < NEARLY_FULL else "degraded, as further failed scans may not be kept"
        return f"{state}: flowinfer {version('flowinfer')}, {files} raw file(s) fill {share:.0%} of the cap"
