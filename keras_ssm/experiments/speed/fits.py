"""The time of a whole step of `fit`, and that of the first, which compiles."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.callbacks import SwitchMonitor
from keras_ssm.experiments import report
from keras_ssm.experiments.models import networks
from keras_ssm.experiments.speed import sizes, steppers, timing
from keras_ssm.experiments.speed.entries import ENTRIES, KERAS, OURS

BATCH = 64
MONITORED = "SwitchMonitor on"
# The model of each size.
SIZES = {"fit": "resnet20"} | {f"fit-{x}": x for x in ("mobilenet", "transformer", "perceptron")}


class _Run(keras.callbacks.Callback):
    """A model that trains in turns.

    Attributes:
        first: The seconds from the first call of `fit` to the end of its first step.
    """

    def __init__(self, name: str, optimizer: keras.Optimizer, mode: str, watched: bool) -> None:
        super().__init__()
        keras.utils.set_random_seed(0)
        self._network, self._ends = sizes.MODELS[name](), list[float]()
        # With False, our update would do without XLA too. "auto" is no XLA on a CPU.
        jit_compile = mode == "xla" or (steppers.device() == "cpu" and "auto")
        self._network.compile(optimizer, networks.LOGITS, jit_compile=jit_compile)
        if watched:  # It stays on the model, which then compiles only once.
            monitor = SwitchMonitor()
            monitor.set_model(self._network)
            monitor.on_train_begin()
        start = timing.clock()
        self._fit(1)
        self.first = self._ends[0] - start

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the device.
        self._ends.append(timing.clock())

    def turn(self, period: int) -> float:
        self._fit(max(3, period) + 1)
        return timing.typical(np.diff(self._ends).tolist(), period)

    def _fit(self, steps: int) -> None:
        random, self._ends = np.random.default_rng(0), []
        x = random.standard_normal((steps * BATCH, *self._network.input_shape[1:]), "float32")
        y = random.integers(sizes.CLASSES, size=len(x))
        self._network.fit(x, y, BATCH, verbose=0, callbacks=[self])


def rows(size: str, names: Sequence[str], rounds: int) -> Iterator[report.Row]:
    """Time each of `names` beside Keras's. On ResNet-20, SSM also runs with its monitor."""
    for mode in steppers.modes():
        print(f"{size}, {mode}", file=sys.stderr, flush=True)
        # This pays what a process pays only once.
        _Run("perceptron", keras.optimizers.RMSprop(), mode, False)
        runs, turns, fields = {}, {}, {}
        for name in names:
            entry = ENTRIES[name]
            fields[name] = {OURS: name, KERAS: str(entry.keras)}  # A peer runs once for all.
            fields[name] |= {MONITORED: MONITORED} if (size, name) == ("fit", "ssm") else {}
            for who, key in fields[name].items():
                if key not in runs:
                    optimizer = entry.in_keras()[KERAS if who == KERAS else OURS]
                    runs[key] = _Run(SIZES[size], optimizer, mode, who == MONITORED)
                    turns[key] = functools.partial(
                        runs[key].turn, 1 if who == KERAS else entry.period
                    )
        found = timing.interleave(turns, rounds)
        for name, field in fields.items():
            times = {who: found[key] for who, key in field.items()}
            yield from (timing.row(size, mode, name, x, times, runs[field[x]].first) for x in field)
