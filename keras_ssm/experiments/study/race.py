"""The tables and the figure of EigenSSM against its rivals, from the records alone."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ssm.experiments import report, sweeps
from keras_ssm.experiments.study import measures
from keras_ssm.experiments.study.contenders import (
    ABLATIONS,
    ADAM,
    EIGEN,
    MOMENTUM,
    RIVALS,
    SWITCHED,
)
from keras_ssm.experiments.study.records import Records, Run, StudyRecord
from keras_ssm.experiments.study.workloads import HELD_OUT, MAIN, WORKLOADS

Field = Mapping[str, StudyRecord]


def _name(workload: str) -> str:
    return f"{workload} (held out)" if WORKLOADS[workload].part == HELD_OUT else workload


def _errors(workload: str, runs: Sequence[Run], ranged: bool = False) -> str:
    errors = [run.error for run in runs] if ranged else [measures.median_error(runs)]
    form = WORKLOADS[workload].form
    return sweeps.show(errors, False, form, WORKLOADS[workload].unit)


def _against_adam(workload: str, field: Field) -> dict[str, str]:
    if not {ADAM, EIGEN} <= field.keys():
        return {}
    adam, ours = field[ADAM].stage("tuned"), field[EIGEN].stage("default")
    target = measures.median_error(adam)
    gap, noise = measures.paired_gap(ours, adam)
    share = measures.share_to_target(measures.median_curve(ours), target)
    ours_takes, adam_takes = (
        statistics.median(run.cpu_seconds or math.nan for run in runs) for runs in (ours, adam)
    )
    reached = math.isfinite(share)
    return {
        "Tuned Adam": _errors(workload, adam, ranged=True),
        EIGEN: _errors(workload, ours, ranged=True),
        "Difference": f"{100 * gap / target:+.1f}% ± {100 * noise / target:.1f}",
        "Steps": f"{share:.2f}" if reached else "never",
        "Seconds": f"{share * ours_takes / adam_takes:.2f}" if reached else "never",
    }


def _at_defaults(workload: str, field: Field) -> dict[str, str]:
    names = [name for name in (EIGEN, *RIVALS, SWITCHED, MOMENTUM) if name in field]
    found = {x: _errors(workload, runs) for x in names if (runs := field[x].stage("default"))}
    return found if found.keys() - {EIGEN} else {}


def _tuned(workload: str, field: Field) -> dict[str, str]:
    names = [name for name in (*RIVALS, SWITCHED, MOMENTUM) if name in field]
    found = {name: runs for name in names if (runs := field[name].stage("tuned"))}
    return {x: f"{_errors(workload, runs)} at {runs[0].rate:.2g}" for x, runs in found.items()}


def _ablation(workload: str, field: Field) -> dict[str, str]:
    if not (names := [name for name in ABLATIONS if name in field]):
        return {}
    count = len(field[names[0]].stage("default"))
    stages = {ADAM: "tuned"} | dict.fromkeys((EIGEN, *names), "default")
    return {
        f"Tuned {name}" if name == ADAM else name: _errors(workload, field[name].stage(x)[:count])
        for name, x in stages.items()
        if name in field
    }


_TABLES: dict[str, Callable[[str, Field], dict[str, str]]] = {
    "EigenSSM against tuned Adam": _against_adam,
    "Test error at the defaults": _at_defaults,
    "Test error at the tuned rate": _tuned,
    "Ablation": _ablation,
}


def tables(records: Records) -> dict[str, str]:
    """Return Markdown tables by title, with a row for each workload that has the runs."""
    shown = {}
    for title, cells in _TABLES.items():
        rows = {x: row for x, field in records.items() if (row := cells(x, field))}
        blank = {column: "" for row in rows.values() for column in row}
        if rows:
            shown[title] = report.table([{"Workload": _name(x)} | blank | rows[x] for x in rows])
    return shown


def plot(path: Path, records: Records) -> None:
    """Draw the median test error against the steps, if some workload has both optimizers' runs."""
    fields = {x: field for x, field in records.items() if {ADAM, EIGEN} <= field.keys()}
    if not (fields := {x: fields[x] for x in fields if WORKLOADS[x].part == MAIN} or fields):
        return
    columns = min(len(fields), 5)
    rows = math.ceil(len(fields) / columns)
    figure = Figure(figsize=(max(2.5 * columns, 6), 2.3 * rows + 0.7), layout="constrained")
    lines = {"EigenSSM, nothing tuned": (EIGEN, "default"), "Adam, tuned": (ADAM, "tuned")}
    for i, (workload, field) in enumerate(fields.items(), 1):
        axes, unit = figure.add_subplot(rows, columns, i), WORKLOADS[workload].unit
        for label, (name, stage) in lines.items():
            curve = unit * measures.median_curve(field[name].stage(stage))
            steps = np.arange(1, len(curve) + 1) * field[name].settings["steps"] / len(curve)
            axes.plot(steps, curve, ".-", label=label)
        axes.axhline(
            curve[-1], color="grey", linestyle="--", linewidth=1, label="Adam's last error"
        )
        axes.set(title=workload, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.supxlabel("steps")
    figure.supylabel("test error")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=100)


def summary(records: Records) -> list[dict[str, Any]]:
    """Return a row of plain numbers for each workload and optimizer."""

    def median(runs: Sequence[Run]) -> float:
        return measures.median_error(runs) if runs else math.nan

    def row(record: StudyRecord) -> dict[str, Any]:
        rate = measures.best_rate(record.sweep) if record.sweep else math.nan
        return {
            "workload": record.workload,
            "optimizer": record.optimizer,
            "tuned_rate": rate,
            "validation_error": median(record.sweep.get(rate, [])),
            "test_error": median(record.stage("tuned")),
            "test_error_at_defaults": median(record.stage("default")),
            "diverged": sum(run.diverged for run in record.stage("sweep")),
        }

    return [row(record) for field in records.values() for record in field.values()]
