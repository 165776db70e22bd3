"""What every race reads from its runs: failures, medians, the best setting, time to a target."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from keras_ssm.experiments import report

# A score must beat the trivial baseline by this share of it.
COLLAPSE_MARGIN = 0.001


class Scored(Protocol):
    """A run that has ended. The score of one that blew up is NaN or infinite."""

    @property
    def score(self) -> float: ...

    @property
    def failed(self) -> bool: ...


Setting = TypeVar("Setting")  # What is swept: a rate, or a rate and a weight decay.
Sweep = Mapping[float, Sequence[Scored]]  # The seeds of each rate.


def cost(score: float, higher_is_better: bool) -> float:
    """Return a number that is lower for a better score, and infinite for a run that blew up."""
    return math.inf if not math.isfinite(score) else -score if higher_is_better else score


def collapsed(score: float, baseline: float, higher_is_better: bool) -> bool:
    """Whether a score is no better than `baseline`, the score of a constant answer."""
    needed = cost(baseline, higher_is_better) - COLLAPSE_MARGIN * abs(baseline)
    return bool(cost(score, higher_is_better) >= needed)


def spread(scores: Sequence[float], higher_is_better: bool) -> tuple[float, float, float]:
    """Return the median, the lowest and the highest. A blow-up ranks worst, and shows as NaN."""
    ranked = np.array([cost(x, higher_is_better) for x in scores]) * (-1 if higher_is_better else 1)
    found = np.array([np.median(ranked), ranked.min(), ranked.max()])
    median, low, high = np.where(np.isfinite(found), found, math.nan).tolist()
    return median, low, high


def show(scores: Sequence[float], higher_is_better: bool, form: str = ".4g", times: int = 1) -> str:
    """Return the median, with the range if the scores differ, each multiplied by `times`."""
    median, low, high = (
        "diverged" if math.isnan(x) else format(times * x, form)
        for x in spread(scores, higher_is_better)
    )
    return median if low == high else f"{median} ({low} to {high})"


def best(sweep: Mapping[Setting, Sequence[Scored]], higher_is_better: bool) -> Setting:
    """Return the setting with the fewest failed seeds and, among those, the best median score."""

    def rank(setting: Setting) -> tuple[int, float]:
        median = spread([x.score for x in sweep[setting]], higher_is_better)[0]
        return sum(x.failed for x in sweep[setting]), cost(median, higher_is_better)

    return min(sweep, key=rank)


def share_to_target(errors: np.ndarray, target: float) -> float:
    """Return how far into a run its error first reached `target`, or infinity.

    The errors were taken at even intervals, and are interpolated from the first of them on.
    """
    for i, error in enumerate(errors):
        if error <= target:
            early = (target - error) / (errors[i - 1] - error) if i else 0.0
            return float(i + 1 - early) / len(errors)
    return math.inf


def draw(
    axes: Axes,
    sweeps: Mapping[str, Sweep],
    higher_is_better: bool,
    bold: Collection[str] = (),
    ranges: bool = True,
) -> dict[str, Line2D]:
    """Draw each optimizer's median score against the rate, and return the lines by label.

    A line breaks at a rate where a seed failed, so that no such score can flatten the others.

    Args:
        bold: The labels whose lines stand out.
        ranges: Whether to shade each range, and to mark each failure with a cross above the plot.
    """
    lines = {}
    # If every rate had a failure, there is nothing to flatten, and all scores show.
    any_sound = any(not any(x.failed for x in runs) for s in sweeps.values() for runs in s.values())
    for i, (label, sweep) in enumerate(sweeps.items()):
        if not sweep:  # It keeps its colour for another plot.
            continue
        rates, colour = sorted(sweep), report.colours(len(sweeps))[i]
        failed = [rate for rate in rates if any(x.failed for x in sweep[rate])]
        found = np.array([spread([x.score for x in sweep[r]], higher_is_better) for r in rates])
        median, low, high = np.where(np.isin(rates, failed) & any_sound, math.nan, found.T)
        width, order = (3, 3) if label in bold else (1.2, 2)
        (lines[label],) = axes.plot(rates, median, ".-", c=colour, lw=width, zorder=order)
        axes.update_datalim([(rates[0], 0), (rates[-1], 0)], updatey=False)
        if ranges:
            axes.fill_between(rates, low, high, color=colour, alpha=0.15)
            above, heights = axes.get_xaxis_transform(), [1.02 + 0.035 * i] * len(failed)
            axes.plot(failed, heights, "x", c=colour, transform=above, clip_on=False)
    tried = {rate for sweep in sweeps.values() for rate in sweep}
    if 0 in tried:  # A weight decay may be.
        axes.set_xscale("symlog", linthresh=min(tried - {0}))
    else:
        axes.set_xscale("log")
    axes.grid(alpha=0.3)
    return lines
