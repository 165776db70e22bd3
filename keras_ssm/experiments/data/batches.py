"""Batches for one epoch. Their order and augmentation depend on the seed and the epoch alone."""

import math
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.data.dataset import Data, Split

PADDING = 4
Plan = dict[str, np.ndarray]


def training(data: Data, batch_size: int, seed: int, epoch: int) -> Any:
    """Return the training split for `fit`, shuffled, prepared and perhaps augmented."""
    random, count = np.random.default_rng((seed, epoch)), len(data.train)
    plan = {"example": random.permutation(count)}
    if data.augment:
        # The row and column of the source image that each output pixel shows.
        for name, side in zip(("rows", "columns"), data.train.x.shape[1:3], strict=True):
            plan[name] = np.arange(side) + random.integers(-PADDING, PADDING + 1, (count, 1))
        flip = random.random((count, 1)) < 0.5
        plan["columns"] = np.where(flip, plan["columns"][:, ::-1], plan["columns"])
    return _batches(data, data.train, plan, batch_size)


def scoring(data: Data, batch_size: int) -> Any:
    """Return the scored split for `evaluate`."""
    return _batches(data, data.test, {"example": np.arange(len(data.test))}, batch_size)


def _batches(data: Data, split: Split, plan: Plan, batch_size: int) -> Any:
    if keras.config.backend() == "tensorflow":
        return tf_batches(data, split, plan, batch_size)
    return NumpyBatches(data, split, plan, batch_size)


def tf_batches(data: Data, split: Split, plan: Plan, batch_size: int) -> Any:
    """Follow the plan in a `tf.data` pipeline."""
    import tensorflow as tf

    def batch(part: Plan, arrays: Any) -> Any:
        x, *rest = tf.nest.map_structure(lambda array: tf.gather(array, part["example"]), arrays)
        if data.scale is not None:
            x = (tf.cast(x, "float32") - data.scale[0]) / data.scale[1]
        if "rows" in part:
            x = tf.pad(x, [[0, 0], [PADDING] * 2, [PADDING] * 2, [0, 0]])
            x = tf.gather(x, part["rows"] + PADDING, axis=1, batch_dims=1)
            x = tf.gather(x, part["columns"] + PADDING, axis=2, batch_dims=1)
        return x, *rest

    # The arrays travel as one repeated element: a graph could not hold over 2 GB of constants.
    plans = tf.data.Dataset.from_tensor_slices(plan).batch(min(batch_size, len(split)))
    pairs = tf.data.Dataset.zip(plans, tf.data.Dataset.from_tensors(split.parts).repeat())
    # TensorFlow 2.22 ends an epoch only when the autotuner next wakes, up to a minute later.
    options = tf.data.Options()
    options.autotune.enabled = False
    return pairs.map(batch).prefetch(2).with_options(options)


class NumpyBatches(keras.utils.PyDataset):
    """Follow the plan in NumPy, for the backends that must not need TensorFlow."""

    def __init__(self, data: Data, split: Split, plan: Plan, batch_size: int) -> None:
        super().__init__()
        self._data, self._split, self._plan, self._size = data, split, plan, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self._split) / self._size)

    def __getitem__(self, index: int) -> Any:
        rows = slice(index * self._size, (index + 1) * self._size)
        part = {name: values[rows] for name, values in self._plan.items()}
        batch = self._split.take(part["example"])
        x = self._data.prepare(batch.x)
        if "rows" in part:
            x = np.pad(x, [[0, 0], [PADDING] * 2, [PADDING] * 2, [0, 0]])
            # One index per pixel, since indexing by three axes takes longer than a GPU's step.
            count, height, width, channels = x.shape
            starts = (np.arange(count)[:, None] * height + part["rows"] + PADDING) * width
            pixels = starts[:, :, None] + (part["columns"] + PADDING)[:, None]
            x = x.reshape(-1, channels).take(pixels, axis=0)
        return x, *batch.parts[1:]
