"""`keras-ssm study`: make the runs that are missing, and report."""

from collections.abc import Sequence
from pathlib import Path

import keras

from keras_ssm import checks
from keras_ssm.experiments import report
from keras_ssm.experiments.study import race, windows
from keras_ssm.experiments.study.contenders import CONTENDERS, MOMENTUM
from keras_ssm.experiments.study.records import Records, StudyRecord
from keras_ssm.experiments.study.training import Trainer
from keras_ssm.experiments.study.trials import Trials
from keras_ssm.experiments.study.workloads import WORKLOADS, Sources

LEGEND = (
    "Errors are medians, some with their range. † is a rate at the edge of its grid, and ± half a "
    "95% confidence interval. Steps and seconds to AdamW's last error are shares of AdamW's run."
)


def study(sources: Sources, workloads: Sequence[str], optimizers: Sequence[str], out: Path) -> str:
    """Run the study, or the part with these names, write its files, and return its tables."""
    if (backend := keras.config.backend()) != "jax":
        checks.refuse("KERAS_BACKEND", backend, "jax for the study")
    if unknown := set(optimizers) - CONTENDERS.keys():
        checks.refuse("optimizers", sorted(unknown), f"among {list(CONTENDERS)}")
    plan = {x: _entrants(x, optimizers) for x in WORKLOADS if x in (workloads or WORKLOADS)}
    if not any(plan.values()):
        checks.refuse("optimizers", list(optimizers), f"ones that run on {list(plan)}")
    # All data is read first, so that a wrong path does not show after hours.
    tasks = {x: WORKLOADS[x].load(sources) for x, names in plan.items() if names}
    records: dict[str, dict[str, StudyRecord]] = {}
    for workload, task in tasks.items():
        trainer, field = Trainer(WORKLOADS[workload], task), records.setdefault(workload, {})
        for name in plan[workload]:
            trials = Trials(trainer, CONTENDERS[name], out / "runs")
            field[name] = trials.finish()
    return write(records, out)


def _entrants(workload: str, optimizers: Sequence[str]) -> list[str]:
    """Return those of `optimizers` that run on a workload, and those that they are measured by."""
    chosen = {x for x in optimizers or CONTENDERS if CONTENDERS[x].enters(WORKLOADS[workload])}
    if WORKLOADS[workload].windows and any(CONTENDERS[name].windows for name in chosen):
        chosen.add(MOMENTUM)
    return [name for name in CONTENDERS if name in chosen]


def write(records: Records, out: Path) -> str:
    """Write the summaries and the figures, and return the tables."""
    report.write_csv(out / "summary.csv", race.summary(records))
    race.plot(out / "steps.png", records)
    tables = race.tables(records)
    if grids := windows.covered(records):
        report.write_csv(out / "windows.csv", windows.summary(grids))
        windows.plot(out / "rates.png", grids)
        tables |= windows.tables(grids)
    return "\n\n".join([*(f"{title}\n\n{table}" for title, table in tables.items()), LEGEND])
