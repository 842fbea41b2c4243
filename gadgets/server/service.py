"""What all connections of a server share."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from flowinfer.gadgets.chain_file import installed_chains
from flowinfer.gadgets.server.limits import Limits
from flowinfer.gadgets.server.memory_gate import MemoryGate
from flowinfer.gadgets.server.noise_store import NoiseStore
from flowinfer.gadgets.server.spool import Spool
from flowinfer.runtime.settings.file import read_settings_file
from flowinfer.runtime.settings.merging import Choices
from flowinfer.runtime.system.machine import total_bytes

NEARLY_FULL = 0.9
"""From this share of the cap on kept scans, the server reports itself as degraded."""
RECEIVING_SHARE = 0.25
"""Received data may fill this share of the memory, as sorting and solving a scan need several times its size."""


class Service:
    def __init__(
        self,
        state_folder: Path,
        chain_files: Sequence[Path] = (),
        limits: Limits | None = None,
        settings_file: Path | None = None,
    ) -> None:
        self.limits = limits or Limits()
        self.chains = installed_chains(chain_files)
        self.saved_settings = read_settings_file(settings_file).settings
        self.spool = Spool(state_folder / "scans", self.limits.keep_gb * 1e9)
        self.noise = NoiseStore(state_folder / "noise")
        self.memory = MemoryGate(total_bytes() * RECEIVING_SHARE)

    def warm(self) -> None:
        """Load every chain's model, so that a bad one stops the server now and not a scan later."""
        for chain in self.chains.values():
            chain.warm(Choices(self.saved_settings))

    def health(self) -> str:
        """Return one line that starts with ``ok`` or ``degraded``."""
        files, share = self.spool.survey()
        state = "ok" if share < NEARLY_FULL else "degraded, as further failed scans may not be kept"
        return f"{state}: flowinfer {version('flowinfer')}, {files} raw file(s) fill {share:.0%} of the cap"
