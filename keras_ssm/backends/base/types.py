"""The values that pass between the engine and a backend."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_ssm.backends.base.form import Form as Form
from keras_ssm.backends.base.form import Shape as Shape

# Keras has no common type for the tensors and variables of its backends.
Tensor = Any
Variable = Any

Values = Mapping[str, Tensor]
# The names of a weight's values besides its slots. A change is subtracted from the weight.
WEIGHT, GRADIENT, CHANGE = ":weight", ":gradient", ":change"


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
    """All that decides the code of a weight's step. Weights that agree here can share it.

    Attributes:
        dtype: The wide dtype.
        decay: The name of the scalar that holds its weight decay, if it has one.
        index: The weight's position, if a rule asks for it.
        slots: The slots that belong to the rules.
        optional: Whether a gradient of zeros stands for none.
        joined: The shape of each weight, if several lie end to end.
    """

    form: Form
    dtype: str
    decay: str | None
    index: int | None
    slots: tuple[str, ...]
    optional: bool = False
    joined: tuple[Shape, ...] = ()


@dataclasses.dataclass(frozen=True)
class Unit:
    """A weight with all its slots."""

    weight: Variable
    slots: Mapping[str, Variable]
    traits: Traits


Function = Callable[[Traits, Values], Values]


@dataclasses.dataclass(frozen=True)
class Job:
    """A pure function of one weight's values, which a backend maps over the weights.

    Attributes:
        bind: Returns the function, given the step's scalars. Equal ones give the same code.
        reads: What the function gets, where the weight has it. Without `GRADIENT`, the job also
            covers weights that have none.
        writes: What it may return, to be stored. It may overwrite the old values of these.
        flat: It ignores shapes, and so may get pieces of a weight.
        linear: It is a multiple of the gradient.
        late: The slots to store after the weight.
        due: Says from the scalars whether the job runs in this step.
        finish: Maps all that the job has written, in one list, to the final values.
        sink: Takes the results of a job that writes nothing, with their weights' positions. Such
            a job gets dense gradients.
    """

    bind: Callable[[Values], Function]
    reads: tuple[str, ...]
    writes: tuple[str, ...] = ()
    flat: bool = False
    linear: bool = False
    late: tuple[str, ...] = ()
    due: Callable[[Values], Tensor] | None = None
    finish: Callable[[list[Tensor]], list[Tensor]] | None = None
    sink: Callable[[Sequence[int], Sequence[Values]], None] | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """A step, as pure functions in three stages.

    Attributes:
        terms: Gives each weight's terms of the model's sums.
        advance: From the model's slots, the sums and the scalars, gives the scalars for the jobs
            and the model's new slots.
        jobs: Step the weights, in this order.
        optional: The positions of the weights whose `Traits.optional` holds in this step.
    """

    jobs: tuple[Job, ...]
    terms: Job | None = None
    advance: Callable[[Values, Values, Values], tuple[Values, Values]] | None = None
    optional: frozenset[int] = frozenset()
