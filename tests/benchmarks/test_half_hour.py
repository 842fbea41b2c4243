"""The plan of the half hour on a GPU, and the command at a small size."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timed_training
from hypothesis import given
from hypothesis import strategies as st
from timed_training import FULL, LAST_RATE, PEAK_RATE, next_phase, ship

from flowinfer.train.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from flowinfer.train.recipe import Phase, load_recipe

LOAD = FULL.first_load


def test_the_load_answers_what_held_the_card_up():
    assert LOAD.after(8, waiting=0.4, busy=0.5, memory=0.2) == replace(LOAD, uses=5, steps_per_s=8)
    assert LOAD.after(9, waiting=0, busy=0.5, memory=0.2) == replace(LOAD, planes=9, steps_per_s=6)
    for busy, memory in ((0.95, 0.2), (0.5, 0.6)):
        assert LOAD.after(8, 0, busy, memory) == replace(LOAD, steps_per_s=8, is_settled=True)
    assert LOAD.halved().after(8, waiting=0, busy=0.1, memory=0.1).planes == 3


@given(pace=st.floats(2, 30), error=st.floats(0.9, 1.1))
def test_the_phases_fill_the_time_and_end_at_the_last_rate(pace, error):
    """The card's pace is not known at first, and is then misjudged by the factor ``error``."""
    phases, load = [Phase(steps=1)], LOAD
    for now_s, later_s in ((330, 900), (490, 450), (450, 0)):
        while phase := next_phase(phases[-1], load, FULL, 4, now_s, later_s):
            phases.append(phase)
            now_s -= phase.steps / pace
            load = load.after(pace * error, waiting=0, busy=1, memory=0.2)
        assert -5 < now_s < 10
    rates = [phase.final_rate for phase in phases[1:]]
    assert rates == sorted(rates, reverse=True)
    assert (phases[1].first_rate, rates[0]) == (0, PEAK_RATE)
    assert rates[-1] == pytest.approx(LAST_RATE, abs=0.004)


def test_a_stopped_run_ships_with_the_recipe_of_what_ran(tmp_path):
    origin = load_checkpoint("default")
    phases = [*origin.recipe.phases, Phase(steps=100, uses=3, batch=4, first_rate=0.5, final_rate=0.1)]
    recipe = origin.recipe.model_copy(update={"phases": phases, "validation_examples": 0})
    coverage = origin.coverage.model_copy(update={"trained_on": f"simulation, {recipe.steps} steps"})
    save_checkpoint(replace(origin, recipe=recipe, step=origin.step + 25, coverage=coverage), tmp_path / "run.pt")
    ship(tmp_path / "run.pt", origin.recipe, tmp_path / "default.pt")
    shipped = load_checkpoint(tmp_path / "default.pt")
    assert shipped.recipe == load_recipe(str(tmp_path / "default.toml"))
    *earlier, last = shipped.recipe.phases
    assert shipped.recipe.model_copy(update={"phases": earlier}) == origin.recipe
    assert (last.steps, last.uses, last.batch, last.final_rate) == (25, 3, 4, pytest.approx(0.4))
    assert shipped.info().trained_on == f"simulation, {origin.step + 25} steps"


@pytest.mark.slow
def test_the_command_runs_in_parts(tmp_path):
    script = Path(timed_training.__file__).with_name("half_hour.py")
    options = ["--small", "--processes", "2", "--minutes", "2", "--part-minutes", "1.2", "--wheels", os.devnull]
    for last_words in ("minutes are left", "Finished."):
        finished = subprocess.run(
            [sys.executable, script, tmp_path, *options], capture_output=True, text=True, check=False
        )
        assert finished.stdout.rstrip().endswith(last_words), finished.stdout + finished.stderr
    assert finished.returncode == 0
    shipped = load_checkpoint(tmp_path / "default.pt")
    assert shipped.step == shipped.recipe.steps > load_checkpoint("default").step
    assert (shipped.recipe.phases[-1].batch, shipped.progress) == (2, {})
