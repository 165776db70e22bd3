"""Comparing optimizers on one model and one data set, with an optional sweep of rates."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
from matplotlib.figure import Figure

from keras_ssm import checks
from keras_ssm.experiments import data as datasets
from keras_ssm.experiments import entrants, report, runner, sweeps
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.task import Task

# Metrics whose names contain one of these are better when higher, and others when lower.
_HIGHER = ("acc", "auc", "precision", "recall", "f1", "fbeta", "r2", "iou", "cosine", "correlation")


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Printing it gives the table.

    Attributes:
        rows: For each optimizer: `optimizer`, `learning_rate`, the `median`, `low` and `high` of
            the final test score (NaN for a divergence), `diverged`, `seeds` and `note`.
        runs: Each optimizer's runs that were scored on the test split.
        sweep: Each optimizer's runs on the validation split, by rate. Empty without a sweep.
    """

    rows: list[report.Row]
    runs: dict[str, list[Record]]
    sweep: dict[str, dict[float, list[Record]]]
    score: str
    higher_is_better: bool

    def __str__(self) -> str:
        percent = "accuracy" in self.score
        title = f"test {self.score}{' %' if percent else ''}: median (range)"
        lines = [
            {
                "optimizer": row["optimizer"],
                "rate": row["learning_rate"],
                title: sweeps.show(
                    _finals(runs), self.higher_is_better, *((".2f", 100) if percent else (".4g", 1))
                ),
                "diverged": f"{row['diverged']} of {row['seeds']}",
            }
            | ({"note": row["note"]} if self.sweep else {})
            for row, runs in zip(self.rows, self.runs.values(), strict=True)
        ]
        return report.table(lines)


def compare(
    build_model: Callable[[], keras.Model],
    data: Any,
    *,
    loss: Any,
    metric: Any = None,
    optimizers: Sequence[str] | Mapping[str, keras.Optimizer] = ("ssm", "momentum", "adam"),
    learning_rates: Sequence[float] = (),
    epochs: int = 8,
    batch_size: int = 64,
    seeds: int = 3,
    higher_is_better: bool | None = None,
    mixed_precision: bool = False,
    out: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Comparison:
    """Train one model with several optimizers, pairing its start and its batches by seed.

    With several rates, each optimizer's rate is chosen on a tenth of the training split. It then
    trains again on the whole split with fresh seeds, and only those runs see the test split.

    Args:
        build_model: Returns a new, uncompiled model.
        data: `((x_train, y_train), (x_test, y_test))` with arrays, tuples or dicts of arrays, or a
            pair of finite batched `tf.data.Dataset`s. Also anything that `--data` takes.
        loss: Any Keras loss.
        metric: The Keras metric to score. Defaults to the loss.
        optimizers: Names as for `--optimizers`, or optimizers by label. Each run gets a copy.
        learning_rates: No rate keeps each optimizer's own, one applies to all, several are swept.
        epochs: The length of each run.
        batch_size: The size of each batch.
        seeds: The number of runs for each optimizer and rate.
        higher_is_better: The direction of the score. Keras's own metrics do not need it.
        mixed_precision: Whether to build the model under `mixed_float16`.
        out: The folder for CSV files, figures and records. Runs found there are continued.
        verbose: Whether to print a line for each epoch to standard error.
    """
    if isinstance(build_model, keras.Model) or not callable(build_model):
        checks.refuse("build_model", build_model, "a function that returns a new model")
    if isinstance(metric, list | tuple):
        checks.refuse("metric", metric, "one metric")
    checks.integer("seeds", seeds, 1)
    rates = sorted({checks.POSITIVE.check("learning_rates", rate) for rate in learning_rates})
    field = dict(optimizers) if isinstance(optimizers, Mapping) else {}
    if all(isinstance(x, str) for x in optimizers) and not field:
        field = entrants.parse_all(
            [optimizers] if isinstance(optimizers, str) else list(optimizers)
        )
    if not field or not all(isinstance(x, keras.Optimizer) for x in field.values()):
        checks.refuse("optimizers", optimizers, "names, or a dict of optimizers by label")
    trials = {label: {r: entrants.at_rate(x, r) for r in rates} for label, x in field.items()}
    score, higher = _score(metric, higher_is_better)
    task = Task(
        _unshared(build_model), _data(data), loss, metric, epochs, batch_size, mixed_precision
    )
    folder = None if out is None else Path(out)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    run = functools.partial(runner.run, out=folder, verbose=verbose)

    sweep: dict[str, dict[float, list[Record]]] = {}
    if len(rates) > 1:
        tuning = dataclasses.replace(task, data=task.data.for_validation())
        for label, by_rate in trials.items():
            sweep[label] = {
                rate: [run(tuning, label, optimizer, seed) for seed in range(seeds)]
                for rate, optimizer in by_rate.items()
            }
    rows: list[report.Row] = []
    runs: dict[str, list[Record]] = {}
    for label, optimizer in field.items():
        note, first_seed = "", seeds if sweep else 0
        if rates:
            rate = sweeps.best_rate(_outcomes(sweep[label]), higher) if sweep else rates[0]
            optimizer = trials[label][rate]
            if sweep and rate in (rates[0], rates[-1]):
                note = "best rate is at the edge of the grid"
        runs[label] = [run(task, label, optimizer, first_seed + i) for i in range(seeds)]
        rows.append(_row(runs[label], higher) | {"note": note})
    result = Comparison(rows, runs, sweep, score, higher)
    if folder:
        _write(result, folder, task.data.name)
    return result


def _unshared(build_model: Callable[[], keras.Model]) -> Callable[[], keras.Model]:
    """Return a builder that refuses weights which an earlier run has trained."""
    earlier: list[keras.Variable] = []

    def build() -> keras.Model:
        model = build_model()
        if set(map(id, earlier)) & set(map(id, model.trainable_weights)):
            raise ValueError(
                "`build_model` returned weights that an earlier run trained. Create or load every "
                "trainable layer inside the function."
            )
        earlier[:] = model.trainable_weights
        return model

    return build


def _finals(runs: Sequence[Record]) -> list[float]:
    return [float(record.curve()[-1]) for record in runs]


def _row(runs: Sequence[Record], higher_is_better: bool) -> dict[str, Any]:
    median, low, high = sweeps.spread(_finals(runs), higher_is_better)
    return {
        "optimizer": runs[0].label,
        "learning_rate": runs[0].rate,
        "median": median,
        "low": low,
        "high": high,
        "diverged": sum(record.failed for record in runs),
        "seeds": len(runs),
    }


def _score(metric: Any, higher_is_better: bool | None) -> tuple[str, bool]:
    """Return the score's name and direction."""
    if metric is None:
        return "loss", bool(higher_is_better)
    name = metric if isinstance(metric, str) else getattr(metric, "name", None) or metric.__name__
    if higher_is_better is not None:
        return name, higher_is_better
    kind = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
    if not isinstance(metric, str) and not metric.__module__.startswith("keras."):
        checks.refuse("higher_is_better", None, "True or False for a metric of your own")
    kind = kind.lower()
    counts_hits = kind.startswith(("true", "sensitivity", "specificity"))
    return name, counts_hits or any(word in kind for word in _HIGHER)


def _data(data: Any) -> datasets.Data:
    if isinstance(data, datasets.Data):
        return data
    if isinstance(data, str | os.PathLike):
        return datasets.load(data)
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError("`data` must be ((x_train, y_train), (x_test, y_test)), a name or a path.")
    return datasets.from_arrays(*data)


def _write(result: Comparison, folder: Path, title: str) -> None:
    tuning = [x for trials in result.sweep.values() for runs in trials.values() for x in runs]
    final = [record for runs in result.runs.values() for record in runs]
    curves = report.epoch_rows(tuning, "validation") + report.epoch_rows(final)
    report.write_csv(folder / "curves.csv", curves)
    report.write_csv(folder / "summary.csv", result.rows)
    groups = {f"{label} at {runs[0].rate}": runs for label, runs in result.runs.items()}
    report.plot_curves(folder / "curves.png", groups, title, f"test {result.score}")
    if result.sweep:
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        axes, found = figure.subplots(), {k: _outcomes(v) for k, v in result.sweep.items()}
        lines = sweeps.draw(axes, found, result.higher_is_better)
        axes.set_xlabel("learning rate (x above the plot: a seed failed)")
        axes.set_ylabel(f"validation {result.score}", parse_math=False)
        report.legend(figure, list(lines.values()), lines)
        figure.savefig(folder / "sweep.png", dpi=100)


def _outcomes(trials: Mapping[float, Sequence[Record]]) -> sweeps.Sweep:
    return {
        rate: [sweeps.Outcome(x.curve()[-1], x.failed) for x in runs]
        for rate, runs in trials.items()
    }
