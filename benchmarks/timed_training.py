"""Train a checkpoint on against the clock, with examples that keep a GPU busy. ``half_hour.py`` runs this in torchrun.

A step of the default model launches thousands of small kernels, and one process cannot launch them as fast as a large
GPU runs them. So several processes share the card, each with one example of a real scan's size, and each example
serves several steps, as the simulator could not keep up.

Nobody knows a card's pace beforehand. The run therefore grows by one phase at a time, whose length and load come from
what the last one measured. The checkpoint's recipe thus lists exactly what has run.
"""

import argparse
import contextlib
import json
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import distributed

from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.checkpoints.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from flowinfer.train.fitting.loop import train
from flowinfer.train.fitting.processes import SHARED_MEMORY, mean_over_processes, process_group
from flowinfer.train.recipe import Phase, Recipe

PEAK_RATE, LAST_RATE = 0.5, 0.01
"""The learning rates rise to the first share of the recipe's, and fall in a line to the second as the time runs out."""
MAX_USES = 8
MAX_PLANES = 16
BUSY = 0.85
"""A GPU that runs kernels for less than this share of the time gets larger examples."""
GROWTH = 1.5
MAX_PHASE_S = 240


@dataclass(frozen=True)
class Load:
    """The examples of a phase, and the pace that is expected with them."""

    planes: int
    plane_voxel_frames: int
    uses: int
    steps_per_s: float = 0
    """This is 0 until the warm-up has measured it."""
    is_settled: bool = False
    may_grow: bool = True

    def after(self, steps_per_s: float, waiting: float, busy: float, memory: float) -> "Load":
        """Return the next phase's load, from the shares of time spent ``waiting`` for examples and with the GPU
        ``busy``, and from the share of its ``memory`` that a process has needed."""
        uses = min(MAX_USES, math.ceil(self.uses / max(1 - waiting, 0.5))) if waiting > 0.05 else self.uses
        planes = self.planes
        if self.may_grow and waiting <= 0.05 and busy < BUSY and GROWTH * memory < 0.8:
            planes = min(MAX_PLANES, round(GROWTH * planes))
        is_settled = (uses, planes) == (self.uses, self.planes)
        return replace(
            self, planes=planes, uses=uses, steps_per_s=steps_per_s * self.planes / planes, is_settled=is_settled
        )

    def halved(self) -> "Load":
        """Return the load to try after a failure, whose likeliest cause is a lack of memory."""
        smaller = (
            {"planes": self.planes // 2} if self.planes >= 6 else {"plane_voxel_frames": self.plane_voxel_frames // 2}
        )
        return replace(self, is_settled=False, may_grow=False, **smaller)


@dataclass(frozen=True)
class Scale:
    first_load: Load
    warm_up_steps: int
    short_phase_s: float
    """The length of the phases that try a new load, and of the last, which so can overrun only a little."""


FULL = Scale(Load(planes=6, plane_voxel_frames=80_000, uses=3), warm_up_steps=150, short_phase_s=30)
SMALL = Scale(Load(planes=3, plane_voxel_frames=1500, uses=2), warm_up_steps=2, short_phase_s=4)


def as_run(checkpoint: Checkpoint) -> list[Phase]:
    """Return the phases that have run. One that was stopped ends where it stands."""
    parts = checkpoint.recipe.phases_between(0, checkpoint.step)
    return [
        whole if whole.steps == part.steps else part
        for whole, part in zip(checkpoint.recipe.phases, parts, strict=False)
    ]


def next_phase(last: Phase, load: Load, scale: Scale, batch: int, now_s: float, later_s: float) -> Phase | None:
    """Return the phase that follows ``last``, if ``now_s`` are left in this part and ``later_s`` in those after it."""
    if now_s < scale.short_phase_s / 3:
        return None
    if not load.steps_per_s:  # The optimisers start anew, so their first steps must be small.
        steps, first_rate, final_rate = scale.warm_up_steps, 0.0, PEAK_RATE
    elif last.final_rate <= LAST_RATE and not later_s:
        return None
    else:
        length_s = min(MAX_PHASE_S if load.is_settled else scale.short_phase_s, now_s - scale.short_phase_s)
        length_s = now_s if length_s < scale.short_phase_s / 2 else length_s
        steps, first_rate = max(1, int(length_s * load.steps_per_s)), last.final_rate
        final_rate = round(first_rate + (LAST_RATE - first_rate) * length_s / (now_s + later_s), 5)
    sizes = {"readout": load.planes, "voxel_frames": load.planes * load.plane_voxel_frames, "batch": batch}
    schedule = {"steps": steps, "first_rate": first_rate, "final_rate": final_rate, "cosine_part": (0, 1)}
    return Phase.model_validate(last.model_dump() | sizes | schedule | {"uses": load.uses})


def train_until(path: Path, scale: Scale, until: float, later_s: float, has_failed: bool) -> None:
    """Add phases to the checkpoint ``path`` and run them, up to the time ``until`` of ``time.time``."""
    with process_group() as (rank, device):
        processes = distributed.get_world_size()
        stored = load_checkpoint(path).progress.get("load")
        load = Load(**stored) if stored else scale.first_load
        load = load.halved() if has_failed else load
        while True:
            distributed.barrier()  # No process may still be reading the plan that is now replaced.
            if rank == 0:
                _plan(path, load, scale, processes, until - time.time(), later_s)
            distributed.barrier()
            checkpoint = load_checkpoint(path)
            if not (steps := checkpoint.recipe.steps - checkpoint.step):
                return
            waits_s: list[float] = []
            started = time.perf_counter()
            with _watching(device) as busy:
                train(checkpoint.recipe, path, _say, sharers=processes, waited=waits_s.append)
            length_s = time.perf_counter() - started
            # A process that waits holds all up. Its first wait is only for its workers to start.
            waiting = processes * sum(waits_s[1:]) / length_s
            figures = torch.tensor([steps / length_s, waiting, fmean(busy or [1]), _memory_share(device, processes)])
            steps_per_s, waiting, busy_share, memory = mean_over_processes(figures.to(device))[0].tolist()
            if rank == 0:
                phase = checkpoint.recipe.phases[-1]
                on_gpu = f", GPU busy {busy_share:.0%}, memory {memory:.0%}" if busy else ""
                _say(
                    f"{steps} steps of {phase.batch} x {phase.voxel_frames} voxel-frames, used {phase.uses} times: "
                    f"{steps_per_s * phase.batch * phase.voxel_frames / 1e6:.3g} million a second, waiting up to "
                    f"{min(1, waiting):.0%}{on_gpu}"
                )
            load = load.after(steps_per_s, waiting, busy_share, memory)


def _plan(path: Path, load: Load, scale: Scale, batch: int, now_s: float, later_s: float) -> None:
    """Store the load and the next phase. Validation is left out, as its examples would change with the phase."""
    checkpoint = load_checkpoint(path)
    phases = as_run(checkpoint)
    if phase := next_phase(phases[-1], load, scale, batch, now_s, later_s):
        phases.append(phase)
    recipe = checkpoint.recipe.model_copy(update={"phases": phases, "validation_examples": 0})
    progress = checkpoint.progress | {"load": asdict(load), "plan": recipe.model_dump(mode="json")}
    save_checkpoint(replace(checkpoint, recipe=recipe, progress=progress), path)


@contextlib.contextmanager
def _watching(device: torch.device) -> Iterator[list[float]]:
    """Yield a list that gets the share of each second in which the GPU ran kernels, if its driver says."""
    shares: list[float] = []
    stop = threading.Event()

    def watch() -> None:
        with contextlib.suppress(Exception):
            while device.type == "cuda" and not stop.wait(1):
                shares.append(torch.cuda.utilization(device) / 100)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield shares
    finally:
        stop.set()
        del shares[:3]  # The workers were still making the first examples.


def _memory_share(device: torch.device, processes: int) -> float:
    if device.type != "cuda":
        return 0
    allowed_bytes = SHARED_MEMORY * torch.cuda.get_device_properties(device).total_memory
    return torch.cuda.max_memory_allocated(device) * math.ceil(processes / torch.cuda.device_count()) / allowed_bytes


def _say(line: str) -> None:
    print(line, flush=True)


def ship(path: Path, origin: Recipe, target: Path) -> int:
    """Write the small checkpoint ``target`` and its recipe beside it, and return its steps.

    ``origin`` is the recipe that the run began with.
    """
    checkpoint = load_checkpoint(path)
    recipe = origin.model_copy(update={"phases": as_run(checkpoint)})
    assert checkpoint.coverage
    # A phase that was stopped has left its planned length in these words.
    trained_on = checkpoint.coverage.trained_on.replace(f"{checkpoint.recipe.steps} steps", f"{recipe.steps} steps")
    coverage = checkpoint.coverage.model_copy(update={"trained_on": trained_on})
    save_checkpoint(Checkpoint(checkpoint.model, recipe, checkpoint.step, coverage), target)
    keys = {"format_version": recipe.format_version} | recipe.model_dump(mode="json", exclude_defaults=True)
    phases = keys.pop("phases")
    tables = [
        "# The shipped default model. Its last phases were fitted to the clock by benchmarks/half_hour.py.",
        *_assignments(keys),
    ]
    for phase in phases:
        tables += ["", "[[phases]]", *_assignments(phase)]
    with atomic_path(target.with_suffix(".toml")) as partial:
        partial.write_text("\n".join(tables) + "\n", "utf-8")
    return checkpoint.step


def _assignments(keys: dict[str, object]) -> list[str]:
    """Return lines of TOML, which writes all of a recipe's values but tables as JSON does."""
    return [
        f"{key} = {{ {', '.join(_assignments(value))} }}" if isinstance(value, dict) else f"{key} = {json.dumps(value)}"
        for key, value in keys.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--until", type=float, required=True, help="When to end, in seconds since 1970.")
    parser.add_argument("--later", type=float, default=0, help="The seconds of training that later parts will have.")
    parser.add_argument("--after-failure", action="store_true", help="Halve the examples' size.")
    parser.add_argument("--small", action="store_true", help="Tiny examples, for a CPU.")
    options = parser.parse_args()
    train_until(
        options.checkpoint, SMALL if options.small else FULL, options.until, options.later, options.after_failure
    )
