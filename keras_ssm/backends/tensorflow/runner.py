"""Running a step on TensorFlow."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_ssm.backends.base.runner import Function, Group, Runner
from keras_ssm.backends.base.types import (
    Job,
    Move,
    Reuse,
    Rewrite,
    Scalars,
    Tensor,
    Unit,
    Variable,
    wide,
)
from keras_ssm.backends.tensorflow import padding, xla
from keras_ssm.backends.tensorflow.arrays import TensorFlowArrays, native
from keras_ssm.backends.tensorflow.rows import MergedRows, Rows, merge
from keras_ssm.compat import internals


class TensorFlowRunner(Runner):
    arrays = TensorFlowArrays()

    def __init__(self) -> None:
        self._compiled: dict[Hashable, xla.Compiled] = {}

    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        dtype = wide(weight.dtype)
        if isinstance(gradient, tf.SparseTensor):
            return tf.scatter_nd(gradient.indices, tf.cast(gradient.values, dtype), weight.shape)
        if not self.is_rows(gradient):
            dense = self.arrays.cast(gradient, dtype)
            known = dense.shape.is_fully_defined() and dense.shape == weight.shape
            return dense if known else tf.ensure_shape(dense, weight.shape)
        values = self.arrays.cast(gradient.values, dtype)
        indices = tf.convert_to_tensor(gradient.indices, dtype_hint="int64")
        if keep_rows:
            return Rows(values, indices, tf.constant(list(weight.shape), indices.dtype))
        dense = tf.math.unsorted_segment_sum(values, indices, weight.shape[0])
        return tf.ensure_shape(dense, weight.shape)

    def is_rows(self, gradient: Tensor) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def on_values(
        self, function: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        merged = [merge(g) if self.is_rows(g) else g for g in grads]
        results = function([g.values if self.is_rows(g) else g for g in merged])
        return [
            MergedRows(new, g, g.firsts) if self.is_rows(g) else new
            for g, new in zip(merged, results, strict=True)
        ]

    def descend(
        self, move: Move, weight: Variable, slots: Sequence[Variable], gradient: Tensor
    ) -> None:
        if move.linear and self.is_rows(gradient) and gradient.dtype == native(weight).dtype:
            (change,) = move.change(None, gradient.values)
            native(weight).scatter_sub(tf.IndexedSlices(change, gradient.indices))
        else:
            super().descend(move, weight, slots, gradient)

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        natives = [native(variable) for variable in variables]
        if not (inputs and self.is_rows(inputs[0])):
            return super().rewrite(function, natives, inputs)
        # Every repeat of an index computes the row from the same total, and writes the same value.
        merged = merge(inputs[0])
        indices, totals = merged.indices, tf.gather(merged.values, merged.firsts)
        rows = [tf.cast(tf.gather(variable, indices), totals.dtype) for variable in natives]
        for variable, new in zip(natives, function(*rows, totals), strict=True):
            variable.scatter_update(tf.IndexedSlices(tf.cast(new, variable.dtype), indices))

    def reusable(self, function: Rewrite) -> Rewrite:
        graph: Any = None
        traced: Rewrite | None = None

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            # Building a graph op by op is slow, so each repeat becomes one call. The first use
            # runs in the open, where the scalars that all weights share must be made.
            nonlocal graph, traced
            graph, last = tf.compat.v1.get_default_graph(), graph
            if graph is not last or tf.executing_eagerly():
                return function(*tensors)
            traced = traced or tf.function(function, autograph=False).get_concrete_function(
                *tensors
            )
            return traced(*tensors)

        return call

    def groups(
        self, units: Sequence[Unit], inputs: Mapping[int, Tensor], joinable: bool
    ) -> list[Group]:
        # One XLA function cannot span devices. Sparse rows stay out of it, because XLA would
        # compile again for each new number of rows.
        groups: dict[str | None, Group] = {}
        for i, x in inputs.items():
            device = None if self.is_rows(x) else native(units[i].weight).device
            members, tensors = groups.setdefault(device, ([], []))
            members.append(units[i])
            tensors.append(x)
        return list(groups.values())

    def run(self, job: Job, group: Group, scalars: Scalars, reuse: Reuse) -> Sequence[Tensor]:
        units, inputs = group
        device = native(units[0].weight).device
        watched = tf.config.functions_run_eagerly() or internals.tensorflow_op_callbacks()
        if self.is_rows(inputs[0]) or watched or not (self.xla and xla.works_on(device)):
            with internals.without_tensorflow_op_callbacks():
                return super().run(job, group, scalars, reuse)
        dtypes = [(name, x.dtype) for name, x in scalars.items()]
        own = (
            reuse.key,
            device,
            tf.executing_eagerly(),
            *dtypes,
            *(unit.members for unit in units),
        )
        with tf.device(device):
            if own not in self._compiled:
                self._compiled[own] = _compile(job, reuse, group, scalars)
            return self._compiled[own](inputs, scalars) or []

    def when(self, condition: Tensor, action: Callable[[], None], state: list[Variable]) -> None:
        tf.cond(condition, action, lambda: None)

    def on_replicas(
        self, function: Callable[[list[Tensor]], None], grads: list[Tensor], anchor: Variable
    ) -> None:
        if not tf.distribute.has_strategy():
            return function(grads)

        def update(strategy: tf.distribute.Strategy, summed: list[Tensor]) -> None:
            # Inside `update`, every mirrored variable stands for its copy on one device.
            strategy.extended.update(
                native(anchor), lambda _, local: function(local), args=(summed,), group=False
            )

        replica = tf.distribute.get_replica_context()
        if replica is None:
            update(tf.distribute.get_strategy(), grads)
        else:
            replica.merge_call(update, args=(replica.all_reduce("SUM", grads),))

    @staticmethod
    def on_all_replicas(condition: Tensor) -> Tensor:
        if not tf.distribute.has_strategy():
            return condition
        failures = 1 - tf.cast(condition, "float32")
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", failures), 0)

    @staticmethod
    def plain(function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)


def _compile(job: Job, reuse: Reuse, group: Group, scalars: Scalars) -> xla.Compiled:
    if not reuse.shared:
        return xla.with_captures(job, *group, scalars)
    if reuse.flat and padding.is_due(group[0]):
        return padding.with_padding(job, reuse.key, *group, scalars)
    return xla.with_arguments(job, reuse.key, *group, scalars)
