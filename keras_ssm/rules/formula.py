"""The one formula: a switch, a first moment and a second moment make a step."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import Form
from keras_ssm.rules.base import FirstMoment, Rule, SecondMoment, State, Switch
from keras_ssm.rules.first import Gradient, Velocity
from keras_ssm.rules.radius import Guard, Radius
from keras_ssm.rules.second import One
from keras_ssm.rules.step import Slot, Step, Upkeep

# The slots that Keras's own features keep.
AVERAGE, ACCUMULATOR = "average", "gradient_accumulator"


@dataclasses.dataclass(frozen=True)
class Formula:
    """Three rules that fit together."""

    first: FirstMoment
    second: SecondMoment
    switch: Switch | None

    def check(self) -> None:
        """Raise if a part is of the wrong kind, or if two parts claim one name."""
        for name, kind in (("first", FirstMoment), ("second", SecondMoment), ("switch", Switch)):
            rule = getattr(self, name)
            if not isinstance(rule, kind) and (name, rule) != ("switch", None):
                checks.refuse(name, rule, f"an instance of `keras_ssm.rules.{kind.__name__}`")
        if self.switch and self.first.memory is None:
            checks.refuse("first", self.first, "a rule with momentum for the switch to drop")
        self._check_names([name for rule in self.rules for name in rule.slots()])

    def _check_names(self, slots: Sequence[str]) -> None:
        names = [*slots, *self.live]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(
                "The slots and live settings of `first`, `second` and `switch` must have "
                f"different names. Received twice: {repeated}"
            )
        if taken := sorted({AVERAGE, ACCUMULATOR} & set(slots)):
            raise ValueError(
                f"Keras uses the slot names {[AVERAGE, ACCUMULATOR]}. Received: {taken}"
            )

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.first, self.second, self.switch) if rule]

    @property
    def live(self) -> list[str]:
        return [name for rule in self.rules for name in rule.live]

    @functools.cached_property
    def promises(self) -> "Promises":
        rules = self.rules
        elementwise = all(rule.elementwise for rule in rules)
        built_in = all(type(rule).__module__.startswith("keras_ssm.") for rule in rules)
        return Promises(
            elementwise,
            sparse=elementwise and all(rule.sparse for rule in rules),
            linear=[type(rule) for rule in rules] == [Gradient, One],
            indexed=any(rule.indexed for rule in rules),
            reads_weight=any(rule.reads_weight for rule in rules),
            late=tuple(name for rule in rules for name in rule.late),
            advances=any(type(rule).advance is not Rule.advance for rule in self._summing),
            built_in=built_in,
            stackable=built_in and not (elementwise or self.switch),
        )

    @property
    def guard(self) -> Guard | None:
        """What bounds SSM's step. That takes a step which is a sum of past ηg."""
        plain = isinstance(self.first, Velocity) and isinstance(self.second, One)
        if plain and isinstance(self.switch, Radius) and self.switch.curvature == "history":
            return Guard(self.switch)
        return None

    @property
    def _summing(self) -> list[Rule]:
        return [*self.rules, self.guard] if self.guard else self.rules

    def guarded(self, gradient: Tensor, step: Step) -> Tensor:
        """Return the gradient that the rules get."""
        return self.guard.guarded(gradient, step) if self.guard else gradient

    def upkeep(self) -> list[Upkeep]:
        """Return the periodic tasks of all rules."""
        return [task for rule in self.rules for task in rule.upkeep()]

    def slots_for(self, form: Form) -> dict[str, Slot]:
        """Return every slot of one weight."""
        pairs = [pair for rule in self.rules for pair in rule.slots_for(form).items()]
        self._check_names([name for name, _ in pairs])
        return dict(pairs)

    def model_slots(self) -> dict[str, float]:
        """Return the scalars that the rules keep once for the model."""
        pairs = [pair for rule in self._summing for pair in rule.model_slots().items()]
        self._check_names([name for name, _ in pairs])
        return dict(pairs)

    def terms(self, state: State, gradient: Tensor, step: Step) -> State:
        """Return one weight's terms of the sums over all weights."""
        return {
            k: x for rule in self._summing for k, x in rule.terms(state, gradient, step).items()
        }

    def advance(self, model: State, sums: State, step: Step) -> tuple[State, State]:
        """Return the scalars that all weights share, and the new model slots."""
        sums = collections.defaultdict(lambda: arrays.cast(0.0, keras.ops.dtype(step.rate)), sums)
        shared: State = {}
        new: State = {}
        for rule in self._summing:
            scalars, slots = rule.advance(model, sums, step)
            shared, new = {**shared, **scalars}, {**new, **slots}
        return shared, new

    def bind(self, values: Mapping[str, Any]) -> "Formula":
        """Return the formula with `values` in its live settings."""
        switch = self.switch.bind(values) if self.switch else None
        return Formula(self.first.bind(values), self.second.bind(values), switch)

    def memory(self, state: State) -> Tensor:
        """Return the slot that the switch clears."""
        return state[str(self.first.memory)]

    def keep(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return where momentum stays, and the switch's new slots."""
        assert self.switch is not None
        return self.switch(state, gradient, self.first.velocity(self.memory(state), step), step)

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return the amount to subtract from a weight, and all its slots after the step."""
        switched: State = {}
        if self.switch:
            keep, switched = self.keep(state, gradient, step)
            kept = arrays.masked(self.memory(state), keep, step.overwrite)
            state = {**state, str(self.first.memory): kept}
        change, moments = self.second.precondition(self.first, state, gradient, step)
        return change, {**moments, **switched}


@dataclasses.dataclass(frozen=True)
class Promises:
    """What holds of a formula as a whole. `Rule` explains most of these.

    Attributes:
        linear: The step is a multiple of the gradient.
        built_in: All rules are ours, so equal ones have the same code.
        advances: A rule has scalars that all weights share.
        stackable: A backend can map the step over a stack of weights. A user's rule may hold any
            operation, and on torch our switches work in place, which it cannot map.
    """

    elementwise: bool
    sparse: bool
    linear: bool
    indexed: bool
    reads_weight: bool
    late: tuple[str, ...]
    advances: bool
    built_in: bool
    stackable: bool

    @property
    def joinable(self) -> bool:
        """Whether weights may lie end to end."""
        return self.elementwise and not self.indexed
