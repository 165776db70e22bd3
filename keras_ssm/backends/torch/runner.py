"""Running a step on torch."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from keras_ssm.backends.base.batch import Batch
from keras_ssm.backends.base.runner import Gradients, Runner, runs
from keras_ssm.backends.base.types import (
    WEIGHT,
    Job,
    Program,
    Tensor,
    Traits,
    Values,
    Variable,
    wide,
)
from keras_ssm.backends.torch.arrays import is_plain, raw
from keras_ssm.backends.torch.batches import Group, Single, Stateless, piece, store
from keras_ssm.compat import internals


def _is_direct() -> bool:
    """Whether operations act at once on the variables themselves."""
    return not (torch.compiler.is_compiling() or internals.is_stateless())


class TorchRunner(Runner):
    arrays = Single.arrays

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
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

    @torch.no_grad()
    def run(
        self, program: Program, grads: Gradients, scalars: Values, model: Values
    ) -> tuple[Values, Values]:
        with torch.autocast(raw(self.units[0].weight).device.type, enabled=False):
            return super().run(program, grads, scalars, model)

    def single(self, members: list[int], traits: Traits, sources: Values) -> Batch:
        return (Stateless if internals.is_stateless() else Single)(members, traits, sources)

    def batches(self, job: Job, grads: Gradients, optional: frozenset[int]) -> list[Batch]:
        left = dict(grads)
        groups: list[Batch] = []
        odd = optional | {i for i, x in grads.items() if x is not None and not is_plain(x)}
        for group in self._groups if _is_direct() else ():
            if odd.isdisjoint(group.members) and all(map(left.__contains__, group.members)):
                groups.append(dataclasses.replace(group, grads=list(map(left.pop, group.members))))
        return [*groups, *super().batches(job, left, optional)]

    @functools.cached_property
    def _groups(self) -> list[Group]:
        kinds = collections.defaultdict(list)
        for batch in self.singles(dict.fromkeys(self.trained)):
            weight, traits = raw(batch.sources[WEIGHT]), batch.traits
            small = is_plain(weight) and weight.numel() <= piece(weight) // (
                4 if self.joinable else 2
            )
            if small and (self.joinable or self.stackable):
                kind = traits.decay if self.joinable else traits
                kinds[weight.device, weight.dtype, kind].append(batch)
        limits = {key: piece(raw(singles[0].sources[WEIGHT])) for key, singles in kinds.items()}
        found = [run for key, x in kinds.items() for run in runs(x, limits[key]) if len(run) > 1]
        most = max((sum(math.prod(x.traits.form.shape) for x in run) for run in found), default=0)

        @functools.cache
        def scratch(device: torch.device, dtype: str) -> Tensor:
            return torch.empty((2, most), dtype=getattr(torch, dtype), device=device)

        places = [scratch(raw(x.sources[WEIGHT]).device, x.traits.dtype) for x, *_ in found]
        return [Group.of(*pair, not self.joinable) for pair in zip(found, places, strict=True)]

    def assign(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        if internals.is_stateless():
            return super().assign(variables, values)
        with torch.no_grad():
            store(list(map(raw, variables)), values)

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
