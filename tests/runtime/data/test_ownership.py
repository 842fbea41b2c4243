"""What a gadget has kept never changes, and keeping it does not double the memory."""

import tracemalloc
from dataclasses import fields, replace

import numpy as np
import pytest
from support import from_images, simulate

from flowinfer.runtime import reconstruct
from flowinfer.runtime.chain import STANDARD_STEPS, Chain, Link
from flowinfer.runtime.steps.base import Images, Step, owned
from flowinfer.runtime.steps.phases import SubtractPhases


def arrays_of(item):
    for entry in fields(item):
        value = getattr(item, entry.name)
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, Images):
            yield from arrays_of(value)


def chain_with(after, *actions):
    """The standard chain, with a gadget that yields ``action(item)`` for each of ``actions`` behind ``after``."""

    def gadget(action):
        class Gadget(Step):
            takes = gives = after.gives

            def process(self, item):
                yield action(item)

        return Gadget

    place = STANDARD_STEPS.index(after) + 1
    return Chain(tuple(map(Link, (*STANDARD_STEPS[:place], *map(gadget, actions), *STANDARD_STEPS[place:]))))


@pytest.fixture(scope="module")
def busy():
    """A scan, and its result, for which every step that works in place has something to do."""
    scan, _ = simulate(matrix=(12, 20, 7), frames=6, coils=18, pattern="full", rate=1, offset_cm_s=5, peak_cm_s=220)
    result = reconstruct(scan, model="zero-filled")
    assert [correction.applied for correction in result.corrections] == [False, True, True]
    assert result.wraps.any()
    return scan, result


@pytest.mark.parametrize("after", STANDARD_STEPS, ids=lambda step: step.__name__)
def test_nothing_that_a_gadget_kept_changes(after, busy):
    (scan, expected), kept = busy, []

    def keep(item):
        kept.extend((array, array.copy()) for array in arrays_of(item))
        return item

    result = reconstruct(scan, chain=chain_with(after, keep), model="zero-filled")
    assert kept
    for array, as_handed in kept:
        np.testing.assert_array_equal(array, as_handed)
    np.testing.assert_array_equal(result.velocity, expected.velocity)
    assert all(array.flags.writeable for array in arrays_of(result))


def test_a_gadget_cannot_change_what_an_earlier_one_was_handed(full):
    kept = []

    def keep(phases):
        kept.append(phases.values_rad)
        return phases

    def clear_unasked(phases):
        phases.values_rad[...] = 0

    def clear(phases):
        values_rad = owned(phases.values_rad)
        values_rad[...] = 0
        return replace(phases, values_rad=values_rad)

    with pytest.raises(ValueError, match="read-only"):
        reconstruct(full, chain=chain_with(SubtractPhases, keep, clear_unasked))
    assert not reconstruct(full, chain=chain_with(SubtractPhases, keep, clear)).velocity.any()
    assert all(values.any() for values in kept)


def test_the_standard_steps_turn_phases_into_velocity_in_the_same_memory(busy, monkeypatch):
    made, subtract = [], SubtractPhases.process

    def watched(self, images):
        made.extend(subtract(self, images))
        return made

    monkeypatch.setattr(SubtractPhases, "process", watched)
    result = reconstruct(busy[0], model="zero-filled")
    assert np.shares_memory(result.velocity, made[0].values_rad)
    assert np.shares_memory(result.images, made[0].images.values)


def test_a_gadget_costs_at_most_one_copy_of_the_phases(monkeypatch):
    images = np.exp(0.01j * np.random.default_rng(0).standard_normal((4, 24, 8, 32, 32)))
    scan = from_images(images)
    scan = replace(scan, blocks=list(scan.blocks))
    subtract = SubtractPhases.process

    def from_here_on(self, images):
        tracemalloc.reset_peak()  # The solver's peak depends on how its threads happen to overlap.
        return subtract(self, images)

    def peak_bytes(chain):
        tracemalloc.start()
        try:
            result = reconstruct(scan, chain=chain, model="zero-filled", venc=100, directions="RL,AP,FH")
            return tracemalloc.get_traced_memory()[1], result.velocity.nbytes
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(SubtractPhases, "process", from_here_on)
    peak_bytes(Chain())  # What is imported or cached on first use must not count.
    plain_bytes, phases_bytes = peak_bytes(Chain())
    with_gadget_bytes, _ = peak_bytes(chain_with(SubtractPhases, lambda phases: phases))
    assert with_gadget_bytes < plain_bytes + 1.2 * phases_bytes
