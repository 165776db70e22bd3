"""Running a step on TensorFlow."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.runner import Gradients, Method, Runner
from keras_ssm.backends.base.types import (
    GRADIENT,
    WEIGHT,
    Function,
    Job,
    Program,
    Tensor,
    Traits,
    Values,
    Variable,
    wide,
)
from keras_ssm.backends.tensorflow import xla
from keras_ssm.backends.tensorflow.arrays import native
from keras_ssm.backends.tensorflow.batches import MergedRows, Rows, Single, SomeRows, merge
from keras_ssm.compat import internals


def _is_rows(gradient: Tensor) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


class TensorFlowRunner(Runner):
    arrays = Single.arrays

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._graphs: dict[Hashable, Any] = {}

    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        dtype = wide(weight.dtype)
        if isinstance(gradient, tf.SparseTensor):
            return tf.scatter_nd(gradient.indices, tf.cast(gradient.values, dtype), weight.shape)
        if not _is_rows(gradient):
            dense = self.arrays.cast(gradient, dtype)
            known = dense.shape.is_fully_defined() and dense.shape == weight.shape
            return dense if known else tf.ensure_shape(dense, weight.shape)
        values = self.arrays.cast(gradient.values, dtype)
        indices = tf.convert_to_tensor(gradient.indices, dtype_hint="int64")
        if keep_rows:
            return Rows(values, indices, tf.constant(list(weight.shape), indices.dtype))
        dense = tf.math.unsorted_segment_sum(values, indices, weight.shape[0])
        return tf.ensure_shape(dense, weight.shape)

    def on_values(
        self, function: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        merged = [merge(g) if _is_rows(g) else g for g in grads]
        results = function([g.values if _is_rows(g) else g for g in merged])
        return [
            MergedRows(new, g, g.firsts) if _is_rows(g) else new
            for g, new in zip(merged, results, strict=True)
        ]

    def run(
        self, program: Program, grads: Gradients, scalars: Values, model: Values
    ) -> tuple[Values, Values]:
        run = functools.partial(super().run, program)
        watched = tf.config.functions_run_eagerly() or internals.tensorflow_op_callbacks()
        self.xla = self.xla and not watched
        if not (self.xla and tf.executing_eagerly()) or any(map(_is_rows, grads.values())):
            with internals.without_tensorflow_op_callbacks():
                return run(grads, scalars, model)
        # One call of a graph is far quicker than its operations one by one.
        key = (program, native(self.units[0].weight).device, *grads, *scalars)
        if key not in self._graphs:
            self._graphs[key] = xla.trace(run, None, grads, scalars, model)
        return self._graphs[key](grads, scalars, model)

    def single(self, members: list[int], traits: Traits, sources: Values) -> Batch:
        kind = SomeRows if _is_rows(sources[GRADIENT]) else Single
        return kind(members, traits, {name: native(x) for name, x in sources.items()})

    def map(self, job: Job, batches: Sequence[Batch], scalars: Values) -> list[Values]:
        # XLA gains by fusing element-wise work. Our matrix rules run as fast without it, start
        # sooner, and leave no code behind. Sums stay out, so that padding changes no bit, and so do
        # sparse rows, because XLA would compile again for each number of them.
        dense = [batch for batch in batches if not isinstance(batch, SomeRows)]
        if not (dense and self.xla and not self.stackable and (job.writes or job.sink)):
            return super().map(job, batches, scalars)
        # One XLA function cannot span devices.
        device = dense[0].sources[WEIGHT].device
        fused = [x for x in dense if x.sources[WEIGHT].device == device and xla.works_on(device)]
        rest = sorted(set(batches) - set(fused), key=lambda batch: list(batch.members))
        results = dict(zip(rest, super().map(job, rest, scalars) if rest else (), strict=True))
        if fused:
            results |= zip(fused, xla.run(super().map, job, fused, scalars), strict=True)
        return [results[batch] for batch in batches]

    def traced(self, function: Function, traits: Traits) -> Function:
        if tf.executing_eagerly():
            return function
        graph = tf.function(lambda values: function(traits, values), autograph=False)
        return lambda _, values: graph.get_concrete_function(values)(values)

    def when(
        self,
        condition: Tensor,
        action: Callable[[], Any],
        written: Iterable[Variable],
        read: Iterable[Variable] = (),
    ) -> None:
        tf.cond(condition, lambda: (action(), None)[1], lambda: None)

    def on_replicas(self, function: Callable[[Gradients], None]) -> Callable[[Gradients], None]:
        if not tf.distribute.has_strategy():
            return function

        def update(strategy: tf.distribute.Strategy, summed: Gradients) -> None:
            # Inside `update`, every mirrored variable stands for its copy on one device.
            anchor = native(self.units[0].weight)
            strategy.extended.update(anchor, lambda _, x: function(x), args=(summed,), group=False)

        if (replica := tf.distribute.get_replica_context()) is None:
            return functools.partial(update, tf.distribute.get_strategy())
        return lambda grads: replica.merge_call(update, args=(replica.all_reduce("SUM", grads),))

    @staticmethod
    def on_all_replicas(condition: Tensor) -> Tensor:
        if not tf.distribute.has_strategy():
            return condition
        failures = 1 - tf.cast(condition, "float32")
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", failures), 0)

    @staticmethod
    def plain(function: Method) -> Method:
        return tf.autograph.experimental.do_not_convert(function)
