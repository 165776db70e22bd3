"""The tables and the figure of EigenSSM against its rivals, from the records alone."""

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from keras_ssm.experiments import report, sweeps
from keras_ssm.experiments.study import measures
from keras_ssm.experiments.study.contenders import ABLATIONS, ADAMW, EIGEN, RIVALS
from keras_ssm.experiments.study.records import Records, Run, StudyRecord
from keras_ssm.experiments.study.workloads import WORKLOADS

Field = Mapping[str, StudyRecord]


def _name(workload: str) -> str:
    return f"{workload} (held out)" if WORKLOADS[workload].held_out else workload


def _error(workload: str, runs: Sequence[Run]) -> str:
    shown = WORKLOADS[workload]
    return sweeps.show([measures.median_error(runs)], False, shown.form, shown.unit)


def _runs(record: StudyRecord, test: bool) -> list[Run]:
    """Return the runs at the best setting, or at the defaults if nothing was tuned."""
    if not (sweep := record.by_setting("sweep")):
        return record.stage("default" if test else "validation")
    return record.stage("tuned") if test else sweep[measures.best(sweep)]


def _against_rivals(workload: str, field: Field, test: bool) -> dict[str, str]:
    if not {ADAMW, EIGEN} <= field.keys():
        return {}
    ours = _runs(field[EIGEN], test)
    rivals = {name: _runs(field[name], test) for name in RIVALS if name in field}

    def lead(rival: Sequence[Run]) -> str:
        gap, noise = 100 * np.divide(measures.gap(ours, rival), measures.median_error(rival))
        return f"{gap:+.1f}% ± {noise:.1f}"

    share = sweeps.share_to_target(
        measures.median_curve(ours), measures.median_error(rivals[ADAMW])
    )
    seconds = [
        statistics.median(x.cpu_seconds or math.nan for x in r) for r in (ours, rivals[ADAMW])
    ]
    return {
        EIGEN: _error(workload, ours),
        **{x: _error(workload, rivals[x]) if x in rivals else "" for x in RIVALS},
        "Over AdamW": lead(rivals[ADAMW]),
        "Over the best": lead(min(rivals.values(), key=measures.median_error)),
        "Steps": f"{share:.2f}" if share <= 1 else "never",
        "Seconds": f"{share * seconds[0] / seconds[1]:.2f}" if share <= 1 else "never",
    }


def _ablation(workload: str, field: Field) -> dict[str, str]:
    if field.keys().isdisjoint(ABLATIONS):
        return {}
    names = [name for name in (EIGEN, *ABLATIONS) if name in field]
    return {name: _error(workload, _runs(field[name], test=True)) for name in names}


_TABLES: dict[str, Callable[[str, Field], dict[str, str]]] = {
    "EigenSSM against tuned rivals": functools.partial(_against_rivals, test=True),
    "The same on validation": functools.partial(_against_rivals, test=False),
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
    if not (fields := {x: field for x, field in records.items() if {ADAMW, EIGEN} <= field.keys()}):
        return
    columns = min(len(fields), 6)
    rows = math.ceil(len(fields) / columns)
    figure = Figure(figsize=(max(2.5 * columns, 6), 2.3 * rows + 0.7), layout="constrained")
    for i, (workload, field) in enumerate(fields.items(), 1):
        axes, unit = figure.add_subplot(rows, columns, i), WORKLOADS[workload].unit
        last = []
        for name in filter(field.__contains__, (EIGEN, *RIVALS[:2])):
            curve = unit * measures.median_curve(_runs(field[name], test=True))
            steps = np.arange(1, len(curve) + 1) * field[name].settings["steps"] / len(curve)
            label = f"{name}, {'nothing ' * (name == EIGEN)}tuned"
            axes.plot(steps, curve, ".-", label=label, zorder=2 + (name == EIGEN))
            last.append(curve[-1])
        axes.axhline(last[1], color="grey", linestyle="--", linewidth=1, label="AdamW's last error")
        axes.set_title(_name(workload), fontsize=10)
        axes.set_xlim(0)
        axes.grid(alpha=0.3)
    figure.supxlabel("steps")
    figure.supylabel("test error")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


def summary(records: Records) -> list[dict[str, Any]]:
    """Return a row of plain numbers for each workload and optimizer."""

    def median(runs: Sequence[Run]) -> float:
        return measures.median_error(runs) if runs else math.nan

    def row(record: StudyRecord) -> dict[str, Any]:
        sweep = record.by_setting("sweep")
        rate, decay = measures.best(sweep) if sweep else (math.nan, math.nan)
        return {
            "workload": record.workload,
            "optimizer": record.optimizer,
            "tuned_rate": rate,
            "tuned_decay": decay,
            "validation_error": median(_runs(record, test=False)),
            "test_error": median(record.stage("tuned")),
            "test_error_at_defaults": median(record.stage("default")),
            "diverged": sum(run.diverged for run in record.stage("sweep")),
        }

    return [row(record) for field in records.values() for record in field.values()]
