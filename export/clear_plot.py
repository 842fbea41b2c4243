"""A picture of what CLEAR has learned, how true its speeds are, and how its two solvers converge."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from scipy.stats import linregress

from flowinfer.runtime import reconstruct
from flowinfer.runtime.data.sampling import Sampling
from flowinfer.runtime.engines.contract import Scaling
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.checkpoints.torch_engine import TorchModel
from flowinfer.train.data.batches import make_example
from flowinfer.train.layers.experts import RESPONSE_SIZE, Branch
from flowinfer.train.models import clear
from flowinfer.train.simulation.aorta_scan import simulate_scan, standard_geometry
from flowinfer.train.simulation.patterns import sampling_mask
from flowinfer.train.simulation.protocol import Pattern, Protocol
from flowinfer.train.simulation.random_scan import simulate_tile
from flowinfer.train.unrolling.operators import Problem

RATES = (10, 30, 50)
LARGEST_RESPONSE = 0.4
"""The potentials are drawn up to this modulus of a filter's response."""
MATRIX, FRAMES, COILS, SNR = (3, 48, 16), 12, 10, 20
"""The simulated tiles are this small, so that the picture takes seconds."""


@torch.no_grad()
def write_clear_plot(checkpoint: str, path: Path) -> None:
    """Draw each branch's filters and potentials and, below them, the speeds and the convergence on simulated tiles."""
    loaded = load_checkpoint(checkpoint)
    if not isinstance(loaded.model, clear.Model):
        raise FlowError(f"--plot draws CLEAR's regulariser, and this checkpoint is {loaded.recipe.method}")
    figure = Figure(figsize=(16, 13), layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=[7, 3])
    above, below = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    _draw_regulariser(above, loaded.model)
    *speed_panels, convergence_panel = below.subplots(1, len(RATES) + 1)
    for panel, rate in zip(speed_panels, RATES, strict=True):
        draw_speeds(panel, *_phantom_speeds(checkpoint, rate))
        panel.set_title(f"simulated aorta, R = {rate}")
    _draw_convergence(convergence_panel, loaded.model, loaded.recipe.scaling, RATES[1])
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def _draw_regulariser(figure: SubFigure, model: clear.Model) -> None:
    """Each branch has a row: the central slice of every filter's impulse response, and the potentials at each R."""
    grid = figure.subplots(len(model.branches), 1 + len(RATES), width_ratios=[5, *[1] * len(RATES)], squeeze=False)
    sizes = torch.linspace(0, LARGEST_RESPONSE, 200)
    for (filters, *potentials), (axes, branch) in zip(grid, model.branches.items(), strict=True):
        assert isinstance(branch, Branch)
        # The first two axes of each kernel, the real part above the imaginary, each filter on its own scale.
        response = branch.impulse_response()[..., RESPONSE_SIZE // 2].numpy()
        response = response / np.abs(response).max((1, 2), keepdims=True)
        tiles = np.pad([response.real, response.imag], [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
        filters.imshow(np.block([list(part) for part in tiles]), cmap="RdBu_r", vmin=-1, vmax=1)
        title = f"filters over {axes}: {axes[0]} down, {axes[1]} across; real, then imaginary"
        filters.set(title=title, xticks=[], yticks=[])
        for panel, rate in zip(potentials, RATES, strict=True):
            curves = branch.potential(sizes.expand(branch.filters, 1, -1), torch.tensor([float(rate)]))
            panel.plot(sizes, curves[:, 0].T, linewidth=0.8)
            panel.set(title=f"potentials, R = {rate}", xlabel="|W x|")


def _phantom_speeds(checkpoint: str, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """The true and the reconstructed speed in cm/s, for each frame of each voxel of the phantom's aorta."""
    protocol = Protocol(matrix=MATRIX, frames=FRAMES, coils=COILS, rate=rate)
    scan, truth = simulate_scan(protocol, standard_geometry(MATRIX, thin=True))
    found = reconstruct(scan, model=TorchModel(checkpoint), coil_maps=truth.maps, background="off", unwrap="off")
    true_cm_s, found_cm_s = (np.linalg.norm(each.velocity[:, :, truth.roi], axis=0).ravel() for each in (truth, found))
    return true_cm_s, found_cm_s


def draw_speeds(panel: Axes, true_cm_s: np.ndarray, found_cm_s: np.ndarray) -> None:
    """Plot the speed against the true speed, with the least-squares line and its R squared."""
    fit = linregress(true_cm_s, found_cm_s)
    panel.scatter(true_cm_s, found_cm_s, s=2, alpha=0.3)
    panel.axline((0, 0), slope=1, color="grey", linestyle=":", label="identity")
    label = f"y = {fit.slope:.2f} x {fit.intercept:+.1f}, R² = {fit.rvalue**2:.2f}"
    panel.axline((0, fit.intercept), slope=fit.slope, color="black", label=label)
    limits = 0, 1.05 * max(true_cm_s.max(), found_cm_s.max())
    panel.set(xlabel="true speed (cm/s)", ylabel="reconstructed speed (cm/s)", xlim=limits, ylim=limits)
    panel.legend(loc="upper left")


def _draw_convergence(panel: Axes, model: clear.Model, scaling: Scaling, rate: float) -> None:
    """Plot the objective after each iteration of nmAPG, and after 1, 2, 4, ... steps of the exported solver."""
    rng = np.random.default_rng(0)
    readout, lines, partitions = MATRIX
    mask = sampling_mask(Pattern.KT_GAUSSIAN, (1, FRAMES, partitions, lines), rate, rng)
    problem = Problem(
        **make_example(simulate_tile(Sampling.from_mask(mask), readout, COILS, SNR, rng), scaling, [0]).inputs
    )
    objective = clear.Objective(model, problem)
    by_nmapg: list[float] = []
    model.solve_by_nmapg(problem, by_nmapg.append)
    counts = sorted({2**power for power in range(model.iterations.bit_length())} | {model.iterations})
    exported = [float(objective.value(objective.descend(count))) for count in counts]
    panel.loglog(range(1, len(by_nmapg) + 1), by_nmapg, label="nmAPG, as published")
    panel.loglog(counts, exported, "o-", label="nonlinear CG, as exported")
    panel.set(title=f"convergence, R = {rate}", xlabel="iteration", ylabel="objective")
    panel.legend()
