import numpy as np
import pytest

from flowinfer.train.evaluation.scores import temporal_scores


def waves(*amplitudes_by_cycles, frames=400):
    angle = 2 * np.pi * np.arange(frames) / frames
    curve = 7 + sum(amplitude * np.sin(cycles * angle) for cycles, amplitude in amplitudes_by_cycles)
    return np.multiply.outer([1, -2], np.multiply.outer(curve, [1, 3]))


@pytest.mark.parametrize("cycles", [1, 50, 100, 160])
def test_the_autocorrelation_of_a_sine_is_the_cosine_of_its_step(cycles):
    assert temporal_scores(waves((cycles, 1)))["Lag1"] == pytest.approx(np.cos(2 * np.pi * cycles / 400), abs=1e-9)


def test_only_power_above_half_the_nyquist_frequency_is_high():
    assert temporal_scores(waves((3, 2), (100, 2), (101, 1)))["HighFreq"] == pytest.approx(1 / 9)


def test_a_still_velocity_has_no_temporal_scores():
    assert temporal_scores(np.ones((3, 1, 5))) == {}
