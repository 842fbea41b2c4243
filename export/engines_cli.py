"""``flow-engines``."""

import platform
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any

import click

from flowinfer.runtime.cli.command_line import Command
from flowinfer.runtime.errors import FlowError, first_line
from flowinfer.runtime.settings import ENGINES, Settings
from flowinfer.train.simulation.protocol import Protocol

if TYPE_CHECKING:
    from flowinfer.runtime.engines.model import Model, OnnxModel

SCANS = {
    "tiny": Protocol(matrix=(4, 24, 10), frames=6, rate=5),
    "small": Protocol(matrix=(12, 64, 20), frames=16, rate=20),
    "slice": Protocol(matrix=(192, 144, 1), frames=24, rate=6),
    "papers": Protocol(matrix=(108, 84, 18), frames=28, rate=30),
    "typical": Protocol(matrix=(112, 112, 36), frames=16, rate=30),
}
PACKAGES = (
    "flowinfer",
    "onnxruntime",
    "onnxruntime-gpu",
    "cuda-bindings",
    "polygraphy",
    "tensorrt-cu12",
    "tensorrt-cu13",
    "tensorrt-rtx-cu12",
    "tensorrt-rtx-cu13",
    "torch",
)
MAX_DIFFERENCE = 0.005
"""Of the VENC, between an engine's velocities and the CPU's."""


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--model",
    "names",
    metavar="NAME",
    multiple=True,
    default=["default"],
    help="A shipped model, or an .onnx file. May be repeated.",
)
@click.option("--scan", "size", default="small", type=click.Choice(list(SCANS)), help="The simulated scan to time.")
@click.option(
    "--checkpoint",
    "checkpoints",
    metavar="NAME",
    multiple=True,
    help="Also time this checkpoint in PyTorch, on CUDA if there is a GPU. May be repeated.",
)
@click.option("--pytorch-only", is_flag=True, help="Time only the checkpoints, which needs no ONNX Runtime.")
@click.option("--build", is_flag=True, help="Only build for TensorRT, and list the sizes. TensorRT-RTX needs no GPU.")
def main(names: tuple[str, ...], size: str, checkpoints: tuple[str, ...], pytorch_only: bool, build: bool) -> None:
    """Say which engines this machine can run, check each against the CPU, and time it on a simulated scan.

    A TensorRT build that failed earlier is tried again.
    """
    if pytorch_only and (build or not checkpoints):
        raise click.UsageError("--pytorch-only needs --checkpoint, and does not go with --build")
    import psutil

    from flowinfer.runtime.engines import plans
    from flowinfer.runtime.engines.cuda import driver_version
    from flowinfer.runtime.engines.model import load_model
    from flowinfer.runtime.system.machine import core_count

    models = [] if pytorch_only else [load_model(Settings().updated({"model": name}).model) for name in names]
    driver = {None: "no NVIDIA GPU", "": "NVIDIA's driver does not answer"}.get(driver_version())
    click.echo(
        f"{platform.platform()}, {core_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB, "
        f"{driver or f'NVIDIA driver {driver_version()}'}"
    )
    click.echo(", ".join(filter(None, map(_installed, PACKAGES))))
    plans.forget_failed_builds()
    if build:
        for model in models:
            _build(model)
        return
    trial = _Trial(SCANS[size])
    passed = [trial.passes(model, engine) for model in models for engine in ENGINES[::-1]]
    for checkpoint in checkpoints:
        from flowinfer.train.checkpoints.torch_engine import TorchModel

        passed.append(trial.passes(TorchModel(checkpoint), TorchModel.device_for("auto")))
    sys.exit(0 if all(passed) else 1)


class _Trial:
    """One simulated scan, on which each engine is compared with the first that ran the same model."""

    def __init__(self, protocol: Protocol) -> None:
        from flowinfer.train.simulation.aorta_scan import simulate_scan

        self._scan, self._truth = simulate_scan(protocol)
        self._limit_cm_s = MAX_DIFFERENCE * protocol.venc_cm_s
        self._on_cpu: dict[str, Any] = {}

    def passes(self, model: "Model", name: str) -> bool:
        """Report on one engine. A GPU's that is not available passes, as ``auto`` would not use it."""
        from flowinfer.runtime.chain import reconstruct
        from flowinfer.train.evaluation.scores import score_velocity

        started = time.perf_counter()
        try:
            engine = model.engine(name)
        except FlowError as error:
            click.echo(f"{name}: {error}")
            return name != "cpu"
        loading_s, title = time.perf_counter() - started, f"{engine.name} on {engine.device}"
        try:
            # A GPU's first run at a size compiles kernels and takes memory.
            for _ in range(1 if name == "cpu" else 2):
                result = reconstruct(self._scan, model=model, engine=name)
        except Exception as error:  # The other engines and models are still worth their turn.
            click.echo(f"{title}: DO NOT USE; {model.name}: {first_line(error)}")
            return False
        velocity = result.velocity[:, :, self._truth.roi]
        relative = score_velocity(velocity, self._truth.velocity[:, :, self._truth.roi]).relative_error
        figures = [
            f"ready in {loading_s:.1f} s",
            f"solved in {result.timings_s['solve']:.2f} s",
            f"RelErr {relative:.3f}",
        ]
        agrees = True
        if model.name in self._on_cpu:
            difference_cm_s = float(abs(velocity - self._on_cpu[model.name]).max())
            figures.append(f"within {difference_cm_s:.2g} cm/s of the CPU")
            # A checkpoint need not be the one that the model of its name was exported from.
            agrees = not model.sha256 or difference_cm_s < self._limit_cm_s
        elif name == "cpu":
            self._on_cpu[model.name] = velocity
        click.echo(f"{title}: {'ok' if agrees else 'DO NOT USE'}; {model.name} {', '.join(figures)}")
        return agrees


def _build(model: "OnnxModel") -> None:
    """Build into the cache, where the first scan finds the plan."""
    from flowinfer.runtime.engines import plans
    from flowinfer.runtime.engines.cuda import Cuda

    trt = plans.load_library()
    gpu = plans.ANY_GPU if plans.is_portable(trt) else Cuda("tensorrt").name
    plan, record = plans.cached_plan(trt, model.graph, model.info, gpu)
    click.echo(f"{model.name} builds with {record.library} for {record.gpu}, to {len(plan) / 1e6:.0f} MB")
    elements = plans.largest_tensor(trt, model.graph)
    for profile in record.profiles:
        sizes = ", ".join(f"{axis} {size}" for axis, size in profile.most.items())
        click.echo(f"  up to {sizes}; the largest tensor has {profile.peak(elements) / 2**31:.2f} x 2^31 elements")


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return ""
