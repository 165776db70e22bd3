"""One training run from one compiled JAX step, which all rates and seeds of an optimizer share."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax import numpy as jnp

from keras_ssm.experiments.data import Data, Split, batches
from keras_ssm.experiments.study.workloads import Task, Workload

CHECKS = 10
_SCORED_AT_ONCE = 500

Arrays = list[Any]
# From the optimizer's state, the gradients, the weights and a setting, to new weights and state.
Update = Callable[[Any, Arrays, Arrays, Any], tuple[Arrays, Any]]


class Trainer:
    """Trains and scores one workload. A seed fixes the first weights and the order of batches."""

    def __init__(self, workload: Workload, task: Task) -> None:
        self.workload, self.task = workload, task
        self._models: dict[int, keras.Model] = {}
        self._outputs = jax.jit(functools.partial(self._call, training=False))

    def model(self, seed: int) -> keras.Model:
        """Return the untrained network of a seed."""
        if seed not in self._models:
            keras.utils.set_random_seed(seed)
            self._models[seed] = self.task.build()
        return self._models[seed]

    def compile(self, update: Update) -> Callable[..., Any]:
        """Return the step that `run` takes."""

        def step(carry: Any, x: Any, y: Any, setting: Any) -> Any:
            weights, others, state = carry
            gradient = jax.value_and_grad(self._loss, has_aux=True)
            (loss, others), grads = gradient(weights, others, x, y)
            weights, state = update(state, grads, weights, setting)
            return (weights, others, state), loss

        self.model(0)  # A model cannot be built while JAX traces.
        # Not a `lax.scan`, inside which XLA for CPUs runs convolutions several times slower.
        return jax.jit(step, donate_argnums=0)

    def run(
        self,
        step: Callable[..., Any],
        state: Any,
        settings: np.ndarray,
        seed: int,
        test: bool = False,
        scored: Callable[[Arrays, Any], Arrays] = lambda weights, _: weights,
        curve: bool = True,
    ) -> tuple[list[float], float]:
        """Return a run's errors, which end in infinity if it blew up, and its processor seconds.

        The seconds leave out scoring, and the first step, which may compile.

        Args:
            settings: What the update gets in each step.
            test: Whether to score on the test split, or on validation.
            scored: Gives the weights to score, from the trained ones and the state.
            curve: Whether to score `CHECKS` times, or at the end alone.
        """
        errors: list[float] = []
        model = self.model(seed)
        kinds = (model.trainable_variables, model.non_trainable_variables)
        carry = jax.tree.map(jnp.array, (*([x.value for x in kind] for kind in kinds), state))
        split = self.task.test if test else self.task.validation
        plan = zip(self.batches(seed), settings.astype("float32"), strict=False)
        seconds = start = 0.0
        for number, ((x, y), setting) in enumerate(plan, 1):
            carry, loss = step(carry, x, y, setting)
            weights, others, state = carry
            checked = number % (len(settings) // CHECKS) == 0
            if number == 1 or checked:
                jax.block_until_ready(carry)
                seconds += time.process_time() - start if number > 1 else 0.0
                if not math.isfinite(loss):
                    return [*errors, math.inf], seconds
                if checked and (curve or number == len(settings)):
                    errors.append(self._error(scored(weights, state), others, split))
                start = time.process_time()
        return errors, seconds

    def batches(self, seed: int) -> Iterator[tuple[Any, ...]]:
        """Yield each step's inputs and targets: one shuffled pass over the data after another."""
        task, size = self.task, self.workload.batch_size
        if task.augment:
            data = Data("", task.train, task.validation, augment=True)
            for epoch in itertools.count():
                found = batches.training(data, size, seed, epoch)
                yield from (found[i] for i in range(len(task.train) // size))
        steps, count, random = self.workload.steps, len(task.train), np.random.default_rng(seed)
        passes = [random.permutation(count) for _ in range(math.ceil(steps * size / count))]
        for t, rows in enumerate(np.concatenate(passes)[: steps * size].reshape(steps, size)):
            split = task.later if task.later and t >= (self.workload.turn or 0) else task.train
            yield split.x[rows], split.y[rows]

    def guessing_error(self, test: bool) -> float:
        """Return the error of the best constant answer."""
        split = self.task.test if test else self.task.validation
        return self.task.objective.guessing_error(split.y)

    def _call(self, weights: Arrays, others: Arrays, x: Any, training: bool) -> Any:
        """Return the outputs, the sum of the network's penalties, and its untrained variables."""
        outputs, others, penalties = self.model(0).stateless_call(
            weights, others, x, training=training, return_losses=True
        )
        return outputs, sum(penalties), others

    def _loss(self, weights: Arrays, others: Arrays, x: Any, y: Any) -> Any:
        outputs, penalty, others = self._call(weights, others, x, training=True)
        return jnp.mean(self.task.objective.loss(y, outputs)) + penalty, others

    def _error(self, weights: Arrays, others: Arrays, split: Split) -> float:
        parts = np.array_split(split.x, math.ceil(len(split) / _SCORED_AT_ONCE))
        found, penalties = zip(*(self._outputs(weights, others, x)[:2] for x in parts), strict=True)
        outputs, penalty = np.concatenate(found), float(np.mean(penalties))
        if not (np.isfinite(outputs).all() and math.isfinite(penalty)):
            return math.inf
        return self.task.objective.error(split.y, outputs, penalty)
