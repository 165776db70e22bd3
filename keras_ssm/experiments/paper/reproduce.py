"""`keras-ssm reproduce` for the experiments that train a network."""

from pathlib import Path
from typing import Any

import keras

from keras_ssm import checks, optimizers
from keras_ssm.experiments import data, models, report, runner, sweeps
from keras_ssm.experiments.models.networks import LOGITS
from keras_ssm.experiments.paper import protocols
from keras_ssm.experiments.paper.protocols import PROTOCOLS, Protocol
from keras_ssm.experiments.task import Task


def rate_schedule(protocol: Protocol, epochs: int, steps_per_epoch: int) -> Any:
    """Return the protocol's rate, with its drops at the same fractions of a run of `epochs`."""
    if not protocol.drops:
        return 0.1
    steps = epochs * steps_per_epoch
    last_steps = [round(steps * epoch / protocol.epochs) - 1 for epoch in protocol.drops]
    rates = [0.1, *protocol.drops.values()]
    return keras.optimizers.schedules.PiecewiseConstantDecay(last_steps, rates)


def contestants(protocol: Protocol, epochs: int, steps_per_epoch: int) -> dict[str, Any]:
    """Return the optimizers of an experiment by label."""
    rate = rate_schedule(protocol, epochs, steps_per_epoch)

    def from_paper(**changes: Any) -> optimizers.SSM:
        return optimizers.SSM.from_paper(steps_per_epoch, learning_rate=rate, **changes)

    return {
        protocols.MOMENTUM: optimizers.Momentum(rate),
        protocols.PAPER: from_paper(),
        protocols.DEFAULT: optimizers.SSM(rate),
        protocols.FIXED: optimizers.SSM(rate, threshold=30.0),
        protocols.SGD: optimizers.SGD(rate),
    } | {protocols.with_threshold(x): from_paper(threshold=x) for x in protocol.thresholds}


def reproduce(
    name: str,
    out: Path,
    *,
    source: str | None = None,
    epochs: int | None = None,
    seeds: int = 1,
    train_size: int | None = None,
    test_size: int | None = None,
    mixed_precision: bool = False,
) -> str:
    """Run an experiment, write its files, and return its table beside the paper's figures."""
    protocol = PROTOCOLS[name]
    epochs = protocol.epochs if epochs is None else epochs
    whole = data.load(source or protocol.data, augment=protocol.data != "mnist")
    used, builder = whole.subset(train_size, test_size), models.by_name(protocol.model)
    task = Task(
        lambda: builder(used.train.x.shape[1:], int(used.classes or 0)),
        used,
        LOGITS,
        "accuracy",
        epochs,
        protocol.batch_size,
        mixed_precision,
    )
    out.mkdir(parents=True, exist_ok=True)
    entrants = contestants(protocol, epochs, task.steps_per_epoch)
    groups: dict[str, list[Any]] = {label: [] for label in entrants}
    for seed in range(checks.integer("seeds", seeds, 1)):
        for label, optimizer in entrants.items():
            groups[label].append(runner.run(task, label, optimizer, seed, out))

    sizes = (len(used.train), len(used.test))
    shortened = epochs < protocol.epochs or sizes != (len(whole.train), len(whole.test))
    title = (
        f"{name}{', SHORTENED' if shortened else ''}: {epochs} of {protocol.epochs} epochs, "
        f"{sizes[0]:,} training and {sizes[1]:,} test images of {used.name}, seeds: {seeds}"
    )
    rows = []
    for label, runs in groups.items():
        row = {"optimizer": label}
        for figure in protocol.figures:
            measured = sweeps.show(
                list(map(figure.measure(protocol.epochs), runs)), True, ".2f", 100
            )
            paper = f" [paper: {figure.paper[label]}]" if label in figure.paper else ""
            row[_unique(figure.title(epochs, protocol.epochs), row)] = measured + paper
        rows.append(row | {"failed": f"{sum(record.failed for record in runs)} of {seeds}"})
    all_runs = [record for runs in groups.values() for record in runs]
    report.write_csv(out / "curves.csv", report.epoch_rows(all_runs))
    report.write_csv(out / "summary.csv", rows)
    report.plot_curves(out / "curves.png", groups, title, "test accuracy")
    note = "Accuracy in percent: median and range. The paper's figures are for its full protocol."
    return f"{title}\n\n{report.table(rows)}\n\n{note}"


def _unique(title: str, taken: dict[str, str]) -> str:
    """Two of the paper's epochs can fall on one epoch of a shortened run."""
    return _unique(f"{title} ", taken) if title in taken else title
