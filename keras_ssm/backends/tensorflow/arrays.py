"""Array operations on TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_ssm.backends.base.arrays import Arrays, Result
from keras_ssm.backends.base.types import Shape, Tensor, Variable


def native(variable: Variable) -> Variable:
    """Return the `tf.Variable` behind a Keras variable, and anything else as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def _pools(stacks: Sequence[Tensor]) -> list[list[int]]:
    """Pool stacks of matrices, the largest first, while padding at most triples their work."""
    pools, largest, spare = list[list[int]](), (None, 0), 0
    for i, x in sorted(enumerate(stacks), key=lambda x: (x[1].dtype.name, -x[1].shape[1])):
        count, size, _ = x.shape
        spare += count * (3 * size**3 - largest[1] ** 3)
        if spare < 0 or x.dtype is not largest[0]:
            largest, spare = (x.dtype, size), 2 * count * size**3
            pools.append([])
        pools[-1].append(i)
    return pools


class TensorFlowArrays(Arrays):
    sqrt = staticmethod(tf.sqrt)
    expm1 = staticmethod(tf.math.expm1)
    exp = staticmethod(tf.exp)
    reshape = staticmethod(tf.reshape)
    stack = staticmethod(tf.stack)
    sign = staticmethod(tf.sign)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
    log = staticmethod(tf.math.log)

    def cast(self, x: Any, dtype: str) -> Tensor:
        return tf.cast(tf.convert_to_tensor(native(x), dtype_hint=dtype), dtype)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        dtype = (x if tf.is_tensor(x) else y).dtype
        return tf.where(condition, tf.convert_to_tensor(x, dtype), tf.convert_to_tensor(y, dtype))

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        seed = tf.stack([stream, tf.cast(count, "int32")])
        return tf.random.stateless_uniform(like.shape, seed, dtype=like.dtype, alg="philox")

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * tf.nn.l2_loss(x) if x is y else tf.reduce_sum(x * y)

    def sum(self, x: Tensor, axes: Shape | None = None, keepdims: bool = False) -> Tensor:
        return tf.reduce_sum(x, axes, keepdims)

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        return tf.pad(x, ((0, count), (0, 0)))

    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        # For `tf.matmul`, oneDNN would keep generated code for each set of shapes.
        return tf.raw_ops.BatchMatMulV3(
            x=a, y=b, Tout=a.dtype, adj_x=transpose_a, adj_y=transpose_b
        )

    def qr(self, stacks: list[Tensor]) -> list[Tensor]:
        # XLA compiles a long loop for each QR, so matrices are padded to share a few. Rows and
        # columns of zeros after a matrix do not change its part of Q.
        flat, found = [tf.reshape(x, (-1, *x.shape[-2:])) for x in stacks], list(stacks)
        for pool in _pools(flat):
            size = flat[pool[0]].shape[1]
            padded = [tf.pad(flat[i], [(0, 0), *[(0, size - flat[i].shape[1])] * 2]) for i in pool]
            parts = tf.split(tf.linalg.qr(tf.concat(padded, 0))[0], [x.shape[0] for x in padded])
            for i, q in zip(pool, parts, strict=True):
                found[i] = tf.reshape(tf.slice(q, (0, 0, 0), flat[i].shape), stacks[i].shape)
        return found

    def cond(
        self, condition: Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        return tf.cond(condition, then, otherwise)

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        fixed = anchor.shape.is_fully_defined() and not tf.config.get_visible_devices("GPU")
        return self._depend(anchor, value) if fixed else value
