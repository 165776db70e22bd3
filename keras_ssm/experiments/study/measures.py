"""What the study reads from a sweep of rates."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence

from keras_ssm.experiments.study.sheets import Run

Sweep = Mapping[float, Sequence[Run]]
MARGIN = 1.1


def median_error(runs: Sequence[Run]) -> float:
    return statistics.median(run.error for run in runs)


def best_rate(sweep: Sweep) -> float:
    """Return the rate with the lowest median error among those with the fewest divergences."""
    return min(sweep, key=lambda r: (sum(x.diverged for x in sweep[r]), median_error(sweep[r])))


def target(reference: Sweep) -> float:
    """Return the highest error that counts as good, given the reference optimizer's sweep."""
    return MARGIN * median_error(reference[best_rate(reference)])


def window(sweep: Sweep, target: float) -> list[float]:
    """Return the longest unbroken row of rates whose median meets `target`, none diverging."""

    def good(rate: float) -> bool:
        return median_error(sweep[rate]) <= target and not any(x.diverged for x in sweep[rate])

    rows = [list(rates) for passed, rates in itertools.groupby(sorted(sweep), good) if passed]
    return max(rows, key=len, default=[])


def share_to_target(run: Run, target: float) -> float:
    """Return how far into a run its error first reached `target`, interpolating between checks."""
    errors = [] if run.diverged else [error for error in run.errors if error is not None]
    for i, error in enumerate(errors):
        if error <= target:
            early = (target - error) / (errors[i - 1] - error) if i else 0.0
            return (i + 1 - early) / len(errors)
    return math.inf


def fastest(sweep: Sweep, target: float) -> float:
    """Return the median share of a run needed for `target`, at the quickest rate that is safe."""
    safe = [runs for runs in sweep.values() if not any(run.diverged for run in runs)]
    shares = (statistics.median(share_to_target(run, target) for run in runs) for runs in safe)
    return min(shares, default=math.inf)
