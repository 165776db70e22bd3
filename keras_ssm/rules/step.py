"""What a rule sees of the update in progress, and how it asks for slots."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import Form, Shape

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Slot:
    """An array that a rule keeps for a weight.

    Attributes:
        shape: Any shape. A slot with the weight's shape is also sharded like the weight.
        start: The number that fills it at first, or a function from its shape to its first value.
    """

    shape: Shape
    start: float | Callable[[Shape], np.ndarray] = 0.0

    @classmethod
    def identity(cls, size: int) -> "Slot":
        """Return a square slot that starts as the identity matrix."""
        return cls((size, size), lambda shape: np.eye(size, dtype="float32"))

    def first_value(self, dtype: str) -> np.ndarray:
        """Return the array that the slot starts with."""
        start = self.start(self.shape) if callable(self.start) else self.start
        return np.full(self.shape, start, dtype)


@dataclasses.dataclass(frozen=True)
class Step:
    """One update of one weight. Scalars are tensors in the dtype of the gradient.

    Attributes:
        rate: The learning rate η.
        count: The number t of this update, from 1.
        index: The weight's position among the optimizer's weights, if a rule is `indexed`.
        weight: The weight before the step, if a rule declares `reads_weight`.
        form: The weight's shape and kind. An `elementwise` rule must not depend on it.
        known: The live settings whose values Python has without waiting for a device. A
            scheduled one is NaN here.
        number: t as an integer, in a tensor unless Python knows it.
        overwrite: Whether nothing but the first moment reads its memory's old value.
        gradient: The gradient, for a first moment that is called with a preconditioned one.
        decay: `weight_decay` times the weight, for a first moment that `takes_decay`, or None.
        shared: The scalars that `Rule.advance` returned for this update.
    """

    rate: Tensor
    count: Tensor
    index: int | None = None
    weight: Tensor = None
    form: Form = dataclasses.field(default_factory=lambda: Form(()))
    known: Mapping[str, float] = dataclasses.field(default_factory=dict)
    number: Tensor = None
    overwrite: bool = False
    gradient: Tensor = None
    decay: Tensor = None
    shared: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    _scalars: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return `compute()`, evaluated once for all the weights that share this step."""
        if not arrays.eager:  # The compiler merges the repeats.
            return compute()
        if key not in self._scalars:
            self._scalars[key] = compute()
        return self._scalars[key]

    def debias(self, beta: float, ahead: int = 0) -> Tensor:
        """Return `1 / (1 − beta^(t + ahead))`, without the cancellation of that form."""
        log = math.log(beta) if beta else -math.inf
        return self.once(
            ("debias", beta, ahead), lambda: -1 / arrays.expm1((self.count + ahead) * log)
        )

    def when(
        self, due: Callable[[Any], Any], then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        """Return `then()` in the steps for which `due(t)` holds, and else `otherwise()`.

        This is a real branch, so work that is not due costs nothing.

        Args:
            due: Gets t as an integer or a tensor of one. Write it with `%`, `==`, `<`, `&` and `|`.
            then: Returns a tensor or a nest of them.
            otherwise: Returns the same shapes.
        """
        return arrays.cond(due(self.number), then, otherwise)


@dataclasses.dataclass(frozen=True)
class Upkeep:
    """Work on some slots that follows some steps, in one branch for all weights.

    Attributes:
        due: As in `Step.when`.
        slots: The slots that it may change. A weight that has none of them is left out.
        update: From a weight's state after the step, its gradient and the step, to new slots.
        finish: From those slots of all weights, in one list, to their final values. They may have
            further leading axes.
    """

    due: Callable[[Any], Any]
    slots: tuple[str, ...]
    update: Callable[[Mapping[str, Tensor], Tensor, Step], Mapping[str, Tensor]]
    finish: Callable[[list[Tensor]], list[Tensor]] | None = None
