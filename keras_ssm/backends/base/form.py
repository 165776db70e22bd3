"""What kind of weight a variable is."""

import dataclasses
import math
import re
from typing import Any

Shape = tuple[int, ...]


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """Return the squarest matrix that splitting the axes at one point gives, or else a column."""
    splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
    return min(splits, key=max, default=(math.prod(shape), 1))


@dataclasses.dataclass(frozen=True)
class Form:
    """What a rule may know about a weight before it sees any numbers.

    Attributes:
        shape: The weight's shape.
        table: Whether it is an embedding table: a matrix with "embedding" in its own name, but
            for an output layer's "reverse_embeddings".
        depthwise: Whether it is a convolution's kernel with "depthwise" or "dw" in its path.
        constrained: Whether Keras applies a constraint to it after each step.
        path: Its path, for choosing its slots. Weights that differ here alone share their step.
    """

    shape: Shape
    table: bool = False
    depthwise: bool = False
    constrained: bool = False
    path: str = dataclasses.field(default="", compare=False)

    @classmethod
    def of(cls, weight: Any) -> "Form":
        shape, name = tuple(weight.shape), weight.name.lower()
        path = getattr(weight, "path", name)
        return cls(
            shape,
            table=len(shape) == 2 and "embedding" in name and "reverse" not in name,
            depthwise=len(shape) > 2 and bool(re.search(r"depthwise|(\b|_)dw", path)),
            constrained=weight.constraint is not None,
            path=path,
        )

    @property
    def kernel(self) -> bool:
        """Whether it maps inputs to outputs: it has several axes, and is no table."""
        return len(self.shape) > 1 and not self.table

    @property
    def inputs(self) -> int:
        """How many numbers each output of a kernel reads."""
        shape = self.shape
        if self.depthwise:
            return math.prod(shape[:-2])
        # Attention projects with (inputs, heads, size), where a convolution has (taps, in, out).
        projects = len(shape) == 3 and shape[0] > shape[1]
        return matrix_shape(shape)[0] if projects else math.prod(shape[:-1])
