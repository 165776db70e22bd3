"""Training one model with one optimizer and one seed, resumably."""

import math
import sys
import time
from typing import Any

import keras
import numpy as np

from keras_ssm.compat import copying
from keras_ssm.compat.wrappers import unwrap
from keras_ssm.experiments import entrants, records, settings, sweeps, watchers
from keras_ssm.experiments.data.feeds import Feed, StreamFeed
from keras_ssm.experiments.records import Record
from keras_ssm.experiments.store import Store
from keras_ssm.experiments.task import Task

_SECONDS_BETWEEN_LINES = 2


def run(
    task: Task,
    label: str,
    optimizer: keras.Optimizer,
    seed: int,
    store: Store | None,
    verbose: bool = True,
) -> Record:
    """Train a copy of `optimizer`, or continue or reuse the run with these settings in `store`."""
    _ = task.baseline  # What is wrong with the task shows here, with no optimizer to blame.
    with entrants.blaming(label):
        name = records.slug(label) or "optimizer"
        training = _Training(task, copying.copy(optimizer, name=name), seed)
        wanted = training.settings | {"optimizer": settings.of_optimizer(optimizer)}
        files = store.open(label, wanted) if store else None
        record = files.record if files else Record(label, wanted, [records.versions()])
        if files and record.status == "running":
            if state := files.state([tuple(x.shape) for x in training.variables]):
                training.restore(state)
            record.versions += [records.versions()] * (records.versions() not in record.versions)
        if verbose and store and record.epochs:
            _say(record, f"found in {store.folder} after epoch {len(record.epochs)}")
        said = -math.inf
        while record.status == "running":
            training.epoch(record)
            _judge(record, task)
            if files:
                files.save(
                    None if training.callbacks or "once" in wanted["data"] else training.state()
                )
            if verbose and (record.status != "running" or time.monotonic() > said):
                said = time.monotonic() + _SECONDS_BETWEEN_LINES
                _say(record, _describe(record))
    _judge(record, task)
    return record


def _judge(record: Record, task: Task) -> None:
    """Tell a finished run from a collapsed one, also where an earlier release could not."""
    if record.status in ("finished", "collapsed"):
        trivial = sweeps.collapsed(record.score, task.baseline.score, task.higher_is_better)
        record.status = "collapsed" if trivial else "finished"


class _Training:
    """One model in training. Each epoch is a `fit` of its own, and callbacks see them as one."""

    def __init__(self, task: Task, optimizer: keras.Optimizer, seed: int) -> None:
        self._task, self._seed, self._compiled = task, seed, task.compile(optimizer, seed)
        self._model = self._compiled.model
        self.variables = self._model.variables + self._model.optimizer.variables
        self.callbacks = watchers.fresh(task.callbacks)
        self.settings = settings.of_run(task, self._compiled, seed)
        if self.callbacks:
            self.settings["callbacks"] = watchers.identity(self.callbacks)
        self._events = keras.callbacks.CallbackList(
            self.callbacks, model=self._model, verbose=0, epochs=task.epochs, steps=task.data.steps
        )

    def state(self) -> list[np.ndarray]:
        return list(map(settings.portable, self.variables))

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self.variables, state, strict=False):
            variable.assign(value)

    def epoch(self, record: Record) -> None:
        """Add an epoch to the record, and end it if that was the last."""
        task, start, epoch = self._task, time.perf_counter(), len(record.epochs)
        if not epoch:
            self._events.on_train_begin()
        self._events.on_epoch_begin(epoch)
        train, raw = self._fit(epoch)
        stopped, test = self._model.stop_training, self._evaluate(task.data)
        watched = self._evaluate(task.validation) if task.validation else test
        if raw:
            self.restore(raw)
        logs = train | {f"val_{name}": value for name, value in watched.items()}
        self._events.on_epoch_end(epoch, logs)
        loss, score = task.loss_and_score(self._compiled, test)
        train_loss, train_score = task.loss_and_score(self._compiled, train)
        values = {
            "loss": loss,
            "score": score if math.isfinite(train_loss) else math.nan,
            "train_loss": train_loss,
            "train_score": train_score,
            "seconds": round(time.perf_counter() - start, 3),
        }
        record.epochs.append({k: v if math.isfinite(v) else None for k, v in values.items()})
        stopped = stopped or self._model.stop_training or not math.isfinite(train_loss)
        if not stopped and epoch + 1 < task.epochs:
            return
        if self.callbacks:  # One of them may bring back better weights.
            self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
            self._events.on_train_end(logs)
            loss, score = task.loss_and_score(self._compiled, self._evaluate(task.data))
        whole = all(map(math.isfinite, (train_loss, loss, score)))
        record.status, record.final = ("finished", score) if whole else ("diverged", None)

    def _fit(self, epoch: int) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return the logs and, if `fit` left averages in the weights, the state before that."""
        task, raw = self._task, list[np.ndarray]()
        if keras.config.backend() == "torch" or isinstance(task.data, StreamFeed):
            # Its dropout draws from a global generator that no variable holds, as streams may.
            random = np.random.default_rng((self._seed, epoch))
            keras.utils.set_random_seed(int(random.integers(2**31)))
        inner: list[Any] = [watchers.BatchRelay(self.callbacks)] if self.callbacks else []
        if any(x.use_ema for x in unwrap(self._model.optimizer)):
            keep = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_, **__: raw.extend(self.state())
            )
            inner.append(keep)
        history = self._model.fit(
            **task.data.training(self._seed, epoch),
            verbose=0,
            shuffle=False,
            class_weight=task.class_weight,
            callbacks=inner,
        ).history
        return {name: values[-1] for name, values in history.items()}, raw

    def _evaluate(self, data: Feed) -> dict[str, Any]:
        return self._model.evaluate(**data.scoring(), verbose=0, return_dict=True)


def _describe(record: Record) -> str:
    last, planned = record.epochs[-1], record.settings["epochs"]
    score = "" if last["score"] is None else f"  score {last['score']:.4g}"
    status = f"  {record.status}" if record.failed else ""
    return f"epoch {len(record.epochs)}/{planned}{score}  {last['seconds']:.1f} s{status}"


def _say(record: Record, text: str) -> None:
    at = f" at {record.rate}" if isinstance(record.rate, float) else ""
    at += f" with decay {record.decay:g}" if record.decay else ""
    print(
        f"{record.label}{at}, seed {record.settings['seed']}: {text}", file=sys.stderr, flush=True
    )
