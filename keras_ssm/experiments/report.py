"""Tables for the terminal, CSV files, and figures of runs."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_ssm.experiments.records import Record

Row = Mapping[str, Any]
Groups = Mapping[str, Sequence[Record]]


def table(rows: Sequence[Row]) -> str:
    """Return rows with the same keys as an aligned Markdown table."""
    lines = [list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write rows with the same keys. NaN becomes an empty cell, and text stays text."""

    def cell(value: Any) -> Any:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"
        return "" if isinstance(value, float) and math.isnan(value) else value

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows(map(cell, row.values()) for row in rows)


def epoch_rows(records: Iterable[Record], split: str = "test") -> list[Row]:
    """Return one row for each epoch of each run."""
    return [
        {
            "optimizer": record.label,
            "learning_rate": record.rate,
            "seed": record.settings["seed"],
            "scored_on": split,
            "epoch": number,
            **epoch,
            "status": record.status,
        }
        for record in records
        for number, epoch in enumerate(record.epochs, 1)
    ]


def colours(count: int) -> list[Any]:
    """Return a colour for each of `count` optimizers."""
    palette = [colormaps["tab10"](i) for i in range(10)] + ["black", "gold"]
    return [palette[i % len(palette)] for i in range(count)]


def legend(figure: Figure, handles: Sequence[Any], labels: Iterable[str]) -> None:
    """Put a legend at the right, showing each label exactly as it is."""
    drawn = figure.legend(handles, ["." for _ in handles], loc="outside right center")
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def plot_curves(path: Path, groups: Groups, title: str, score: str) -> None:
    """Draw the score and the training loss by epoch, with a line for each seed."""
    figure = Figure(figsize=(11.5, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    scores, losses = figure.subplots(1, 2)
    handles = []
    for runs, colour in zip(groups.values(), colours(len(groups)), strict=True):
        for record in runs:
            epochs = np.arange(record.settings["epochs"]) + 1
            style = {"color": colour, "marker": ".", "linewidth": 1.2, "alpha": 0.85}
            (line,) = scores.plot(epochs, record.curve(), **style)
            losses.plot(epochs, record.curve("train_loss"), **style)
        handles.append(line)
    scores.set_ylabel(score, parse_math=False)
    losses.set_ylabel("training loss")
    drawn = np.concatenate([x.curve("train_loss") for runs in groups.values() for x in runs])
    drawn = drawn[np.isfinite(drawn)]
    if len(drawn) and drawn.max() > 10 * drawn.min() > 0:
        losses.set_yscale("log")
    for axes in (scores, losses):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    failures = [sum(record.failed for record in runs) for runs in groups.values()]
    labels = [f"{x} ({n} failed)" if n else x for x, n in zip(groups, failures, strict=True)]
    legend(figure, handles, labels)
    figure.savefig(path, dpi=100)
