"""What a run shows of itself: lines of text, and curves for TensorBoard."""

import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from torch.utils.tensorboard import SummaryWriter

MAX_SILENCE_S = 30


class Progress:
    """Reports on a run that has had ``done`` of its ``steps``. The curves go into ``folder``."""

    def __init__(self, done: int, steps: int, folder: Path, report: Callable[[str], None]) -> None:
        self._first, self._steps, self._report = done, steps, report
        self._curves = SummaryWriter(folder, purge_step=done + 1 if done else 0)
        self._losses: list[float] = []
        self._started = self._shown = time.perf_counter()

    def note(self, loss: float) -> None:
        self._losses.append(loss)

    @property
    def is_due(self) -> bool:
        return time.perf_counter() - self._shown > MAX_SILENCE_S

    def show(self, done: int, rate_factor: float, validation_loss: float | None) -> None:
        """Report the mean loss since the last report."""
        figures = {"loss": fmean(self._losses)} if self._losses else {}
        if validation_loss is not None:
            figures["validation loss"] = validation_loss
        for name, value in (figures | {"rate factor": rate_factor}).items():
            self._curves.add_scalar(name, value, done)
        self._losses.clear()
        self._shown = time.perf_counter()
        parts = [f"{name} {value:.4f}" for name, value in figures.items()]
        if done == self._first:
            self._started = self._shown
        else:
            elapsed_s = self._shown - self._started
            left_s = elapsed_s * (self._steps - done) / (done - self._first)
            parts.append(f"{timedelta(seconds=round(elapsed_s))} so far, {timedelta(seconds=round(left_s))} to go")
        self._report(f"step {done} of {self._steps}: {', '.join(parts)}")

    def close(self) -> None:
        self._curves.close()
