"""Time `fit` with EigenSSM and with Keras's Adam: `taskset -c 0 python eigen_cost.py OUT.csv`.

It reports processor time, so pin it to one core. Unlike `keras-ssm speed`, it takes the mean over
whole periods between two refreshes.
"""

import statistics
import sys
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm import EigenSSM
from keras_ssm.experiments import models, report
from keras_ssm.experiments.study import networks
from keras_ssm.rules.matrix import REFRESHED_EVERY


def perceptron() -> keras.Model:
    hidden = [keras.layers.Dense(512, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])


# The network, the batch size, and the periods to time.
CASES = {
    "perceptron": (perceptron, 128, 7),
    "transformer": (lambda: networks.transformer(3000), 32, 7),
    "resnet20": (models.resnet, 128, 1),
}


class Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the step.
        self.ends.append(time.process_time())


def compiled(model: keras.Model, optimizer: keras.Optimizer) -> keras.Model:
    optimizer.iterations.assign(REFRESHED_EVERY)  # Past the first steps, which refresh more often.
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def turn(model: keras.Model, batch_size: int) -> tuple[float, float]:
    """Return the seconds until the end of the first step, and the mean of the others."""
    random, count = np.random.default_rng(0), (REFRESHED_EVERY + 1) * batch_size
    shape, tokens = (count, *model.input_shape[1:]), model.inputs[0].dtype == "int32"
    x = random.integers(3000, size=shape) if tokens else random.standard_normal(shape, "float32")
    clock, start = Clock(), time.process_time()
    model.fit(x, random.integers(10, size=count), batch_size, verbose=0, callbacks=[clock])
    return clock.ends[0] - start, float(np.diff(clock.ends).mean())


def row(name: str) -> report.Row:
    build, batch_size, periods = CASES[name]
    pair = [compiled(build(), kind()) for kind in (keras.optimizers.Adam, EigenSSM)]
    turns = [[turn(model, batch_size) for model in pair] for _ in range(periods)]
    found: dict[str, Any] = {"backend": keras.config.backend(), "model": name}
    for who, own in zip(("adam", "eigenssm"), zip(*turns, strict=True), strict=True):
        found[f"{who}_first_s"] = round(own[0][0], 2)
        found[f"{who}_step_ms"] = round(1000 * statistics.median(step for _, step in own), 2)
    return found


if __name__ == "__main__":
    # What a process pays once must fall on neither optimizer.
    turn(compiled(networks.autoencoder(10), keras.optimizers.SGD()), 2)
    rows = list(map(row, CASES))
    report.write_csv(Path(sys.argv[1]), rows)
    print(report.table(rows))
