"""torch: nothing is compiled, so on a CPU the step runs in pieces that stay in the cache."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from keras_ssm import internals
from keras_ssm.backends.base import Backend, Rewrite, Tensor, Variable, wide

# Elements per piece. Smaller pieces pay more for Python, larger ones spill out of the cache.
PIECE = 1 << 17


class TorchBackend(Backend):
    sqrt = staticmethod(torch.sqrt)
    expm1 = staticmethod(torch.expm1)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(condition, x, y)

    def add_product(self, total: Tensor, x: Tensor, y: Tensor, sign: int = 1) -> Tensor:
        total = total if torch.is_tensor(total) else x.new_full((), total)
        return torch.addcmul(total, x, y, value=sign)

    # On a CPU, torch is several times slower on booleans than on a mask of zeros and ones.

    def exceeds(self, x: Tensor, y: Tensor) -> Tensor:
        return x.gt_(y)

    def masked(self, mask: Tensor, x: Tensor) -> Tensor:
        return x * mask

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        # A CPU generator reads only 32 bits of its seed.
        generator = torch.Generator(like.device).manual_seed(stream + int(count))
        draws = torch.rand(like.shape, generator=generator, dtype=like.dtype, device=like.device)
        if not hasattr(like, "device_mesh"):
            return draws
        shard = torch.distributed.tensor.distribute_tensor
        return shard(draws, like.device_mesh, like.placements, src_data_rank=None)

    def cast(self, x: Any, dtype: str) -> Tensor:
        if isinstance(x, keras.Variable):
            x = x.value
        elif not isinstance(x, torch.Tensor):
            x = keras.ops.convert_to_tensor(x, dtype)
        return x.to(getattr(torch, dtype))

    def gradient(self, gradient: Any, variable: Variable, keep_rows: bool) -> Tensor:
        gradient = self.cast(gradient, wide(variable.dtype))
        if gradient.is_sparse and keep_rows and gradient.sparse_dim() == 1:
            return gradient.coalesce()
        return gradient.to_dense() if gradient.is_sparse else gradient

    def clip(self, clip: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]) -> list[Any]:
        clipped = clip([g.values() if g.is_sparse else g for g in grads])
        return [
            torch.sparse_coo_tensor(g.indices(), new, g.shape, check_invariants=False).coalesce()
            if g.is_sparse
            else new
            for g, new in zip(grads, clipped, strict=True)
        ]

    def whole(self, x: Tensor) -> Tensor:
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        if internals.is_stateless():
            dense = [x.to_dense() if isinstance(x, torch.Tensor) else x for x in inputs]
            return super().rewrite(lambda x, *rest: function(x.clone(), *rest), variables, dense)
        dtype, count = getattr(torch, wide(variables[0].dtype)), len(variables)
        tensors = [x.value if isinstance(x, keras.Variable) else x for x in (*variables, *inputs)]
        with torch.no_grad():
            if tensors[-1].is_sparse:
                index, gradient = tensors[-1].indices()[0], tensors[-1].values()
                rows = [x[index] for x in tensors[:count]]
                self._in_place(function, [*rows, gradient], count, dtype)
                for target, values in zip(tensors, rows, strict=False):
                    target[index] = values
            elif elementwise and _splits(tensors):
                for piece in zip(*(x.view(-1).split(PIECE) for x in tensors), strict=True):
                    self._in_place(function, piece, count, dtype)
            else:
                self._in_place(function, tensors, count, dtype)

    def _in_place(
        self, function: Rewrite, tensors: Sequence[Tensor], count: int, dtype: torch.dtype
    ) -> None:
        targets = tensors[:count]
        values = function(*[x if x.dtype == dtype else x.to(dtype) for x in tensors])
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
        tensors[0].numel() > PIECE
        and not torch.compiler.is_compiling()
        and all(
            type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and x.is_contiguous()
            for x in tensors
        )
    )


BACKEND = TorchBackend()
