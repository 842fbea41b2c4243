"""The sizes that TensorRT's engines are built for."""

import math
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowinfer.runtime import FlowError
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines import plans
from flowinfer.runtime.engines.model import load_model
from flowinfer.runtime.engines.profiles import default_profiles, fitted, profile_for
from flowinfer.runtime.solve.learned import Learned

CASES = [
    (16, 36, 112, 112),
    (25, 20, 96, 92),
    (27, 65, 160, 120),
    (16, 104, 200, 196),
    (30, 1, 256, 256),
    (8, 9, 40, 99),
]
"""The frames, partitions, lines and readout of the challenge's cases, of a 2D scan and of one with wide tiles."""


def coil_images(sizes):
    return 2 * math.prod(sizes[axis] for axis in "BVTCXZY")


def tile_sizes(model, frames, partitions, lines, readout):
    """What the solver asks of an engine."""
    sampling = Sampling.from_mask(np.broadcast_to(np.arange(lines) % 10 == 0, (4, frames, partitions, lines)))
    asked = []
    engine = SimpleNamespace(name="cpu", batch_size=lambda sizes, _: asked.append(sizes) or 1)
    stand_in = SimpleNamespace(name="", sha256="", info=model.info, self_check=None, engine=lambda _: engine)
    Learned(sampling, readout, 10, stand_in)
    return asked[0]


@pytest.mark.parametrize("name", ["default", "clear", "flowmodl", pytest.param("jssl", marks=pytest.mark.slow), "cmag"])
def test_the_profiles_hold_the_challenges_cases_in_tensors_that_tensorrt_takes(name):
    model = load_model(name)
    elements = plans.largest_tensor(pytest.importorskip("tensorrt_rtx"), model.graph)
    profiles = fitted(default_profiles(model.info), elements)
    for profile in profiles:
        assert coil_images(profile.most) <= profile.peak(elements) < 2**31
    for case in CASES:
        assert profiles[profile_for(profiles, tile_sizes(model, *case))].is_2d == (case[1] == 1)


@given(frames=st.integers(1, 400), lines=st.integers(2, 600), name=st.sampled_from(["default", "cmag"]))
def test_fitting_keeps_the_sizes_that_were_asked_for(frames, lines, name):
    profiles = fitted(default_profiles(info_of(name), {"T": frames, "Y": lines}), coil_images)
    assert max(coil_images(profile.most) for profile in profiles) < 2**31
    for partitions in (1, 104):
        profile_for(profiles, {"T": frames, "Y": lines, "Z": partitions, "X": 1})
    assert all(profile.holds(profile.usual) for profile in profiles)


@cache
def info_of(name):
    return load_model(name).info


def test_sizes_that_cannot_be_fitted_are_refused():
    with pytest.raises(FlowError, match="too large for TensorRT"):
        fitted(default_profiles(info_of("default"), {"T": 2048, "Y": 2048}), coil_images)


def test_a_size_outside_the_profiles_names_the_remedy():
    info, sizes = load_model("default").info, {"T": 99, "Z": 30, "Y": 256, "X": 1, "C": 8}
    with pytest.raises(FlowError, match="--max-size frames=99,lines=256"):
        profile_for(default_profiles(info), sizes)
    assert profile_for(default_profiles(info, {"T": 99, "Y": 256}), sizes) == 0
