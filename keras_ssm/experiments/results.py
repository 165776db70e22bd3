"""What `compare` returns: its table, figures and files."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from keras_ssm.experiments import curves, report, sweeps
from keras_ssm.experiments.baselines import Baseline
from keras_ssm.experiments.records import Record


def outcomes(trials: Mapping[float, Sequence[Record]]) -> sweeps.Sweep:
    """Return how the runs at each rate ended."""
    return {
        rate: [sweeps.Outcome(x.score, x.failed) for x in runs] for rate, runs in trials.items()
    }


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Printed, or as the last line of a notebook's cell, it is a table.

    Attributes:
        runs: Each optimizer's runs that were scored on the test split.
        sweep: Each optimizer's runs on the validation split, by rate. Empty without a sweep.
        score: The name of what was scored.
        baseline: The `name` and the test `score` of the trivial answer.
    """

    runs: dict[str, list[Record]]
    sweep: dict[str, dict[float, list[Record]]]
    score: str
    higher_is_better: bool
    baseline: Baseline
    title: str

    @property
    def rows(self) -> list[report.Row]:
        """For each optimizer: `optimizer`, `learning_rate`, the `median`, `low` and `high` of the
        final test score (NaN for a divergence), `diverged`, which counts all failed runs, `seeds`,
        `note` and `baseline`.
        """
        rows: list[report.Row] = []
        for label, runs in self.runs.items():
            median, low, high = sweeps.spread([x.score for x in runs], self.higher_is_better)
            rates = [trials[0].rate for trials in self.sweep.get(label, {}).values()]
            edge = runs[0].rate in rates[:1] + rates[-1:]
            note = "best rate is at the edge of the grid" * edge
            rows.append(
                {
                    "optimizer": label,
                    "learning_rate": runs[0].rate,
                    "median": median,
                    "low": low,
                    "high": high,
                    "diverged": sum(record.failed for record in runs),
                    "seeds": len(runs),
                    "note": "not tuned" if self.sweep and not rates else note,
                    "baseline": self.baseline.score,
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
        """Return a Matplotlib figure of the validation score against the rate."""
        if not self.sweep:
            raise ValueError("There was no sweep. Give `learning_rates` several values.")
        figure = curves.Picture(figsize=(8, 4.2), layout="constrained")
        axes, found = figure.subplots(), {k: outcomes(v) for k, v in self.sweep.items()}
        lines = sweeps.draw(axes, found, self.higher_is_better)
        axes.set_xlabel("learning rate (x above the plot: a seed failed)")
        axes.set_ylabel(f"validation {self.score}", parse_math=False)
        report.legend(figure, list(lines.values()), lines)
        return figure

    def write(self, folder: Path) -> None:
        """Write the tables and figures."""
        tuning = [x for trials in self.sweep.values() for runs in trials.values() for x in runs]
        final = [record for runs in self.runs.values() for record in runs]
        report.write_csv(
            folder / "curves.csv", curves.rows(tuning, "validation") + curves.rows(final)
        )
        report.write_csv(folder / "summary.csv", self.rows)
        self.plot().savefig(folder / "curves.png", dpi=100)
        if self.sweep:
            self.plot_sweep().savefig(folder / "sweep.png", dpi=100)

    def __repr__(self) -> str:
        return report.table(self._lines())

    def _repr_html_(self) -> str:
        return report.html_table(self._lines())

    def _lines(self) -> list[report.Row]:
        percent = "accuracy" in self.score or self.score == "acc"
        title = f"test {self.score}{' %' if percent else ''}: median (range)"
        large = 1e3 <= abs(self.baseline.score) < 1e9
        form, times = (".2f", 100) if percent else (",.6g" if large else ".4g", 1)

        def line(
            label: str, rate: object, scores: list[float], failed: str, note: str
        ) -> report.Row:
            shown = sweeps.show(scores, self.higher_is_better, form, times)
            cells = {"optimizer": label, "rate": rate, title: shown, "failed": failed}
            return cells | ({"note": note} if self.sweep else {})

        lines = [
            line(
                row["optimizer"],
                row["learning_rate"],
                [record.score for record in runs],
                f"{row['diverged']} of {row['seeds']}",
                row["note"],
            )
            for row, runs in zip(self.rows, self.runs.values(), strict=True)
        ]
        return [*lines, line(f"baseline: {self.baseline.name}", "", [self.baseline.score], "", "")]
