"""Examples that serve several steps."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.solve.sense import Sense
from flowinfer.train.data.batches import make_example
from flowinfer.train.fitting.reuse import reused, source_steps, varied
from flowinfer.train.recipe import Recipe
from flowinfer.train.simulation.coils import complex_noise, surface_coils
from flowinfer.train.simulation.random_scan import LabelledTile
from flowinfer.train.unrolling.operators import Problem


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 8)), min_size=1, max_size=3), st.floats(0, 1))
def test_a_batch_is_made_once_and_serves_only_its_phase(phases, share_done):
    recipe = Recipe(learning_rate=1, phases=[{"steps": steps, "uses": uses} for steps, uses in phases])
    sources = source_steps(recipe, 0)
    assert len(sources) == recipe.steps
    assert all(source <= step and recipe.phase(source) is recipe.phase(step) for step, source in enumerate(sources))
    assert len(set(sources)) == sum(-(-steps // uses) for steps, uses in phases)
    done = int(share_done * recipe.steps)
    assert source_steps(recipe, done) == sources[done:]
    assert list(reused(sources[done:], iter(dict.fromkeys(sources[done:])))) == sources[done:]


def test_the_uses_of_a_batch_lie_apart():
    sources = source_steps(Recipe(learning_rate=1, phases=[{"steps": 300, "uses": 3}]), 0)
    assert [step for step, source in enumerate(sources) if source == 90] == [90, 103, 116]
    assert Counter(sources).most_common(1)[0][1] <= 5


@pytest.mark.parametrize("shape", [(4, 3, 6, 8), (3, 2, 5, 7), (2, 2, 1, 10), (1, 2, 7, 6)])
def test_varied_samples_are_those_of_the_varied_images(shape):
    rng = np.random.default_rng(0)
    sampling, volume = Sampling.from_mask(rng.random(shape) < 0.5), (*shape[2:], 3)
    images, maps = complex_noise((*shape, 3), rng), surface_coils(4, volume, rng)
    vessels = np.abs(images[0, 0])
    vencs = (100.0, 200.0, 300.0)[: shape[0] - 1] or (100.0,)
    tile = LabelledTile(Sense(maps).forward(images, sampling), sampling, maps, images, vessels, vencs)
    example = make_example(tile, "static-noise", range(shape[0]), rng.random(len(tile.samples)) < 0.2)

    def still_error(each):
        return (torch.view_as_complex(each.inputs["start"][0].contiguous()) - each.target.mean(1)).norm()

    def by_venc(each):
        return each.target[1:].abs().flatten(1).sum(1)[each.venc_cm_s.argsort()]

    seen = set()
    for _ in range(30):
        other = varied(example, rng)
        seen.add(complex(other.target[-1, 0, 0, 0, 0]))
        target = torch.view_as_real(other.target).permute(1, 0, 5, 2, 3, 4).flatten(3, 4)[None]
        for problem in (Problem(**other.inputs), Problem(**other.withheld)):
            assert (problem.sense.forward(target) - problem.data).norm() < 1e-4 * problem.data.norm()
        torch.testing.assert_close(still_error(other), still_error(example))
        torch.testing.assert_close(by_venc(other), by_venc(example))
        torch.testing.assert_close(*((each.vessels * each.target[0, 0].abs()).sum() for each in (other, example)))
    assert len(seen) >= (4 if shape[0] < 3 else 7)
