"""The pairs that test the papers' claims are fair, and their outcome respects the spread."""

import numpy as np
import pytest
import torch
from claims import CLAIMS, MODELS
from paper_claims import outcome

from flowinfer.train.fitting.beginning import first_checkpoint

ABLATIONS = [claim for claim in CLAIMS if claim.other.startswith(f"{claim.paper}-")]
SWITCHED_WEIGHTS = ("weight_knots", "step_lengths", "momenta")
"""These belong to a part that an ablation switches, and are not drawn at random for it."""


@pytest.mark.parametrize("claim", ABLATIONS, ids=lambda claim: claim.other)
def test_an_ablation_differs_in_one_key_and_starts_from_the_same_weights(claim, tmp_path):
    recipes = MODELS[claim.ours], MODELS[claim.other]
    ours, other = (each.model_dump(exclude={"architecture"}) | each.architecture for each in recipes)
    assert len([key for key in ours | other if ours.get(key) != other.get(key)]) == 1
    assert ours["start_from"] is None
    whole, ablated = (first_checkpoint(each, tmp_path / "none.pt").model.state_dict() for each in recipes)
    assert all(torch.equal(whole[name], ablated[name]) for name in ablated if not name.endswith(SWITCHED_WEIGHTS))


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        # With two degrees of freedom the interval is 4.303 standard errors, and here one is 0.1 / sqrt(3).
        ([0.2, 0.3, 0.4], "Better: +0.300 ± 0.248"),
        ([0.1, 0.2, 0.3], "Cannot tell: +0.200 ± 0.248"),
        ([-0.2, -0.3, -0.4], "Worse: -0.300 ± 0.248"),
        ([0.2, np.nan, 0.4], "Cannot tell: a model gave no result with 1 of 3 seeds"),
    ],
)
def test_a_gain_counts_only_beyond_its_interval(gains, expected):
    assert outcome(np.array(gains)) == expected
