"""Undo velocity aliasing by adding multiples of 2 pi, which the code calls turns.

The turns minimise the squared phase differences between neighbours in space and time, by graph cuts (Bioucas-Dias and
Valadao, IEEE TIP 2007). If no two neighbours differ by more than pi, adding nothing is the exact minimum, so unaliased
data is left alone. A jet that aliases all cycle long is found from its surroundings, and most blunt ones from their
other frames.
"""

import numpy as np
import scipy.ndimage
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

TURN = np.float32(2 * np.pi)
ROUNDS = 4
"""Each round can add one more turn to a voxel."""
CANDIDATE_RAD = 0.4
"""A round looks among voxels whose phase is at least this far on the wrong side of 0, and round the jumps."""
TURN_COST = 2.0
"""Each turn costs this many rad^2, so that a doubtful voxel stays as it was measured."""
LONE_VOXELS = 6
LONE_RAD = 0.4 * np.pi
"""A group of at most ``LONE_VOXELS`` is noise if the phase around it averages less than this."""
MARGIN_VOXELS = 3
"""The search reaches this far beyond the fast voxels."""
COST_STEPS = 20
"""The graph's capacities are whole numbers, with this many steps to a rad^2."""
MIN_COHERENCE, COHERENCE_VOXELS = 0.4, 7
"""Phase is noise where the mean cosine of its steps, over a cube this wide, is less than this in time and in space."""
OWN_COHERENCE = 0.6
"""A voxel whose own steps in time have this mean cosine is no noise, so a thin vessel amid noise is unwrapped too."""


def wrapped(phase_rad: np.ndarray) -> np.ndarray:
    return phase_rad - TURN * np.rint(phase_rad / TURN)


def coherent_voxels(phase_rad: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return ``signal (Z, Y, X)`` without the regions in which ``phase_rad (T, Z, Y, X)`` is noise.

    A wrap leaves the cosine of a step alone, so aliased flow stays in. In noise every voxel is a candidate for a
    turn, and the graph cuts would take minutes to find nothing.
    """
    in_time, in_space = (np.cos(np.roll(phase_rad, 1, axis) - phase_rad).mean(0) for axis in (0, 3))
    is_coherent = np.zeros(signal.shape, bool) if len(phase_rad) < 3 else in_time > OWN_COHERENCE
    for coherence in (in_space, in_time) if len(phase_rad) > 1 else (in_space,):
        is_coherent |= scipy.ndimage.uniform_filter((coherence - MIN_COHERENCE) * signal, COHERENCE_VOXELS) > 0
    return signal & is_coherent


def turns_by_continuity(phase_rad: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """Return int8 turns for ``phase_rad (T, Z, Y, X)``. Voxels outside ``signal (Z, Y, X)`` take no part."""
    turns = np.zeros(phase_rad.shape, np.int8)
    # Of two neighbours that differ by more than pi, one lies beyond pi / 2.
    is_fast = signal & (np.abs(phase_rad).max(0) > np.pi / 2)
    region = scipy.ndimage.binary_dilation(is_fast, iterations=MARGIN_VOXELS)
    for box in scipy.ndimage.find_objects(region.view(np.int8)):
        part = (slice(None), *box)
        phase, valid = phase_rad[part] * signal[box], np.broadcast_to(signal[box], turns[part].shape)
        for _ in range(ROUNDS):
            jumps, moved = find_jumps(phase, valid), False
            if not jumps.any():
                break
            for sign in (1, -1):
                raised = best_move(sign * phase, valid, _candidates(sign * phase, valid, jumps), TURN_COST)
                turns[part].flat[raised] += sign
                phase.flat[raised] += sign * TURN
                moved |= bool(len(raised))
            if not moved:
                break
        turns[part][_lone_outliers(phase, turns[part])] = 0
    return turns


def _lone_outliers(phase: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Find small groups of turned voxels amid slow ones. They are noise, as aliasing comes amid fast flow."""
    if not turns.any():
        return np.zeros(turns.shape, bool)
    around, neighbours = np.zeros((2, *phase.shape), np.float32)
    for first, second in map(neighbour_pairs, range(phase.ndim)):
        for here, there in ((first, second), (second, first)):
            around[here] += phase[there] * (turns[there] == 0)
            neighbours[here] += turns[there] == 0
    groups = scipy.ndimage.label(turns)[0]
    turned = turns != 0
    members = groups[turned]
    total, count = (np.bincount(members, each[turned]) for each in (around * np.sign(turns), neighbours))
    return ((np.bincount(members) <= LONE_VOXELS) & (total < LONE_RAD * count))[groups]


def neighbour_pairs(axis: int) -> tuple[tuple[slice, ...], ...]:
    """Return the indices of the first and of the second voxel of all neighbouring pairs along ``axis``."""
    return tuple((*[slice(None)] * axis, part) for part in (slice(None, -1), slice(1, None)))


def find_jumps(phase: np.ndarray, valid: np.ndarray) -> np.ndarray:
    jumps = np.zeros(phase.shape, bool)
    for first, second in map(neighbour_pairs, range(phase.ndim)):
        found = (np.abs(phase[first] - phase[second]) > np.pi) & valid[first] & valid[second]
        jumps[first] |= found
        jumps[second] |= found
    return jumps


def _candidates(phase: np.ndarray, valid: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    is_low = valid & (phase < -CANDIDATE_RAD)
    labels, count = scipy.ndimage.label(is_low)
    is_reached = np.zeros(count + 1, bool)
    is_reached[labels[jumps & is_low]] = True
    return is_reached[labels] | (jumps & (phase < np.pi / 2))


def best_move(phase: np.ndarray, valid: np.ndarray, candidates: np.ndarray, turn_cost: float) -> np.ndarray:
    """Return the flat indices of the ``candidates`` that lower the cost most by going up one turn together."""
    nodes = np.flatnonzero(candidates)
    number = np.full(phase.size, -1, np.int32)
    number[nodes] = np.arange(len(nodes))
    flat, position = phase.ravel(), np.unravel_index(nodes, phase.shape)

    # What a voxel's rise costs if no other rises, and what is paid where only one of two candidates rises.
    own = np.where(flat[nodes] < -np.pi, -turn_cost, turn_cost)
    tails, heads, capacities = [], [], []
    for axis, stride in enumerate(np.array(number.reshape(phase.shape).strides) // number.itemsize):
        for step in (1, -1):
            here = np.flatnonzero((position[axis] + step >= 0) & (position[axis] + step < phase.shape[axis]))
            there = nodes[here] + step * stride
            is_valid = valid[np.unravel_index(there, phase.shape)]
            here, there = here[is_valid], there[is_valid]
            alone = TURN * (TURN + 2 * (flat[nodes[here]] - flat[there]))
            is_free = number[there] >= 0
            # The two directions of a pair add up to 2 TURN^2; a negative one moves into the voxels' own costs.
            shared = np.clip(alone, 0, 2 * TURN**2) * is_free
            own[here] += alone - shared
            tails.append(here[is_free])
            heads.append(number[there[is_free]])
            capacities.append(shared[is_free])

    source, sink, everyone = len(nodes), len(nodes) + 1, np.arange(len(nodes))
    tails += [np.full(len(nodes), source), everyone]
    heads += [everyone, np.full(len(nodes), sink)]
    costs = np.concatenate([*capacities, np.maximum(-own, 0), np.maximum(own, 0)])
    whole = np.rint(COST_STEPS * costs).astype(np.int32)
    edges = (np.concatenate(tails, dtype=np.int32), np.concatenate(heads, dtype=np.int32))
    graph = scipy.sparse.csr_array((whole, edges), shape=(sink + 1, sink + 1))
    graph.eliminate_zeros()
    left = graph - maximum_flow(graph, source, sink).flow
    return nodes[breadth_first_order(left > 0, source, return_predecessors=False)[1:]]


def turns_from_spare_equation(phases_rad: np.ndarray) -> np.ndarray:
    """Return turns for the ``phases_rad (4, ...)`` of a five-point scan, which should sum to 0.

    Where they sum to a turn instead, the one that lies furthest out has wrapped.
    """
    excess = np.rint(phases_rad.sum(0) / TURN)
    culprit = (phases_rad * excess).argmax(0)
    return np.stack([-excess * (culprit == row) * (np.abs(excess) == 1) for row in range(4)]).astype(np.int8)
