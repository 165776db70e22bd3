"""Array operations on torch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import torch

from keras_ssm.backends.base.arrays import Arrays
from keras_ssm.backends.base.types import Shape, Tensor, Variable

_WORD = (1 << 32) - 1


def raw(variable: Variable) -> Tensor:
    """Return the tensor behind a Keras variable, and anything else as it is."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_plain(x: Tensor) -> bool:
    """Whether `x` is dense and not sharded."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not x.is_sparse


@functools.lru_cache(maxsize=256)
def _rows(shapes: tuple[Shape, ...], device: torch.device) -> tuple[Tensor, int]:
    """Return the row of each element of joined weights, and the number of rows."""
    lengths = [math.prod(x[1:]) for x in shapes for _ in range(x[0] if x else 1)]
    return torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32)).to(device), len(
        lengths
    )


def sharded_like(like: Tensor, whole: Tensor) -> Tensor:
    """Return this process's part of `whole`, which every process has, in the layout of `like`."""
    if not hasattr(like, "device_mesh") or hasattr(whole, "device_mesh"):
        return whole
    shard = torch.distributed.tensor.distribute_tensor
    return shard(whole, like.device_mesh, like.placements, src_data_rank=None)


def _scrambled(x: Tensor) -> Tensor:
    """Hash 32-bit integers that are held in 64 bits."""
    for _ in range(2):
        x = ((x >> 16) ^ x) * 0x45D9F3B & _WORD
    return (x >> 16) ^ x


class TorchArrays(Arrays):
    eager = True

    sqrt = staticmethod(torch.sqrt)
    expm1 = staticmethod(torch.expm1)
    exp = staticmethod(torch.exp)
    reshape = staticmethod(torch.reshape)
    stack = staticmethod(torch.stack)
    sign = staticmethod(torch.sign)
    maximum = staticmethod(torch.clamp_min)
    minimum = staticmethod(torch.clamp_max)
    log = staticmethod(torch.log)

    def cast(self, x: Any, dtype: str) -> Tensor:
        x = raw(x)
        if not isinstance(x, torch.Tensor):
            x = keras.ops.convert_to_tensor(x, dtype)
        return x if x.dtype is (wanted := getattr(torch, dtype)) else x.to(wanted)

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.where(condition, x, y)

    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        # To seed a generator, Python would have to wait for `count`.
        places = torch.arange(like.numel(), device=like.device).view(like.shape)
        key = _scrambled(_scrambled(count.long() & _WORD) ^ stream)
        bits = _scrambled(_scrambled(places & _WORD) ^ key)
        return sharded_like(like, (bits >> 8).to(like.dtype) / (1 << 24))

    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.dot(x.reshape(-1), y.reshape(-1)) if is_plain(x) else (x * y).sum()

    def touched(self, gradient: Tensor, joined: tuple[Shape, ...]) -> Tensor:
        if not joined:
            return super().touched(gradient, joined)
        rows, count = _rows(joined, gradient.device)
        return gradient.new_zeros(count).index_add_(0, rows, gradient.abs())[rows] != 0

    def sum(self, x: Tensor, axes: Shape | None = None, keepdims: bool = False) -> Tensor:
        return torch.sum(x, axes, keepdims)

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        return torch.nn.functional.pad(x, (0, 0, 0, count))

    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)

    def qr(self, stacks: list[Tensor]) -> list[Tensor]:
        return [torch.linalg.qr(x)[0] for x in stacks]

    def product(self, x: Tensor, y: Tensor, overwrite: bool = False) -> Tensor:
        return x.mul_(y) if overwrite else x * y

    def add_product(
        self, total: Tensor, x: Tensor, y: Tensor, scale: float = 1, overwrite: bool = False
    ) -> Tensor:
        if overwrite:
            return total.addcmul_(x, y, value=scale)
        total = total if torch.is_tensor(total) else x.new_full((), total)
        return torch.addcmul(total, x, y, value=scale)

    def moving_mean(self, mean: Tensor, value: Tensor, decay: float) -> Tensor:
        return torch.lerp(mean, value, 1 - decay)

    def at_most(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp_max_(limit)

    # On a CPU, torch is several times slower on booleans than on a mask of zeros and ones.

    def less(self, x: Tensor, y: Tensor) -> Tensor:
        return x.lt_(y)

    def both(self, x: Tensor, y: Tensor) -> Tensor:
        return x.mul_(y)

    def masked(self, x: Tensor, mask: Tensor, overwrite: bool = False) -> Tensor:
        return self.product(x, mask, overwrite)

    def divide_all(self, tensors: Sequence[Tensor], divisor: float) -> list[Tensor]:
        return list(torch._foreach_div(tensors, divisor))

    def clip_all(self, tensors: Sequence[Tensor], limit: float) -> list[Tensor]:
        if not all(map(is_plain, tensors)):
            return [x.clamp(-limit, limit) for x in tensors]
        clipped = torch._foreach_clamp_min(tensors, -limit)
        torch._foreach_clamp_max_(clipped, limit)
        return list(clipped)

    def whole(self, x: Tensor) -> Tensor:
        return x.full_tensor() if hasattr(x, "full_tensor") else x
