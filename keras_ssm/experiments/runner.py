"""Training one model with one optimizer and one seed, resumably."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm import wrappers
from keras_ssm.experiments import records, settings, sweeps
from keras_ssm.experiments.data import batches
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.task import Task, score_of


def run(
    task: Task,
    label: str,
    optimizer: keras.Optimizer,
    seed: int,
    out: Path | None,
    verbose: bool = True,
) -> Record:
    """Train a copy of `optimizer`, or continue or reuse the run with these settings in `out`."""
    with _precision(task.mixed_precision):
        keras.utils.set_random_seed(seed)
        model = task.build()
        sample = task.data.train.take(np.arange(min(8, len(task.data.train))))
        outputs = model(task.data.prepare(sample.x))
        copy = type(optimizer).from_config(optimizer.get_config())
        # Keras's default, jit_compile="auto", compiles the whole step wherever there is a GPU.
        model.compile(copy, task.loss, metrics=[_fresh(task.metric)] if task.metric else None)
        model.optimizer.build(model.trainable_variables)
        record = Record(label, settings.of_run(task, model, optimizer, seed, sample.y, outputs))
    files = records.Files(out / "runs", record) if out else None
    record = files.open() if files else record
    variables = model.variables + model.optimizer.variables
    if files and record.status == "running" and record.epochs:
        _assign(variables, files.state(record))
    if record.status == "running" and records.versions() not in record.versions:
        record.versions.append(records.versions())
    if verbose and record.epochs:
        _say(record, f"found in {out} after epoch {len(record.epochs)}")
    while record.status == "running":
        state = _epoch(task, model, record, variables)
        if files:
            files.save(record, state)
        if verbose:
            _say(record, _describe(record))
    return record


def _epoch(task: Task, model: keras.Model, record: Record, variables: list[Any]) -> list[Any]:
    """Add an epoch to the record, and return the values of the variables after it."""
    start, epoch, seed = time.perf_counter(), len(record.epochs), record.settings["seed"]
    if keras.config.backend() == "torch":
        # Its dropout draws from a global generator, which no variable of the model holds.
        keras.utils.set_random_seed(int(np.random.default_rng((seed, epoch)).integers(2**31)))
    state: list[np.ndarray] = []
    keep_state = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_, **__: state.extend(map(settings.portable, variables))
    )
    data = batches.training(task.data, task.batch_size, seed, epoch)
    history = model.fit(data, verbose=0, shuffle=False, callbacks=[keep_state]).history
    train = {name: values[-1] for name, values in history.items()}
    test = model.evaluate(batches.scoring(task.data, task.batch_size), verbose=0, return_dict=True)
    if any(inner.use_ema for inner in wrappers.unwrap(model.optimizer)):
        _assign(variables, state)  # `fit` left the averages in the weights, to be scored.
    values = {
        "loss": test["loss"],
        "score": score_of(test),
        "train_loss": train["loss"],
        "train_score": score_of(train),
        "seconds": round(time.perf_counter() - start, 2),
    }
    record.epochs.append({k: float(v) if math.isfinite(v) else None for k, v in values.items()})
    if not math.isfinite(train["loss"]):
        record.status = "diverged"
        record.epochs[-1]["score"] = None
    elif epoch + 1 == task.epochs:
        record.status = _final_status(task, test["loss"], score_of(test))
    return state


def _final_status(task: Task, loss: float, score: float) -> str:
    if not math.isfinite(loss):
        return "diverged"
    labels = task.data.test.y
    if task.metric == "accuracy" and getattr(labels, "size", None) == len(task.data.test):
        commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
        if sweeps.collapsed(score, commonest, higher_is_better=True):
            return "collapsed"
    return "finished"


def _fresh(metric: Any) -> Any:
    return metric.from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric


def _assign(variables: list[Any], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def _precision(mixed: bool) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16" if mixed else before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _describe(record: Record) -> str:
    last, planned = record.epochs[-1], record.settings["epochs"]
    score = "" if last["score"] is None else f"  score {last['score']:.4g}"
    status = f"  {record.status}" if record.failed else ""
    return f"epoch {len(record.epochs)}/{planned}{score}  {last['seconds']:.1f} s{status}"


def _say(record: Record, text: str) -> None:
    at = f" at {record.rate}" if isinstance(record.rate, float) else ""
    print(
        f"{record.label}{at}, seed {record.settings['seed']}: {text}", file=sys.stderr, flush=True
    )
