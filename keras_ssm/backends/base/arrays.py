"""The few array operations that `keras.ops` lacks, runs slowly, or rounds to float32."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

from keras_ssm.backends.base.types import Shape, Tensor, wide

Result = TypeVar("Result")


class Arrays(abc.ABC):
    """Pure functions of tensors."""

    # Whether operations run at once, with no compiler to merge those that repeat.
    eager = False

    sqrt: Callable[[Tensor], Tensor]
    expm1: Callable[[Tensor], Tensor]
    sign: Callable[[Tensor], Tensor]
    exp: Callable[[Tensor], Tensor]
    log: Callable[[Tensor], Tensor]
    # The second argument of these two may be a Python number.
    maximum: Callable[[Tensor, Tensor], Tensor]
    minimum: Callable[[Tensor, Tensor], Tensor]
    reshape: Callable[[Tensor, Shape], Tensor]
    stack: Callable[[Sequence[Tensor]], Tensor]

    @abc.abstractmethod
    def cast(self, x: Any, dtype: str) -> Tensor:
        """Return a number, tensor or variable as a dense tensor of `dtype`."""

    @abc.abstractmethod
    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Select from `x` or `y`, of which one may be a Python number."""

    @abc.abstractmethod
    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        """Return draws from [0, 1) that two seeds fix. `keras.random` takes no tensor as a seed."""

    @abc.abstractmethod
    def dot(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the sum of `x * y`, for tensors of one shape."""

    @abc.abstractmethod
    def sum(self, x: Tensor, axes: Shape | None = None, keepdims: bool = False) -> Tensor:
        """Return the sum over some axes, or over all."""

    @abc.abstractmethod
    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        """Return a matrix with `count` more rows of zeros."""

    @abc.abstractmethod
    def matmul(
        self, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False
    ) -> Tensor:
        """Return the product of two matrices, or of two stacks of them."""

    @abc.abstractmethod
    def qr(self, stacks: list[Tensor]) -> list[Tensor]:
        """Return Q, up to the signs of its columns, for each square matrix or stack of them."""

    def cond(
        self, condition: Tensor, then: Callable[[], Result], otherwise: Callable[[], Result]
    ) -> Result:
        """Run only one of two functions, which return tensors of the same shapes."""
        return then() if condition else otherwise()

    def total(self, scalars: Sequence[Tensor]) -> Tensor:
        """Return the sum of scalars, in the widest of their dtypes."""
        if len(scalars) == 1:
            return scalars[0]
        dtype = max(wide(dtype) for dtype in {x.dtype for x in scalars})
        return self.sum(self.stack([self.cast(x, dtype) for x in scalars]))

    def touched(self, gradient: Tensor, joined: tuple[Shape, ...]) -> Tensor:
        """Return a mask, to broadcast, of the rows that are not all zeros. See `Traits.joined`."""
        axes = tuple(range(1, len(gradient.shape)))
        return keras.ops.any(gradient != 0, axes, keepdims=True) if axes else gradient != 0

    # `overwrite` lets torch put the result in the first argument, which saves an array and a copy.

    def product(self, x: Tensor, y: Tensor, overwrite: bool = False) -> Tensor:
        """Return `x * y`."""
        return x * y

    def add_product(
        self, total: Tensor, x: Tensor, y: Tensor, scale: float = 1, overwrite: bool = False
    ) -> Tensor:
        """Return `total + scale * x * y` in one pass, where `total` may be a Python number."""
        return total + (x * y if scale == 1 else scale * x * y)

    def moving_mean(self, mean: Tensor, value: Tensor, decay: float) -> Tensor:
        """Return an exponential moving mean after one more value."""
        return decay * mean + (1 - decay) * value

    def less(self, x: Tensor, y: Tensor) -> Tensor:
        """Return a mask for `masked` that holds where `x < y`. It may overwrite `x`."""
        return x < y

    def both(self, x: Tensor, y: Tensor) -> Tensor:
        """Return where two results of `less` hold. It may overwrite `x`."""
        return x & y

    def at_most(self, x: Tensor, limit: float) -> Tensor:
        """Return the lesser of `x` and `limit`. It may overwrite `x`."""
        return self.where(x > limit, limit, x)

    def masked(self, x: Tensor, mask: Tensor, overwrite: bool = False) -> Tensor:
        """Return `x` where `mask` holds, and 0 elsewhere."""
        return self.where(mask, x, 0.0)

    def divide_all(self, tensors: Sequence[Tensor], divisor: float) -> list[Tensor]:
        """Return each tensor over `divisor`."""
        return [x / divisor for x in tensors]

    def clip_all(self, tensors: Sequence[Tensor], limit: float) -> list[Tensor]:
        """Clip each entry to ±`limit`. NaN stays, which XLA's own clamp does not promise."""
        return [self.where(x > limit, limit, self.where(x < -limit, -limit, x)) for x in tensors]

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        """Return `value`, telling the compiler to store it only after it has computed `anchor`."""
        return value

    def whole(self, x: Tensor) -> Tensor:
        """Return a sharded tensor in a form that every operation accepts."""
        return x

    def _depend(self, anchor: Tensor, value: Tensor) -> Tensor:
        # XLA for CPUs copies a buffer twice unless data flow orders its reads before its write.
        # The condition is never true, and reading one element costs no memory traffic.
        if 0 in tuple(anchor.shape):
            return value
        element = anchor[(0,) * len(anchor.shape)]
        return self.where((element < 0) & (element > 1), element, value)
