"""The table, the curves and the pictures of ``flow-eval``."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from flowinfer.runtime.data.encoding import flow_phase
from flowinfer.runtime.data.result import WHITE_PERCENTILE
from flowinfer.runtime.steps.phases import SIGNAL_SHARE
from flowinfer.runtime.system.spreadsheet import as_spreadsheet_text
from flowinfer.train.evaluation.cases import SCORES, ScoredCase


@dataclass(frozen=True)
class Row:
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
            writer.writerow(
                [as_spreadsheet_text(row.case), f"{row.rate:g}", as_spreadsheet_text(row.model), *figures, row.failure]
            )


def means(rows: Sequence[Row]) -> dict[tuple[float, str], list[float]]:
    """Average over the cases, by rate and model. One failure makes a mean NaN, so that no model gains by failing."""
    keys = sorted(dict.fromkeys((row.rate, row.model) for row in rows), key=lambda key: key[0])
    table = {}
    for key in keys:
        own_rows = [row for row in rows if (row.rate, row.model) == key]
        table[key] = [float(np.mean([row.scores.get(name, np.nan) for row in own_rows])) for name in SCORES]
    return table


def markdown_table(rows: Sequence[Row]) -> str:
    lines = [["R", "Model", *SCORES], ["---"] * (2 + len(SCORES))]
    for (rate, model), values in means(rows).items():
        figures = (
            f"{value:.{1 if name in ('AngErr', 'PSNR', 'Seconds') else 3}f}"
            for name, value in zip(SCORES, values, strict=True)
        )
        lines.append([f"{rate:g}", model.replace("|", "\\|"), *figures])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write_curves(rows: Sequence[Row], path: Path) -> None:
    figure, table = Figure(figsize=(13, 8), layout="constrained"), means(rows)
    models = list(dict.fromkeys(row.model for row in rows))
    for number, (name, axes) in enumerate(zip(SCORES, figure.subplots(3, 4).flat, strict=True)):
        lines = []
        for model in models:
            rates = [rate for rate, other in table if other == model]
            lines += axes.plot(rates, [table[rate, model][number] for rate in rates], marker="o")
        axes.set(title=name, xlabel="R")
    legend = figure.legend(lines, models, loc="outside lower center", ncols=min(len(models), 8))
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)


class Comparison:
    """One slice of each model's images, where and when the reference's flow is strongest."""

    def __init__(self, case: ScoredCase) -> None:
        strength = (np.square(flow_phase(case.reference)).sum(0) + 1e-6) * case.roi
        self._at = np.unravel_index(strength.sum((2, 3)).argmax(), strength.shape[:2])
        self._reference, self._roi = self.cut(case.reference), case.roi[self._at[1]]
        self._aspect = case.scan.acquired.geometry.voxel_mm[1] / case.scan.acquired.geometry.voxel_mm[0]

    def cut(self, images: np.ndarray) -> np.ndarray:
        return images[:, self._at[0], self._at[1]].copy()

    def write(self, slices: Mapping[str, np.ndarray], title: str, path: Path) -> None:
        white = float(np.percentile(np.abs(self._reference[0]), WHITE_PERCENTILE))
        true, has_signal = flow_phase(self._reference) / np.pi, np.abs(self._reference[0]) > SIGNAL_SHARE * white
        figure = Figure(figsize=(2.2 * len(slices) + 3.6, 9), layout="constrained")
        grid = figure.subplots(4, 1 + len(slices), squeeze=False)
        for column, (name, images) in zip(grid.T, [("reference", self._reference), *slices.items()], strict=True):
            velocity = flow_phase(images) / np.pi
            panels = {
                "magnitude": (np.abs(images[0]) / white, "gray", 1),
                "magnitude error": (np.abs(np.abs(images[0]) - np.abs(self._reference[0])) / white, "magma", 0.3),
                "speed / VENC": (np.linalg.norm(velocity, axis=0) * has_signal, "viridis", 1),
                "velocity error / VENC": (np.linalg.norm(velocity - true, axis=0) * has_signal, "magma", 0.3),
            }
            column[0].set_title(name, parse_math=False)
            for axes, row, (label, (values, colours, top)) in zip(column, grid, panels.items(), strict=True):
                shown = axes.imshow(values, cmap=colours, vmin=0, vmax=top, aspect=self._aspect)
                axes.set_axis_off()
                if axes is row[-1]:
                    figure.colorbar(shown, ax=axes, label=label)
        figure.suptitle(f"{title}; frame {self._at[0]}, z = {self._at[1]}", parse_math=False)
        figure.savefig(path, dpi=100)
