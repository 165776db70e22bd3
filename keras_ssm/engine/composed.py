"""The optimizer that applies the one formula."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import Variable, arrays, storage
from keras_ssm.engine.settings import Rate
from keras_ssm.engine.update import WithUpdate
from keras_ssm.rules import FirstMoment, Gradient, One, SecondMoment, Switch
from keras_ssm.rules.base import register
from keras_ssm.rules.formula import AVERAGE, Formula


@register
class Composed(WithUpdate):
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

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """With `use_ema`, set the weights to their averages, unless nothing was averaged yet."""
        if self.use_ema and self.built and int(keras.ops.convert_to_numpy(self.iterations)):
            for weight in var_list:
                if (mean := self.slots_of(weight).get(AVERAGE)) is not None:
                    # JAX donates a weight's array to the next step, so the two must not share one.
                    weight.assign(keras.ops.copy(arrays.cast(mean, weight.dtype)))

    def swap_averages(self, keep_weights: bool = False) -> None:
        """Exchange the weights and their averages. Doing it twice loses no bit of either."""
        for i, unit in enumerate(self._layout.units):
            if (mean := unit.slots.get(AVERAGE)) is not None:
                weight, average = storage.read(unit.weight), storage.read(mean)
                exact = self._layout.swapped.pop(i, None)
                if exact is not None and np.array_equal(exact.astype(weight.dtype), weight):
                    weight = exact
                elif average.dtype != weight.dtype and not keep_weights:
                    self._layout.swapped[i] = average
                if not keep_weights:
                    storage.restore(unit.weight, average)
                storage.restore(mean, weight.astype(average.dtype))
