"""Running a step on JAX."""

from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.experimental import sparse

from keras_ssm.backends.base.runner import DEVICE_PIECE, Runner
from keras_ssm.backends.base.types import Descent, Rewrite, Tensor, Variable, wide
from keras_ssm.backends.jax.arrays import JaxArrays


class JaxRunner(Runner):
    arrays = JaxArrays()

    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        if isinstance(gradient, sparse.JAXSparse):
            gradient = gradient.todense()
        return self.arrays.cast(gradient, wide(weight.dtype))

    def stack_limit(self, descent: Descent) -> int:
        return 0 if jax.default_backend() == "cpu" else DEVICE_PIECE

    def mapped(self, function: Rewrite) -> Rewrite:
        return jax.vmap(function)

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
