"""Batches for one epoch. Their order and augmentation depend on the seed and the epoch alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments.data.dataset import Data, Split

PADDING = 4
_VALUES_PER_CALL = 1 << 18


class Batches(keras.utils.PyDataset):
    """`batch(key)` for each key, with the workers and the epochs' events of a user's `source`."""

    def __init__(self, batch: Callable[[Any], Any], keys: Sequence[Any], source: Any = None):
        options = ("workers", "use_multiprocessing", "max_queue_size")
        super().__init__(**{x: getattr(source, x) for x in options if hasattr(source, x)})
        self._batch, self._keys = batch, keys
        if source is not None:
            self.on_epoch_begin, self.on_epoch_end = source.on_epoch_begin, source.on_epoch_end

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Any:
        return self._batch(self._keys[index])


def training(data: Data, batch_size: int, seed: int, epoch: int) -> Any:
    """Return the training split for `fit`, shuffled, prepared and perhaps augmented."""
    random, count = np.random.default_rng((seed, epoch)), len(data.train)
    order = random.permutation(count)
    if data.augment:  # The row and column of the padded image that each output pixel shows.
        rows, columns = (
            np.arange(side) + PADDING + random.integers(-PADDING, PADDING + 1, (count, 1))
            for side in data.train.x.shape[1:3]
        )
        columns = np.where(random.random((count, 1)) < 0.5, columns[:, ::-1], columns)

    def batch(part: slice) -> Any:
        x, *rest = data.prepared(data.train.take(order[part])).parts
        return _cropped(x, rows[part], columns[part]) if data.augment else x, *rest

    return _for_backend(batch, data.train, batch_size)


def scoring(data: Data, batch_size: int) -> Any:
    """Return the scored split for `evaluate`."""
    test, rows = data.test, np.arange(len(data.test))  # Unlike a slice, these make a copy.
    return _for_backend(lambda x: data.prepared(test.take(rows[x])).parts, test, batch_size)


def _cropped(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    x = np.pad(x, [[0, 0], [PADDING] * 2, [PADDING] * 2, [0, 0]])
    # One index per pixel, since indexing by three axes takes longer than a GPU's step.
    count, height, width, channels = x.shape
    starts = (np.arange(count)[:, None] * height + rows) * width
    return x.reshape(-1, channels).take(starts[:, :, None] + columns[:, None], axis=0)


def _for_backend(batch: Callable[[slice], Any], split: Split, size: int) -> Any:
    if keras.config.backend() != "tensorflow":
        return Batches(batch, [slice(i, i + size) for i in range(0, len(split), size)])
    import tensorflow as tf

    # A call from TensorFlow into Python costs as much as a small model's step, so each has many.
    size, flat = min(size, len(split)), tf.nest.flatten(sample := batch(slice(1)))
    many = size * max(1, _VALUES_PER_CALL // (size * sum(array.size for array in flat)))

    kinds = [tf.as_dtype(array.dtype) for array in flat]

    def chunk(i: Any) -> Any:
        parts = tf.numpy_function(lambda i: tf.nest.flatten(batch(slice(i, i + many))), [i], kinds)
        pairs = zip(tf.nest.flatten(parts), flat, strict=True)
        shaped = [tf.ensure_shape(part, (None, *array.shape[1:])) for part, array in pairs]
        return tf.nest.pack_sequence_as(sample, shaped)

    dataset = tf.data.Dataset.range(0, len(split), many).map(chunk).prefetch(2).rebatch(size)
    count = tf.data.experimental.assert_cardinality(math.ceil(len(split) / size))
    # TensorFlow 2.22 ends an epoch only when the autotuner next wakes, up to a minute later.
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.apply(count).with_options(options)
