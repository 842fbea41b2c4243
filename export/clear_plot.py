"""A picture of what CLEAR has learned."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.train.checkpoints.checkpoint import load_checkpoint
from flowinfer.train.models.clear import FILTERS, Branch

RATES = (10, 30, 50)


@torch.no_grad()
def write_clear_plot(checkpoint: str, path: Path) -> None:
    """For each branch, the central slice of every filter's impulse response, and the potentials at three rates."""
    loaded = load_checkpoint(checkpoint)
    branches = {
        name.rpartition(".")[2]: each for name, each in loaded.model.named_modules() if isinstance(each, Branch)
    }
    if not branches:
        raise FlowError(f"--plot draws CLEAR's regulariser, and this checkpoint is {loaded.recipe.method}")
    figure = Figure(figsize=(16, 2.3 * len(branches)), layout="constrained")
    grid = figure.subplots(len(branches), 1 + len(RATES), width_ratios=[5, *[1] * len(RATES)])
    sizes = torch.linspace(0, 0.4, 200)
    for (filters, *potentials), (axes, branch) in zip(grid, branches.items(), strict=True):
        # The first two axes of each kernel, the real part above the imaginary, each filter on its own scale.
        response = branch.impulse_response()[..., 3].numpy()
        response = response / np.abs(response).max((1, 2), keepdims=True)
        tiles = np.pad([response.real, response.imag], [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
        filters.imshow(np.block([list(part) for part in tiles]), cmap="RdBu_r", vmin=-1, vmax=1)
        filters.set(
            title=f"filters over {axes}: {axes[0]} down, {axes[1]} across; real, then imaginary", xticks=[], yticks=[]
        )
        for panel, rate in zip(potentials, RATES, strict=True):
            curves = branch.potential(sizes.expand(FILTERS, 1, -1), torch.tensor([float(rate)]))
            panel.plot(sizes, curves[:, 0].T, linewidth=0.8)
            panel.set(title=f"potentials, R = {rate}", xlabel="|W x|")
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=100)
