"""The optimizer that applies the one formula, and the path that a gradient takes to it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras

from keras_ssm.backends import Tensor, Variable, backend, is_trained, wide
from keras_ssm.backends.base import Rewrite
from keras_ssm.formula import Formula
from keras_ssm.probe import Probe
from keras_ssm.rules import FirstMoment, Gradient, One, SecondMoment, Step, Switch
from keras_ssm.rules.base import register
from keras_ssm.rules.first import moving_mean
from keras_ssm.stateful import StatefulOptimizer

Scalars = dict[str, Tensor]


class _Plan:
    """The formula with the scalars of one update, for weights of one dtype."""

    def __init__(self, formula: Formula, scalars: Scalars, dtype: str) -> None:
        values = {name: backend.cast(value, dtype) for name, value in scalars.items()}
        self.formula = formula.bind(values)
        self._step = Step(values["learning_rate"], values["iteration"])
        self._shared = backend.reusable(functools.partial(self._advance, self._step))
        self._slots, self._indexed = list(formula.slots()), formula.indexed

    def step(self, index: int) -> Step:
        """Return what the rules see for the weight at `index`."""
        return dataclasses.replace(self._step, index=index) if self._indexed else self._step

    def advance(self, index: int) -> Rewrite:
        """Return the map from that weight, its slots and its gradient to the new values."""
        return functools.partial(self._advance, self.step(index)) if self._indexed else self._shared

    def _advance(self, step: Step, weight: Tensor, *tensors: Tensor) -> list[Tensor]:
        *slots, gradient = tensors
        state = dict(zip(self._slots, slots, strict=True))
        weight, new = self.formula(weight, state, gradient, step)
        return [weight, *(new[name] for name in self._slots)]

    def decay(self, weight_decay: float, weight: Tensor) -> list[Tensor]:
        weight -= self._step.once("decay", lambda: self._step.rate * weight_decay) * weight
        return [weight]


class _Plans(dict[str, _Plan]):
    """The plans of one update, made when a dtype first needs one."""

    def __init__(self, formula: Formula, scalars: Scalars) -> None:
        self.formula, self.scalars = formula, scalars

    def __missing__(self, dtype: str) -> _Plan:
        return self.setdefault(dtype, _Plan(self.formula, self.scalars, dtype))


@dataclasses.dataclass
class _Scratch:
    """What is not state. As plain attributes, Keras and TensorFlow would try to track these."""

    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)
    plans: _Plans | None = None
    probe: Probe | None = None


@register
class Composed(StatefulOptimizer):
    """The step `θ ← θ − m / sqrt(v + ε)` for any first moment m, second moment v and switch.

    Example:
        ```python
        from keras_ssm import Composed, rules

        nesterov_ssm = Composed(0.05, first=rules.LookAheadVelocity(0.9), switch=rules.Radius(30))
        ```

    Args:
        learning_rate: A number, a Keras schedule, or a function without arguments.
        first: The rule for m. Defaults to `rules.Gradient()`.
        second: The rule for v. Defaults to `rules.One()`.
        switch: The rule that drops the first moment's memory, or None to keep it always.
        **kwargs: The arguments of every Keras optimizer: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.
    """

    def __init__(
        self,
        learning_rate: Any,
        first: FirstMoment | None = None,
        second: SecondMoment | None = None,
        switch: Switch | None = None,
        **kwargs: Any,
    ) -> None:
        first = Gradient() if first is None else first
        second = One() if second is None else second
        super().__init__(learning_rate, Formula(first, second, switch), **kwargs)
        self._scratch = _Scratch()

    @property
    def first(self) -> FirstMoment:
        """The rule for m, with its current settings."""
        return self._current_formula().first

    @property
    def second(self) -> SecondMoment:
        """The rule for v, with its current settings."""
        return self._current_formula().second

    @property
    def switch(self) -> Switch | None:
        """The switch, with its current settings."""
        return self._current_formula().switch

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._rule_config()

    def _rule_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(dict(vars(self._current_formula())))

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Apply the formula to one weight."""
        plans = self._scratch.plans
        if plans is None or learning_rate is not plans.scalars["learning_rate"]:
            plans = _Plans(self._formula, self._scalars() | {"learning_rate": learning_rate})
            gradient = backend.gradient(gradient, variable, self._formula.sparse)
        plan, state = plans[wide(variable.dtype)], [variable, *self._slots(variable).values()]
        advance = plan.advance(self._index(variable))
        backend.rewrite(advance, state, [gradient], plan.formula.elementwise)

    @backend.plain
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        """Update the weights from gradients, which may be sparse or None."""
        grads = list(grads)
        weights = self._weights() if trainable_variables is None else list(trainable_variables)
        if len(grads) == len(weights):
            keep_rows = self._formula.sparse and not self.gradient_accumulation_steps
            grads = [
                None if g is None else backend.gradient(g, weight, keep_rows)
                for g, weight in zip(grads, weights, strict=True)
            ]
        elif trainable_variables is not None:
            raise ValueError(
                "Each weight needs one gradient or None. "
                f"Received: {len(grads)} gradients for {len(weights)} weights"
            )
        super().apply(grads, None if trainable_variables is None else weights)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, set the weights to their averages, unless nothing was averaged yet."""
        if self.use_ema and self.built and int(keras.ops.convert_to_numpy(self.iterations)):
            for weight, average in self._averages(var_list):
                weight.assign(backend.cast(average, weight.dtype))

    def watch(self) -> Probe:
        """Count the switch's decisions in steps traced from now on, for `SwitchMonitor`."""
        self._scratch.probe = Probe()
        return self._scratch.probe

    def unwatch(self) -> None:
        """Leave the counting out of steps traced from now on."""
        self._scratch.probe = None

    # Keras's own path clips before it sums over replicas, cannot accumulate on several, and
    # averages weights on every micro-batch. This one sums first and then acts as one device.

    def _advance(self, grads: list[Tensor], variables: list[Variable]) -> None:
        if probe := self._scratch.probe:
            probe.prepare(self._weights())
        path = self._accumulate if self.gradient_accumulation_steps else self._update
        backend.on_replicas(lambda summed: path(summed, variables), grads, self._state())

    def _accumulate(self, grads: list[Tensor], weights: list[Variable]) -> None:
        steps, totals = self.gradient_accumulation_steps, self._ledger.slots["gradient_accumulator"]
        self._fuse(self._add_gradients, weights, grads, {})
        present = {self._index(weight) for weight in weights}
        absent = [w for i, w in enumerate(self._weights()) if i not in present and is_trained(w)]

        def update() -> None:
            sums = [totals[self._index(weight)] for weight in (*weights, *absent)]
            self._update([backend.cast(x, x.dtype) / steps for x in sums], weights, absent)
            for total in sums:
                total.assign(keras.ops.zeros(total.shape, total.dtype))

        batches = keras.ops.convert_to_tensor(self._batches())
        backend.when(keras.ops.equal((batches + 1) % steps, 0), update, self._state())

    def _update(
        self, grads: list[Tensor], weights: list[Variable], absent: Sequence[Variable] = ()
    ) -> None:
        """Take one step. `grads` also covers `absent`, whose last micro-batch gave None."""
        if self.clipnorm or self.clipvalue or self.global_clipnorm:
            grads = backend.clip(self._clip, grads)
        grads, earlier = grads[: len(weights)], grads[len(weights) :]
        scalars = self._scalars()
        if probe := self._scratch.probe:
            samples = self._fuse(self._observe, weights, grads, scalars)
            probe.record([self._index(weight) for weight in weights], samples)
        self._fuse(self._step, weights, grads, scalars)
        for weight, gradient in zip(absent, earlier, strict=True):

            def step(weight: Variable = weight, gradient: Tensor = gradient) -> None:
                self._fuse(self._step, [weight], [gradient], scalars)

            backend.when(keras.ops.any(keras.ops.not_equal(gradient, 0)), step, self._state())
        if self.use_ema:
            averaged = [weight for weight, _ in self._averages(self._weights())]
            counts = [scalars["iteration"]] * len(averaged)
            self._fuse(self._average, averaged, counts, {})

    def _fuse(
        self, function: Any, weights: list[Variable], inputs: list[Tensor], scalars: Scalars
    ) -> Sequence[Tensor]:
        return backend.fuse(function, weights, inputs, scalars, self._scratch.compiled)

    def _add_gradients(self, weights: list[Variable], grads: list[Tensor], _: Scalars) -> None:
        for weight, gradient in zip(weights, grads, strict=True):
            total = self._ledger.slots["gradient_accumulator"][self._index(weight)]
            backend.rewrite(lambda total, gradient: [total + gradient], [total], [gradient])

    def _step(self, weights: list[Variable], grads: list[Tensor], scalars: Scalars) -> None:
        plans = self._scratch.plans = _Plans(self._formula, scalars)
        try:
            for weight, gradient in zip(weights, grads, strict=True):
                if self.weight_decay and self._decays(weight):
                    decay = functools.partial(plans[wide(weight.dtype)].decay, self.weight_decay)
                    backend.rewrite(decay, [weight])
                self.update_step(gradient, weight, scalars["learning_rate"])
        finally:
            self._scratch.plans = None

    def _average(self, weights: list[Variable], counts: list[Tensor], _: Scalars) -> None:
        count, period = counts[0], self.ema_overwrite_frequency
        later = count > 1
        due = period and keras.ops.equal(count % period, 0)

        def average(mean: Tensor, weight: Tensor) -> list[Tensor]:
            mean = backend.where(later, moving_mean(mean, weight, self.ema_momentum), weight)
            return [mean, backend.where(due, mean, weight)] if period else [mean]

        for weight, mean in self._averages(weights):
            backend.rewrite(average, *(([mean, weight], []) if period else ([mean], [weight])))

    def _observe(self, weights: list[Variable], grads: list[Tensor], scalars: Scalars) -> list[Any]:
        plans = _Plans(self._formula, scalars)
        return [
            Probe.observe(
                plan.formula, plan.step(self._index(weight)), self._slots(weight), gradient
            )
            for weight, gradient in zip(weights, grads, strict=True)
            for plan in [plans[wide(weight.dtype)]]
        ]

    def _scalars(self) -> Scalars:
        """Return the rate, the number t of this update, and the live settings."""
        values = {"learning_rate": self.learning_rate}
        for rule in self._formula.rules:
            values |= {name: self._live_value(rule, name) for name in rule.live}
        dtype = "float64" if self._has_float64() else "float32"
        scalars = {name: backend.cast(value, dtype) for name, value in values.items()}
        return scalars | {"iteration": keras.ops.convert_to_tensor(self.iterations) + 1}

    def _has_float64(self) -> bool:
        return any(weight.dtype == "float64" for weight in self._weights())

    def _slots(self, weight: Variable) -> dict[str, Variable]:
        index = self._index(weight)
        return {name: self._ledger.slots[name][index] for name in self._formula.slots()}

    def _averages(self, weights: Sequence[Variable]) -> list[tuple[Variable, Variable]]:
        means = self._ledger.slots["average"]
        return [(weight, means[self._index(weight)]) for weight in weights if is_trained(weight)]

    def _state(self) -> list[Variable]:
        return self._weights() + self.variables
