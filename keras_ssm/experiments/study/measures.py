"""What the study reads from its runs."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from keras_ssm.experiments import sweeps
from keras_ssm.experiments.study.records import Run

Sweep = Mapping[float, Sequence[Run]]
MARGIN = 1.1


def outcomes(sweep: Sweep) -> sweeps.Sweep:
    return {r: [sweeps.Outcome(x.error, x.diverged) for x in runs] for r, runs in sweep.items()}


def median_error(runs: Sequence[Run]) -> float:
    """Return the median, which is infinite if half the runs diverged."""
    return sweeps.cost(sweeps.spread([run.error for run in runs], False)[0], False)


def median_curve(runs: Sequence[Run]) -> np.ndarray:
    """Return the median error at each check. A diverged run counts as infinite throughout."""
    checks = max(len(run.errors) for run in runs)
    return np.median([[math.inf] * checks if x.diverged else x.errors for x in runs], axis=0)


def paired_gap(runs: Sequence[Run], others: Sequence[Run]) -> tuple[float, float]:
    """Return the mean of the differences in error, seed by seed, and its standard error."""
    with np.errstate(all="ignore"):
        gaps = np.subtract([run.error for run in runs], [run.error for run in others])
        return float(gaps.mean()), float(gaps.std(ddof=1) / math.sqrt(len(gaps)))


def best_rate(sweep: Sweep) -> float:
    return sweeps.best_rate(outcomes(sweep), False)


def untried(sweep: Sweep) -> list[float]:
    """Return the rates that must still run for the best one to have half and twice it beside it."""
    best = best_rate(sweep)
    if all(run.diverged for runs in sweep.values() for run in runs):
        return [min(sweep) / 2, max(sweep) * 2]
    return [rate for rate in (best / 2, best * 2) if rate not in sweep]


def target(reference: Sweep) -> float:
    """Return the highest error that counts as good, given the reference optimizer's sweep."""
    return MARGIN * median_error(reference[best_rate(reference)])


def window(sweep: Sweep, target: float) -> list[float]:
    """Return the longest unbroken row of rates whose median meets `target`, none diverging."""

    def good(rate: float) -> bool:
        return median_error(sweep[rate]) <= target and not any(x.diverged for x in sweep[rate])

    rows = [list(rates) for passed, rates in itertools.groupby(sorted(sweep), good) if passed]
    return max(rows, key=len, default=[])


def share_to_target(errors: np.ndarray, target: float) -> float:
    """Return how far into a run its error first reached `target`, interpolating between checks."""
    for i, error in enumerate(errors):
        if error <= target:
            early = (target - error) / (errors[i - 1] - error) if i else 0.0
            return (i + 1 - early) / len(errors)
    return math.inf


def fastest(sweep: Sweep, target: float) -> float:
    """Return the median share of a run needed for `target`, at the quickest rate that is safe."""
    safe = [runs for runs in sweep.values() if not any(run.diverged for run in runs)]
    shares = ([share_to_target(median_curve([run]), target) for run in runs] for runs in safe)
    return min(map(statistics.median, shares), default=math.inf)
