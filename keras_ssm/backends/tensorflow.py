"""TensorFlow: one XLA function over all weights, sparse rows, and `tf.distribute`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_ssm.backends.base import Backend, Batch, Function, Rewrite, Tally, Tensor, Variable, wide


def _native(variable: Variable) -> Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _copies(variable: Variable) -> Sequence[tf.Variable]:
    """Return the variable's copy on each local device."""
    native = _native(variable)
    return native.values if isinstance(native, tf.distribute.DistributedValues) else [native]


class _Rows(tf.IndexedSlices):
    """Sparse rows that Keras can divide by `loss_scale_factor`."""

    def __truediv__(self, divisor: float) -> "_Rows":
        return _Rows(self.values / divisor, self.indices, self.dense_shape)


class TensorFlowBackend(Backend):
    sqrt = staticmethod(tf.sqrt)
    expm1 = staticmethod(tf.math.expm1)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        dtype = (x if tf.is_tensor(x) else y).dtype
        return tf.where(condition, tf.convert_to_tensor(x, dtype), tf.convert_to_tensor(y, dtype))

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        seed = tf.stack([stream, tf.cast(count, "int32")])
        return tf.random.stateless_uniform(like.shape, seed, dtype=like.dtype, alg="philox")

    def cast(self, x: Any, dtype: str) -> Tensor:
        return tf.cast(tf.convert_to_tensor(_native(x), dtype_hint=dtype), dtype)

    def gradient(self, gradient: Any, variable: Variable, keep_rows: bool) -> Tensor:
        dtype = wide(variable.dtype)
        if isinstance(gradient, tf.SparseTensor):
            return tf.scatter_nd(gradient.indices, tf.cast(gradient.values, dtype), variable.shape)
        if not isinstance(gradient, tf.IndexedSlices):
            dense = self.cast(gradient, dtype)
            known = dense.shape.is_fully_defined() and dense.shape == variable.shape
            return dense if known else tf.ensure_shape(dense, variable.shape)
        values, indices = self.cast(gradient.values, dtype), gradient.indices
        if keep_rows:
            return _Rows(values, indices, tf.constant(list(variable.shape), indices.dtype))
        dense = tf.math.unsorted_segment_sum(values, indices, variable.shape[0])
        return tf.ensure_shape(dense, variable.shape)

    def clip(self, clip: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]) -> list[Any]:
        merged = [_merge(g)[0] if isinstance(g, tf.IndexedSlices) else g for g in grads]
        clipped = clip([g.values if isinstance(g, tf.IndexedSlices) else g for g in merged])
        return [
            _Rows(new, g.indices, g.dense_shape) if isinstance(g, tf.IndexedSlices) else new
            for g, new in zip(merged, clipped, strict=True)
        ]

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        return value if tf.config.get_visible_devices("GPU") else self._depend(anchor, value)

    def plain(self, function: Function) -> Function:
        return tf.autograph.experimental.do_not_convert(function)

    def reusable(self, function: Rewrite) -> Rewrite:
        traced: dict[Any, Rewrite | None] = {}

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            # Building a graph op by op is slow, so a shape that repeats becomes one call. Its
            # first use runs in the open, where the scalars that all weights share must be made.
            shape = tuple(tensors[0].shape)
            if shape not in traced or None in shape or tf.executing_eagerly():
                traced[shape] = None
                return function(*tensors)
            once = traced[shape] = traced[shape] or tf.function(
                function, autograph=False
            ).get_concrete_function(*tensors)
            return once(*tensors)

        return call

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        natives = [_native(variable) for variable in variables]
        if not (inputs and isinstance(inputs[0], tf.IndexedSlices)):
            return super().rewrite(function, natives, inputs)
        # Every repeat of an index computes the row from the same total, and writes the same value.
        merged, firsts = _merge(inputs[0])
        indices, totals = merged.indices, tf.gather(merged.values, firsts)
        rows = [tf.cast(tf.gather(native, indices), totals.dtype) for native in natives]
        for native, new in zip(natives, function(*rows, totals), strict=True):
            native.scatter_update(tf.IndexedSlices(tf.cast(new, native.dtype), indices))

    def fuse(
        self,
        function: Batch,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor],
        scalars: dict[str, Tensor],
        cache: dict[Any, Any],
    ) -> Sequence[Tensor]:
        # One XLA function cannot span devices. Sparse rows stay out of it, because XLA would
        # compile again for each new number of rows.
        groups: dict[str | None, list[int]] = {}
        for i, (variable, x) in enumerate(zip(variables, inputs, strict=True)):
            device = None if isinstance(x, tf.IndexedSlices) else _native(variable).device
            groups.setdefault(device, []).append(i)
        results: dict[int, Tensor] = {}
        for device, members in groups.items():
            group, tensors = [variables[i] for i in members], [inputs[i] for i in members]
            if device is None:
                outputs = function(group, tensors, scalars)
            else:
                key = (function, device, *map(id, group), *(x.dtype for x in scalars.values()))
                with tf.device(device):
                    if key not in cache:
                        cache[key] = _compile(function, group, tensors, scalars)
                    outputs = cache[key](tensors, scalars)
            results.update(zip(members, outputs or [], strict=False))
        return [results[i] for i in sorted(results)]

    def when(self, condition: Tensor, action: Callable[[], None], state: list[Variable]) -> None:
        tf.cond(condition, action, lambda: None)

    def on_replicas(
        self,
        function: Callable[[list[Tensor]], None],
        gradients: list[Tensor],
        state: list[Variable],
    ) -> None:
        if not tf.distribute.has_strategy():
            return function(gradients)

        def update(strategy: tf.distribute.Strategy, summed: list[Tensor]) -> None:
            # Inside `update`, every mirrored variable stands for its copy on one device.
            strategy.extended.update(
                _native(state[0]), lambda _, local: function(local), args=(summed,), group=False
            )

        replica = tf.distribute.get_replica_context()
        if replica is None:
            update(tf.distribute.get_strategy(), gradients)
        else:
            replica.merge_call(update, args=(replica.all_reduce("SUM", gradients),))

    def check_placement(self, variables: Sequence[Variable]) -> None:
        if len({len(_copies(variable)) for variable in variables}) > 1:
            raise ValueError(
                "The optimizer's state is not mirrored like the model's weights. Create both "
                "the model and the optimizer inside `strategy.scope()`."
            )

    def on_all_replicas(self, condition: Tensor) -> Tensor:
        if not tf.distribute.has_strategy():
            return condition
        failures = 1 - tf.cast(condition, "float32")
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", failures), 0)

    @contextlib.contextmanager
    def creating(self, beside: Variable | None = None) -> Iterator[None]:
        with contextlib.ExitStack() as scopes:
            scopes.enter_context(tf.init_scope())
            native = _native(beside)
            if isinstance(native, tf.distribute.DistributedValues):
                if not tf.distribute.has_strategy():
                    scopes.enter_context(native.distribute_strategy.scope())
            elif native is not None:
                scopes.enter_context(tf.device(native.device))
            yield

    def restore(self, variable: Variable, value: np.ndarray) -> None:
        with tf.init_scope():
            for copy in _copies(variable):
                copy.assign(np.asarray(value, variable.dtype))

    def checkpoint_hook(self, save: Callable[[], str], load: Callable[[str], None]) -> Any:
        return _Hook(save, load)

    def tally(self, shape: tuple[int, int], beside: Variable) -> Tally:
        with self.creating(beside):
            return _VariableTally(shape)


class _Hook(tf.train.experimental.PythonState):
    def __init__(self, save: Callable[[], str], load: Callable[[str], None]) -> None:
        self._save, self._load = save, load

    def serialize(self) -> str:
        return self._save()

    def deserialize(self, string_value: str) -> None:
        self._load(string_value)


class _VariableTally(Tally):
    def __init__(self, shape: tuple[int, int]) -> None:
        self._variable = tf.Variable(tf.zeros(shape, "int64"), trainable=False)

    def add(self, rows: list[int], counts: Tensor) -> None:
        spread = tf.math.unsorted_segment_sum(counts, rows, self._variable.shape[0])
        self._variable.assign_add(tf.cast(spread, "int64"))

    def take(self) -> np.ndarray:
        counts = self._variable.numpy()
        self._variable.assign(np.zeros_like(counts))
        return counts


def _compile(
    function: Batch, variables: list[Variable], inputs: list[Tensor], scalars: dict[str, Tensor]
) -> Callable[..., Any]:
    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), (inputs, scalars))

    # Rules hold no control flow on tensors, and AutoGraph would double the time to trace them.
    @tf.function(jit_compile=True, autograph=False)
    def keras_ssm_update(inputs: list[Tensor], scalars: dict[str, Tensor]) -> Any:
        return function(variables, inputs, scalars)

    return keras_ssm_update.get_concrete_function(*specs)


def _merge(gradient: tf.IndexedSlices) -> tuple[tf.IndexedSlices, Tensor]:
    """Move each index's total to its first occurrence, and say for every row where that is.

    Unlike `tf.unique`, this keeps shapes static for XLA.
    """
    order, count = tf.argsort(gradient.indices), tf.size(gradient.indices)
    indices = tf.gather(gradient.indices, order)
    runs = tf.cumsum(tf.cast(indices != tf.concat([indices[:1], indices], 0)[:-1], "int32"))
    firsts = tf.gather(tf.math.unsorted_segment_min(order, runs, count), runs)
    firsts = tf.gather(firsts, tf.math.invert_permutation(order))
    totals = tf.math.unsorted_segment_sum(gradient.values, firsts, count)
    return tf.IndexedSlices(totals, gradient.indices, gradient.dense_shape), firsts


BACKEND = TensorFlowBackend()
