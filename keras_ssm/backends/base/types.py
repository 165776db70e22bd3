"""The values that pass between the engine and a backend."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_ssm.backends.base.form import Form as Form
from keras_ssm.backends.base.form import Shape as Shape

# Keras has no common type for the tensors and variables of its backends.
Tensor = Any
Variable = Any

Scalars = Mapping[str, Tensor]
Rewrite = Callable[..., Sequence[Tensor]]


def wide(dtype: Any) -> str:
    """Return the dtype in which weights of `dtype` are updated and their slots are kept."""
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


def is_trained(weight: Variable) -> bool:
    """Whether the weight gets steps. Keras overwrites the scales of float8 layers instead."""
    return not getattr(weight, "overwrite_with_gradient", False)


def path_of(variable: Variable) -> str:
    """Return the path of a Keras variable, or the name of a `tf.Variable`."""
    return getattr(variable, "path", variable.name)


@dataclasses.dataclass(frozen=True)
class Traits:
    """All that decides the code of a weight's step. Weights that agree here can share a trace.

    Attributes:
        dtype: The wide dtype.
        index: The weight's position, if a rule asks for it.
        slots: The slots that belong to the rules.
    """

    form: Form
    dtype: str
    decays: bool
    index: int | None
    slots: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Unit:
    """A weight with all its slots, or several small weights joined end to end.

    Attributes:
        members: The position of each weight among the optimizer's.
        shapes: The shape of each.
    """

    weight: Variable
    slots: Mapping[str, Variable]
    traits: Traits
    members: tuple[int, ...]
    shapes: tuple[Shape, ...]

    def touched(self, gradient: Tensor) -> Tensor:
        """Return a mask, to broadcast, of the rows whose gradient is not all zeros."""
        axes = tuple(range(1, len(gradient.shape)))
        return keras.ops.any(gradient != 0, axes, keepdims=True) if axes else gradient != 0


@dataclasses.dataclass(frozen=True)
class Move:
    """One weight's step as a pure function, and what a backend may assume of it.

    Attributes:
        change: From the weight, its slots and its gradient, to the amount to subtract from the
            weight, followed by the new slots.
        late: For each slot, whether to store it after the weight.
        elementwise: No coordinate depends on another.
        blind: The weight's value is not used, so None may stand for it.
        linear: It is blind, has no slots, and a sum of gradients gives the sum of their changes.
    """

    change: Rewrite
    late: tuple[bool, ...]
    elementwise: bool
    blind: bool
    linear: bool


class Descent(NamedTuple):
    """What one weight's step reads and writes."""

    weight: Variable
    slots: Sequence[Variable]
    gradient: Tensor


@dataclasses.dataclass(frozen=True)
class Reuse:
    """How widely a job's compiled code may serve.

    Attributes:
        key: Equal for jobs with the same code.
        shared: The job uses its arguments alone, so that optimizers can share it.
        flat: It also ignores shapes, so that it gives the same for weights joined end to end.
    """

    key: Hashable
    shared: bool = False
    flat: bool = False


Job = Callable[[Sequence[Unit], Sequence[Tensor], Scalars], Sequence[Tensor] | None]
