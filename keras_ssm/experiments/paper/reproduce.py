"""`keras-ssm reproduce` for the experiments that train a network."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import keras
from keras.optimizers.schedules import LearningRateSchedule, PiecewiseConstantDecay

from keras_ssm import optimizers
from keras_ssm.compat import copying
from keras_ssm.experiments import comparison, data, entrants, limits, models, report, sweeps
from keras_ssm.experiments.models.networks import LOGITS
from keras_ssm.experiments.paper import protocols
from keras_ssm.experiments.paper.protocols import PROTOCOLS, Protocol

# The optimizers that the paper's rate is meant for. Any other starts at its own default.
_AT_PAPERS_RATE = (optimizers.SGD, optimizers.Momentum, optimizers.NAG, optimizers.SSM)


@dataclasses.dataclass(frozen=True)
class Effort:
    """How many runs each optimizer gets, on how many examples, and in which precision."""

    seeds: int = 1
    train_size: int | None = None
    test_size: int | None = None
    mixed_precision: bool = False

    def __post_init__(self) -> None:
        limits.count("seeds", self.seeds)


def load(protocol: Protocol, source: str | None) -> data.Data:
    """Return an experiment's data, from `source` or else from tensorflow-datasets."""
    augment = protocol.data != "mnist"
    return data.load(source or protocol.data, task="classification", augment=augment)


def rate_schedule(
    protocol: Protocol, epochs: int, steps_per_epoch: int, start: float = protocols.RATE
) -> float | LearningRateSchedule:
    """Return a rate that drops by the protocol's factors, at the same fractions of the run."""
    if not protocol.drops:
        return start
    steps = epochs * steps_per_epoch
    last_steps = [round(steps * epoch / protocol.epochs) - 1 for epoch in protocol.drops]
    rates = [float(f"{x * start / protocols.RATE:.6g}") for x in protocol.drops.values()]
    return PiecewiseConstantDecay(last_steps, [start, *rates])


def contestants(
    protocol: Protocol, epochs: int, steps_per_epoch: int, chosen: Sequence[str] = ()
) -> dict[str, keras.Optimizer]:
    """Return the chosen optimizers by label, or else those of the experiment."""
    fixed = [f"{protocols.PAPER}:threshold={x}" for x in protocol.thresholds]
    usual = [protocols.MOMENTUM, protocols.PAPER, protocols.DEFAULT, *protocol.controls]
    field = {}
    for text in chosen or [*usual, *fixed]:
        name, colon, tail = text.partition(":")
        if name.lower() == protocols.PAPER.lower():
            maker = functools.partial(optimizers.SSM.from_paper, steps_per_epoch)
            label, optimizer = protocols.PAPER + colon + tail, entrants.make(maker, text)
            label = protocols.with_threshold(int(tail.split("=")[1])) if label in fixed else label
        else:
            label, optimizer = entrants.parse(text)
        if "learning_rate=" not in tail and entrants.tunes_itself(optimizer):
            field[label] = optimizer
            continue
        start = float(f"{copying.rate_of(optimizer):.6g}")
        if "learning_rate=" not in tail and type(optimizer) in _AT_PAPERS_RATE:
            start = protocols.RATE
        rate = rate_schedule(protocol, epochs, steps_per_epoch, start)
        field[label] = copying.copy(optimizer, learning_rate=rate)
    return field


def reproduce(
    name: str,
    out: Path,
    source: str | None,
    chosen: Sequence[str],
    epochs: int | None,
    effort: Effort,
) -> str:
    """Run an experiment, write its files, and return its table beside the paper's figures."""
    protocol, seeds = PROTOCOLS[name], effort.seeds
    epochs = limits.count("epochs", protocol.epochs if epochs is None else epochs)
    whole, builder = load(protocol, source), models.by_name(protocol.model)
    used = whole.subset(effort.train_size, effort.test_size)
    sizes = (len(used.train), len(used.test))
    shortened = epochs < protocol.epochs or sizes != (len(whole.train), len(whole.test))
    title = (
        f"{name}{', SHORTENED' if shortened else ''}: {epochs} of {protocol.epochs} epochs, "
        f"{sizes[0]:,} training and {sizes[1]:,} test images of {used.name}"
    )
    result = comparison.compare(
        lambda: builder(used.train.x.shape[1:], int(used.classes or 0)),
        dataclasses.replace(used, name=title),
        loss=LOGITS,
        metric="accuracy",
        optimizers=contestants(protocol, epochs, math.ceil(sizes[0] / protocol.batch_size), chosen),
        epochs=epochs,
        batch_size=protocol.batch_size,
        seeds=seeds,
        mixed_precision=effort.mixed_precision,
        out=out,
    )
    rows = []
    for label, runs in result.runs.items():
        row = {"optimizer": label}
        for figure in protocol.figures_at(epochs):
            measured = sweeps.show(list(map(figure.measure, runs)), True, ".2f", 100)
            paper = f" [paper: {figure.paper[label]}]" if label in figure.paper else ""
            row[_unique(figure.title, row)] = measured + paper
        rows.append(row | {"failed": f"{sum(record.failed for record in runs)} of {seeds}"})
    report.write_csv(out / "summary.csv", rows)
    note = "Accuracy in percent: median and range. The paper's figures are for its full protocol."
    return f"{title}, seeds: {seeds}\n\n{report.table(rows)}\n\n{note}"


def _unique(title: str, taken: dict[str, str]) -> str:
    """Two of the paper's epochs can fall on one epoch of a shortened run."""
    return _unique(f"{title} ", taken) if title in taken else title
