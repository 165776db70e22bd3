"""What the study reads from its runs."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy import stats

from keras_ssm.experiments import sweeps
from keras_ssm.experiments.study.records import Run, Setting

Sweep = Mapping[float, Sequence[Run]]
Key = TypeVar("Key")
MARGIN = 1.1
DECAYS = (0.0, 0.01, 0.04, 0.16, 0.64, 2.56, 10.24)
_MOST_SETTINGS = 60


def median_error(runs: Sequence[Run]) -> float:
    """Return the median, which is infinite if half the runs diverged."""
    return sweeps.cost(sweeps.spread([run.error for run in runs], False)[0], False)


def median_curve(runs: Sequence[Run]) -> np.ndarray:
    """Return the median error at each check. A diverged run counts as infinite throughout."""
    checks = max(len(run.errors) for run in runs)
    return np.median([[math.inf] * checks if x.diverged else x.errors for x in runs], axis=0)


def gap(runs: Sequence[Run], others: Sequence[Run]) -> tuple[float, float]:
    """Return the difference of the mean errors, and half its 95% confidence interval.

    Seeds are not paired, because a few pairs can agree closely by chance.
    """
    ours, theirs = (np.array([run.error for run in x]) for x in (runs, others))
    with np.errstate(all="ignore"):
        error = math.sqrt(sum(x.var(ddof=1) / len(x) for x in (ours, theirs)))
        spread = stats.t.ppf(0.975, len(ours) + len(theirs) - 2) * error
        return float(ours.mean() - theirs.mean()), float(spread)


def best(sweep: Mapping[Key, Sequence[Run]]) -> Key:
    return sweeps.best(sweep, False)


def untried(sweep: Mapping[Setting, Sequence[Run]], decays: bool) -> list[Setting]:
    """Return the best setting's neighbours that have not run.

    They have half or twice its rate, or with `decays` the next of `DECAYS`.
    """
    rate, decay = best(sweep)
    if all(run.diverged for runs in sweep.values() for run in runs):
        # Runs that are no better than a constant answer may be too slow rather than too fast.
        ends = {setting: runs[0].errors[-1] or math.inf for setting, runs in sweep.items()}
        slow = ends[max(sweep)] == min(ends.values()) < math.inf
        return [Setting(max(sweep).rate * 2 if slow else min(sweep).rate / 2, decay)]
    near = [Setting(rate / 2, decay), Setting(rate * 2, decay)]
    if decays:
        place = DECAYS.index(decay)
        near += [Setting(rate, x) for x in DECAYS[max(place - 1, 0) : place + 2]]
    return [setting for setting in near if setting not in sweep]


def search(
    start: Setting, runs_at: Callable[[Setting], list[Run]], decays: bool
) -> dict[Setting, list[Run]]:
    """Move to the best setting so far, until all its neighbours have run."""
    found: dict[Setting, list[Run]] = {}
    waiting = [start]
    while waiting and len(found) < _MOST_SETTINGS:
        found[waiting[0]] = runs_at(waiting[0])
        waiting = untried(found, decays)
    return found


def target(reference: Sweep) -> float:
    """Return the highest error that counts as good, given the reference optimizer's sweep."""
    return MARGIN * median_error(reference[best(reference)])


def window(sweep: Sweep, target: float) -> list[float]:
    """Return the longest unbroken row of rates whose median meets `target`, none diverging."""

    def good(rate: float) -> bool:
        return median_error(sweep[rate]) <= target and not any(x.diverged for x in sweep[rate])

    rows = [list(rates) for passed, rates in itertools.groupby(sorted(sweep), good) if passed]
    return max(rows, key=len, default=[])


def fastest(sweep: Sweep, target: float) -> float:
    """Return the median share of a run needed for `target`, at the quickest rate that is safe."""
    safe = [runs for runs in sweep.values() if not any(run.diverged for run in runs)]
    shares = (
        [sweeps.share_to_target(median_curve([run]), target) for run in runs] for runs in safe
    )
    return min(map(statistics.median, shares), default=math.inf)
