"""Plots of the difference between the undersampled scan and the reference, against their mean."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowinfer.runtime.flow.timing import time_axis
from flowinfer.train.evaluation.agreement import LIMITS_IN_DEVIATIONS, Agreement, Pairs
from flowinfer.train.evaluation.trials import Trial
from flowinfer.train.evaluation.verdict import WORDINGS, Wording

MOST_VESSELS = 12
"""A picture has a row for at most this many vessels. The tables hold them all."""
FEW_POINTS = 200
"""More points than this are drawn small and faint, so that their density shows."""
FEWEST_FOR_LIMITS = 5
NOISE_COLOUR = "0.85"


def write_trial_plots(trial: Trial, path: Path) -> None:
    """Draw a row for each vessel: its two curves, and the agreement of its frames and of its voxels."""
    agreements = trial.agreements[:MOST_VESSELS]
    figure = Figure(figsize=(13, 0.8 + 3 * len(agreements)), layout="constrained")
    grid = figure.subplots(len(agreements), 3, squeeze=False)
    for (curves, *others), agreement in zip(grid, agreements, strict=True):
        _draw_curves(curves, agreement)
        for axes, (name, pairs) in zip(others, agreement.series.items(), strict=True):
            _draw_series(axes, WORDINGS[name], pairs)
    figure.legend(*grid[0, -1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{trial.protocol}: {trial.answer}", parse_math=False)
    figure.savefig(path, dpi=100)


def write_summary_plots(trials: Sequence[Trial], path: Path) -> None:
    """Draw a plot for each judged number, with a point for each vessel of each case and a colour for each protocol."""
    by_protocol: dict[str, list[Agreement]] = {}
    for trial in trials:
        # The true R differs a little from case to case, so the one that was asked for names the colour.
        by_protocol.setdefault(f"{trial.undersampling.title} with {trial.model}", []).extend(trial.agreements)
    figure = Figure(figsize=(11, 8), layout="constrained")
    for axes, name in zip(figure.subplots(2, 2).flat, trials[0].agreements[0].numbers, strict=True):
        handles = []
        for number, agreements in enumerate(by_protocol.values()):
            numbers = [agreement.numbers[name] for agreement in agreements]
            means = [(pairs.reference + pairs.undersampled).item() / 2 for pairs in numbers]
            differences = np.array([pairs.bias for pairs in numbers])
            doubts = [LIMITS_IN_DEVIATIONS * pairs.noise for pairs in numbers]
            handles.append(axes.errorbar(means, differences, doubts, fmt="o", color=f"C{number}", capsize=3))
            for side in (-1, 1):
                axes.plot(means, [side * pairs.tolerance for pairs in numbers], "k_", markersize=14)
            if len(known := differences[np.isfinite(differences)]) >= FEWEST_FOR_LIMITS:
                _draw_limits(axes, float(known.mean()), float(known.std(ddof=1)), f"C{number}")
        _label(axes, WORDINGS[name])
        axes.set_title(WORDINGS[name].name)
    legend = figure.legend(handles, list(by_protocol), loc="outside lower center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.suptitle(
        "A point for each vessel. Bars hold 95% of the reference's noise, and black dashes are the tolerance."
    )
    figure.savefig(path, dpi=100)


def _draw_curves(axes: Axes, agreement: Agreement) -> None:
    places, label = time_axis(agreement.reference.times_ms)
    axes.plot(places, agreement.reference.flow_ml_s, "k", label="reference")
    axes.plot(places, agreement.undersampled.flow_ml_s, "C0.--", label="undersampled")
    axes.set(xlabel=label, ylabel="flow (mL/s)")
    axes.set_title(f"{agreement.vessel}: {agreement.answer}")
    axes.legend(frameon=False)


def _draw_series(axes: Axes, wording: Wording, pairs: Pairs) -> None:
    if np.isfinite(doubt := LIMITS_IN_DEVIATIONS * pairs.noise):
        axes.axhspan(-doubt, doubt, color=NOISE_COLOUR, zorder=0, label="95% of the reference's own noise")
    size, opacity = (20, 1.0) if pairs.reference.size <= FEW_POINTS else (4, 0.35)
    axes.scatter((pairs.reference + pairs.undersampled) / 2, pairs.differences, size, alpha=opacity, linewidths=0)
    _draw_limits(axes, pairs.bias, pairs.deviation, "C3")
    _label(axes, wording)
    limits = wording.show(LIMITS_IN_DEVIATIONS * pairs.deviation)
    axes.set_title(f"{wording.name}: {pairs.bias:+.{wording.digits}f} ± {limits}")


def _draw_limits(axes: Axes, bias: float, deviation: float, colour: str) -> None:
    axes.axhline(bias, color=colour, linewidth=1, label="mean difference")
    axes.axhline(bias + LIMITS_IN_DEVIATIONS * deviation, color=colour, linewidth=1, linestyle="--", label="95% limits")
    axes.axhline(bias - LIMITS_IN_DEVIATIONS * deviation, color=colour, linewidth=1, linestyle="--")


def _label(axes: Axes, wording: Wording) -> None:
    unit = f" ({wording.unit})" if wording.unit else ""
    axes.axhline(0, color="0.5", linewidth=0.5)
    axes.set(xlabel=f"mean of both{unit}", ylabel=f"undersampled - reference{unit}")
