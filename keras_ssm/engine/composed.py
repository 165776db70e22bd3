"""The optimizer that applies the one formula."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import ActiveRunner, Tensor, Variable, arrays, storage
from keras_ssm.backends.base.types import Scalars
from keras_ssm.engine.program import COUNT, DECAY, RATE, Program
from keras_ssm.engine.settings import Rate
from keras_ssm.engine.state import WithState
from keras_ssm.engine.update import Observer, Update
from keras_ssm.rules import FirstMoment, Gradient, One, SecondMoment, Switch
from keras_ssm.rules.base import register
from keras_ssm.rules.formula import AVERAGE, Formula


@register
class Composed(WithState):
    """The step that a first moment m, a second moment and a switch make together.

    With most second moments, it is `θ ← θ − m / sqrt(v + ε)`.

    Example:
        ```python
        from keras_ssm import Composed, rules

        nesterov_ssm = Composed(0.05, first=rules.LookAheadVelocity(0.9), switch=rules.Radius(30))
        ```

    Args:
        learning_rate: A number, a Keras schedule, or a function without arguments.
        first: The rule for m. Defaults to `rules.Gradient()`.
        second: The rule that preconditions m. Defaults to `rules.One()`.
        switch: The rule that drops the first moment's memory, or None to keep it always.
        lazy: Whether rows without a gradient rest, with all their state. For embedding tables.
        jit_compile: Whether, on TensorFlow, the update may use XLA in a step that does not.
        **kwargs: The arguments of every Keras optimizer: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm`, `use_ema`, `ema_momentum`, `ema_overwrite_frequency`,
            `loss_scale_factor`, `gradient_accumulation_steps` and `name`.
    """

    def __init__(
        self,
        learning_rate: Rate,
        first: FirstMoment | None = None,
        second: SecondMoment | None = None,
        switch: Switch | None = None,
        *,
        lazy: bool = False,
        jit_compile: bool = True,
        **kwargs: Any,
    ) -> None:
        first = Gradient() if first is None else first
        second = One() if second is None else second
        super().__init__(learning_rate, Formula(first, second, switch), lazy, jit_compile, **kwargs)
        self._runner = ActiveRunner()
        self._observer: Observer | None = None

    @property
    def first(self) -> FirstMoment:
        """The rule for m, with its current settings."""
        return self._current_formula().first

    @property
    def second(self) -> SecondMoment:
        """The rule that preconditions m, with its current settings."""
        return self._current_formula().second

    @property
    def switch(self) -> Switch | None:
        """The switch, with its current settings."""
        return self._current_formula().switch

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._rule_config()

    def _rule_config(self) -> dict[str, Any]:
        rules = {name: getattr(self, name) for name in ("first", "second", "switch")}
        return keras.saving.serialize_keras_object(rules)

    @ActiveRunner.plain
    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Update the weights from gradients, which may be sparse or None."""
        grads = list(grads)
        weights = self._built_on() if trainable_variables is None else list(trainable_variables)
        if len(grads) == len(weights):
            dtype = self._layout.dtype if self.built else "float64"
            grads = self._runner.gradients(grads, weights, self._keeps_rows(), dtype)
        elif trainable_variables is not None:
            raise ValueError(
                "Each weight needs one gradient or None. "
                f"Received: {len(grads)} gradients for {len(weights)} weights"
            )
        super().apply(grads, None if trainable_variables is None else weights)
        self._runner.counted(self._batches())

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Apply the formula to one weight, without clipping, weight decay or SSM's guard.

        `apply` calls this only if a subclass overrides it, after it has clipped, guarded and
        decayed. A first moment that `takes_decay` gets the decay here.
        """
        decayed = not self._formula.first.takes_decay
        scalars = {k: x for k, x in self._scalars().items() if not (decayed and k == DECAY)}
        scalars[RATE] = arrays.cast(learning_rate, self._layout.dtype)
        gradient = self._runner.gradient(gradient, variable, self._keeps_rows())
        self._update().step({self._index(variable): gradient}, scalars)

    def watch(self, observer: Observer | None) -> None:
        """Show `observer` the steps that are traced from now on. None ends that."""
        self._observer = observer

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, set the weights to their averages, unless nothing was averaged yet."""
        if self.use_ema and self.built and int(keras.ops.convert_to_numpy(self.iterations)):
            for weight in var_list:
                if (mean := self.slots_of(weight).get(AVERAGE)) is not None:
                    # JAX donates a weight's array to the next step, so the two must not share one.
                    weight.assign(keras.ops.copy(arrays.cast(mean, weight.dtype)))

    def swap_averages(self, keep_weights: bool = False) -> None:
        """Exchange the weights and their averages. Doing it twice loses no bit of either."""
        for unit in self._layout.units:
            if (mean := unit.slots.get(AVERAGE)) is not None:
                weight, average = storage.read(unit.weight), storage.read(mean)
                exact = self._layout.swapped.pop(unit.members[0], None)
                if exact is not None and np.array_equal(exact.astype(weight.dtype), weight):
                    weight = exact
                elif average.dtype != weight.dtype and not keep_weights:
                    self._layout.swapped[unit.members[0]] = average
                if not keep_weights:
                    storage.restore(unit.weight, average)
                storage.restore(mean, weight.astype(average.dtype))

    def _advance(self, grads: list[Tensor], variables: list[Variable]) -> None:
        by_position = dict(zip(map(self._index, variables), grads, strict=True))
        self._update().apply(by_position, self.gradient_accumulation_steps, self._ends_period)

    def _update(self) -> Update:
        overridden = type(self).update_step is not Composed.update_step
        self._runner.xla = self._allows_xla()
        return Update(
            Program(self._layout.constants, self._runner, self._known()),
            self._layout.units,
            self._scalars,
            lambda: self._built_on() + self.variables,
            self._clipped if self.clipnorm or self.clipvalue or self.global_clipnorm else None,
            self.update_step if overridden else None,
            self._observer,
            starts_guarded=getattr(self._formula.guard, "threshold", None) == "auto",
            model=self.model_slots,
            rate=self._rate_variable(),
        )

    def _keeps_rows(self) -> bool:
        return (self.lazy or self._formula.promises.sparse) and not self.gradient_accumulation_steps

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        return arrays.clip_all(grads, self.clipvalue) if self.clipvalue else self._clip(grads)

    def _ends_period(self) -> Tensor:
        batches = self._runner.known(self._batches())
        batches = keras.ops.convert_to_tensor(self._batches()) if batches is None else batches
        return (batches + 1) % self.gradient_accumulation_steps == 0

    def _scalars(self) -> Scalars:
        """Return the rate, the number t of this update, the live settings and the decay."""
        values = {RATE: self.learning_rate} | {x: self._live_value(x) for x in self._formula.live}
        if self.weight_decay:
            values[DECAY] = self.weight_decay
        dtype = self._layout.dtype
        scalars = {name: arrays.whole(arrays.cast(x, dtype)) for name, x in values.items()}
        return scalars | {COUNT: arrays.whole(keras.ops.convert_to_tensor(self.iterations)) + 1}

    def _known(self) -> dict[str, float]:
        variables, read = self._ledger.scalars, self._runner.known
        found = {x: read(variables[x]) if x in variables else math.nan for x in self._formula.live}
        if (batches := read(self._batches())) is not None:
            found[COUNT] = batches // (self.gradient_accumulation_steps or 1) + 1
        return {name: value for name, value in found.items() if value is not None}
