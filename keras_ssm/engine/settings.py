"""An optimizer's settings: each change either reaches the step or raises."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import keras

from keras_ssm import checks
from keras_ssm.backends import Tensor
from keras_ssm.compat import hooks, internals
from keras_ssm.engine.named import NamedVariables, number
from keras_ssm.rules.base import Rule, Schedule
from keras_ssm.rules.formula import Formula

Rate: TypeAlias = float | Schedule | Callable[[], float]

# A compiled step holds these as constants. Those that make slots are fixed from the start.
_FIXED = ("use_ema", "gradient_accumulation_steps", "lazy", "first", "second", "switch")
_FIXED_ONCE_BUILT = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"),
    *("ema_momentum", "ema_overwrite_frequency", "jit_compile"),
)
# Names that some optimizer takes, so that setting one on another is a mistake.
_OF_SOME = (
    *("lr", "momentum", "nesterov", "threshold", "curvature", "probability", "epsilon", "rho"),
    *("beta_1", "beta_2", "amsgrad", "centered", "initial_accumulator_value", "block", "base_rate"),
)


def _checked_rate(rate: Any) -> Any:
    if callable(rate):
        return rate
    return checks.NON_NEGATIVE.check("learning_rate", rate, ", a Keras schedule or a function")


class WithSettings(internals.Optimizer):
    """An optimizer whose settings are those of a formula."""

    built: bool
    # The arguments of a named optimizer that chose its rules, and are no field of any.
    _choices: Mapping[str, Any] = {}

    def __init__(
        self, learning_rate: Rate, formula: Formula, lazy: bool, jit_compile: bool, **kwargs: Any
    ) -> None:
        formula.check()
        hooks.install()
        super().__init__(_checked_rate(learning_rate), **checks.base_arguments(kwargs))
        self.lazy = checks.flag("lazy", lazy)
        self.jit_compile = checks.flag("jit_compile", jit_compile)
        if lazy and not (formula.promises.elementwise and not formula.promises.indexed):
            checks.refuse("lazy", lazy, "False unless all rules are element-wise")
        scalars, given = {"iteration": self._batches()}, {"learning_rate": learning_rate}
        if (rate := self._rate_variable()) is not None:
            scalars["learning_rate"] = rate
        for rule in formula.rules:
            for name in rule.live:
                given[name] = rule.encoded(name)
                if not isinstance(given[name], Schedule):
                    start = keras.initializers.Constant(given[name])
                    scalars[name] = self.add_variable((), start, keras.config.floatx(), name=name)
        self._named = NamedVariables(self, formula, scalars, given)
        self._formula = formula

    def has_setting(self, name: str) -> bool:
        """Whether `name` is a setting of this optimizer's rules."""
        return self._rule_with(name) is not None or name in self._choices

    def answers_for(self, name: str) -> bool:
        """Whether `name` is a setting of this or some other optimizer, and so not a wrapper's."""
        return name in (*_FIXED, *_FIXED_ONCE_BUILT, *_OF_SOME) or self.has_setting(name)

    def __getattr__(self, name: str) -> Any:
        internals.refuse_tf_keras(name)
        rule = self._rule_with(name)
        if rule and name in rule.live:
            return rule.decode(name, number(self._live_value(name)))
        if rule or name in self._choices:
            return vars(rule)[name] if rule else self._choices[name]
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or "_formula" not in vars(self):
            return super().__setattr__(name, value)
        rule = self._rule_with(name)
        if rule and name in rule.live:
            return self._set_live(rule, name, value)
        if name == "learning_rate":
            return self._set_rate(value)
        if self.has_setting(name) or name in _FIXED or (self.built and name in _FIXED_ONCE_BUILT):
            if value != getattr(self, name):
                raise AttributeError(
                    f"`{name}` can no longer change, because a compiled step would ignore it. "
                    f"Pass it to a new optimizer. Received: {name}={value!r}"
                )
            return None
        if name in _OF_SOME and type(self).__module__.startswith("keras_ssm."):
            raise AttributeError(f"{type(self).__name__} has no setting `{name}`.")
        if name in _FIXED_ONCE_BUILT:
            value = self._checked_base(name, value)
        return super().__setattr__(name, value)

    def _checked_base(self, name: str, value: Any) -> Any:
        clips = ("clipnorm", "clipvalue", "global_clipnorm")
        others = [x for x in clips if x != name and getattr(self, x)]
        if name in clips and value is not None and others:
            checks.refuse(name, value, f"None while `{others[0]}` is set")
        return checks.base_arguments({"use_ema": self.use_ema, name: value})[name]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self._rate_variable() is not None:
            config["learning_rate"] = self._named.asked_rate()
        return config | ({"lazy": True} if self.lazy else {})

    def _rule_with(self, setting: str) -> Rule | None:
        formula = vars(self).get("_formula")
        if formula is None or setting.startswith("_"):
            return None
        rules = sorted(formula.rules, key=lambda rule: setting not in rule.live)
        return next((rule for rule in rules if setting in vars(rule)), None)

    def _live_value(self, name: str) -> Tensor:
        if name in self._named.scalars:
            return self._attached(name)
        return getattr(self._rule_with(name), name)(self._attached("iteration"))

    def _set_live(self, rule: Rule, name: str, value: Any) -> None:
        if name not in self._named.scalars or isinstance(value, Schedule):
            raise AttributeError(
                f"A schedule for `{name}` is given at construction and stays. "
                f"Received: {name}={value!r}"
            )
        if keras.ops.is_tensor(value):
            value = number(value)
        self._attached(name).assign(dataclasses.replace(rule, **{name: value}).encoded(name))

    def _set_rate(self, value: Any) -> None:
        variable = self._rate_variable()
        if callable(value) and not self.built:
            self._named.schedule("learning_rate", value)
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
        variable = self._named.scalars[name]
        if internals.is_detached(variable):
            raise RuntimeError(
                "During an epoch on JAX, reach the optimizer through `self.model.optimizer` in "
                "each call of the callback. A reference kept from earlier has no state."
            )
        return variable

    def _current_formula(self) -> Formula:
        """Return the rules with the values that their live settings have now."""
        return self._formula.bind(
            {
                name: getattr(self if name in self._named.scalars else rule, name)
                for rule in self._formula.rules
                for name in rule.live
            }
        )
