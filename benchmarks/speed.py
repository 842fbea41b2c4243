"""Time and memory of everything:  python benchmarks/speed.py --help"""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
from accuracy import describe
from bart import WEIGHTS, run_bart
from measure import BIN, run_timed, served_seconds, server
from reference_cases import score_thorax
from threadpoolctl import threadpool_limits

from flowinfer.runtime import Result, read_result, reconstruct, write_outputs
from flowinfer.runtime.chain import read_scans
from flowinfer.runtime.readers.mrd_hdf5 import write_hdf5
from flowinfer.runtime.readers.sources import open_scan
from flowinfer.runtime.settings import installed_models
from flowinfer.runtime.solve.coil_maps import maps_of
from flowinfer.runtime.solve.learned import Learned
from flowinfer.runtime.writers.outputs import DEFAULT_FORMATS, FORMATS
from flowinfer.train.simulation.aorta_scan import simulate_scan
from flowinfer.train.simulation.protocol import Pattern, Protocol

SIZES = {
    "2d": Protocol(matrix=(192, 128, 1), frames=24, encodings=2, rate=8),
    "thorax": None,
    "chest": None,
    "32-coils": Protocol(matrix=(48, 84, 24), frames=16, coils=32, rate=20),
    "papers": Protocol(matrix=(108, 84, 18), frames=28, rate=30),
    "typical": Protocol(matrix=(112, 112, 36), frames=16, rate=30),
    "large": Protocol(matrix=(174, 180, 72), frames=12, rate=30),
}
SMALLER = ("2d", "thorax")
PARTS = ("interfaces", "steps", "bart", "growth", "reading", "tools")
INTERFACES = ("flow-infer", "server", "python", "pytorch")


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return action(), time.perf_counter() - started


def through_interfaces(path: Path, model: str, interfaces: tuple[str, ...], folder: Path) -> str:
    figures = []
    if "flow-infer" in interfaces:
        seconds, peak_gb = run_timed(
            BIN / "flow-infer", path, "-o", folder, "--model", model, "--format", "h5", "--overwrite"
        )
        figures.append(f"flow-infer {seconds:.1f} s, {peak_gb:.2f} GB")
    if "server" in interfaces:
        (folder / "settings.toml").write_text(f'model = "{model}"')
        with server(folder, "--settings", folder / "settings.toml") as (port, _), open_scan(path) as scan:
            figures.append(f"server {served_seconds(port, scan):.1f} s")
    if "python" in interfaces:
        result, seconds = timed(lambda: reconstruct(path, model=model))
        steps = ", ".join(f"{name} {value:.2f}" for name, value in result.timings_s.items())
        figures.append(f"Python {seconds:.1f} s on {result.attributes['engine']} ({steps})")
    if "pytorch" in interfaces:
        from flowinfer.train.checkpoints.torch_engine import TorchModel

        checkpoint = TorchModel(model)
        for _ in range(2):  # The first run at a size is slower.
            result = reconstruct(path, model=checkpoint, engine=checkpoint.device_for("auto"))
        figures.append(f"{result.attributes['engine']} solver {result.timings_s['solve']:.2f} s")
    return "; ".join(figures)


def steps(path: Path, result: Result, folder: Path) -> str:
    """Time the calibration and the writers, and count the model's arithmetic on one tile and multiply it up."""
    from torch.utils.flop_counter import FlopCounterMode

    from flowinfer.train.checkpoints.torch_engine import TorchModel

    (scan,) = read_scans(path)
    solver = Learned(scan.sampling, scan.samples.shape[2], scan.samples.shape[1], TorchModel("default"))
    with threadpool_limits(1):
        maps, calibration_s = timed(lambda: maps_of(scan, solver.constants))
    with FlopCounterMode(display=False) as counter:
        solver.solve([(scan.samples[..., solver.tiles[0].read], maps(solver.tiles[0].read))])
    writers = []
    for name in (DEFAULT_FORMATS, *(name for name in FORMATS if name != "submission")):
        writers.append(f"{name} {timed(lambda name=name: write_outputs(result, folder / 'files', name))[1]:.2f}")
        shutil.rmtree(folder / "files")
    return (
        f"calibration {calibration_s:.1f} core-s; "
        f"model {len(solver.tiles) * counter.get_total_flops() / 1e9:.0f} GFLOP; "
        f"writers (s): {'; '.join(writers)}"
    )


def matrix_product_gflop_s() -> float:
    matrix = np.ones((3000, 3000), np.float32)
    return 2 * len(matrix) ** 3 / 1e9 / min(timed(lambda: matrix @ matrix)[1] for _ in range(3))


def growth() -> None:
    def seconds(protocol: Protocol) -> float:
        scan, _ = simulate_scan(protocol)
        return min(timed(lambda: reconstruct(scan))[1] for _ in range(2))

    base = Protocol(matrix=(6, 84, 24), frames=6, rate=10)
    first = seconds(base)
    for name, larger in (("readout", replace(base, matrix=(60, 84, 24))), ("frames", replace(base, frames=60))):
        print(f"10 times the {name}: {seconds(larger) / first:.1f} times the time")


def _seconds_to_read(path: Path, in_bulk: bool) -> float:
    with h5py.File(path) as file:
        return timed(lambda: file["dataset/data"][()] if in_bulk else list(read_scans(path)))[1]


def reading(folder: Path) -> None:
    """Each read has a new process: one that has read before has its memory at hand, and seems twice as fast."""
    for samples, coils in ((64, 4), (128, 8)):
        protocol = Protocol(matrix=(samples, 100, 25), frames=20, coils=coils, pattern=Pattern.FULL, rate=1)
        write_hdf5(simulate_scan(protocol)[0], path := folder / "long.h5")
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            bulk_s, ours_s = np.median(
                np.reshape(list(pool.map(_seconds_to_read, [path] * 6, [True, False] * 3)), (3, 2)), 0
            )
        print(f"200,000 readouts of {coils} x {samples}: {ours_s:.2f} s up to the solver, one h5py read {bulk_s:.2f} s")


def tools(folder: Path) -> None:
    print(f"flow-infer --help: {min(run_timed(BIN / 'flow-infer', '--help')[0] for _ in range(3)):.2f} s")
    from flowinfer.train.checkpoints.checkpoint import SHIPPED_WEIGHTS, load_checkpoint
    from flowinfer.train.data.batches import Batches, Simulator

    for name in sorted(path.stem for path in SHIPPED_WEIGHTS.glob("*.pt")):
        export_s, _ = run_timed(BIN / "flow-export", name, "-o", folder / f"{name}.onnx")
        checkpoint = load_checkpoint(name)
        model, recipe = checkpoint.model.train(), checkpoint.recipe
        example = Batches(recipe, [Simulator()], [])[recipe.steps - 1][0]
        step_s = min(
            timed(lambda m=model, e=example, r=recipe: m.loss(e, r.steps, **r.loss).backward())[1] for _ in range(2)
        )
        print(f"{name}: flow-export {export_s:.0f} s, training step {step_s:.2f} s", flush=True)


def choices(name: str, valid: Any, text: str) -> Any:
    return click.option(f"--{name}", f"{name}s", multiple=True, type=click.Choice(list(valid)), help=text)


@click.command()
@click.option("--data", type=Path, help="The folder of the reference data, for the sizes thorax and chest.")
@choices("part", PARTS, "Default: all.")
@choices("size", SIZES, "Default: all.")
@choices("model", installed_models(), "Default: default at every size, and the others at the two smallest.")
@choices("interface", INTERFACES, "Default: all but pytorch, which runs checkpoints, on CUDA if there is a GPU.")
def main(data: Path | None, parts: tuple, sizes: tuple, models: tuple, interfaces: tuple) -> None:
    """Each option may be repeated. BART runs beside the three smallest sizes, where it is installed."""
    parts = parts or PARTS
    print(f"matrix product: {matrix_product_gflop_s():.0f} GFLOP/s", flush=True)
    for size in (sizes or SIZES) if {"interfaces", "steps", "bart"} & set(parts) else ():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if protocol := SIZES[size]:
                scan, truth = simulate_scan(protocol)
                write_hdf5(scan, path := folder / "scan.h5")
                maps, shape = truth.maps, truth.images.shape
                del scan, truth
            elif data and size == "chest":
                path, maps = data / "chest" / "gated.h5", np.load(data / "chest" / "truth.npz")["maps"]
                shape = (*next(read_scans(path)).sampling.shape, maps.shape[-1])
            elif data:
                path, maps = data / "thorax" / "scan.h5", np.load(data / "thorax" / "maps.npy")
                shape = (*next(read_scans(path)).sampling.shape, maps.shape[-1])
            else:
                continue
            for model in (models or (installed_models() if size in SMALLER else ["default"])) * ("interfaces" in parts):
                print(f"{size}, {model}: {through_interfaces(path, model, interfaces or INTERFACES[:3], folder)}")
                if data and size == "thorax" and (folder / "flow.h5").exists():
                    print(f"  {describe(*score_thorax(read_result(folder / 'flow.h5').images, data))}", flush=True)
            if "steps" in parts:
                result = read_result(folder / "flow.h5") if (folder / "flow.h5").exists() else reconstruct(path)
                print(f"{size}: {steps(path, result, folder)}", flush=True)
                del result
            if "bart" in parts and size in (*SMALLER, "chest") and shutil.which("bart"):
                images, seconds, peak_gb = run_bart(path, maps, shape, folder, WEIGHTS[size])
                scores = describe(*score_thorax(images, data)) if data and size == "thorax" else ""
                print(f"{size}, BART: {seconds:.0f} s, {peak_gb:.2f} GB {scores}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        for part, measure in (("growth", lambda _: growth()), ("reading", reading), ("tools", tools)):
            if part in parts:
                measure(Path(name))


if __name__ == "__main__":
    main()
