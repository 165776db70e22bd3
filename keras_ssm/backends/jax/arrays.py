"""Array operations on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import keras
from jax import numpy as jnp

from keras_ssm.backends.base.arrays import Arrays, Result
from keras_ssm.backends.base.types import Shape, Tensor


def _q(x: Tensor) -> Tensor:
    return jnp.linalg.qr(x)[0]


@jax.jit
@jax.custom_batching.sequential_vmap
def _q_in_turn(stack: Tensor) -> Tensor:
    return jax.lax.map(_q, stack)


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

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        return jnp.sum(x * y)

    def sum(self, x: Tensor, axes: Shape | None = None, keepdims: bool = False) -> Tensor:
        return jnp.sum(x, axes, keepdims=keepdims)

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        return jnp.pad(x, ((0, count), (0, 0)))

    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        return jnp.matmul(a, b, precision="highest")

    def qr(self, stacks: list[Tensor]) -> list[Tensor]:
        if jax.default_backend() == "cpu" and jax.local_device_count() > 1:
            # jaxlib hands a stack's matrices to the threads that also run the devices, and waits.
            # With as many devices as cores, no thread is left to take them.
            return [_q_in_turn(x.reshape(-1, *x.shape[-2:])).reshape(x.shape) for x in stacks]
        return list(map(_q, stacks))

    def cond(
        self, condition: Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        if isinstance(condition, jax.core.Tracer):
            return jax.lax.cond(condition, then, otherwise)
        return super().cond(condition, then, otherwise)

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        return self._depend(anchor, value) if jax.default_backend() == "cpu" else value
