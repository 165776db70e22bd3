"""What `compare` returns: its table, figures and files."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ssm.experiments import curves, report, sweeps
from keras_ssm.experiments.baselines import Baseline
from keras_ssm.experiments.records import Record

Setting = tuple[float | None, float | None]
_SWEPT = ("rate", "decay")


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printed, or as the last line of a notebook's cell, it is a table.

    Attributes:
        runs: Each optimizer's runs that were scored on the test split.
        trials: Each swept optimizer's runs on the validation split, by `(rate, decay)`. None
            stands for its own.
        score: The name of what was scored.
        baseline: The `name` and the test `score` of the trivial answer.
        steps: The length of a run.
    """

    runs: dict[str, list[Record]]
    trials: dict[str, dict[Setting, list[Record]]]
    score: str
    higher_is_better: bool
    baseline: Baseline
    title: str
    steps: int

    @property
    def sweep(self) -> dict[str, dict[float, list[Record]]]:
        """The trials at each optimizer's best decay, by rate. Empty unless rates were swept."""
        return self._along(0)

    @property
    def rows(self) -> list[report.Row]:
        """For each optimizer: `optimizer`, `learning_rate`, `weight_decay`, the `median`, `low`
        and `high` of the final test score (NaN for a divergence), `diverged`, which counts all
        failed runs, `seeds`, `note`, `baseline`, and the `seconds` of a run. `rival` is the best
        of the others, whose median it reached after `steps_to_rival` and `seconds_to_rival`, or
        NaN for never.
        """
        rows: list[report.Row] = []
        for label, runs in self.runs.items():
            median, low, high = sweeps.spread([x.score for x in runs], self.higher_is_better)
            rows.append(
                {
                    "optimizer": label,
                    "learning_rate": runs[0].rate,
                    "median": median,
                    "low": low,
                    "high": high,
                    "diverged": sum(record.failed for record in runs),
                    "seeds": len(runs),
                    "note": self._note(label),
                    "baseline": self.baseline.score,
                    "weight_decay": runs[0].decay,
                    **self._against_rival(label),
                }
            )
        return rows

    def plot(self) -> Figure:
        """Return a Matplotlib figure of the test score and the training loss by epoch."""
        groups = {
            label if (rate := runs[0].rate) == "schedule" else f"{label} at {rate}": runs
            for label, runs in self.runs.items()
        }
        return curves.figure(groups, self.title, f"test {self.score}")

    def plot_sweep(self) -> Figure:
        """Return a Matplotlib figure of the validation score against the rate and the decay."""
        names = ("learning rate", "weight decay")
        if not (panels := {name: x for axis, name in enumerate(names) if (x := self._along(axis))}):
            raise ValueError("There was no sweep. Give `learning_rates` several values.")
        figure = curves.Picture(figsize=(3.5 + 4.5 * len(panels), 4.2), layout="constrained")
        lines: dict[str, Any] = {}
        for i, (name, found) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), i)
            every = {label: found.get(label, {}) for label in self.trials}
            lines |= sweeps.draw(axes, every, self.higher_is_better)
            axes.set_xlabel(f"{name} (x above the plot: a seed failed)")
            axes.set_ylabel(f"validation {self.score}", parse_math=False)
        report.legend(figure, list(lines.values()), lines)
        return figure

    def write(self, folder: Path) -> None:
        """Write the tables and figures."""
        tuning = [x for trials in self.trials.values() for runs in trials.values() for x in runs]
        final = [record for runs in self.runs.values() for record in runs]
        report.write_csv(
            folder / "curves.csv", curves.rows(tuning, "validation") + curves.rows(final)
        )
        report.write_csv(folder / "summary.csv", self.rows)
        self.plot().savefig(folder / "curves.png", dpi=100)
        if self.trials:
            self.plot_sweep().savefig(folder / "sweep.png", dpi=100)

    def __repr__(self) -> str:
        return report.table(self._lines())

    def _repr_html_(self) -> str:
        return report.html_table(self._lines())

    def _along(self, axis: int) -> dict[str, dict[Any, list[Record]]]:
        """Return the trials that differ from the best in the rate (0) or the decay (1) alone."""
        found = {}
        for label, trials in self.trials.items():
            fixed = sweeps.best(trials, self.higher_is_better)[1 - axis]
            found[label] = {x[axis]: runs for x, runs in trials.items() if x[1 - axis] == fixed}
        return {label: line for label, line in found.items() if len(line) > 1}

    def _note(self, label: str) -> str:
        if label not in self.trials:
            return "not tuned" if self.trials else ""
        best, notes = sweeps.best(self.trials[label], self.higher_is_better), []
        for axis, name in enumerate(_SWEPT):
            tried = list(self._along(axis).get(label, ()))
            if best[axis] and best[axis] in tried[:1] + tried[-1:]:
                notes.append(f"best {name} is at the edge of the grid")
        return "; ".join(notes + ["rate not tuned"] * (bool(self.sweep) and best[0] is None))

    def _against_rival(self, label: str) -> report.Row:
        """Return when an optimizer's median curve met the best median that another ended with."""

        def error(score: float) -> float:
            return sweeps.cost(score, self.higher_is_better)

        def errors(record: Record) -> list[float]:  # A run that stopped early stays where it ended.
            scores = record.curve()
            scores[len(record.epochs) :] = record.score
            return list(map(error, scores))

        runs = self.runs[label]
        ends = {
            k: np.median([error(x.score) for x in v]) for k, v in self.runs.items() if k != label
        }
        rival = min((x for x in ends if ends[x] < math.inf), key=ends.__getitem__, default="")
        curve = np.median(list(map(errors, runs)), axis=0)
        share = sweeps.share_to_target(curve, ends[rival]) if rival else math.inf
        share = share if share < math.inf else math.nan
        clock = np.median([np.nancumsum([0, *x.curve("seconds")]) for x in runs], axis=0)
        return {
            "seconds": float(clock[-1]),
            "rival": rival,
            "steps_to_rival": float(np.ceil(round(share * self.steps, 6))),
            "seconds_to_rival": float(np.interp(share, np.linspace(0, 1, len(clock)), clock)),
        }

    def _lines(self) -> list[report.Row]:
        percent = "accuracy" in self.score or self.score == "acc"
        title = f"test {self.score}{' %' if percent else ''}: median (range)"
        large = 1e3 <= abs(self.baseline.score) < 1e9
        form, times = (".2f", 100) if percent else (",.6g" if large else ".4g", 1)

        def line(row: report.Row, runs: list[Record]) -> dict[str, Any]:
            steps, seconds = row["steps_to_rival"], row["seconds_to_rival"]
            reached = f"{steps:,.0f} of {self.steps:,} steps, {seconds:.1f} s"
            return {
                "optimizer": row["optimizer"],
                "rate": row["learning_rate"],
                "decay": f"{row['weight_decay']:g}" if row["weight_decay"] else "",
                title: sweeps.show([x.score for x in runs], self.higher_is_better, form, times),
                "failed": f"{row['diverged']} of {row['seeds']}",
                "seconds": f"{row['seconds']:.1f}",
                "to the best rival's score": row["rival"] and (reached if steps > 0 else "never"),
                "note": row["note"],
            }

        lines = list(map(line, self.rows, self.runs.values()))
        shown = sweeps.show([self.baseline.score], self.higher_is_better, form, times)
        lines.append({"optimizer": f"baseline: {self.baseline.name}", title: shown})
        columns = [name for name in lines[0] if any(x.get(name) for x in lines)]
        return [{name: x.get(name, "") for name in columns} for x in lines]
