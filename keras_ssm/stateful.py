"""The half of the engine that holds state: settings, slots, saving and loading."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm import (
    checks,
    internals,
    wrappers,  # noqa: F401 (it mends Keras's wrappers)
)
from keras_ssm.backends import Tensor, Variable, backend, path_of, wide
from keras_ssm.exclusions import Exclusions
from keras_ssm.formula import Formula
from keras_ssm.ledger import Ledger
from keras_ssm.rules.base import LIVE_SETTINGS, Rule, Schedule

# A compiled step holds these as constants. Those that make slots are fixed from the start.
_FIXED = ("use_ema", "gradient_accumulation_steps", "first", "second", "switch")
_FIXED_ONCE_BUILT = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "loss_scale_factor",
    "ema_momentum",
    "ema_overwrite_frequency",
)


def _checked_rate(rate: Any) -> Any:
    if callable(rate):
        return rate
    return checks.NON_NEGATIVE.check("learning_rate", rate, ", a Keras schedule or a function")


class StatefulOptimizer(internals.Optimizer):
    """An optimizer whose settings and slots are those of a formula."""

    built: bool

    def __init__(self, learning_rate: Any, formula: Formula, **kwargs: Any) -> None:
        formula.check()
        exclusions = Exclusions(**kwargs.pop("weight_decay_exclusions", {}))
        super().__init__(_checked_rate(learning_rate), **checks.base_arguments(kwargs))
        own_slots = {
            "average": self.use_ema,
            "gradient_accumulator": self.gradient_accumulation_steps,
        }
        if taken := sorted(own_slots.keys() & formula.slots().keys()):
            raise ValueError(f"Keras uses the slot names {list(own_slots)}. Received: {taken}")
        initial = {name: 0.0 for name, used in own_slots.items() if used} | formula.slots()
        self._exclusions = exclusions
        # Behind a function, because Keras would adopt a list of variables as optimizer state.
        self._excluded: Callable[[], list[Variable]] = list
        self._ledger = Ledger(self.name, initial)
        self._ledger.scalars["iteration"] = self._batches()
        if (rate := self._rate_variable()) is not None:
            self._ledger.scalars["learning_rate"] = rate
        for rule in formula.rules:
            for name in rule.live:
                if not isinstance(getattr(rule, name), Schedule):
                    start = keras.initializers.Constant(rule.encoded(name))
                    self._ledger.scalars[name] = self.add_variable(
                        (), start, keras.config.floatx(), name=name
                    )
        self._formula = formula

    # Settings

    def __getattr__(self, name: str) -> Any:
        rule = self._rule_with(name)
        if rule is None:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        if name in rule.live:
            return rule.decode(name, self._number(self._live_value(rule, name)))
        return vars(rule)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        rule = self._rule_with(name)
        if rule and name in rule.live:
            return self._set_live(rule, name, value)
        if "_formula" not in vars(self):
            return super().__setattr__(name, value)
        if name == "learning_rate":
            return self._set_rate(value)
        if not rule and name in LIVE_SETTINGS:
            raise AttributeError(f"{type(self).__name__} has no setting `{name}`.")
        if rule or name in _FIXED or (self.built and name in _FIXED_ONCE_BUILT):
            if value != getattr(self, name):
                raise AttributeError(
                    f"`{name}` can no longer change, because a compiled step would ignore it. "
                    f"Pass it to a new optimizer. Received: {name}={value!r}"
                )
            return None
        if name in _FIXED_ONCE_BUILT:
            value = checks.base_arguments({"use_ema": self.use_ema, name: value})[name]
        return super().__setattr__(name, value)

    def _rule_with(self, setting: str) -> Rule | None:
        formula = vars(self).get("_formula")
        if formula is None or setting.startswith("_"):
            return None
        rules = sorted(formula.rules, key=lambda rule: setting not in rule.live)
        return next((rule for rule in rules if setting in vars(rule)), None)

    def _live_value(self, rule: Rule, name: str) -> Tensor:
        if name in self._ledger.scalars:
            return self._attached(name)
        return getattr(rule, name)(self._attached("iteration"))

    def _set_live(self, rule: Rule, name: str, value: Any) -> None:
        if name not in self._ledger.scalars or isinstance(value, Schedule):
            raise AttributeError(
                f"A schedule for `{name}` is given at construction and stays. "
                f"Received: {name}={value!r}"
            )
        if keras.ops.is_tensor(value):
            value = self._number(value)
        self._attached(name).assign(dataclasses.replace(rule, **{name: value}).encoded(name))

    def _set_rate(self, value: Any) -> None:
        variable = self._rate_variable()
        if callable(value) and not self.built:
            self._ledger.scalars.pop("learning_rate", None)
        elif callable(value) or variable is None:
            raise AttributeError(
                "A schedule for `learning_rate` is given before the optimizer is built, and "
                f"stays. Received: learning_rate={value!r}"
            )
        else:
            self._attached("learning_rate")
            value = _checked_rate(value) if isinstance(value, numbers.Number) else value
        super().__setattr__("learning_rate", value)

    def _attached(self, name: str) -> keras.Variable:
        variable = self._ledger.scalars[name]
        if internals.is_detached(variable):
            raise RuntimeError(
                "During an epoch on JAX, reach the optimizer through `self.model.optimizer` in "
                "each call of the callback. A reference kept from earlier has no state."
            )
        return variable

    @staticmethod
    def _number(value: Tensor) -> float:
        """Return the shortest decimal that has this value, so that 0.9 reads back as 0.9."""
        return float(str(keras.ops.convert_to_numpy(value)[()]))

    def _current_formula(self) -> Formula:
        """Return the rules with the values that their live settings have now."""
        return self._formula.bind(
            {
                name: getattr(self if name in self._ledger.scalars else rule, name)
                for rule in self._formula.rules
                for name in rule.live
            }
        )

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exclude weights from weight decay, as in Keras. The exclusions are saved too."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        if isinstance(var_names, str):
            checks.refuse("var_names", var_names, "a list of strings")
        given = list(var_list or ())
        self._exclusions = Exclusions(
            list(var_names or ()), [path_of(v) for v in given if v.trainable]
        )
        self._excluded = lambda: given

    # Slots

    def add_variable(
        self, shape: Any, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any
    ) -> keras.Variable:
        """Add a variable, in float32 where Keras asks for half precision."""
        if dtype is not None and keras.backend.is_float_dtype(dtype):
            dtype = wide(dtype)
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Add a slot with the shape, device and layout of a weight."""
        with backend.creating(reference_variable):
            return super().add_variable_from_reference(reference_variable, name, initializer)

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the slots of the rules for each of `variables`."""
        if self.built:
            return
        variables = list(variables)
        for variable in variables:
            if not keras.backend.is_float_dtype(variable.dtype):
                raise ValueError(
                    "Only real floating-point weights can be trained. "
                    f"Received: '{path_of(variable)}' of dtype {variable.dtype}"
                )
        backend.check_placement([*variables, self._batches()])
        self._ledger.check_waiting(variables)
        with backend.creating():
            if self._exclusions and variables:
                excluded = self._exclusions.resolve(variables, self._excluded())
                super().exclude_from_weight_decay(excluded, self._exclusions.names)
            super().build(variables)
            slots = self._keras_slots()
            for name, value in self._formula.slots().items():
                initializer = keras.initializers.Constant(value) if value else "zeros"
                slots[name] = self.add_optimizer_variables(variables, name, initializer)
            self._ledger.add_slots(slots)
            self._finish_deferred_restore()

    # Saving and loading

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if (rate := self._rate_variable()) is not None:
            config["learning_rate"] = self._number(rate)
        if self._exclusions:
            config["weight_decay_exclusions"] = dataclasses.asdict(self._exclusions)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        return cls(**keras.saving.deserialize_keras_object(dict(config), custom_objects))

    def save_own_variables(self, store: Any) -> None:
        self._ledger.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._ledger.load(store, required=self._state_is_due)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Set all of `self.variables`. Before `build`, the values wait for their slots."""
        if self.built and not self._weights():
            # Keras's loader of legacy .h5 files builds the optimizer on an empty list.
            self.built = False
            self._ledger.forget_slots()
        self._ledger.load_list(weights)

    def _checkpoint_children(self) -> dict[str, Any]:
        return {"manifest": self._ledger.manifest} | self._ledger.variables()
