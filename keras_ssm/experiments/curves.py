"""The epochs of runs, as rows and as a figure."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from keras_ssm.experiments import report
from keras_ssm.experiments.records import Record

Groups = Mapping[str, Sequence[Record]]
# A curve may leave the plot once it is this many times as far out as a typical run gets.
_OUTLYING = 3


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        return buffer.getvalue()


def rows(records: Iterable[Record], split: str = "test") -> list[report.Row]:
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
            "weight_decay": record.decay,
        }
        for record in records
        for number, epoch in enumerate(record.epochs, 1)
    ]


def figure(groups: Groups, title: str, score: str) -> Figure:
    """Draw the score and the training loss by epoch, with a line for each seed."""
    picture = Picture(figsize=(11.5, 4.2), layout="constrained")
    picture.suptitle(title, parse_math=False)
    scores, losses = picture.subplots(1, 2)
    every = [record for runs in groups.values() for record in runs]
    sound = [record for record in every if not record.failed] or every
    _frame(scores, [record.curve() for record in sound], may_be_log=False)
    _frame(losses, [record.curve("train_loss") for record in sound], may_be_log=True)
    handles = []
    for runs, colour in zip(groups.values(), report.colours(len(groups)), strict=True):
        for record in runs:
            epochs = np.arange(record.settings["epochs"]) + 1
            style = {"color": colour, "marker": ".", "linewidth": 1.2, "alpha": 0.85}
            (line,) = scores.plot(epochs, record.curve(), **style)
            losses.plot(epochs, record.curve("train_loss"), **style)
        handles.append(line)
    scores.set_ylabel(score, parse_math=False)
    losses.set_ylabel("training loss")
    for axes in (scores, losses):
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    if "accuracy" in score and sound != every:  # It is bounded, so a collapse can stay in view.
        scores.autoscale(axis="y")
    failures = [sum(record.failed for record in runs) for runs in groups.values()]
    labels = [f"{x} ({n} failed)" if n else x for x, n in zip(groups, failures, strict=True)]
    report.legend(picture, handles, labels)
    return picture


def _frame(axes: Axes, curves: Sequence[np.ndarray], may_be_log: bool) -> None:
    """Fit the vertical axis to the curves, but not to one that is far out."""
    if not (finite := [x[np.isfinite(x)] for x in curves if np.isfinite(x).any()]):
        return
    reach = np.sort([np.abs(x).max() for x in finite])
    values = np.concatenate(finite)
    values = values[np.abs(values) <= _OUTLYING * reach[(len(reach) - 1) // 2]]
    low, high = values.min(), values.max()
    if may_be_log and high > 10 * low > 0:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
    else:
        margin = 0.05 * (high - low or abs(high) or 1)
        axes.set_ylim(low - margin, high + margin)
