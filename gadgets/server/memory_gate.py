"""Back-pressure on connections while the scans in memory are large."""

import threading


class MemoryGate:
    """Past the budget only the largest scan goes on receiving. It never waits, so the others get their turn."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget_bytes = budget_bytes
        self._held: dict[str, int] = {}
        self._changed = threading.Condition()

    def hold(self, scan: str, size_bytes: int) -> None:
        """Record that ``scan`` now holds ``size_bytes``, and wait until it may take more."""
        with self._changed:
            self._held[scan] = size_bytes
            self._changed.wait_for(
                lambda: sum(self._held.values()) <= self._budget_bytes or size_bytes == max(self._held.values())
            )

    def release(self, scan: str) -> None:
        with self._changed:
            self._held.pop(scan, None)
            self._changed.notify_all()
