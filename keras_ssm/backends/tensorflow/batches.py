"""A weight on TensorFlow, whole or in the rows of a sparse gradient."""

import tensorflow as tf

from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.types import CHANGE, GRADIENT, WEIGHT, Function, Job, Tensor, Values
from keras_ssm.backends.tensorflow.arrays import TensorFlowArrays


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


class Single(Batch):
    """One weight on TensorFlow."""

    arrays = TensorFlowArrays()


class SomeRows(Single):
    """The rows of one weight that its sparse gradient names."""

    is_vector = False

    def apply(self, job: Job, function: Function) -> Values:
        rows, weight = self.gradient, self.sources[WEIGHT]
        if job.linear and rows.dtype == weight.dtype:
            change = function(self.traits, {GRADIENT: rows.values})[CHANGE]
            weight.scatter_sub(tf.IndexedSlices(change, rows.indices))
            return {}
        # Every repeat of an index computes the row from the same total, and writes the same value.
        # In a sum, the total counts once.
        rows = merge(rows)
        self._values = tf.gather(rows.values, rows.firsts) if job.writes else rows.values
        return super().apply(job, function)

    def read(self, name: str) -> Tensor:
        if name == GRADIENT:
            return self._values
        return tf.cast(tf.gather(self.sources[name], self.gradient.indices), self.traits.dtype)

    def write(self, name: str, value: Tensor) -> None:
        variable = self.sources[name]
        rows = tf.IndexedSlices(tf.cast(value, variable.dtype), self.gradient.indices)
        variable.scatter_update(rows)
