"""JAX: the whole step is already compiled, and state changes only through return values."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp
from jax.experimental import sparse

from keras_ssm.backends.base import Backend, Tally, Tensor, Variable, wide


class JaxBackend(Backend):
    sqrt = staticmethod(jnp.sqrt)
    expm1 = staticmethod(jnp.expm1)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return jnp.where(condition, x, y)

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        key = jax.random.fold_in(jax.random.key(stream), count.astype("uint32"))
        return jax.random.uniform(key, like.shape, like.dtype)

    def cast(self, x: Any, dtype: str) -> Tensor:
        return jnp.asarray(x.value if isinstance(x, keras.Variable) else x, dtype)

    def gradient(self, gradient: Any, variable: Variable, keep_rows: bool) -> Tensor:
        if isinstance(gradient, sparse.JAXSparse):
            gradient = gradient.todense()
        return self.cast(gradient, wide(variable.dtype))

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        return self._depend(anchor, value) if jax.default_backend() == "cpu" else value

    def when(self, condition: Tensor, action: Callable[[], None], state: list[Variable]) -> None:
        if not isinstance(condition, jax.core.Tracer):
            return super().when(condition, action, state)
        before = [variable.value for variable in state]

        def branch() -> list[Tensor]:
            with keras.StatelessScope(list(zip(state, before, strict=True))) as scope:
                action()
            return [scope.get_current_value(variable) for variable in state]

        after = jax.lax.cond(condition, branch, lambda: before)
        for variable, value in zip(state, after, strict=True):
            variable.assign(value)

    def tally(self, shape: tuple[int, int], beside: Variable) -> Tally:
        return _CallbackTally(shape)


class _CallbackTally(Tally):
    """Counts through a host callback: more optimizer variables would change saved files."""

    def add(self, rows: list[int], counts: Tensor) -> None:
        def receive(*parts: Tensor) -> None:
            Tally.add(self, rows, np.concatenate(parts))

        # XLA copies an argument of 100 KiB or more on another thread. With one core there is none,
        # and the callback would wait for ever.
        jax.debug.callback(receive, *jnp.array_split(counts, 1 + counts.size // 16_000))

    def take(self) -> np.ndarray:
        jax.effects_barrier()
        return super().take()


BACKEND = JaxBackend()
