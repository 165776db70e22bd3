"""The one formula: a switch, a first moment and a second moment make a step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_ssm import checks
from keras_ssm.backends import Tensor, backend
from keras_ssm.rules import FirstMoment, Rule, SecondMoment, State, Step, Switch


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
        names = [name for rule in self.rules for name in (*rule.slots(), *rule.live)]
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(
                "The slots and live settings of `first`, `second` and `switch` must have "
                f"different names. Received twice: {repeated}"
            )

    @property
    def rules(self) -> list[Rule]:
        return [rule for rule in (self.first, self.second, self.switch) if rule]

    @property
    def elementwise(self) -> bool:
        return all(rule.elementwise for rule in self.rules)

    @property
    def indexed(self) -> bool:
        return any(rule.indexed for rule in self.rules)

    @property
    def sparse(self) -> bool:
        return self.elementwise and all(rule.sparse for rule in self.rules)

    def slots(self) -> dict[str, float]:
        """Return the name and initial value of every slot."""
        return {name: start for rule in self.rules for name, start in rule.slots().items()}

    def bind(self, values: Mapping[str, Any]) -> "Formula":
        """Return the formula with `values` in its live settings."""
        switch = self.switch.bind(values) if self.switch else None
        return Formula(self.first.bind(values), self.second.bind(values), switch)

    def memory(self, state: State) -> Tensor:
        """Return the slot that the switch clears."""
        return state[str(self.first.memory)]

    def __call__(
        self, weight: Tensor, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """Return the weight and all its slots after one step. On torch, `weight` is overwritten."""
        switched: State = {}
        if self.switch:
            memory = self.memory(state)
            keep, switched = self.switch(state, gradient, self.first.velocity(memory, step), step)
            state = {**state, str(self.first.memory): backend.masked(keep, memory)}
        m, first = self.first(state, gradient, step)
        v, second = self.second(state, gradient, step)
        weight -= self.second.divide(m, v)
        state = {**first, **second, **switched}
        late = {name for rule in self.rules for name in rule.late}
        return weight, {k: backend.after(weight, x) if k in late else x for k, x in state.items()}
