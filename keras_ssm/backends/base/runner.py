"""How a program is run: which weights go together, what is compiled, and on which replicas."""

import abc
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import keras

from keras_ssm.backends.base.arrays import Arrays
from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.types import (
    GRADIENT,
    WEIGHT,
    Form,
    Function,
    Job,
    Program,
    Tensor,
    Traits,
    Unit,
    Values,
    Variable,
    is_trained,
)

Method = TypeVar("Method", bound=Callable[..., Any])
# By the position of the weight.
Gradients = Mapping[int, Tensor]
# A GPU pays for each launch, so only memory limits how many elements it should take at a time.
DEVICE_PIECE = 1 << 23


class Runner(abc.ABC):
    """Runs programs on the weights of one optimizer.

    Args:
        joinable: Whether all jobs are element-wise, so that weights may lie end to end.
        stackable: Whether the backend can map all jobs over a stack of like weights.

    Attributes:
        xla: Whether the user allows XLA in a step that they did not compile.
    """

    arrays: ClassVar[Arrays]
    xla = True

    def __init__(self, units: Sequence[Unit], joinable: bool, stackable: bool) -> None:
        self.units, self.joinable, self.stackable = units, joinable, stackable
        self.trained = [i for i, unit in enumerate(units) if is_trained(unit.weight)]

    def run(
        self, program: Program, grads: Gradients, scalars: Values, model: Values
    ) -> tuple[Values, Values]:
        """Run the three stages. Return the jobs' scalars and the model's new slots."""
        terms = collections.defaultdict(list)
        if job := program.terms:
            for batch, found in self._do(job, grads, program.optional, scalars):
                for name, x in found.items():
                    terms[name].append(self.arrays.sum(x) if batch.stacked else x)
        new: Values = {}
        if program.advance:
            sums = {name: self.arrays.total(parts) for name, parts in terms.items()}
            scalars, new = program.advance(model, sums, scalars)
        for job in program.jobs:
            do = functools.partial(self._do, job, grads, program.optional, scalars)
            if job.due:
                written, read = self._named(job.writes), self._named((WEIGHT, *job.reads))
                self.when(job.due(scalars), do, written, read)
            else:
                do()
        return scalars, new

    def _do(
        self, job: Job, grads: Gradients, optional: frozenset[int], scalars: Values
    ) -> Iterable[tuple[Batch, Values]]:
        covered = grads if GRADIENT in job.reads else dict.fromkeys(self.trained)
        covered = self.densified(covered) if job.sink else covered
        batches = [batch for batch in self.batches(job, covered, optional) if batch.needs(job)]
        results = self.map(job, batches, scalars)
        if job.finish:
            cells = [(x, name) for x in batches for name in job.writes if name in x.sources]
            values = job.finish([batch.read(name) for batch, name in cells])
            for (batch, name), value in zip(cells, values, strict=True):
                batch.write(name, value)
        if job.sink:
            job.sink([i for batch in batches for i in batch.members], results)
        return zip(batches, results, strict=True)

    def _named(self, names: Sequence[str]) -> Iterator[Variable]:
        for unit in self.units:
            yield from (x for k, x in {WEIGHT: unit.weight, **unit.slots}.items() if k in names)

    def batches(self, job: Job, grads: Gradients, optional: frozenset[int]) -> list[Batch]:
        """Return the weights that `grads` names, in the form in which `job` runs best."""
        singles = self.singles(grads, optional)
        if job.writes or not job.flat or self.arrays.eager:
            return singles
        # Each sum is a kernel of its own, so the vectors become one.
        vectors = [x for x in singles if x.is_vector and x.traits.dtype == "float32"]
        if len(vectors) < 2:
            return singles
        names = vectors[0].sources.keys() & job.reads
        joined = {k: keras.ops.concatenate([x.read(k) for x in vectors]) for k in sorted(names)}
        traits = dataclasses.replace(vectors[0].traits, form=Form(tuple(joined[GRADIENT].shape)))
        taken = set(vectors)
        return [*(x for x in singles if x not in taken), self.single([], traits, joined)]

    def singles(self, grads: Gradients, optional: frozenset[int] = frozenset()) -> list[Batch]:
        """Return one batch for each weight that `grads` names."""
        batches = []
        for i, gradient in grads.items():
            unit = self.units[i]
            traits = (
                dataclasses.replace(unit.traits, optional=True) if i in optional else unit.traits
            )
            sources = {WEIGHT: unit.weight, GRADIENT: gradient, **unit.slots}
            batches.append(self.single([i], traits, sources))
        return batches

    @abc.abstractmethod
    def single(self, members: list[int], traits: Traits, sources: Values) -> Batch:
        """Return the batch of one weight."""

    def map(self, job: Job, batches: Sequence[Batch], scalars: Values) -> list[Values]:
        """Apply a job to each batch."""
        function, results = job.bind(scalars), []
        repeated = collections.Counter(batch.traits for batch in batches if not self.arrays.eager)
        shared = {x: self.traced(function, x) for x, count in repeated.items() if count > 1}
        for batch in batches:
            results.append(
                batch.apply(job, shared.get(batch.traits, function) if shared else function)
            )
        return results

    def traced(self, function: Function, traits: Traits) -> Function:
        """Return `function` as one that is traced only once for weights with these traits."""
        return function

    def when(
        self,
        condition: Tensor,
        action: Callable[[], Any],
        written: Iterable[Variable],
        read: Iterable[Variable] = (),
    ) -> None:
        """Run `action`, which uses no other variables than these, if `condition` holds."""
        if condition:
            action()

    def assign(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        """Set variables that belong to no weight."""
        for variable, value in zip(variables, values, strict=True):
            variable.assign(self.arrays.cast(value, variable.dtype))

    # Gradients

    @abc.abstractmethod
    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        """Return a gradient in the wide dtype: dense, or if `keep_rows` perhaps sparse."""

    def gradients(
        self, grads: Sequence[Any], weights: Sequence[Variable], keep_rows: bool, dtype: str
    ) -> list[Tensor]:
        """Apply `gradient` to all that are not None. No weight's wide dtype is above `dtype`."""
        pairs = zip(grads, weights, strict=True)
        return [None if g is None else self.gradient(g, x, keep_rows) for g, x in pairs]

    def densified(self, grads: Gradients) -> Gradients:
        """Return results of `gradient` as dense tensors."""
        return {i: self.gradient(x, self.units[i].weight, False) for i, x in grads.items()}

    def on_values(
        self, function: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        """Apply `function`, which knows dense tensors only, to the results of `gradient`."""
        return function(grads)

    # What Python knows

    def known(self, variable: Variable) -> float | None:
        """Return a scalar's value, if Python can have it in every step without waiting."""
        return None

    def counted(self, counter: Variable) -> None:
        """Note that the step has added 1 to `counter`."""
        return

    # Replicas

    def on_replicas(self, function: Callable[[Gradients], None]) -> Callable[[Gradients], None]:
        """Return `function` as one that gets the sum over replicas, beside each weight's copy."""
        return function

    @staticmethod
    def on_all_replicas(condition: Tensor) -> Tensor:
        """Return whether `condition` holds on every replica."""
        return condition

    @staticmethod
    def plain(function: Method) -> Method:
        """Mark a function as free of Python control flow on tensors."""
        return function


def runs(batches: Sequence[Batch], limit: int) -> list[list[Batch]]:
    """Split single weights into runs of about equal size, none much above `limit` elements."""
    sizes = [math.prod(batch.traits.form.shape) for batch in batches]
    share = sum(sizes) / max(1, round(sum(sizes) / max(1, limit)))
    found, filled = list[list[Batch]](), math.inf
    for batch, size in zip(batches, sizes, strict=True):
        if filled >= max(share, 1):
            found.append([])
            filled = 0
        found[-1].append(batch)
        filled += size
    return found
