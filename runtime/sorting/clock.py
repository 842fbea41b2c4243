"""What the time stamps count. ISMRMRD fixes no unit, so each converter passes on its scanner's."""

import re

import numpy as np

from flowinfer.runtime.data.header import Header
from flowinfer.runtime.data.readouts import TICK_MS
from flowinfer.runtime.data.records import Remarks
from flowinfer.runtime.errors import quoted
from flowinfer.runtime.settings import Settings

SLOW_BEAT_MS = 1500
"""This is 40 beats a minute. Stamps that reach further as ticks of 2.5 ms fit a heart far better as milliseconds."""
FAST_BEAT_MS = 300
"""This is 200 beats a minute. Stamps that stay below it cannot be milliseconds of a human heartbeat."""
OTHER_SCANNERS = re.compile(r"\b(ge|gehc|gems|general electric|united imaging|uih|canon|toshiba|hitachi|fuji|bruker)")
"""These vendors' converters have no known unit, and no reason to follow Siemens."""
REACH_PERCENTILE = 99


def choose_tick_ms(header: Header, settings: Settings, since_trigger_ticks: np.ndarray) -> tuple[float, Remarks]:
    """Return the unit of the time stamps, and what the user should know about that choice."""
    if settings.tick_ms is not None:
        return settings.tick_ms, Remarks()
    if header.is_philips:
        return 1.0, Remarks()
    if header.is_siemens or not np.ptp(since_trigger_ticks):
        return TICK_MS, Remarks()

    reach = float(np.percentile(since_trigger_ticks, REACH_PERCENTILE))
    is_too_slow = TICK_MS * reach > SLOW_BEAT_MS
    tick_ms = 1.0 if is_too_slow and header.vendor else TICK_MS
    unknown = f"the time stamps of the vendor {quoted(header.vendor)} have no known unit"
    if not header.vendor:
        unknown = "the header names no vendor"
    line = (
        f"{unknown}; with ticks of {tick_ms:g} ms, the readouts reach {tick_ms * reach:.0f} ms after the trigger. "
        "If that is wrong, so are all volumes: state the unit with --tick-ms"
    )
    if not header.vendor:
        # Arrays and simulated scans name no vendor, and count ticks of 2.5 ms however long they last.
        return tick_ms, Remarks(warnings=(line,) if is_too_slow else ())
    fits_both = reach >= FAST_BEAT_MS and not is_too_slow
    if fits_both and OTHER_SCANNERS.search(header.vendor.lower()):
        return tick_ms, Remarks(warnings=(line,))
    return tick_ms, Remarks(notes=(line,))


def clock_ticks(head: np.ndarray) -> np.ndarray:
    """Return a running clock ``(n,)`` for readouts in the order of their acquisition.

    Philips' converter leaves the clock at 0. The times after the trigger then add up to one, short of any pauses.
    """
    clock = head["acquisition_time_stamp"].astype(np.int64)
    if np.ptp(clock):
        return clock
    steps = np.diff(head["physiology_time_stamp"][:, 0].astype(np.int64))
    if not (steps > 0).any():
        return clock
    return np.r_[0, np.cumsum(np.where(steps >= 0, steps, np.percentile(steps[steps > 0], 50, method="lower")))]
