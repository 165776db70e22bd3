"""Sparse gradients on TensorFlow."""

import tensorflow as tf

from keras_ssm.backends.base.types import Tensor


class Rows(tf.IndexedSlices):
    """Sparse rows that Keras can divide by `loss_scale_factor`."""

    def __truediv__(self, divisor: float) -> "Rows":
        return Rows(self.values / divisor, self.indices, self.dense_shape)


class MergedRows(tf.IndexedSlices):
    """Rows in which an index has its total at its first occurrence, and zeros at the others.

    Attributes:
        firsts: For every row, where that first occurrence is.
    """

    def __init__(self, values: Tensor, source: tf.IndexedSlices, firsts: Tensor) -> None:
        super().__init__(values, source.indices, source.dense_shape)
        self.firsts = firsts


def merge(rows: tf.IndexedSlices) -> MergedRows:
    """Sum repeated rows. Unlike `tf.unique`, this keeps shapes static for XLA."""
    if isinstance(rows, MergedRows):
        return rows
    order, count = tf.argsort(rows.indices), tf.size(rows.indices)
    indices = tf.gather(rows.indices, order)
    runs = tf.cumsum(tf.cast(indices != tf.concat([indices[:1], indices], 0)[:-1], "int32"))
    firsts = tf.gather(tf.math.unsorted_segment_min(order, runs, count), runs)
    firsts = tf.gather(firsts, tf.math.invert_permutation(order))
    return MergedRows(tf.math.unsorted_segment_sum(rows.values, firsts, count), rows, firsts)
