"""Taking turns at the clock, and the rows that report it."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.speed.entries import OURS

_DETAILS = ("ns_per_weight", "state_bytes_per_weight", "peak_extra_mb", "bandwidth_share")
# On a single core, processor time equals the time on the wall, less that of other processes.
PINNED = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1
clock = time.process_time if PINNED else time.perf_counter


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """Give everyone a turn in each round, in rotating order, and return the times they report."""
    names, times = list(turns), {name: np.zeros(rounds) for name in turns}
    for i in range(rounds):
        for name in np.roll(names, i):
            times[name][i] = turns[name]()
    return times


def ratio(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """Return the median and the quartiles of the ratios within rounds."""
    low, median, high = np.quantile(ours / theirs, [0.25, 0.5, 0.75]).round(3).tolist()
    return {"ratio": median, "ratio_q1": low, "ratio_q3": high}


def seconds(action: Callable[[], Any]) -> float:
    start = clock()
    action()
    return clock() - start


def typical(steps: Sequence[float], period: int) -> float:
    """Return the median, over whole periods, of the mean time of a step."""
    return float(np.median(np.reshape(steps, (-1, period)).mean(axis=1)))


def row(
    size: str, mode: str, name: str, who: str, times: Mapping[str, np.ndarray], first: float
) -> dict[str, Any]:
    """Return what `who` measured, with blanks for the details that only an update has."""
    labels = {"backend": keras.config.backend(), "mode": mode, "size": size, "optimizer": name}
    return {
        **labels,
        "library": who,
        "ms": round(1e3 * float(np.median(times[who])), 3),
        **ratio(times[OURS], times[who]),
        "first_step_s": round(first, 2),
        **dict.fromkeys(_DETAILS, math.nan),
    }
