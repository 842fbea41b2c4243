"""The two parts of ``flow-eval``, each gathered over the cases and then written: scores, and trials of a protocol."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flowinfer.runtime.data.result import Result
from flowinfer.runtime.errors import FlowError
from flowinfer.runtime.system.atomic import atomic_path
from flowinfer.runtime.writers.vessel_picture import write_vessel_picture
from flowinfer.train.evaluation import bland_altman, report, verdict
from flowinfer.train.evaluation.agreement import Tolerances
from flowinfer.train.evaluation.cases import Candidate, ScoredCase
from flowinfer.train.evaluation.files import CURVES, PICTURES, SCORES_TABLE, SUMMARY, TABLE, VERDICT, VESSELS_TABLE
from flowinfer.train.evaluation.trials import Reference, Trial
from flowinfer.train.evaluation.undersampling import Undersampling


@dataclass
class Evaluation:
    output: Path
    scored: Sequence[Candidate]
    tried: Sequence[Candidate]
    undersamplings: Sequence[Undersampling]
    tolerances: Tolerances
    options: Mapping[str, Any]
    """These are keywords of ``reconstruct``."""
    needs_verdict: bool
    """If not, a scan that can only be scored, such as one without vessels, is no failure."""
    say: Callable[[str], None]
    complain: Callable[[str], None]

    rows: list[report.Row] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    unchecked: dict[str, str] = field(default_factory=dict)
    """This says why a case, or one of its protocols, has no verdict."""
    written: set[Path] = field(default_factory=set)
    has_failed: bool = False

    def fail(self, subject: str, error: FlowError) -> None:
        self.complain(f"Error: {subject}: {error}")
        self.has_failed = True

    def leave_unchecked(self, subject: str, error: FlowError) -> None:
        self.unchecked[subject] = str(error)
        if self.needs_verdict:
            self.fail(subject, error)
        else:
            self.say(f"{subject}: NOT CHECKED: {error}")

    def score(self, number: int, name: str, path: Path, roi: np.ndarray | None) -> None:
        """Score every model on a case at every rate, and draw them side by side."""
        case = ScoredCase.from_file(path, name, roi, **self.options)
        comparison = report.Comparison(case)
        for rate, scan in case.variants(self.undersamplings):
            slices = {}
            for candidate in self.scored:
                try:
                    images, scores, solution = case.score(scan, candidate.model, candidate.engine)
                except FlowError as error:
                    self.fail(f"{name}, R = {rate:g}, {candidate.name}", error)
                    self.rows.append(report.Row(name, rate, candidate.name, {}, str(error)))
                    continue
                label = candidate.label(solution)
                self.say(f"{name}, R = {rate:g}, {label}: {scores['Seconds']:.1f} s")
                slices[label] = comparison.cut(images)
                self.rows.append(report.Row(name, rate, label, scores))
            with atomic_path(self._new(f"case-{number}-R{rate:g}.png")) as partial:
                comparison.figure(slices, f"case {number}, R = {rate:g}").savefig(partial, dpi=100)

    def try_protocols(self, number: int, reference: Reference, result: Result) -> None:
        """Try every sampling with every model. ``result`` is that of the reference, for the pictures of its vessels."""
        for undersampling in self.undersamplings:
            for candidate in self.tried:
                subject = f"{reference.name}, {undersampling.title}, {candidate.name}"
                try:
                    trial = reference.trial(undersampling, candidate, self.tolerances)
                except FlowError as error:
                    self.leave_unchecked(subject, error)
                    continue
                self.trials.append(trial)
                self.say(f"{subject}: flow measured")
                count = sum(each.case == trial.case for each in self.trials)
                with atomic_path(self._new(f"{PICTURES}/case-{number}-protocol-{count}.png")) as partial:
                    bland_altman.write_trial_plots(trial, partial)
        if self.has_verdict(reference.name):
            for place, each in enumerate(reference.vessels, 1):
                with atomic_path(self._new(f"{PICTURES}/case-{number}-vessel-{place}.png")) as partial:
                    write_vessel_picture(result, each.vessel, partial)

    def has_verdict(self, case: str) -> bool:
        return any(trial.case == case for trial in self.trials)

    def finish(self) -> None:
        """Write the tables, and say the scores and then the answers."""
        if self.rows:
            table = report.markdown_table(self.rows)
            self._write_text(TABLE, table)
            with atomic_path(self._new(SCORES_TABLE)) as partial:
                report.write_rows(self.rows, partial)
            with atomic_path(self._new(CURVES)) as partial:
                report.write_curves(self.rows, partial)
            self.say(table)
        if self.trials:
            self._write_text(VERDICT, verdict.verdict_text(self.trials, self.unchecked))
            with atomic_path(self._new(VESSELS_TABLE)) as partial:
                verdict.write_vessel_table(self.trials, partial)
            with atomic_path(self._new(SUMMARY)) as partial:
                bland_altman.write_summary_plots(self.trials, partial)
            for trial in self.trials:
                self.say(f"{trial.case}: {verdict.headline(trial)}")

    def _new(self, name: str) -> Path:
        self.written.add(self.output / name)
        return self.output / name

    def _write_text(self, name: str, text: str) -> None:
        with atomic_path(self._new(name)) as partial:
            partial.write_text(text, "utf-8", errors="replace")
