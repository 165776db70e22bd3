"""What the engine asks of a backend, with the answers that backends share."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

# Keras has no common type for the tensors and variables of its backends.
Tensor = Any
Variable = Any

Function = TypeVar("Function", bound=Callable[..., Any])
Rewrite = Callable[..., Sequence[Tensor]]
Batch = Callable[[Sequence[Variable], Sequence[Tensor], dict[str, Tensor]], Sequence[Tensor] | None]


def wide(dtype: Any) -> str:
    """Return the dtype in which weights of `dtype` are updated and their slots are kept."""
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"


def is_trained(weight: Variable) -> bool:
    """Whether the weight gets steps. Keras overwrites the scales of float8 layers instead."""
    return not getattr(weight, "overwrite_with_gradient", False)


def path_of(variable: Variable) -> str:
    """Return the path of a Keras variable, or the name of a `tf.Variable`."""
    return getattr(variable, "path", variable.name)


class Backend(abc.ABC):
    """The few operations that `keras.ops` lacks, runs slowly, or rounds to float32."""

    sqrt: Callable[[Tensor], Tensor]
    expm1: Callable[[Tensor], Tensor]

    @abc.abstractmethod
    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Select from `x` or `y`, of which one may be a Python number."""

    def add_product(self, total: Tensor, x: Tensor, y: Tensor, sign: int = 1) -> Tensor:
        """Return `total ± x * y` in one pass, where `total` may be a Python number."""
        return total + x * y if sign > 0 else total - x * y

    def exceeds(self, x: Tensor, y: Tensor) -> Tensor:
        """Return a mask for `masked` that holds where `x > y`. It may overwrite `x`."""
        return x > y

    def masked(self, mask: Tensor, x: Tensor) -> Tensor:
        """Return `x` where `mask` holds, and 0 elsewhere."""
        return self.where(mask, x, 0.0)

    @abc.abstractmethod
    def uniform(self, like: Tensor, stream: int, count: Tensor) -> Tensor:
        """Return draws from [0, 1) that two seeds fix. `keras.random` takes no tensor as a seed."""

    @abc.abstractmethod
    def cast(self, x: Any, dtype: str) -> Tensor:
        """Return a number, tensor or variable as a dense tensor of `dtype`."""

    @abc.abstractmethod
    def gradient(self, gradient: Any, variable: Variable, keep_rows: bool) -> Tensor:
        """Return a gradient in the wide dtype: dense, or if `keep_rows` perhaps sparse."""

    def clip(self, clip: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]) -> list[Any]:
        """Apply `clip`, which knows dense tensors only, to the results of `gradient`."""
        return clip(grads)

    def after(self, anchor: Tensor, value: Tensor) -> Tensor:
        """Return `value`, telling the compiler to store it only after it has computed `anchor`."""
        return value

    def _depend(self, anchor: Tensor, value: Tensor) -> Tensor:
        # XLA for CPUs copies a buffer twice unless data flow orders its reads before its write.
        # The condition is never true, and reading one element costs no memory traffic.
        if 0 in tuple(anchor.shape):
            return value
        element = anchor[(0,) * len(anchor.shape)]
        return self.where((element < 0) & (element > 1), element, value)

    def plain(self, function: Function) -> Function:
        """Mark a function as free of Python control flow on tensors."""
        return function

    def reusable(self, function: Rewrite) -> Rewrite:
        """Prepare a pure function for many calls while one step is traced."""
        return function

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        """Set `variables` to `function(*variables, *inputs)`, computed in the wide dtype.

        `function` may overwrite its first argument.
        """
        dtype = wide(variables[0].dtype)
        values = function(*(self.cast(x, dtype) for x in (*variables, *inputs)))
        for variable, value in zip(variables, values, strict=True):
            variable.assign(self.cast(value, variable.dtype))

    def fuse(
        self,
        function: Batch,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor],
        scalars: dict[str, Tensor],
        cache: dict[Any, Any],
    ) -> Sequence[Tensor]:
        """Run `function`, compiled if need be. It may return one tensor for each variable."""
        return function(variables, inputs, scalars) or []

    def when(self, condition: Tensor, action: Callable[[], None], state: list[Variable]) -> None:
        """Run `action`, which reads and writes `state`, if `condition` holds."""
        if condition:
            action()

    def on_replicas(
        self,
        function: Callable[[list[Tensor]], None],
        gradients: list[Tensor],
        state: list[Variable],
    ) -> None:
        """Sum the gradients over replicas, and run `function` on each copy of `state`."""
        function(gradients)

    def check_placement(self, variables: Sequence[Variable]) -> None:
        """Raise if some of the variables have a copy on each replica and others have not."""
        return

    def on_all_replicas(self, condition: Tensor) -> Tensor:
        """Return whether `condition` holds on every replica."""
        return condition

    def whole(self, x: Tensor) -> Tensor:
        """Return a sharded tensor in a form that every operation accepts."""
        return x

    def creating(self, beside: Variable | None = None) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which to create variables, on the device of `beside`."""
        return contextlib.nullcontext()

    def restore(self, variable: Variable, value: np.ndarray) -> None:
        """Set every copy of `variable` now, even while a step is being traced."""
        variable.assign(value)

    def checkpoint_hook(self, save: Callable[[], str], load: Callable[[str], None]) -> Any:
        """Return an object through which `tf.train.Checkpoint` stores a string."""
        raise NotImplementedError("tf.train.Checkpoint needs the tensorflow backend.")

    def tally(self, shape: tuple[int, int], beside: Variable) -> "Tally":
        """Return counters that a compiled step can add to, outside the optimizer's state."""
        return Tally(shape)


class Tally:
    """A matrix of counters, kept on the host."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._counts = np.zeros(shape, "int64")

    def add(self, rows: list[int], counts: Tensor) -> None:
        """Add one row of `counts` to each of `rows`."""
        self._counts[rows] += keras.ops.convert_to_numpy(counts).astype("int64")

    def take(self) -> np.ndarray:
        """Return the counters and start again from zero."""
        counts, self._counts = self._counts, np.zeros_like(self._counts)
        return counts
