"""How a step is run: which weights go together, what is compiled, and on which replicas."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from keras_ssm.backends.base.arrays import Arrays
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

Function = TypeVar("Function", bound=Callable[..., Any])
Group = tuple[list[Unit], list[Tensor]]
# A GPU pays for each launch, so only memory limits how many elements it should take at a time.
DEVICE_PIECE = 1 << 23


class Runner(abc.ABC):
    """Runs the steps of one optimizer, and keeps what it has prepared for them.

    Attributes:
        xla: Whether the user allows XLA in a step that they did not compile.
    """

    arrays: ClassVar[Arrays]
    xla = True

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

    def is_rows(self, gradient: Tensor) -> bool:
        """Whether a result of `gradient` is sparse."""
        return False

    def on_values(
        self, function: Callable[[list[Tensor]], list[Tensor]], grads: list[Tensor]
    ) -> list[Tensor]:
        """Apply `function`, which knows dense tensors only, to the results of `gradient`."""
        return function(grads)

    # One weight

    def descend(
        self, move: Move, weight: Variable, slots: Sequence[Variable], gradient: Tensor
    ) -> None:
        """Take one weight's step."""

        def advance(weight: Tensor, *others: Tensor) -> list[Tensor]:
            change, *new = move.change(weight, *others)
            weight -= change
            pairs = zip(new, move.late, strict=True)
            return [weight, *(self.arrays.after(weight, x) if late else x for x, late in pairs)]

        self.rewrite(advance, [weight, *slots], [gradient], move.elementwise)

    def rewrite(
        self,
        function: Rewrite,
        variables: Sequence[Variable],
        inputs: Sequence[Tensor] = (),
        elementwise: bool = True,
    ) -> None:
        """Set `variables` to `function(*variables, *inputs)`, computed in the wide dtype.

        `function` may overwrite the values of `variables`.
        """
        dtype = wide(variables[0].dtype)
        values = function(*(self.arrays.cast(x, dtype) for x in (*variables, *inputs)))
        self._assign(variables, values)

    def _assign(self, variables: Sequence[Variable], values: Sequence[Tensor]) -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(self.arrays.cast(value, variable.dtype))

    def reusable(self, function: Rewrite) -> Rewrite:
        """Prepare a pure function for many calls with the same shapes, while a step is traced."""
        return function

    # Many weights

    def groups(
        self, units: Sequence[Unit], inputs: Mapping[int, Tensor], joinable: bool
    ) -> list[Group]:
        """Sort the units that have an input into groups, of which `run` can take one at a time.

        Args:
            units: One for each of the optimizer's weights, the same in every call.
            inputs: A gradient, or None for a job that takes none, by the position of its weight.
            joinable: Whether several weights may become one unit.
        """
        return [([units[i] for i in inputs], list(inputs.values()))]

    def stack_limit(self, descent: Descent) -> int:
        """Return the most elements in a stack of such weights. Without `mapped`, that is 0."""
        return 0

    def descend_together(self, move: Move, descents: Sequence[Descent], limit: int) -> None:
        """Take the same step for weights of one shape, in stacks that share each operation."""
        most = limit // max(1, math.prod(descents[0].weight.shape))
        count = math.ceil(len(descents) / max(1, most))
        for stack in (descents[i::count] for i in range(count)):
            if len(stack) == 1:
                self.descend(move, *stack[0])
                continue
            dtype = wide(stack[0].weight.dtype)
            columns = list(zip(*((x.weight, *x.slots, x.gradient) for x in stack), strict=True))
            old = [self.arrays.stack([self.arrays.cast(x, dtype) for x in xs]) for xs in columns]
            change, *new = self.mapped(move.change)(*old)
            for variables, values in zip(columns[:-1], (old[0] - change, *new), strict=True):
                self.unstack(values, variables)

    def mapped(self, function: Rewrite) -> Rewrite:
        """Return a pure function as one that works along a further, first axis."""
        raise NotImplementedError

    def unstack(self, values: Tensor, variables: Sequence[Variable]) -> None:
        """Give each variable its part of a stack."""
        self._assign(variables, values)

    def run(self, job: Job, group: Group, scalars: Scalars, reuse: Reuse) -> Sequence[Tensor]:
        """Run `job`, compiled if need be. It may return one tensor for each unit."""
        return job(*group, scalars) or []

    def when(self, condition: Tensor, action: Callable[[], None], state: list[Variable]) -> None:
        """Run `action`, which reads and writes `state`, if `condition` holds."""
        if condition:
            action()

    def known(self, variable: Variable) -> float | None:
        """Return a scalar's value, if Python can have it in every step without waiting."""
        return None

    def counted(self, counter: Variable) -> None:
        """Note that the step has added 1 to `counter`."""
        return

    # Replicas

    def on_replicas(
        self, function: Callable[[list[Tensor]], None], grads: list[Tensor], anchor: Variable
    ) -> None:
        """Sum the gradients over replicas, and run `function` beside each copy of `anchor`."""
        function(grads)

    @staticmethod
    def on_all_replicas(condition: Tensor) -> Tensor:
        """Return whether `condition` holds on every replica."""
        return condition

    @staticmethod
    def plain(function: Function) -> Function:
        """Mark a function as free of Python control flow on tensors."""
        return function
