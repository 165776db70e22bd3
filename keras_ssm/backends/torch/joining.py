"""Small weights joined end to end, so that one operation serves them all.

Their slots become views of one flat tensor. The weights and gradients belong to the user, so they
are copied through scratch space that all joined units share.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import torch

from keras_ssm.backends.base.runner import DEVICE_PIECE
from keras_ssm.backends.base.types import Form, Shape, Tensor, Unit, Variable, is_trained

# Elements that a CPU works on at a time. Fewer pay more for Python, more spill out of the cache.
PIECE = 1 << 18


def raw(variable: Variable) -> Tensor:
    """Return the tensor behind a Keras variable, and anything else as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_plain(x: Tensor) -> bool:
    """Whether `x` is dense and not sharded."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_sparse


def _views(flat: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Joined:
    """Tensors that pass for one, with `views` of the scratch space `flat` in their shapes.

    Attributes:
        parts: By the id of a joined slot, its views in the same shapes.
    """

    tensors: Sequence[Tensor]
    flat: Tensor
    views: Sequence[Tensor]
    parts: Mapping[int, Sequence[Tensor]] = dataclasses.field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        return self.flat.dtype

    def read(self) -> Tensor:
        """Return the values, which last until the next unit is read."""
        torch._foreach_copy_(self.views, self.tensors)
        return self.flat

    def copy_(self, values: Tensor) -> None:
        self.flat.copy_(values)
        torch._foreach_copy_(self.tensors, self.views)

    def subtract(self, values: Tensor) -> None:
        if id(values) not in self.parts:
            self.flat.copy_(values)
        torch._foreach_sub_(self.tensors, self.parts.get(id(values), self.views))


@dataclasses.dataclass(frozen=True)
class JoinedUnit(Unit):
    """Several weights, with scratch space for their gradients."""

    scratch: Joined

    def inputs(self, tensors: Sequence[Tensor]) -> Joined:
        """Return one tensor for each member as one input."""
        return Joined(tensors, self.scratch.flat, self.scratch.views)

    def touched(self, gradient: Tensor) -> Tensor:
        rows, count = self._rows
        return gradient.new_zeros(count).index_add_(0, rows, gradient.abs())[rows] != 0

    @functools.cached_property
    def _rows(self) -> tuple[Tensor, int]:
        """Return the row of each element, counted through all members, and the number of rows."""
        lengths = [math.prod(x[1:]) for x in self.shapes for _ in range(x[0] if x else 1)]
        rows = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32))
        return rows.to(self.scratch.flat.device), len(lengths)


def join(units: Sequence[Unit]) -> list[JoinedUnit]:
    """Return units that stand for the small ones of `units`."""
    kinds = collections.defaultdict(list)
    for unit in units:
        weight = raw(unit.weight)
        if is_trained(unit.weight) and is_plain(weight) and weight.numel() <= piece(weight) // 4:
            kinds[weight.device, weight.dtype, unit.traits.decays].append(unit)
    joined: list[JoinedUnit] = []
    for (device, _, _), members in kinds.items():
        batches = [batch for batch in _batches(members) if len(batch) > 1]
        size = max(map(_size, batches), default=0)
        dtype = getattr(torch, members[0].traits.dtype)
        scratch = torch.empty((2, size), dtype=dtype, device=device)
        joined += (_joined(batch, scratch) for batch in batches)
    return joined


def piece(weight: Tensor) -> int:
    """Return how many elements the weight's device should work on at a time."""
    return PIECE if weight.is_cpu else DEVICE_PIECE


def _size(units: Sequence[Unit]) -> int:
    return sum(math.prod(unit.traits.form.shape) for unit in units)


def _batches(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """Yield runs of about equal size, none of them much larger than a piece."""
    total = _size(units)
    share = total / max(1, round(total / piece(raw(units[0].weight))))
    batch: list[Unit] = []
    size = 0
    for unit in units:
        if size >= share > 0:
            yield batch
            batch, size = [], 0
        batch.append(unit)
        size += _size([unit])
    yield batch


def _joined(units: Sequence[Unit], scratch: Tensor) -> JoinedUnit:
    shapes, size = tuple(unit.traits.form.shape for unit in units), _size(units)
    slots = {}
    for name in units[0].slots:
        tensors = [raw(unit.slots[name]) for unit in units]
        slots[name] = torch.cat([x.detach().reshape(-1) for x in tensors])
        for tensor, view in zip(tensors, _views(slots[name], shapes), strict=True):
            tensor.data = view
    weights, grads = scratch[0, :size], scratch[1, :size]
    parts = {id(slot): _views(slot, shapes) for slot in slots.values()}
    return JoinedUnit(
        Joined([raw(unit.weight) for unit in units], weights, _views(weights, shapes), parts),
        slots,
        dataclasses.replace(units[0].traits, form=Form((size,))),
        tuple(unit.members[0] for unit in units),
        shapes,
        Joined([], grads, _views(grads, shapes)),
    )
