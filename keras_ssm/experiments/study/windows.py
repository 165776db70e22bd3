"""The tables and the figure of how far each rate may be off, from the records alone."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ssm.experiments import report, sweeps
from keras_ssm.experiments.study import measures
from keras_ssm.experiments.study.contenders import CLIPPED, CONTENDERS, MOMENTUM, SWITCHED
from keras_ssm.experiments.study.records import Records, Run, StudyRecord
from keras_ssm.experiments.study.workloads import WORKLOADS

WIDTHS = "Window: its highest rate over its lowest, and its ends"


def covered(records: Records) -> Records:
    """Return the records that have a whole grid of rates."""
    return {
        workload: {name: x for name, x in field.items() if CONTENDERS[name].windows}
        for workload, field in records.items()
        if WORKLOADS[workload].windows and MOMENTUM in field
    }


@dataclasses.dataclass(frozen=True)
class Result:
    """The measures of one optimizer on one workload."""

    rates: list[float]
    window: list[float]
    best_rate: float
    steps: float
    diverged: int
    runs: int
    tuned: list[Run]
    default: list[Run]

    @classmethod
    def of(cls, record: StudyRecord, reference: StudyRecord) -> "Result":
        sweep, target = record.sweep, measures.target(reference.sweep)
        swept, best = [run for runs in sweep.values() for run in runs], measures.best(sweep)
        return cls(
            list(sweep),
            measures.window(sweep, target),
            best,
            measures.fastest(sweep, target) * record.settings["steps"],
            sum(run.diverged for run in swept),
            len(swept),
            record.stage("tuned"),
            record.stage("default"),
        )

    @property
    def width(self) -> float:
        """The highest rate of the window over its lowest, or 0 if it is empty."""
        return self.window[-1] / self.window[0] if self.window else 0.0

    def edge(self, *rates: float) -> str:
        return " †" * bool({self.rates[0], self.rates[-1]} & set(rates))


def results(records: Records) -> dict[str, dict[str, Result]]:
    return {
        workload: {name: Result.of(record, field[MOMENTUM]) for name, record in field.items()}
        for workload, field in records.items()
    }


def _window(x: Result) -> str:
    if not x.window:
        return "none"
    return f"{x.width:g} ({x.window[0]:.2g} to {x.window[-1]:.2g}){x.edge(*x.window)}"


def _errors(runs: list[Run]) -> str:
    return sweeps.show([run.error for run in runs], False, ".1f", times=100)


_CELLS: dict[str, Callable[[Result], str]] = {
    WIDTHS: _window,
    "Test error at the best rate of the grid": lambda x: _errors(x.tuned),
    "Best rate of the grid": lambda x: f"{x.best_rate:.2g}{x.edge(x.best_rate)}",
    "Steps to the target": lambda x: f"{x.steps:.0f}" if math.isfinite(x.steps) else "never",
    "Diverged runs in the sweep": lambda x: f"{x.diverged} of {x.runs}",
    "Test error at the default rate": lambda x: _errors(x.default),
}


def _against_rivals(field: Mapping[str, Result]) -> dict[str, str]:
    ours, momentum, clipped = field[SWITCHED], field[MOMENTUM], field[CLIPPED]
    gap, noise = measures.gap(ours.tuned, momentum.tuned)
    with np.errstate(all="ignore"):
        widths = np.divide(ours.width, [momentum.width, clipped.width])
        steps = np.divide(ours.steps, momentum.steps)
    return {
        "Window over momentum's": f"{widths[0]:g}",
        "Window over clipped momentum's": f"{widths[1]:g}",
        "Test error minus momentum's": f"{100 * gap:.2f} ± {100 * noise:.2f}",
        "Steps over momentum's": f"{steps:.2f}",
    }


def tables(records: Records) -> dict[str, str]:
    """Return Markdown tables by title, with a column for each workload."""
    found = results(records)
    names = list(next(iter(found.values())))

    def table(corner: str, columns: Mapping[str, Mapping[str, str]]) -> str:
        labels = next(iter(columns.values()))
        return report.table([{corner: x} | {k: v[x] for k, v in columns.items()} for x in labels])

    shown = {
        title: table("Optimizer", {k: {x: cell(v[x]) for x in names} for k, v in found.items()})
        for title, cell in _CELLS.items()
    }
    if {SWITCHED, CLIPPED} <= set(names):
        columns = {workload: _against_rivals(field) for workload, field in found.items()}
        shown["SSM against momentum"] = table(SWITCHED, columns)
    return shown


def summary(records: Records) -> list[dict[str, Any]]:
    """Return a row of plain numbers for each workload and optimizer."""
    return [
        {
            "workload": workload,
            "optimizer": name,
            "window_low": min(x.window, default=math.nan),
            "window_high": max(x.window, default=math.nan),
            "steps_to_target": round(x.steps, 0),
        }
        for workload, field in results(records).items()
        for name, x in field.items()
    ]


def plot(path: Path, records: Records) -> None:
    """Draw the median validation error against the rate, with the target."""
    columns = min(len(records), 2)
    rows = math.ceil(len(records) / columns)
    figure = Figure(figsize=(5.2 * columns + 2.4, 3.6 * rows), layout="constrained")
    figure.supxlabel("learning rate (a line breaks where a seed diverged; dashes: the target)")
    for i, (workload, field) in enumerate(records.items(), 1):
        axes = figure.add_subplot(rows, columns, i)
        found = {name: record.sweep for name, record in field.items()}
        handles = sweeps.draw(axes, found, False, bold=(SWITCHED, MOMENTUM), ranges=False)
        limit = measures.target(field[MOMENTUM].sweep)
        if math.isfinite(limit):
            axes.axhline(limit, color="grey", linestyle="--")
            axes.set_ylim(axes.dataLim.y0 * 0.97, limit * 1.35)
        axes.set(title=workload, ylabel="validation error")
    report.legend(figure, list(handles.values()), handles)
    figure.savefig(path, dpi=100)
