"""The study's tables and its figure, from its records alone."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ssm.experiments import report
from keras_ssm.experiments.study import measures
from keras_ssm.experiments.study.contenders import CLIPPED, OURS, REFERENCE
from keras_ssm.experiments.study.sheets import Run, Sheet

Sheets = Mapping[str, Mapping[str, Sheet]]  # By workload, then by optimizer.


@dataclasses.dataclass(frozen=True)
class Result:
    """The measures of one optimizer on one workload."""

    rates: list[float]
    window: list[float]
    best_rate: float
    validation_error: float
    steps: float
    diverged: int
    runs: int
    tuned: list[float]
    default: list[float]

    @classmethod
    def of(cls, sheet: Sheet, reference: Sheet) -> "Result":
        sweep, target = sheet.by_rate("sweep"), measures.target(reference.by_rate("sweep"))
        swept, best = [run for runs in sweep.values() for run in runs], measures.best_rate(sweep)

        def errors(stage: str) -> list[float]:
            return [run.error for run in sheet.runs if run.stage == stage]

        return cls(
            list(sweep),
            measures.window(sweep, target),
            best,
            measures.median_error(sweep[best]),
            measures.fastest(sweep, target) * sheet.settings["steps"],
            sum(run.diverged for run in swept),
            len(swept),
            errors("tuned"),
            errors("default"),
        )

    @property
    def width(self) -> float:
        """The highest rate of the window over its lowest, or 0 if it is empty."""
        return self.window[-1] / self.window[0] if self.window else 0.0

    def edge(self, *rates: float) -> str:
        return " †" * bool({self.rates[0], self.rates[-1]} & set(rates))


def results(sheets: Sheets) -> dict[str, dict[str, Result]]:
    return {
        workload: {name: Result.of(sheet, field[REFERENCE]) for name, sheet in field.items()}
        for workload, field in sheets.items()
    }


def _window(x: Result) -> str:
    if not x.window:
        return "none"
    return f"{x.width:g} ({x.window[0]:.2g} to {x.window[-1]:.2g}){x.edge(*x.window)}"


def _errors(errors: list[float]) -> str:
    low, high = (f"{100 * x:.1f}" if math.isfinite(x) else "✗" for x in (min(errors), max(errors)))
    median = statistics.median(errors)
    shown = f"{100 * median:.1f} ({low} to {high})" if math.isfinite(median) else "diverged"
    return f"{shown}, {errors.count(math.inf)} ✗" if math.inf in errors else shown


_CELLS: dict[str, Callable[[Result], str]] = {
    "Window: its highest rate over its lowest, and its ends": _window,
    "Test error at the tuned rate, times 100": lambda x: _errors(x.tuned),
    "Tuned rate": lambda x: f"{x.best_rate:.2g}{x.edge(x.best_rate)}",
    "Steps to the target": lambda x: f"{x.steps:.0f}" if math.isfinite(x.steps) else "never",
    "Diverged runs in the sweep": lambda x: f"{x.diverged} of {x.runs}",
    "Test error at the defaults, times 100": lambda x: _errors(x.default),
}


def _against_rivals(field: Mapping[str, Result]) -> dict[str, str]:
    ours, momentum, clipped = field[OURS], field[REFERENCE], field[CLIPPED]
    with np.errstate(all="ignore"):
        gaps = 100 * np.subtract(ours.tuned, momentum.tuned)
        noise = gaps.std(ddof=1) / math.sqrt(len(gaps))
        widths = np.divide(ours.width, [momentum.width, clipped.width])
        steps = np.divide(ours.steps, momentum.steps)
    return {
        "Window over momentum's": f"{widths[0]:g}",
        "Window over clipped momentum's": f"{widths[1]:g}",
        "Test error minus momentum's": f"{gaps.mean():.2f} ± {noise:.2f}",
        "Steps over momentum's": f"{steps:.2f}",
    }


def tables(sheets: Sheets) -> dict[str, str]:
    """Return Markdown tables by title, with a column for each workload."""
    found = results(sheets)
    names = list(next(iter(found.values())))

    def table(corner: str, columns: Mapping[str, Mapping[str, str]]) -> str:
        labels = next(iter(columns.values()))
        return report.table([{corner: x} | {k: v[x] for k, v in columns.items()} for x in labels])

    shown = {
        title: table("Optimizer", {k: {x: cell(v[x]) for x in names} for k, v in found.items()})
        for title, cell in _CELLS.items()
    }
    if {OURS, CLIPPED} <= set(names):
        columns = {workload: _against_rivals(field) for workload, field in found.items()}
        shown["SSM against momentum"] = table(OURS, columns)
    return shown


def summary(sheets: Sheets) -> list[dict[str, Any]]:
    """Return a row of plain numbers for each workload and optimizer."""
    return [
        {
            "workload": workload,
            "optimizer": name,
            "window_low": min(x.window, default=math.nan),
            "window_high": max(x.window, default=math.nan),
            "tuned_rate": x.best_rate,
            "validation_error": x.validation_error,
            "test_error": statistics.median(x.tuned),
            "test_error_at_defaults": statistics.median(x.default),
            "steps_to_target": round(x.steps, 0),
            "diverged": x.diverged,
        }
        for workload, field in results(sheets).items()
        for name, x in field.items()
    ]


def plot(path: Path, sheets: Sheets) -> None:
    """Draw the median validation error against the rate, with the target."""
    columns = min(len(sheets), 2)
    rows = math.ceil(len(sheets) / columns)
    figure = Figure(figsize=(5.2 * columns + 2.4, 3.6 * rows), layout="constrained")
    figure.supxlabel("learning rate (a line breaks where a seed diverged; dashes: the target)")

    def height(runs: list[Run]) -> float:
        return math.nan if any(x.diverged for x in runs) else measures.median_error(runs)

    for i, (workload, field) in enumerate(sheets.items(), 1):
        axes, handles = figure.add_subplot(rows, columns, i), {}
        for (name, sheet), colour in zip(field.items(), report.colours(len(field)), strict=True):
            sweep, bold = sheet.by_rate("sweep"), name in (OURS, REFERENCE)
            style = {"linewidth": 3, "zorder": 3} if bold else {"linewidth": 1, "alpha": 0.8}
            errors = list(map(height, sweep.values()))
            (handles[name],) = axes.plot(list(sweep), errors, ".-", color=colour, **style)
        limit = measures.target(field[REFERENCE].by_rate("sweep"))
        if math.isfinite(limit):
            axes.axhline(limit, color="grey", linestyle="--")
            axes.set_ylim(axes.dataLim.y0 * 0.97, limit * 1.35)
        axes.set(title=workload, xscale="log", ylabel="validation error")
        axes.grid(alpha=0.3)
    report.legend(figure, list(handles.values()), handles)
    figure.savefig(path, dpi=100)
