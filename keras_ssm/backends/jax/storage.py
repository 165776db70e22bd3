"""Counters on JAX."""

import jax
import numpy as np
from jax import numpy as jnp

from keras_ssm.backends.base.storage import Storage, Tally
from keras_ssm.backends.base.types import Tensor, Variable


class JaxStorage(Storage):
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
