"""Array operations on TensorFlow."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_ssm.backends.base.arrays import Arrays, Result
from keras_ssm.backends.base.types import Shape, Tensor, Variable


def native(variable: Variable) -> Variable:
    """Return the `tf.Variable` behind a Keras variable, and anything else as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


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
        return tf.matmul(a, b, transpose_a, transpose_b)

    def qr(self, x: Tensor) -> Tensor:
        return tf.linalg.qr(x)[0]

    def cond(
        self, condition: Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        return tf.cond(condition, then, otherwise)

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        fixed = anchor.shape.is_fully_defined() and not tf.config.get_visible_devices("GPU")
        return self._depend(anchor, value) if fixed else value
