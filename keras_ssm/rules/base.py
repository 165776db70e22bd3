"""What a rule is: a frozen value that maps state and a gradient to a result and new state.

A rule must not change its arguments. On its own temporaries, `x += y` saves torch an array, and
means `x = x + y` on the other backends.
"""

import abc
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import keras

from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import Form
from keras_ssm.checks import Range, flag
from keras_ssm.rules.step import Slot, Step, Upkeep

Schedule = keras.optimizers.schedules.LearningRateSchedule
State = Mapping[str, Tensor]
register = keras.saving.register_keras_serializable(package="keras_ssm")


@dataclasses.dataclass(frozen=True)
class Rule:
    """The base of all rules. Subclasses are frozen dataclasses whose fields are their settings.

    Attributes:
        ranges: The allowed values of each numeric field, checked at construction.
        flags: The fields that are True or False. A config names only those that are on.
        live: Fields that may be Keras schedules, or be set on the optimizer during training.
            Inside `__call__` they are scalar tensors.
        words: For a live field, the words that it takes besides numbers. Inside `__call__` and in
            saved state, a word is the number given here, which lies outside the field's range.
        indexed: Asks for `Step.index`. Weights of one shape then cannot share traced code.
        reads_weight: Asks for `Step.weight`.
        late: Slots whose old value is needed for more than their new one. XLA would copy them
            if it were not told to store them last. This affects speed only.
        elementwise: Declares that no coordinate depends on another, so that the engine may work
            on a tensor piece by piece, or on several tensors as one. Its `terms` must then be sums
            over coordinates. Not inherited.
        sparse: Declares that a zero gradient leaves the state and the weight as they are, so that
            the engine may skip untouched rows. Needs `elementwise`. Not inherited.
    """

    ranges: ClassVar[Mapping[str, Range]] = {}
    flags: ClassVar[tuple[str, ...]] = ()
    live: ClassVar[tuple[str, ...]] = ()
    words: ClassVar[Mapping[str, Mapping[str, float]]] = {}
    indexed: ClassVar[bool] = False
    reads_weight: ClassVar[bool] = False
    late: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False
    sparse: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # A subclass may change the maths, and an inherited promise would then corrupt weights.
        for promise in ("elementwise", "sparse"):
            setattr(cls, promise, vars(cls).get(promise, False))

    def __post_init__(self) -> None:
        for name in self.flags:
            object.__setattr__(self, name, flag(name, getattr(self, name)))
        for name, allowed in self.ranges.items():
            value, live, words = getattr(self, name), name in self.live, self.words.get(name, {})
            if (live and isinstance(value, Schedule)) or (
                isinstance(value, str) and value in words
            ):
                continue
            others = "".join(f", {word!r}" for word in words) + " or a Keras schedule" * live
            object.__setattr__(self, name, allowed.check(name, value, others))

    def encoded(self, name: str) -> float:
        """Return the number that a variable holds for a live field."""
        value = getattr(self, name)
        return self.words[name][value] if isinstance(value, str) else value

    def decode(self, name: str, number: float) -> float | str:
        """Return the value of a live field whose variable holds `number`."""
        return next((word for word, x in self.words.get(name, {}).items() if x == number), number)

    def slots(self) -> dict[str, float]:
        """Return the name and initial value of each slot that has the weight's shape."""
        return {}

    def slots_for(self, form: Form) -> dict[str, Slot]:
        """Return all slots for one weight. Override this for slots of other shapes."""
        return {name: Slot(form.shape, start) for name, start in self.slots().items()}

    def model_slots(self) -> dict[str, float]:
        """Return the name and initial value of each scalar that is kept once for the model."""
        return {}

    def terms(self, state: State, gradient: Tensor, step: Step) -> dict[str, Tensor]:
        """Return one weight's scalar terms of the sums over all weights."""
        return {}

    def advance(self, model: State, sums: State, step: Step) -> tuple[State, State]:
        """Return what each weight then sees as `step.shared`, and the new model slots.

        It runs once for each update, after `terms`. A sum to which no weight gave a term is 0.
        A new slot named "learning_rate" is written to the optimizer's rate, unless that is a
        schedule.
        """
        return {}, {}

    def upkeep(self) -> tuple[Upkeep, ...]:
        """Return the periodic tasks that follow the step, in their order."""
        return ()

    def settings(self) -> dict[str, Any]:
        """Return the fields by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def bind(self, values: Mapping[str, Any]) -> Self:
        """Return a copy whose live fields hold `values`, unchecked."""
        bound = copy.copy(self)
        for name in self.live:
            object.__setattr__(bound, name, values[name])
        return bound

    def get_config(self) -> dict[str, Any]:
        """Return the settings in the form that Keras saves."""
        shown = {k: x for k, x in self.settings().items() if k not in self.flags or x}
        return keras.saving.serialize_keras_object(shown)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuild a rule from `get_config`."""
        return cls(**keras.saving.deserialize_keras_object(config))


class FirstMoment(Rule, abc.ABC):
    """The numerator m, with the learning rate in it.

    Attributes:
        memory: The slot that a switch clears, or None if there is no momentum.
        takes_decay: Asks for `Step.decay`, which the engine then does not subtract at the rate η.
    """

    memory: ClassVar[str | None] = None
    takes_decay: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return m and the new value of each slot."""

    def velocity(self, memory: Tensor, step: Step) -> Tensor:
        """Return the memory times the learning rate, unless it already holds that factor."""
        return memory


class SecondMoment(Rule):
    """What preconditions m: by default the v under the root, with any field `epsilon` added."""

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return v and the new value of each slot."""
        raise NotImplementedError(f"{type(self).__name__} needs `__call__` or `precondition`.")

    def decay_for(self, form: Form, weight_decay: float | None) -> float | None:
        """Return the decay of a weight that is not excluded from it, given the optimizer's."""
        return weight_decay

    def divide(self, m: Tensor, v: Tensor) -> Tensor:
        """Return the amount to subtract from the weight."""
        epsilon = getattr(self, "epsilon", None)
        return m / arrays.sqrt(v if epsilon is None else v + epsilon)

    def precondition(
        self, first: FirstMoment, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """Return the amount to subtract from the weight, and the new slots of both moments.

        By default it divides m by the root of v. Override it to run `first` in another basis, or
        on a gradient that is already preconditioned.
        """
        m, moved = first(state, gradient, step)
        v, own = self(state, gradient, step)
        return self.divide(m, v), {**moved, **own}


class Switch(Rule, abc.ABC):
    """Decides for each coordinate whether the first moment keeps its memory."""

    @abc.abstractmethod
    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """Return a boolean tensor, true where momentum stays, and the new value of each slot."""
