"""The table, the curves and the pictures of ``flow-eval``."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.result import WHITE_PERCENTILE
from flowinfer.runtime.flow.grid import Grid
from flowinfer.runtime.steps.phases import SIGNAL_SHARE
from flowinfer.runtime.system.spreadsheet import as_spreadsheet_text
from flowinfer.runtime.writers.view_axes import draw_view
from flowinfer.runtime.writers.views import SlabView
from flowinfer.train.evaluation.cases import SCORES, ScoredCase

WITH_ONE_DECIMAL = ("AngErr", "PSNR", "Seconds", "TrueR")
NOT_PLOTTED = ("RefLag1", "RefHighFreq")
"""The reference's value is a dashed line in the plot of the score that it belongs to."""
TOP_ERROR = 0.3
"""The pictures' colours end at this error, as a share of white or of the VENC."""


@dataclass(frozen=True)
class Row:
    """The scores of one model on one case at one rate."""

    case: str
    rate: float
    model: str
    scores: dict[str, float]
    """There are none if the model failed."""
    failure: str = ""


def write_rows(rows: Sequence[Row], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["case", "R", "model", *SCORES, "failure"])
        for row in rows:
            figures = (f"{row.scores[name]:.5g}" if name in row.scores else "" for name in SCORES)
            case, model, failure = map(as_spreadsheet_text, (row.case, row.model, row.failure))
            writer.writerow([case, f"{row.rate:g}", model, *figures, failure])


def means(rows: Sequence[Row]) -> dict[tuple[float, str], dict[str, float]]:
    """Average over the cases, by rate and model. One failure makes a mean NaN, so that no model gains by failing."""
    keys = sorted(dict.fromkeys((row.rate, row.model) for row in rows), key=lambda key: key[0])
    table = {}
    for key in keys:
        own_rows = [row for row in rows if (row.rate, row.model) == key]
        table[key] = {name: float(np.mean([row.scores.get(name, np.nan) for row in own_rows])) for name in SCORES}
    return table


def markdown_table(rows: Sequence[Row]) -> str:
    lines = [["R", "Model", *SCORES], ["---"] * (2 + len(SCORES))]
    for (rate, model), values in means(rows).items():
        figures = (f"{value:.{1 if name in WITH_ONE_DECIMAL else 3}f}" for name, value in values.items())
        lines.append([f"{rate:g}", model.replace("|", "\\|"), *figures])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_curves(rows: Sequence[Row], path: Path) -> None:
    """Plot each score's mean against R, with a line for each model."""
    figure, table = Figure(figsize=(15, 8), layout="constrained"), means(rows)
    plotted = [name for name in SCORES if name not in NOT_PLOTTED]
    models = list(dict.fromkeys(row.model for row in rows))
    for name, axes in zip(plotted, figure.subplots(3, 5).flat, strict=True):
        lines = []
        for model in models:
            rates = [rate for rate, other in table if other == model]
            lines += axes.plot(rates, [table[rate, model][name] for rate in rates], marker="o")
            if f"Ref{name}" in SCORES:
                axes.plot(rates, [table[rate, model][f"Ref{name}"] for rate in rates], "k--", marker="_")
        axes.set(title=name, xlabel="R")
    legend = figure.legend(lines, models, loc="outside lower center", ncols=min(len(models), 8))
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)


class Comparison:
    """One slice of each model's images, where and when the reference's flow is strongest."""

    def __init__(self, case: ScoredCase) -> None:
        # Without any flow, the small term picks the slice with most of the region.
        strength = (np.square(flow_phase(case.reference)).sum(0) + 1e-6) * case.roi
        self._at = np.unravel_index(strength.sum((2, 3)).argmax(), strength.shape[:2])
        self._reference = self.cut(case.reference)
        acquired, shape = case.scan.acquired, case.roi.shape
        self._view = SlabView.of_grid(Grid(acquired.geometry.affine(shape), shape), 0, acquired.has_orientation)

    def cut(self, images: np.ndarray) -> np.ndarray:
        """Return that slice ``(V, Y, X)`` of ``images (V, T, Z, Y, X)``."""
        return images[:, self._at[0], self._at[1]].copy()

    def figure(self, slices: Mapping[str, np.ndarray], title: str) -> Figure:
        white = float(np.percentile(np.abs(self._reference[0]), WHITE_PERCENTILE))
        true, has_signal = flow_phase(self._reference) / np.pi, np.abs(self._reference[0]) > SIGNAL_SHARE * white
        figure = Figure(figsize=(2.2 * len(slices) + 3.6, 9), layout="constrained")
        grid = figure.subplots(4, 1 + len(slices), squeeze=False)
        for column, (name, images) in zip(grid.T, [("reference", self._reference), *slices.items()], strict=True):
            velocity = flow_phase(images) / np.pi
            panels = {
                "magnitude": (np.abs(images[0]) / white, "gray", 1),
                "magnitude error": (np.abs(np.abs(images[0]) - np.abs(self._reference[0])) / white, "magma", TOP_ERROR),
                "speed / VENC": (np.linalg.norm(velocity, axis=0) * has_signal, "viridis", 1),
                "velocity error / VENC": (np.linalg.norm(velocity - true, axis=0) * has_signal, "magma", TOP_ERROR),
            }
            for axes, row, (label, (values, colours, top)) in zip(column, grid, panels.items(), strict=True):
                shown = draw_view(axes, self._view, values, "", cmap=colours, vmin=0, vmax=top)
                if axes is row[-1]:
                    figure.colorbar(shown, ax=axes, label=label)
            column[0].set_title(name, parse_math=False)
        figure.suptitle(f"{title}; frame {self._at[0]}, z = {self._at[1]}, {self._view.name()}", parse_math=False)
        return figure
