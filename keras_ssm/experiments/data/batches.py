"""Batches for one epoch. Their order and augmentation depend on the seed and the epoch alone."""

import math
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.data.dataset import Data, Split

PADDING = 4
_VALUES_PER_CALL = 1 << 18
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
    if keras.config.backend() != "tensorflow":
        return Batches(data, split, plan, batch_size)
    import tensorflow as tf

    # A call from TensorFlow into Python costs as much as a small model's step, so each has many.
    size = min(batch_size, len(split))
    values = sum(array[:size].size for array in keras.tree.flatten(split.parts))
    chunks = Batches(data, split, plan, size * max(1, _VALUES_PER_CALL // values))
    sample = Batches(data, split, plan, 1)[0]
    flat = tf.nest.flatten(sample)

    def chunk(index: Any) -> Any:
        kinds = [tf.as_dtype(array.dtype) for array in flat]
        parts = tf.numpy_function(lambda i: tf.nest.flatten(chunks[i]), [index], kinds)
        pairs = zip(tf.nest.flatten(parts), flat, strict=True)
        shaped = [tf.ensure_shape(part, (None, *array.shape[1:])) for part, array in pairs]
        return tf.nest.pack_sequence_as(sample, shaped)

    dataset = tf.data.Dataset.range(len(chunks)).map(chunk)
    count = tf.data.experimental.assert_cardinality(math.ceil(len(split) / size))
    # TensorFlow 2.22 ends an epoch only when the autotuner next wakes, up to a minute later.
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.prefetch(2).rebatch(size).apply(count).with_options(options)


class Batches(keras.utils.PyDataset):
    """The examples in the plan's order, prepared, with the pixels that it picks."""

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
