"""Stopping, resuming and extending a run, and the moving average of its weights."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_refused, run

from flowinfer.runtime import FlowError
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.cli.train import main as train_main
from flowinfer.train.fitting import loop
from flowinfer.train.fitting.extension import extended
from flowinfer.train.fitting.optimisation import Optimisation
from flowinfer.train.recipe import Phase, Recipe, load_recipe

RELEASED = Path(__file__).parents[2] / "released" / "training"
FIRST = {"steps": 2, "voxel_frames": 2000, "final_rate": 0.5}
SECOND = {"steps": 2, "voxel_frames": 2400}

pytestmark = pytest.mark.usefixtures("one_core")


def tiny(*phases, **keys):
    values = {"phases": phases or [FIRST, SECOND], "average_steps": 3, "validation_examples": 0, "plateau_factor": 1}
    return load_recipe(str(RELEASED / "recipe.toml"), **values | keys)


def assert_same_weights(path, other, **tolerances):
    first, second = (load_checkpoint(each).model.state_dict() for each in (path, other))
    torch.testing.assert_close(first, second, **tolerances)


def stop_after(step, recipe, path, number=signal.SIGINT, **options):
    def report(line):
        if line.startswith(f"step {step - 1} "):
            signal.raise_signal(number)

    earlier = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loop.train(recipe, path, report, **options)
    finally:
        signal.signal(number, earlier)
    assert load_checkpoint(path).step == step


@pytest.mark.parametrize(("number", "average_steps"), [(signal.SIGINT, 3), (signal.SIGTERM, None)])
def test_a_stopped_run_resumes_to_exactly_the_same_weights(number, average_steps, tmp_path):
    recipe = tiny(average_steps=average_steps, validate_every=100)
    loop.train(recipe, tmp_path / "whole.pt")
    stop_after(2, recipe, tmp_path / "parts.pt", number)
    loop.train(recipe, tmp_path / "parts.pt")
    assert_same_weights(tmp_path / "whole.pt", tmp_path / "parts.pt", rtol=0, atol=0)


def test_the_checkpoint_holds_the_average_and_training_ignores_it(tmp_path):
    loop.train(tiny(), tmp_path / "averaged.pt")
    loop.train(tiny(average_steps=None), tmp_path / "plain.pt")
    averaged, plain = load_checkpoint(tmp_path / "averaged.pt"), load_checkpoint(tmp_path / "plain.pt")
    torch.testing.assert_close(averaged.progress["weights"], plain.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(averaged.model.stages[0].kernels[0], plain.model.stages[0].kernels[0])


def test_the_average_lags_a_steady_drift_by_its_horizon():
    phases = [Phase(steps=500, final_rate=1)]
    recipe = Recipe(phases=phases, learning_rate=0.01, weight_decay=0, warm_up_steps=1, average_steps=20)
    model = torch.nn.Linear(1, 1, bias=False)
    optimisation, lags = Optimisation(model, recipe), []
    for step in range(500):  # Adam moves by the learning rate at each step of a constant gradient.
        optimisation.step(step, 1.0, [torch.ones(1, 1)])
        lags.append((optimisation.result.weight - model.weight).item() / 0.01)
    assert lags[20] < 2
    assert lags[-1] == pytest.approx(19, abs=0.1)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_more_steps_extend_a_finished_run_and_its_recipe_reproduces_it(schedule, tmp_path):
    recipe, path = tiny(schedule=schedule), tmp_path / "run.pt"
    loop.train(recipe, path, steps=3)
    stop_after(5, recipe, path, steps=8)
    loop.train(recipe, path, steps=8)
    stored = load_checkpoint(path)
    assert [stored.recipe.phase(step).voxel_frames for step in range(8)] == [2000, 2000, 2400, 2000] + [2400] * 4
    assert stored.info().trained_on == "simulation, 8 steps"
    loop.train(stored.recipe, tmp_path / "again.pt")
    assert_same_weights(path, tmp_path / "again.pt")


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_an_extension_keeps_the_past_rates_and_takes_the_new_plans_later_ones(schedule):
    rng = np.random.default_rng(0)

    def random_recipe():
        phases = [Phase(steps=rng.integers(10, 20), final_rate=rng.random()) for _ in range(3)]
        return Recipe(phases=phases, learning_rate=1, warm_up_steps=4, schedule=schedule)

    history = random_recipe()
    for done in (3, 11, 12, 25, 30):
        plan = random_recipe()
        expected = [(history if step < done else plan).rate_factor(step) for step in range(plan.steps)]
        history = Recipe.model_validate(extended(history, plan, done).model_dump())
        assert [history.rate_factor(step) for step in range(history.steps)] == pytest.approx(expected)


def test_only_what_has_not_run_may_change(tmp_path):
    path = tmp_path / "run.pt"
    stop_after(3, tiny(), path)
    for recipe, cause in [
        (tiny(learning_rate=1e-3), "learning_rate"),
        (tiny(warm_up_steps=50), "warm_up_steps"),
        (tiny(FIRST | {"final_rate": 0.4}, SECOND), "phase 1"),
        (tiny(FIRST | {"steps": 3}, SECOND | {"steps": 1}), "phase 1"),
        (tiny(FIRST, SECOND | {"batch": 2}), "phase 2"),
        (tiny(FIRST), "already had 3 steps"),
        (tiny(FIRST, SECOND, SECOND), "first_rate"),
    ]:
        with pytest.raises(FlowError, match=cause):
            loop.train(recipe, path)
    loop.train(tiny(FIRST, SECOND | {"steps": 1}), path)
    assert load_checkpoint(path).info().trained_on == "simulation, 3 steps"
    loop.train(tiny(FIRST, SECOND | {"steps": 1}, FIRST | {"first_rate": 0.3, "batch": 2}), path)
    stored = load_checkpoint(path)
    assert stored.step == 5
    assert [stored.recipe.rate_factor(step) for step in range(5)] == pytest.approx([0.5, 0.75, 0.5, 0.3, 0.4])


def test_a_run_of_release_0_1_0_resumes_with_its_optimisers_and_preparation(tmp_path):
    path = shutil.copy(RELEASED / "unfinished.pt", tmp_path)
    output = run(train_main, RELEASED / "recipe.toml", "-o", path).output
    assert "carrying on" in output
    assert "anew" not in output
    resumed, released = load_checkpoint(path), load_checkpoint(RELEASED / "finished.pt")
    assert (resumed.step, resumed.recipe) == (released.step, released.recipe)
    # The simulator's examples have changed, so the last steps cannot give the same weights, only near ones.
    assert_same_weights(path, RELEASED / "finished.pt", rtol=0, atol=0.02)


def test_a_clear_run_of_release_0_1_0_resumes_with_its_cubic_spline(tmp_path):
    path = shutil.copy(RELEASED / "clear-unfinished.pt", tmp_path)
    assert run(train_main, RELEASED / "clear.toml", "-o", path).exit_code == 0
    stored = load_checkpoint(path)
    assert (stored.step, stored.recipe.architecture["spline"]) == (2, "cubic")


def test_a_shipped_copy_has_only_the_weights_and_can_still_be_extended(tmp_path):
    command = train_main, RELEASED / "recipe.toml"
    assert run(*command, "--steps", 2, "-o", tmp_path / "run.pt", "--ship", tmp_path / "small.pt").exit_code == 0
    assert_refused(run(*command, "-o", tmp_path / "run.pt", "--ship", tmp_path / "small.pt"), "--overwrite")
    assert not load_checkpoint(tmp_path / "small.pt").progress
    assert_same_weights(tmp_path / "run.pt", tmp_path / "small.pt", rtol=0, atol=0)
    assert "optimisers start anew" in run(*command, "--steps", 3, "-o", tmp_path / "small.pt").output
    assert_refused(run(*command, "--steps", 2, "-o", tmp_path / "small.pt"), "already had 3 steps")


def test_the_recipes_are_listed():
    assert "cmag-paper       C+Mag as published" in run(train_main, "--list").output
