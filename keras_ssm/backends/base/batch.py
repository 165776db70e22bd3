"""Weights that pass through a job's function together."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import ClassVar

from keras_ssm.backends.base.arrays import Arrays
from keras_ssm.backends.base.types import (
    CHANGE,
    GRADIENT,
    WEIGHT,
    Function,
    Job,
    Tensor,
    Traits,
    Values,
    Variable,
)


@dataclasses.dataclass(eq=False)
class Batch:
    """One weight. A subclass may stand for some of its rows, or for several weights.

    Attributes:
        members: The position of each weight.
        sources: The weight, its slots and its gradient, by name.
        stacked: Whether values have a further, first axis, along which the members lie.
    """

    arrays: ClassVar[Arrays]
    members: Sequence[int]
    traits: Traits
    sources: Mapping[str, Variable]
    stacked: bool = False

    def apply(self, job: Job, function: Function) -> Values:
        """Read the values, call the function, and store or return its results."""
        names = (*job.reads, WEIGHT) if CHANGE in job.writes else job.reads
        values = {name: self.read(name) for name in names if name in self.sources}
        new = dict(function(self.traits, values))
        if not job.writes:
            return new
        for name, value in settled(self.arrays, job.late, values, new).items():
            self.write(name, value)
        return {}

    def needs(self, job: Job) -> bool:
        """Whether the job has anything to do here."""
        return not job.writes or CHANGE in job.writes or bool(self.sources.keys() & job.writes)

    def read(self, name: str) -> Tensor:
        return self.arrays.cast(self.sources[name], self.traits.dtype)

    def write(self, name: str, value: Tensor) -> None:
        self.sources[name].assign(self.arrays.cast(value, self.sources[name].dtype))

    @property
    def is_vector(self) -> bool:
        """Whether this is a whole weight with one axis, which surely has a gradient."""
        return len(self.traits.form.shape) == 1 and not self.traits.optional

    @property
    def gradient(self) -> Tensor:
        return self.sources.get(GRADIENT)


def settled(arrays: Arrays, late: Sequence[str], old: Values, new: Values) -> Values:
    """Return new values with the new weight in place of its change."""
    if CHANGE not in new:
        return new
    weight = old[WEIGHT] - new[CHANGE]
    slots = {k: arrays.after(weight, x) if k in late else x for k, x in new.items() if k != CHANGE}
    return {WEIGHT: weight, **slots}
