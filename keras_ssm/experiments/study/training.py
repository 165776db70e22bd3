"""One training run from one compiled JAX step, which all rates and seeds of an optimizer share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from keras_ssm.experiments.data import Split
from keras_ssm.experiments.study.workloads import Problem, Workload

WARM_UP = 0.05
_SCORED_AT_ONCE = 500

Arrays = list[Any]
# From the optimizer's state, the gradients, the weights and the rate, to new weights and state.
Update = Callable[[Any, Arrays, Arrays, Any], tuple[Arrays, Any]]


def schedule(steps: int, decay: bool = True) -> np.ndarray:
    """Return each step's share of the rate: a linear warm-up, and then a linear decay or none."""
    t, warm = np.arange(steps), math.ceil(WARM_UP * steps)
    return np.minimum((t + 1) / warm, (steps - t) / (steps - warm) if decay else 1.0)


class Trainer:
    """Trains and scores one workload. A seed fixes the first weights and the order of batches."""

    def __init__(self, workload: Workload, problem: Problem) -> None:
        self.workload, self.problem = workload, problem
        self._models: dict[int, keras.Model] = {}
        self._train = jax.device_put((problem.train.x, problem.train.y))
        self._outputs = jax.jit(functools.partial(self._call, training=False))

    def model(self, seed: int) -> keras.Model:
        """Return the untrained network of a seed."""
        if seed not in self._models:
            keras.utils.set_random_seed(seed)
            self._models[seed] = self.problem.build()
        return self._models[seed]

    def compile(self, update: Update) -> Callable[..., Any]:
        """Return the step that `run` takes."""

        def step(carry: Any, rows: Any, rate: Any, train: Any) -> Any:
            weights, others, state = carry
            gradient = jax.value_and_grad(self._loss, has_aux=True)
            (loss, others), grads = gradient(weights, others, *(x[rows] for x in train))
            weights, state = update(state, grads, weights, rate)
            return (weights, others, state), loss

        self.model(0)  # A model cannot be built while JAX traces.
        # Not a `lax.scan`, inside which XLA for CPUs runs convolutions several times slower.
        return jax.jit(step, donate_argnums=0)

    def run(
        self,
        step: Callable[..., Any],
        state: Any,
        rates: np.ndarray,
        seed: int,
        test: bool = False,
        scored: Callable[[Arrays, Any], Arrays] = lambda weights, _: weights,
        checks: int = 10,
    ) -> list[float]:
        """Return the errors of a run. They end in infinity if it blew up.

        Args:
            rates: The rate of each step.
            test: Whether to score once on the test split, or `checks` times on validation.
            scored: Gives the weights to score, from the trained ones and the state.
        """
        errors: list[float] = []
        model = self.model(seed)
        kinds = (model.trainable_variables, model.non_trainable_variables)
        carry = jax.tree.map(jnp.array, (*([x.value for x in kind] for kind in kinds), state))
        split = self.problem.test if test else self.problem.validation
        plan = zip(self.batches(seed), rates.astype("float32"), strict=True)
        for number, (rows, rate) in enumerate(plan, 1):
            carry, loss = step(carry, rows, rate, self._train)
            weights, others, state = carry
            if number % (len(rates) // checks) == 0:
                if not math.isfinite(loss):
                    return [*errors, math.inf]
                if number == len(rates) or not test:
                    errors.append(self._error(scored(weights, state), others, split))
        return errors

    def batches(self, seed: int) -> np.ndarray:
        """Return the rows of each step: one shuffled pass over the data after another."""
        shape, count = (self.workload.steps, self.workload.batch_size), len(self.problem.train)
        random, size = np.random.default_rng(seed), math.prod(shape)
        passes = [random.permutation(count) for _ in range(math.ceil(size / count))]
        return np.concatenate(passes)[:size].reshape(shape).astype("int32")

    def guessing_error(self, test: bool) -> float:
        """Return the error of the best constant answer."""
        y = (self.problem.test if test else self.problem.validation).y
        return float(y.std() if self.problem.regression else 1 - np.bincount(y).max() / len(y))

    def _call(self, weights: Arrays, others: Arrays, x: Any, training: bool) -> Any:
        return self.model(0).stateless_call(weights, others, x, training=training)

    def _loss(self, weights: Arrays, others: Arrays, x: Any, y: Any) -> Any:
        outputs, others = self._call(weights, others, x, training=True)
        if self.problem.regression:
            return jnp.mean(keras.losses.mean_squared_error(y, outputs)), others
        losses = keras.losses.sparse_categorical_crossentropy(y, outputs, from_logits=True)
        return jnp.mean(losses), others

    def _error(self, weights: Arrays, others: Arrays, split: Split) -> float:
        """Return the root mean square error, or the share of wrong classes."""
        parts = np.array_split(split.x, math.ceil(len(split) / _SCORED_AT_ONCE))
        outputs = np.concatenate([self._outputs(weights, others, x)[0] for x in parts])
        if not np.isfinite(outputs).all():
            return math.inf
        if self.problem.regression:
            return math.sqrt(np.mean((outputs.astype("float64") - split.y) ** 2))
        return float(np.mean(outputs.argmax(axis=1) != split.y))
