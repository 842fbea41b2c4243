"""How the phantom's blood moves over the heartbeat. Places in the cycle run from 0 to 1."""

from functools import cache

import numpy as np
import scipy.optimize

HEARTBEAT_MS = 900.0
DIASTOLE = (0.4, 0.95)
"""A leaking valve lets blood run back between these places in the cycle."""
FINE_CYCLE = np.arange(1800) / 1800
"""These places, half a millisecond apart, stand for continuous time."""


def _pulse(cycle: np.ndarray, at: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * (((cycle - at + 0.5) % 1 - 0.5) / width) ** 2)


def _healthy(cycle: np.ndarray) -> np.ndarray:
    """Return a slow steady flow with systole, the backflow as the valve closes, and a small diastolic wave."""
    return (
        0.03 + 0.97 * _pulse(cycle, 0.17, 0.065) - 0.14 * _pulse(cycle, 0.38, 0.035) + 0.06 * _pulse(cycle, 0.52, 0.07)
    )


def _leak(cycle: np.ndarray) -> np.ndarray:
    start, end = DIASTOLE
    return np.sin(np.pi * np.clip((cycle % 1 - start) / (end - start), 0, 1))


@cache
def _leak_strength(fraction: float) -> float:
    """Return the peak of the leak, over that of systole, at which this ``fraction`` of the forward volume returns."""

    def excess(strength: float) -> float:
        wave = _healthy(FINE_CYCLE) - strength * _leak(FINE_CYCLE)
        return float(np.maximum(-wave, 0).sum() / np.maximum(wave, 0).sum()) - fraction

    return float(scipy.optimize.brentq(excess, 0, 1))


def forward_wave(cycle: np.ndarray, regurgitant_fraction: float = 0) -> np.ndarray:
    """Return the velocity along the vessel, which is 1 at peak systole. A fraction of 0 stands for a tight valve."""
    if not regurgitant_fraction:
        return _healthy(cycle)
    return _healthy(cycle) - _leak_strength(regurgitant_fraction) * _leak(cycle)


def swirl_wave(cycle: np.ndarray) -> np.ndarray:
    """Return the strength of the rotation about the centre line, which is 1 in late systole."""
    return _pulse(cycle, 0.26, 0.09)
