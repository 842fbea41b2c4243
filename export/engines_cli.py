"""``flow-engines``."""

import platform
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import click

from flowinfer.runtime.cli.command_line import Command
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.settings import ENGINES, Settings
from flowinfer.train.simulation.protocol import Protocol

SCANS = {
    "small": Protocol(matrix=(12, 64, 20), frames=16, rate=20),
    "papers": Protocol(matrix=(108, 84, 18), frames=28, rate=30),
    "typical": Protocol(matrix=(112, 112, 36), frames=16, rate=30),
}
PACKAGES = ("flowinfer", "onnxruntime", "onnxruntime-gpu", "cuda-bindings", "tensorrt", "tensorrt-rtx", "torch")
MAX_DIFFERENCE = 0.005
"""Of the VENC, between an engine's velocities and the CPU's."""


@click.command(cls=Command, context_settings={"show_default": True})
@click.option("--model", "name", metavar="NAME", default="default", help="A shipped model, or an .onnx file.")
@click.option("--scan", "size", default="small", type=click.Choice(list(SCANS)), help="The simulated scan to time.")
@click.option("--checkpoint", metavar="NAME", help="Also time this checkpoint in PyTorch, on CUDA if there is a GPU.")
def main(name: str, size: str, checkpoint: str | None) -> None:
    """Say which engines this machine can run, check each against the CPU, and time it on a simulated scan."""
    import numpy as np
    import psutil

    from flowinfer.runtime.chain import reconstruct
    from flowinfer.runtime.engines.model import load_model
    from flowinfer.runtime.system.machine import core_count
    from flowinfer.train.evaluation.scores import score_velocity
    from flowinfer.train.simulation.aorta_scan import simulate_scan

    model = load_model(Settings().updated({"model": name}).model)
    click.echo(f"{platform.platform()}, {core_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB")
    click.echo(", ".join(filter(None, map(_installed, PACKAGES))))
    runs: list[tuple[Any, str]] = [(model, engine) for engine in ENGINES[::-1]]
    if checkpoint:
        from flowinfer.train.checkpoints.torch_engine import TorchModel

        runs.append((in_pytorch := TorchModel(checkpoint), in_pytorch.device_for("auto")))
    protocol, on_cpu, failed = SCANS[size], None, False
    scan, truth = simulate_scan(protocol)
    for each, engine_name in runs:
        started = time.perf_counter()
        try:
            engine = each.engine(engine_name)
        except FlowError as error:
            click.echo(f"{engine_name}: {error}")
            failed |= engine_name == "cpu"
            continue
        loading_s = time.perf_counter() - started
        # A GPU's first run at a size compiles kernels and takes memory.
        for _ in range(1 if engine_name == "cpu" else 2):
            result = reconstruct(scan, model=each, engine=engine_name)
        velocity = result.velocity[:, :, truth.roi]
        on_cpu = velocity if on_cpu is None else on_cpu
        difference_cm_s = float(np.abs(velocity - on_cpu).max())
        agrees = each is not model or difference_cm_s < MAX_DIFFERENCE * protocol.venc_cm_s
        failed |= not agrees
        relative = score_velocity(velocity, truth.velocity[:, :, truth.roi]).relative_error
        click.echo(
            f"{engine.name} on {engine.device}: {'ok' if agrees else 'DO NOT USE'}; ready in {loading_s:.1f} s, "
            f"solved in {result.timings_s['solve']:.2f} s, RelErr {relative:.3f}, "
            f"within {difference_cm_s:.2g} cm/s of the CPU"
        )
    sys.exit(int(failed))


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return ""
