"""The time of a whole step of `fit`."""

import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.callbacks import SwitchMonitor
from keras_ssm.experiments import report
from keras_ssm.experiments.models import networks
from keras_ssm.experiments.speed import sizes, steppers, timing
from keras_ssm.experiments.speed.entries import ENTRIES, OURS

BATCH = 32
MONITORED = "SwitchMonitor on"
# The model of each size.
SIZES = {"fit": "resnet20", "fit-mobilenet": "mobilenet", "fit-transformer": "transformer"}


class _Clock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the device.
        self.ends.append(time.perf_counter())


def _turn(model: keras.Model, period: int) -> float:
    random, count, clock = np.random.default_rng(0), (max(3, period) + 1) * BATCH, _Clock()
    images = random.standard_normal((count, *sizes.IMAGE), "float32")
    model.fit(
        images, random.integers(sizes.CLASSES, size=count), BATCH, verbose=0, callbacks=[clock]
    )
    return timing.typical(np.diff(clock.ends).tolist(), period)


def rows(size: str, names: Sequence[str], rounds: int) -> Iterator[report.Row]:
    """Time each of `names` beside Keras's. On ResNet-20, SSM also runs with its monitor."""
    for mode in steppers.modes():
        for name in names:
            print(f"{size}, {mode}: {name}", file=sys.stderr, flush=True)
            field, turns = ENTRIES[name].in_keras(), {}
            if (size, name) == ("fit", "ssm"):
                field[MONITORED] = ENTRIES[name].in_keras()[OURS]
            for who, optimizer in field.items():
                keras.utils.set_random_seed(0)
                model = sizes.MODELS[SIZES[size]]()
                model.compile(optimizer, networks.LOGITS, jit_compile=_jit_compile(mode))
                turns[who] = functools.partial(_turn, model, ENTRIES[name].period)
                if who == MONITORED:  # It stays on the model, which then compiles only once.
                    monitor = SwitchMonitor()
                    monitor.set_model(model)
                    monitor.on_train_begin()
            first = {who: timing.seconds(turn) for who, turn in turns.items()}
            times = timing.interleave(turns, rounds)
            yield from (timing.row(size, mode, name, who, times, first[who]) for who in field)


def _jit_compile(mode: str) -> bool | str:
    """With False, our update would do without XLA too. "auto" is no XLA on a CPU."""
    return mode == "xla" or (steppers.device() == "cpu" and "auto")
