"""What a rule is: a frozen value that maps state and a gradient to a result and new state.

A rule must not change its arguments. On its own temporaries, `x += y` saves torch an array, and
means `x = x + y` on the other backends.
"""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self

import keras

from keras_ssm.backends import Tensor, backend
from keras_ssm.checks import Range

Schedule = keras.optimizers.schedules.LearningRateSchedule
State = Mapping[str, Tensor]
# The live fields of the built-in rules.
LIVE_SETTINGS = ("momentum", "threshold", "probability")
register = keras.saving.register_keras_serializable(package="keras_ssm")


@dataclasses.dataclass(frozen=True)
class Step:
    """The scalars of one update, in the dtype of the gradient.

    Attributes:
        rate: The learning rate η.
        count: The number t of this update, from 1.
        index: The weight's position among the optimizer's weights, if a rule is `indexed`.
    """

    rate: Tensor
    count: Tensor
    index: int | None = None
    _scalars: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return `compute()`, evaluated once for all the weights that share this step."""
        if key not in self._scalars:
            self._scalars[key] = compute()
        return self._scalars[key]

    def debias(self, beta: float, ahead: int = 0) -> Tensor:
        """Return `1 / (1 − beta^(t + ahead))`, without the cancellation of that form."""
        log = math.log(beta) if beta else -math.inf
        return self.once(
            ("debias", beta, ahead), lambda: -1 / backend.expm1((self.count + ahead) * log)
        )


@dataclasses.dataclass(frozen=True)
class Rule:
    """The base of all rules. Subclasses are frozen dataclasses whose fields are their settings.

    Attributes:
        ranges: The allowed values of each numeric field, checked at construction.
        live: Fields that may be Keras schedules, or be set on the optimizer during training.
            Inside `__call__` they are scalar tensors.
        words: For a live field, the words that it takes besides numbers. Inside `__call__` and in
            saved state, a word is the number given here, which lies outside the field's range.
        indexed: Asks for `Step.index`. Weights of one shape then cannot share traced code.
        late: Slots whose old value is needed for more than their new one. XLA would copy them
            if it were not told to store them last. This affects speed only.
        elementwise: Declares that no coordinate depends on another, so that the engine may work
            on a tensor piece by piece. Not inherited.
        sparse: Declares that a zero gradient leaves the state and the weight as they are, so that
            the engine may skip untouched rows. Needs `elementwise`. Not inherited.
    """

    ranges: ClassVar[Mapping[str, Range]] = {}
    live: ClassVar[tuple[str, ...]] = ()
    words: ClassVar[Mapping[str, Mapping[str, float]]] = {}
    indexed: ClassVar[bool] = False
    late: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False
    sparse: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # A subclass may change the maths, and an inherited promise would then corrupt weights.
        for promise in ("elementwise", "sparse"):
            setattr(cls, promise, vars(cls).get(promise, False))

    def __post_init__(self) -> None:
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
        """Return the name and initial value of each array that this rule keeps per weight."""
        return {}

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
        return keras.saving.serialize_keras_object(self.settings())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuild a rule from `get_config`."""
        return cls(**keras.saving.deserialize_keras_object(config))


class FirstMoment(Rule, abc.ABC):
    """The numerator m, with the learning rate in it.

    Attributes:
        memory: The slot that a switch clears, or None if there is no momentum.
    """

    memory: ClassVar[str | None] = None

    @abc.abstractmethod
    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return m and the new value of each slot."""

    def velocity(self, memory: Tensor, step: Step) -> Tensor:
        """Return the memory times the learning rate, unless it already holds that factor."""
        return memory


class SecondMoment(Rule, abc.ABC):
    """The v under the root. A field named `epsilon` is added to it."""

    @abc.abstractmethod
    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        """Return v and the new value of each slot."""

    def divide(self, m: Tensor, v: Tensor) -> Tensor:
        """Return the amount to subtract from the weight."""
        epsilon = getattr(self, "epsilon", None)
        return m / backend.sqrt(v if epsilon is None else v + epsilon)


class Switch(Rule, abc.ABC):
    """Decides for each coordinate whether the first moment keeps its memory."""

    @abc.abstractmethod
    def __call__(
        self, state: State, gradient: Tensor, velocity: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """Return a boolean tensor, true where momentum stays, and the new value of each slot."""
