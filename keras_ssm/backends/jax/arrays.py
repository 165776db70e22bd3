"""Array operations on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
from jax import numpy as jnp

from keras_ssm.backends.base.arrays import Arrays, Result
from keras_ssm.backends.base.types import Shape, Tensor

_SMALL = 4096


class JaxArrays(Arrays):
    sqrt = staticmethod(jnp.sqrt)
    expm1 = staticmethod(jnp.expm1)
    exp = staticmethod(jnp.exp)
    reshape = staticmethod(jnp.reshape)
    stack = staticmethod(jnp.stack)
    sign = staticmethod(jnp.sign)
    maximum = staticmethod(jnp.maximum)
    minimum = staticmethod(jnp.minimum)
    log = staticmethod(jnp.log)

    def cast(self, x: Any, dtype: str) -> Tensor:
        return jnp.asarray(x.value if isinstance(x, keras.Variable) else x, dtype)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return jnp.where(condition, x, y)

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        key = jax.random.fold_in(jax.random.key(stream), count.astype("uint32"))
        return jax.random.uniform(key, like.shape, like.dtype)

    def sum_of_squares(self, tensors: Sequence[Tensor], dtype: str) -> Tensor:
        # Each sum is a kernel of its own, so the small ones become one.
        small = [x.ravel() for x in tensors if x.size <= _SMALL]
        parts = [x for x in tensors if x.size > _SMALL] + (
            [jnp.concatenate(small)] if small else []
        )
        return jnp.stack([jnp.sum(x * x).astype(dtype) for x in parts]).sum()

    def sum(self, x: Tensor, axes: Shape | None = None, keepdims: bool = False) -> Tensor:
        return jnp.sum(x, axes, keepdims=keepdims)

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        return jnp.pad(x, ((0, count), (0, 0)))

    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        return jnp.matmul(a, b, precision="highest")

    def qr(self, x: Tensor) -> Tensor:
        return jnp.linalg.qr(x)[0]

    def cond(
        self, condition: Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        if isinstance(condition, jax.core.Tracer):
            return jax.lax.cond(condition, then, otherwise)
        return super().cond(condition, then, otherwise)

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        return self._depend(anchor, value) if jax.default_backend() == "cpu" else value
