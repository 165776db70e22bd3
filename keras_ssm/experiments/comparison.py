"""Comparing optimizers on one model and one data set, with an optional sweep of rates."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras

from keras_ssm import checks
from keras_ssm.experiments import entrants, limits, runner, sweeps, watchers
from keras_ssm.experiments.data import given
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.results import Comparison, outcomes
from keras_ssm.experiments.store import Store
from keras_ssm.experiments.task import Callbacks, Loss, Metric, OneMetric, Task

# Metrics whose names contain one of these are better when higher, and others when lower.
_HIGHER = ("acc", "auc", "precision", "recall", "f1", "fbeta", "r2", "iou", "cosine", "correlation")


def compare(
    build_model: Callable[[], keras.Model],
    data: given.Given,
    *,
    loss: Loss | None = None,
    metric: Metric | Sequence[OneMetric] | None = None,
    optimizers: entrants.Optimizers = entrants.DEFAULT,
    learning_rates: Sequence[float] = (),
    schedule: Literal["constant", "cosine"] = "constant",
    epochs: int = 8,
    batch_size: int | None = None,
    seeds: int = 3,
    loss_weights: Sequence[float] | Mapping[str, float] | None = None,
    class_weight: Mapping[int, float] | None = None,
    callbacks: Callbacks = (),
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
        data: `(train, test)`, or one split of which a fifth is held out. A split is `(x,)`,
            `(x, y)` or `(x, y, sample_weight)`, each an array or a list or dict of arrays; or a
            finite `PyDataset`, batched `tf.data.Dataset`, torch `DataLoader` or generator. Also
            a name or a path, or what `keras_ssm.experiments.data.load` returns.
        loss: As in `compile`. None for a model with a loss of its own.
        metric: The Keras metric to score, the name of one that the model tracks itself, or
            `{output name: metric}` for one of several outputs. Defaults to the loss.
        optimizers: Names as for `--optimizers`, or optimizers by label. Each run gets a copy.
        learning_rates: No rate keeps each optimizer's own, one applies to all, several are swept.
            For an optimizer with a schedule, a rate is the schedule's peak. A sweep, like
            `schedule`, leaves `EigenSSM` at its default rate alone.
        schedule: `cosine` gives a warm-up and a decay to each optimizer that has no schedule.
        epochs: The length of each run.
        batch_size: The size of each batch. Defaults to that of batched data, or else to 64.
        seeds: The number of runs for each optimizer and rate.
        loss_weights: As in `compile`.
        class_weight: As in `fit`.
        callbacks: Keras callbacks, of which each run gets copies, or a function that returns new
            ones. Their `val_` logs come from validation data, never from the test split.
        higher_is_better: The direction of the score. Keras's own metrics do not need it.
        mixed_precision: Whether to build the model under `mixed_float16`.
        out: The folder for CSV files, figures and records. Runs found there are continued.
        verbose: Whether to describe the data and the progress on standard error.
    """
    if isinstance(build_model, keras.Model) or not callable(build_model):
        checks.refuse("build_model", build_model, "a function that returns a new model")
    if schedule not in ("constant", "cosine"):
        checks.refuse("schedule", schedule, '"constant" or "cosine"')
    limits.count("seeds", seeds)
    rates = sorted({checks.POSITIVE.check("learning_rates", rate) for rate in learning_rates})
    if isinstance(metric, Sequence) and not isinstance(metric, str):
        if len(metric) != 1:
            checks.refuse("metric", metric, "one metric")
        metric = metric[0]  # As `compile` takes it.
    field, (score, higher) = entrants.field(optimizers), _score(metric, higher_is_better)
    if batch_size is not None:
        checks.integer("batch_size", batch_size, 1)
    feed = given.feed(data, batch_size, needs_targets=loss is not None)
    final = tuning = Task(
        _unshared(build_model),
        feed,
        loss,
        metric,
        epochs,
        mixed_precision,
        higher,
        loss_weights,
        class_weight,
        callbacks,
    )
    watched, swept = bool(watchers.fresh(callbacks)), len(rates) > 1
    if watched or swept:
        validation, test = feed.divided(apart=watched)
        tuning = dataclasses.replace(final, data=validation)
        final = dataclasses.replace(final, data=test, validation=validation if watched else None)
    if verbose:
        print(*final.data.notes, sep="\n", file=sys.stderr)
    store = None if out is None else Store(Path(out, "runs"))
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    alone = {label for label, x in field.items() if entrants.tunes_itself(x) and len(rates) != 1}
    for label in field.keys() - alone if schedule == "cosine" else ():
        field[label] = entrants.with_cosine(field[label], feed.steps * epochs)

    def at(label: str, rate: float, task: Task) -> keras.Optimizer:
        with entrants.blaming(label):
            steps = feed.steps * epochs
            return entrants.at_rate(field[label], rate, steps, steps / task.steps)

    def repeat(task: Task, label: str, optimizer: keras.Optimizer, first: int) -> list[Record]:
        run = functools.partial(runner.run, task, label, optimizer, store=store, verbose=verbose)
        return [run(first + i) for i in range(seeds)]

    # Every copy is made first, so that an optimizer which allows none does not fail after hours.
    tuned = [label for label in field if rates and label not in alone]
    trials = {label: {rate: at(label, rate, tuning) for rate in rates} for label in tuned}
    sweep = {
        label: {rate: repeat(tuning, label, x, 0) for rate, x in by_rate.items()}
        for label, by_rate in trials.items()
        if swept
    }
    runs = {}
    for label, optimizer in field.items():
        if label in tuned:
            best = sweeps.best_rate(outcomes(sweep[label]), higher) if swept else rates[0]
            optimizer = at(label, best, final)
        runs[label] = repeat(final, label, optimizer, seeds * swept)
    title = ", ".join(filter(None, [feed.name, f"epochs: {epochs}", f"seeds: {seeds}"]))
    result = Comparison(runs, sweep, score, higher, final.baseline, title)
    if out is not None:
        result.write(Path(out))
    return result


def _unshared(build_model: Callable[[], keras.Model]) -> Callable[[], keras.Model]:
    """Return a builder that refuses weights which an earlier run would have trained."""
    before: list[keras.Variable] = []

    def build() -> keras.Model:
        model = build_model()
        if not isinstance(model, keras.Model):
            raise ValueError(f"`build_model` must return a Keras 3 model. It returned: {model!r}")
        if set(map(id, before)) & set(map(id, model.trainable_weights)):
            raise ValueError(
                "`build_model` returned the same weights twice, so each run would start where an "
                "earlier run ended. Create or load every trainable layer inside the function."
            )
        before[:] = model.trainable_weights
        return model

    return build


def _score(metric: Any, higher_is_better: bool | None) -> tuple[str, bool]:
    """Return the score's name and direction."""
    if metric is None:
        return "loss", bool(higher_is_better)
    if isinstance(metric, list | tuple) or (isinstance(metric, Mapping) and len(metric) != 1):
        checks.refuse("metric", metric, "one metric")
    if isinstance(metric, Mapping):
        ((output, metric),) = metric.items()
        name, higher = _score(metric, higher_is_better)
        return f"{output} {name}", higher
    name = metric if isinstance(metric, str) else getattr(metric, "name", None) or metric.__name__
    if higher_is_better is not None:
        return name, higher_is_better
    kind = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
    if not isinstance(metric, str) and not metric.__module__.startswith("keras."):
        checks.refuse("higher_is_better", None, "True or False for a metric of your own")
    kind = kind.lower()
    counts_hits = kind.startswith(("true", "sensitivity", "specificity"))
    return name, counts_hits or any(word in kind for word in _HIGHER)
