"""Running a step on torch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from keras_ssm.backends.base.runner import Group, Runner
from keras_ssm.backends.base.types import (
    Descent,
    Job,
    Move,
    Reuse,
    Rewrite,
    Scalars,
    Tensor,
    Unit,
    Variable,
    wide,
)
from keras_ssm.backends.torch import joining
from keras_ssm.backends.torch.arrays import TorchArrays, sharded_like
from keras_ssm.backends.torch.joining import PIECE, Joined, JoinedUnit, is_plain, raw
from keras_ssm.compat import internals


def _is_direct() -> bool:
    """Whether operations act at once on the variables themselves."""
    return not (torch.compiler.is_compiling() or internals.is_stateless())


class TorchRunner(Runner):
    arrays = TorchArrays()

    def __init__(self) -> None:
        self._joined: list[JoinedUnit] | None = None
        # By the id of a variable: how often it had been written, and its value then.
        self._seen: dict[int, tuple[int, float]] = {}

    def gradient(self, gradient: Any, weight: Variable, keep_rows: bool) -> Tensor:
        gradient = self.arrays.cast(gradient, wide(weight.dtype))
        if gradient.is_sparse and keep_rows and gradient.sparse_dim() == 1:
            return gradient.coalesce()
        return gradient.to_dense() if gradient.is_sparse else gradient

    def gradients(
        self, grads: Sequence[Any], weights: Sequence[Variable], keep_rows: bool, dtype: str
    ) -> list[Tensor]:
        ready = torch.float32 if dtype == "float32" else None
        if all(type(g) is torch.Tensor and g.dtype is ready and not g.is_sparse for g in grads):
            return list(grads)
        return super().gradients(grads, weights, keep_rows, dtype)

    def is_rows(self, gradient: Tensor) -> bool:
        return isinstance(gradient, torch.Tensor) and gradient.is_sparse

    def on_values(
        self, function: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        results = function([g.values() if g.is_sparse else g for g in grads])
        return [
            torch.sparse_coo_tensor(g.indices(), new, g.shape, check_invariants=False).coalesce()
            if g.is_sparse
            else new
            for g, new in zip(grads, results, strict=True)
        ]

    def descend(
        self, move: Move, weight: Variable, slots: Sequence[Variable], gradient: Tensor
    ) -> None:
        if move.linear and _is_direct():
            weights, grads = _members(weight), _members(gradient)
            # One pass and no copy. A device other than the CPU would launch a kernel for each.
            if weights[0].is_cpu and is_plain(grads[0]) and weights[0].dtype is grads[0].dtype:
                (factor,) = move.change(None, grads[0].new_ones(()))
                return torch._foreach_addcmul_(weights, grads, [factor] * len(grads), -1)
        if not isinstance(weight, Joined):
            return super().descend(move, weight, slots, gradient)
        change, *new = move.change(None if move.blind else weight.read(), *slots, gradient.read())
        weight.subtract(change)
        _store(slots, new)

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        if internals.is_stateless():

            def on_copies(*tensors: Tensor) -> Sequence[Tensor]:
                return function(*(x.clone() for x in tensors))

            dense = [x.to_dense() if isinstance(x, torch.Tensor) else x for x in inputs]
            return super().rewrite(on_copies, variables, dense)
        dtype, count = wide(variables[0].dtype), len(variables)
        tensors = list(map(raw, (*variables, *inputs)))

        def apply(tensors: Sequence[Tensor]) -> None:
            _store(tensors[:count], function(*[self.arrays.cast(x, dtype) for x in tensors]))

        if self.is_rows(tensors[-1]):
            index, gradient = tensors[-1].indices()[0], tensors[-1].values()
            rows = [x[index] for x in tensors[:count]]
            apply([*rows, gradient])
            for target, values in zip(tensors, rows, strict=False):
                target[index] = values
        elif elementwise and _splits(tensors):
            for piece in zip(*(x.view(-1).split(PIECE) for x in tensors), strict=True):
                apply(piece)
        elif not elementwise and any(hasattr(x, "device_mesh") for x in tensors):
            # Decompositions, for one, do not take shards.
            whole = [self.arrays.whole(x).clone() for x in tensors]
            apply(whole)
            _store(tensors[:count], list(map(sharded_like, tensors[:count], whole)))
        else:
            apply(tensors)

    def groups(
        self, units: Sequence[Unit], inputs: Mapping[int, Tensor], joinable: bool
    ) -> list[Group]:
        if not (joinable and _is_direct()):
            return super().groups(units, inputs, joinable)
        if self._joined is None:
            self._joined = joining.join(units)
        odd = {i for i, x in inputs.items() if x is not None and not is_plain(x)}
        chosen: list[Unit] = []
        left, tensors = dict(inputs), []
        for unit in self._joined:
            if odd.isdisjoint(unit.members) and all(map(left.__contains__, unit.members)):
                chosen.append(unit)
                tensors.append(unit.inputs(list(map(left.pop, unit.members))))
        return [([*chosen, *(units[i] for i in left)], [*tensors, *left.values()])]

    def stack_limit(self, descent: Descent) -> int:
        weight = raw(descent.weight)
        plain = _is_direct() and is_plain(weight) and is_plain(descent.gradient)
        return joining.piece(weight) if plain else 0

    def mapped(self, function: Rewrite) -> Rewrite:
        return torch.vmap(function)

    def unstack(self, values: Tensor, variables: Sequence[Variable]) -> None:
        torch._foreach_copy_(list(map(raw, variables)), values.unbind())

    def run(self, job: Job, group: Group, scalars: Scalars, reuse: Reuse) -> Sequence[Tensor]:
        with torch.no_grad():
            return super().run(job, group, scalars, reuse)

    def known(self, variable: Variable) -> float | None:
        if not _is_direct():
            return None
        tensor = raw(variable)
        writes, seen = internals.torch_writes(tensor), self._seen.get(id(variable))
        if seen is None or seen[0] != writes:
            seen = self._seen[id(variable)] = (writes, self.arrays.whole(tensor).item())
        return seen[1]

    def counted(self, counter: Variable) -> None:
        if _is_direct() and (seen := self._seen.get(id(counter))):
            writes = internals.torch_writes(raw(counter))
            if writes == seen[0] + 1:
                self._seen[id(counter)] = (writes, seen[1] + 1)


def _members(x: Variable) -> Sequence[Tensor]:
    return x.tensors if isinstance(x, Joined) else [raw(x)]


def _store(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    # A rule may pass one slot's old value on to another slot.
    changes = [
        (target, new.clone() if any(new is old for old in targets) else new)
        for target, new in zip(targets, values, strict=True)
        if new is not target
    ]
    for target, new in changes:
        target.copy_(new)


def _splits(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors are large, plain CPU arrays that no compiler is tracing."""
    return (
        all(is_plain(x) and x.is_cpu and x.is_contiguous() for x in tensors)
        and tensors[0].numel() > PIECE
        and not torch.compiler.is_compiling()
    )
