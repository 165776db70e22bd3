"""Weights on torch: changed in place, large ones piece by piece, and small ones together."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Self

import torch

from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.runner import DEVICE_PIECE
from keras_ssm.backends.base.types import (
    CHANGE,
    GRADIENT,
    WEIGHT,
    Form,
    Function,
    Job,
    Shape,
    Tensor,
    Values,
)
from keras_ssm.backends.torch.arrays import TorchArrays, is_plain, raw, sharded_like

# Elements that a CPU works on at a time. Fewer pay more for Python, more spill out of the cache.
PIECE = 1 << 18


def piece(weight: Tensor) -> int:
    """Return how many elements the weight's device should work on at a time."""
    return PIECE if weight.is_cpu else DEVICE_PIECE


def store(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy values into tensors, of which some may be sharded."""
    # A rule may pass one slot's old value on to another slot.
    changes = [
        (target, new.clone() if any(new is old for old in targets) else new)
        for target, new in zip(targets, values, strict=True)
        if new is not target
    ]
    for target, new in changes:
        target.copy_(sharded_like(target, new))


class Stateless(Batch):
    """One weight inside a `keras.StatelessScope`, whose tensors must stay as they are."""

    arrays = TorchArrays()

    def read(self, name: str) -> Tensor:
        return super().read(name).to_dense().clone()


class Single(Batch):
    """One weight."""

    arrays = Stateless.arrays

    def apply(self, job: Job, function: Function) -> Values:
        names = (*job.reads, *job.writes, WEIGHT)
        tensors = {k: raw(x) for k, x in self.sources.items() if k in names}
        weight, gradient = tensors[WEIGHT], tensors.get(GRADIENT)
        flat = job.flat and not self.traits.optional
        if gradient is not None and gradient.is_sparse:
            index = tensors.pop(GRADIENT).indices()[0]
            rows = {name: x[index] for name, x in tensors.items()}
            found = self._call(job, function, rows | {GRADIENT: gradient.values()}, flat)
            for name in rows if job.writes else ():
                tensors[name][index] = rows[name]
            return found
        if job.linear and flat and self._scaled(function, [weight], [gradient]):
            return {}
        if flat and job.writes and weight.numel() > PIECE and all(map(_on_host, tensors.values())):
            for parts in zip(*(x.view(-1).split(PIECE) for x in tensors.values()), strict=True):
                self._call(job, function, dict(zip(tensors, parts, strict=True)), flat)
            return {}
        return self._call(job, function, tensors, flat)

    def read(self, name: str) -> Tensor:
        return self.arrays.whole(super().read(name))

    def write(self, name: str, value: Tensor) -> None:
        store([raw(self.sources[name])], [value])

    def _scaled(
        self, function: Function, weights: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> bool:
        """Take a linear step in one pass with no copy, and return whether that was possible."""
        # A device other than the CPU would launch a kernel for each weight.
        if possible := _on_host(grads[0]) and weights[0].dtype is grads[0].dtype:
            factor = function(self.traits, {GRADIENT: grads[0].new_ones(())})[CHANGE]
            torch._foreach_addcmul_(weights, grads, [factor] * len(grads), -1)
        return possible

    def _call(self, job: Job, function: Function, tensors: Values, flat: bool) -> Values:
        values = {
            k: self.arrays.cast(tensors[k], self.traits.dtype) for k in job.reads if k in tensors
        }
        if not flat:  # Decompositions, for one, do not take shards.
            values = {name: self.arrays.whole(x) for name, x in values.items()}
        new = dict(function(self.traits, values))
        if not job.writes:
            return new
        change = new.pop(CHANGE, None)
        if change is not None:
            weight = tensors[WEIGHT]
            new = {name: x.clone() if x is weight else x for name, x in new.items()}
            weight.sub_(sharded_like(weight, change))
        store([tensors[name] for name in new], list(new.values()))
        return {}


@dataclasses.dataclass(eq=False)
class Group(Single):
    """Small weights, end to end or in a stack, so that one operation serves them all.

    Their slots are views of the tensors in `sources`. The weights and gradients belong to the user,
    so they are copied through scratch space that all groups share.

    Attributes:
        views: The members' views of each source.
        weights: The members' own tensors.
        grads: Their gradients in this step.
    """

    views: Values = dataclasses.field(default_factory=dict)
    weights: Sequence[Tensor] = ()
    grads: Sequence[Tensor] = ()

    @classmethod
    def of(cls, singles: Sequence[Batch], scratch: Tensor, stacked: bool) -> Self:
        traits, shapes = singles[0].traits, tuple(x.traits.form.shape for x in singles)
        size = sum(map(math.prod, shapes))
        flats = {WEIGHT: scratch[0, :size], GRADIENT: scratch[1, :size]}
        slots = [name for name in singles[0].sources if name not in flats]
        tensors = {k: [raw(x.sources[k]) for x in singles] for k in (WEIGHT, *slots)}
        flats |= {k: torch.cat([x.detach().reshape(-1) for x in tensors[k]]) for k in slots}
        own = {k: [tuple(x.shape) for x in tensors.get(k, tensors[WEIGHT])] for k in flats}
        views = {name: _views(flat, own[name]) for name, flat in flats.items()}
        for name in slots:
            for tensor, view in zip(tensors[name], views[name], strict=True):
                tensor.data = view
        if stacked:
            flats = {k: x.view(len(singles), *own[k][0]) for k, x in flats.items()}
        else:
            traits = dataclasses.replace(traits, form=Form((size,)), joined=shapes)
        return cls([x.members[0] for x in singles], traits, flats, stacked, views, tensors[WEIGHT])

    def apply(self, job: Job, function: Function) -> Values:
        if job.linear and self._scaled(function, self.weights, self.grads):
            return {}
        for name, tensors in ((WEIGHT, self.weights), (GRADIENT, self.grads)):
            if name in job.reads:
                torch._foreach_copy_(self.views[name], tensors)
        call = functools.partial(function, self.traits)
        values = {name: self.sources[name] for name in job.reads if name in self.sources}
        new = dict((torch.vmap(call) if self.stacked else call)(values))
        if not job.writes:
            return new
        change = new.pop(CHANGE, None)
        # A change that is also a slot's value needs no copy of its own.
        holder = next((name for name, x in new.items() if x is change), GRADIENT)
        new |= {} if change is None else {holder: change}
        store([self.sources[name] for name in new], list(new.values()))
        if change is not None:
            torch._foreach_sub_(self.weights, self.views[holder])
        elif WEIGHT in new:
            torch._foreach_copy_(self.weights, self.views[WEIGHT])
        return {}


def _views(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _on_host(x: Tensor) -> bool:
    """Whether `x` is a plain CPU array that no compiler is tracing."""
    return is_plain(x) and x.is_cpu and x.is_contiguous() and not torch.compiler.is_compiling()
