"""Training one model with one optimizer and one seed, resumably."""

import contextlib
import dataclasses
import hashlib
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm import checks, wrappers
from keras_ssm.experiments import batches, records
from keras_ssm.experiments.data import Data
from keras_ssm.experiments.records import Record

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# Accuracy within this margin of the most common class's share counts as a collapse.
COLLAPSE_MARGIN = 0.001


@dataclasses.dataclass(frozen=True)
class Task:
    """What every optimizer of a comparison trains.

    Attributes:
        metric: What is scored, or None to score the loss.
    """

    build: Callable[[], keras.Model]
    data: Data
    loss: Any
    metric: Any
    epochs: int
    batch_size: int
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        checks.integer("epochs", self.epochs, 1)
        checks.integer("batch_size", self.batch_size, 1)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.data.train) / self.batch_size)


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
        record = Record(label, _settings(task, model, optimizer, seed, sample.y, outputs))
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
        on_epoch_end=lambda *_, **__: state.extend(map(_portable, variables))
    )
    data = batches.training(task.data, task.batch_size, seed, epoch)
    history = model.fit(data, verbose=0, shuffle=False, callbacks=[keep_state]).history
    train = {name: values[-1] for name, values in history.items()}
    test = model.evaluate(batches.scoring(task.data, task.batch_size), verbose=0, return_dict=True)
    if any(inner.use_ema for inner in wrappers.unwrap(model.optimizer)):
        _assign(variables, state)  # `fit` left the averages in the weights, to be scored.
    values = {
        "loss": test["loss"],
        "score": _score(test),
        "train_loss": train["loss"],
        "train_score": _score(train),
        "seconds": round(time.perf_counter() - start, 2),
    }
    record.epochs.append({k: float(v) if math.isfinite(v) else None for k, v in values.items()})
    if not math.isfinite(train["loss"]):
        record.status = "diverged"
        record.epochs[-1]["score"] = None
    elif epoch + 1 == task.epochs:
        record.status = _final_status(task, test["loss"], _score(test))
    return state


def _score(logs: dict[str, Any]) -> Any:
    """Return the first metric in Keras's logs, or the loss if there is none."""
    return next((value for name, value in logs.items() if not name.endswith("loss")), logs["loss"])


def _final_status(task: Task, loss: float, score: float) -> str:
    if not math.isfinite(loss):
        return "diverged"
    labels = task.data.test.y
    if task.metric == "accuracy" and getattr(labels, "size", None) == len(task.data.test):
        commonest = np.unique(labels, return_counts=True)[1].max() / len(labels)
        if score <= commonest + COLLAPSE_MARGIN:
            return "collapsed"
    return "finished"


def _settings(
    task: Task, model: keras.Model, optimizer: keras.Optimizer, seed: int, y: Any, outputs: Any
) -> dict[str, Any]:
    # A config cannot show that the code of a layer, loss or metric changed, but its result can.
    first = {"first_loss": model.compute_loss(y=y, y_pred=outputs)}
    if callable(task.metric):
        first["first_score"] = _score(model.compute_metrics(None, y, outputs))
    return {
        "model": {
            **fingerprint(model),
            **{name: f"{float(keras.ops.convert_to_numpy(x)):.3g}" for name, x in first.items()},
        },
        "data": {
            "train": len(task.data.train),
            "scored": len(task.data.test),
            "augment": task.data.augment,
            "digest": task.data.digest,
        },
        "optimizer": plain(optimizer),
        "loss": plain(task.loss),
        "metric": plain(task.metric),
        "epochs": task.epochs,
        "batch_size": task.batch_size,
        "mixed_precision": task.mixed_precision,
        "backend": keras.config.backend(),
        "seed": seed,
    }


def fingerprint(model: keras.Model) -> dict[str, str]:
    """Return hashes of a model's layers and of its weights."""
    weights = hashlib.sha256()
    for weight in model.weights:
        weights.update(_portable(weight).tobytes())
    layers = records.digest(plain(list(_layer_configs(model))))
    return {"layers": layers, "weights": weights.hexdigest()[:12]}


def _layer_configs(model: keras.Model) -> Iterator[Any]:
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield list(_layer_configs(layer))
            continue
        try:
            yield [type(layer).__name__, layer.get_config()]
        except NotImplementedError:  # A custom layer need not have a config.
            yield type(layer).__name__


def plain(value: Any) -> Any:
    """Return a config without the names and ids that differ from one process to the next."""

    def describe(x: Any) -> Any:
        if hasattr(x, "get_config"):
            return {"class": type(x).__name__, **x.get_config()}
        return x.tolist() if hasattr(x, "tolist") else getattr(x, "__name__", type(x).__name__)

    def clean(entry: dict[str, Any]) -> dict[str, Any]:
        dropped = ("name", "shared_object_id", "module", "registered_name", "code")
        return {key: x for key, x in entry.items() if key not in dropped and x is not None}

    return json.loads(json.dumps(value, default=describe), object_hook=clean)


def _fresh(metric: Any) -> Any:
    return metric.from_config(metric.get_config()) if isinstance(metric, keras.Metric) else metric


def _portable(variable: keras.Variable) -> np.ndarray:
    value = np.array(keras.ops.convert_to_numpy(variable))
    return value.astype("float32") if variable.dtype == "bfloat16" else value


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
