"""Comparing optimizers on one model and one data set, with a sweep of rates and decays."""

import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import keras

from keras_ssm import checks
from keras_ssm.experiments import entrants, limits, runner, scores, sweeps, watchers
from keras_ssm.experiments.data import given
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.results import Comparison, Setting
from keras_ssm.experiments.store import Store
from keras_ssm.experiments.task import Callbacks, Loss, Metric, OneMetric, Task


def compare(
    build_model: Callable[[], keras.Model],
    data: given.Given,
    *,
    loss: Loss | None = None,
    metric: Metric | Sequence[OneMetric] | None = None,
    optimizers: entrants.Optimizers = entrants.DEFAULT,
    learning_rates: Sequence[float] = (),
    weight_decays: Sequence[float] = (),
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

    A sweep scores every pair of a rate and a decay on a tenth of the training split. Each
    optimizer's best pair trains again with fresh seeds, and only those runs see the test split.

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
            `schedule`, leaves `EigenSSM` at its default rate.
        weight_decays: The same for each optimizer's `weight_decay`, where 0 means none.
        schedule: `cosine` gives a warm-up and a decay to each optimizer that has no schedule.
        epochs: The length of each run.
        batch_size: The size of each batch. Defaults to that of batched data, or else to 64.
        seeds: The number of runs for each optimizer and setting.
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
    decays = sorted({checks.NON_NEGATIVE.check("weight_decays", x) for x in weight_decays})
    if isinstance(metric, Sequence) and not isinstance(metric, str):
        if len(metric) != 1:
            checks.refuse("metric", metric, "one metric")
        metric = metric[0]  # As `compile` takes it.
    field, (score, higher) = entrants.field(optimizers), scores.describe(metric, higher_is_better)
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
    watched, swept = bool(watchers.fresh(callbacks)), len(rates) > 1 or len(decays) > 1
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

    def at(label: str, rate: float | None, decay: float | None, task: Task) -> keras.Optimizer:
        optimizer, steps = field[label], feed.steps * epochs
        with entrants.blaming(label):
            if rate is not None:
                optimizer = entrants.at_rate(optimizer, rate, steps, steps / task.steps)
            return optimizer if decay is None else entrants.with_decay(optimizer, decay)

    def repeat(task: Task, label: str, optimizer: keras.Optimizer, first: int) -> list[Record]:
        run = functools.partial(runner.run, task, label, optimizer, store=store, verbose=verbose)
        return [run(first + i) for i in range(seeds)]

    def grid(label: str) -> dict[Setting, keras.Optimizer]:
        pairs = itertools.product(_or_own([] if label in alone else rates), _or_own(decays))
        return {pair: at(label, *pair, tuning) for pair in pairs}

    # Every copy is made first, so that an optimizer which allows none does not fail after hours.
    grids = {label: grid(label) for label in field}
    trials = {
        label: {pair: repeat(tuning, label, x, 0) for pair, x in copies.items()}
        for label, copies in grids.items()
        if len(copies) > 1
    }
    runs = {}
    for label, copies in grids.items():
        pair = sweeps.best(trials[label], higher) if label in trials else next(iter(copies))
        runs[label] = repeat(final, label, at(label, *pair, final), seeds * swept)
    title = ", ".join(filter(None, [feed.name, f"epochs: {epochs}", f"seeds: {seeds}"]))
    result = Comparison(runs, trials, score, higher, final.baseline, title, final.steps)
    if out is not None:
        result.write(Path(out))
    return result


def _or_own(values: Sequence[float]) -> Sequence[float | None]:
    return values or [None]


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
