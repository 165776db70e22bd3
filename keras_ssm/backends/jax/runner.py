"""Running a step on JAX."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import keras
from jax import numpy as jnp
from jax.experimental import sparse

from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.runner import DEVICE_PIECE, Gradients, Runner, runs
from keras_ssm.backends.base.types import Function, Job, Tensor, Traits, Values, Variable, wide
from keras_ssm.backends.jax.arrays import JaxArrays

# The most elements of a stack on a CPU, where its copies cost more than it saves.
PIECE = 0


class _Single(Batch):
    arrays = JaxArrays()


class _Stack(_Single):
    """Like weights. Each source is a list."""

    def apply(self, job: Job, function: Function) -> Values:
        return super().apply(
            job, lambda traits, x: jax.vmap(functools.partial(function, traits))(x)
        )

    def read(self, name: str) -> Tensor:
        return jnp.stack([self.arrays.cast(x, self.traits.dtype) for x in self.sources[name]])

    def write(self, name: str, value: Tensor) -> None:
        for variable, part in zip(self.sources[name], jnp.unstack(value), strict=True):
            variable.assign(part.astype(variable.dtype))


class JaxRunner(Runner):
    arrays = _Single.arrays

    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        if isinstance(gradient, sparse.JAXSparse):
            gradient = gradient.todense()
        return self.arrays.cast(gradient, wide(weight.dtype))

    def single(self, members: list[int], traits: Traits, sources: Values) -> Batch:
        return _Single(members, traits, sources)

    def batches(self, job: Job, grads: Gradients, optional: frozenset[int]) -> list[Batch]:
        singles = super().batches(job, grads, optional)
        if not self.stackable:
            return singles
        alike = collections.defaultdict(list)
        for batch in singles:
            alike[batch.traits].append(batch)
        limit = PIECE if jax.default_backend() == "cpu" else DEVICE_PIECE
        return [_stacked(run) for batches in alike.values() for run in runs(batches, limit)]

    def traced(self, function: Function, traits: Traits) -> Function:
        compiled = jax.jit(functools.partial(function, traits))
        # An eager step would compile it anew each time.
        return lambda _, x: compiled(x) if _traces(x.values()) else function(traits, x)

    def when(
        self,
        condition: Tensor,
        action: Callable[[], Any],
        written: Iterable[Variable],
        read: Iterable[Variable] = (),
    ) -> None:
        if not _traces([condition]):
            return super().when(condition, action, written, read)
        written = list(written)
        before = [(x, x.value) for x in (*written, *read)]

        def branch() -> list[Tensor]:
            with keras.StatelessScope(before) as scope:
                action()
            return [scope.get_current_value(variable) for variable in written]

        self.assign(written, jax.lax.cond(condition, branch, lambda: [x.value for x in written]))


def _traces(tensors: Iterable[Tensor]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in tensors)


def _stacked(run: list[Batch]) -> Batch:
    if len(run) == 1:
        return run[0]
    sources = {name: [batch.sources[name] for batch in run] for name in run[0].sources}
    return _Stack([batch.members[0] for batch in run], run[0].traits, sources, stacked=True)
