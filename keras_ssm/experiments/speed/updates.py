"""The time of one call of `apply`."""

import functools
import gc
import importlib.util
import math
import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from keras_ssm.experiments import report
from keras_ssm.experiments.speed import sizes, steppers, timing
from keras_ssm.experiments.speed.entries import ENTRIES, OURS, Entry
from keras_ssm.experiments.speed.steppers import Stepper


def _turn(stepper: Stepper, period: int) -> float:
    """Time steps for 20 ms or more, after one in which the last library's threads go idle."""
    periods = math.ceil(0.02 / timing.seconds(stepper.step) / period)
    return timing.typical([timing.seconds(stepper.step) for _ in range(periods * period)], period)


def _contestants(entry: Entry, task: sizes.Load, mode: str, others: bool) -> dict[str, Stepper]:
    found: dict[str, Stepper | None] = {
        who: steppers.with_keras(optimizer, task, mode)
        for who, optimizer in entry.in_keras().items()
    }
    if others and importlib.util.find_spec("optax"):
        found["optax"] = steppers.with_optax(*entry.optax, task)
    if others and importlib.util.find_spec("torch"):
        name, arguments = entry.torch
        for form in ("foreach", "fused"):
            found[f"torch {form}"] = steppers.with_torch(name, arguments | {form: True}, task)
    return {name: stepper for name, stepper in found.items() if stepper}


def _first_steps(field: Mapping[str, Stepper]) -> dict[str, float]:
    """Time each first step. Keras's Adadelta, for one, cannot take sparse rows under XLA."""
    seconds = {}
    for who, stepper in field.items():
        try:
            seconds[who] = timing.seconds(stepper.step)
        except Exception as error:
            if who in (OURS, "copy"):
                raise
            print(f"  {who} is left out: it raised {type(error).__name__}", file=sys.stderr)
    return seconds


def rows(size: str, names: Sequence[str], rounds: int, others: bool) -> Iterator[report.Row]:
    """Time each of `names` beside Keras's, and with `others` beside optax's and torch's."""
    task = sizes.load(size)
    dense = task.rows is None
    # Five copies of the largest problem would not fit in memory.
    others = others and size in ("resnet20", "25m")
    copy = {"copy": steppers.copier(task)} if dense else {}
    for mode in steppers.modes():
        for name in names:
            print(f"{size}, {mode}: {name}", file=sys.stderr, flush=True)
            field = _contestants(ENTRIES[name], task, mode, others)
            first = _first_steps(field | copy)
            field = {who: stepper for who, stepper in field.items() if who in first}
            turns = {
                who: functools.partial(_turn, x, ENTRIES[name].period)
                for who, x in (field | copy).items()
            }
            times = timing.interleave(turns, rounds)
            for who, stepper in field.items():
                seconds, state = float(np.median(times[who])), stepper.state_bytes() / task.size
                # An update must read the gradient, and read and write the weight and its state.
                copies = (12 + 2 * state) / 8
                share = np.median(copies * times["copy"] / times[who]) if dense else math.nan
                yield timing.row(size, mode, name, who, times, first[who]) | {
                    "ns_per_weight": round(1e9 * seconds / task.size, 3),
                    "state_bytes_per_weight": round(state, 1),
                    "peak_extra_mb": round(stepper.peak_bytes() / 1e6, 1),
                    "bandwidth_share": round(float(share), 2),
                }
            del field, turns, stepper
            gc.collect()
