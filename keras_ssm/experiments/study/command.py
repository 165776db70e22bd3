"""`keras-ssm study`: make the runs that are missing, and report."""

from collections.abc import Sequence
from pathlib import Path

import keras

from keras_ssm import checks
from keras_ssm.experiments import report
from keras_ssm.experiments.study import views
from keras_ssm.experiments.study.contenders import CONTENDERS, OURS, REFERENCE
from keras_ssm.experiments.study.sheets import Sheet
from keras_ssm.experiments.study.training import Trainer
from keras_ssm.experiments.study.trials import Trials
from keras_ssm.experiments.study.workloads import WORKLOADS, Sources

LEGEND = (
    "Errors are medians with their range. ✗ is a diverged seed, and † a rate at the edge of its "
    "grid. ± is the standard error over paired seeds."
)


def study(sources: Sources, workloads: Sequence[str], optimizers: Sequence[str], out: Path) -> str:
    """Run the study, or the part with these names, write its files, and return its tables."""
    if (backend := keras.config.backend()) != "jax":
        checks.refuse("KERAS_BACKEND", backend, "jax for the study")
    chosen = {REFERENCE, *(optimizers or CONTENDERS)}
    if unknown := chosen - CONTENDERS.keys():
        checks.refuse("optimizers", sorted(unknown), f"among {list(CONTENDERS)}")
    if any(CONTENDERS[name].matched for name in chosen):
        chosen.add(OURS)
    # All data is read first, so that a wrong path does not show after hours.
    problems = {x: WORKLOADS[x].load(sources) for x in WORKLOADS if x in (workloads or WORKLOADS)}
    sheets: dict[str, dict[str, Sheet]] = {}
    for workload, problem in problems.items():
        trainer, field = Trainer(WORKLOADS[workload], problem), sheets.setdefault(workload, {})
        for name in filter(chosen.__contains__, CONTENDERS):
            field[name] = Trials(trainer, CONTENDERS[name], out / "runs", field.get(OURS)).finish()
    report.write_csv(out / "summary.csv", views.summary(sheets))
    views.plot(out / "rates.png", sheets)
    parts = (f"{title}\n\n{table}" for title, table in views.tables(sheets).items())
    return "\n\n".join([*parts, LEGEND])
