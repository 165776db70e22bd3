"""Second moments that are kept in the eigenbasis of a weight's gradients."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.form import Form, Shape, matrix_shape
from keras_ssm.rules.base import FirstMoment, SecondMoment, State, register
from keras_ssm.rules.step import Slot, Step, Upkeep

# One gradient in 4 enters the covariances. The bases follow each early one, then one step in 20.
SAMPLED_EVERY, REFRESHED_EVERY = 4, 20
COVARIANCE_DECAY = 0.9
# A longer input side is not rotated, which bounds the slots of a tall and thin weight.
LONGEST_SIDE = 16384
INPUT, OUTPUT = "input", "output"


def _one_in(period: int, t: Tensor) -> Tensor:
    """Return whether step t is among one in `period`, which the golden ratio spreads evenly.

    A fixed period would miss a weight that has a gradient in every other step, for one.
    """
    return t % 1597 * 987 % 1597 < 1600 // period


def _samples(t: Tensor) -> Tensor:
    return _one_in(SAMPLED_EVERY, t)


def _refreshes(t: Tensor) -> Tensor:
    return _samples(t) & ((t < REFRESHED_EVERY) | _one_in(REFRESHED_EVERY, t))


@dataclass(frozen=True)
class _Stack:
    """A weight as a stack of matrices, which share its output side and split its input side.

    Attributes:
        count: The number of matrices. Rows of zeros fill the last one up.
        height: The rows of each.
        sides: The shape of the basis of each side that is rotated.
    """

    shape: Shape
    count: int
    height: int
    sides: dict[str, Shape]

    @classmethod
    def of(cls, form: Form, block: int) -> Self:
        rows, columns = matrix_shape(form.shape)
        count, height = 1, rows
        sides: dict[str, Shape] = {}
        # Keras projects onto a constraint entry by entry, which would bend a rotated step.
        if form.kernel and not form.constrained and rows * columns and block > 1:
            # A large weight's blocks are so low that its state is at most 6 times its size.
            large = rows * max(columns, 8) > LONGEST_SIDE and rows > columns
            most = min(block, 2 * columns - math.ceil(columns**2 / rows) - 1) if large else block
            if 1 < rows <= LONGEST_SIDE and most > 1:
                count = math.ceil(rows / most)
                height = math.ceil(rows / count)
                sides[INPUT] = (count, height, height)
            if 1 < columns <= block:
                sides[OUTPUT] = (columns, columns)
        return cls(form.shape, count, height, sides)

    def split(self, x: Tensor) -> Tensor:
        rows, columns = matrix_shape(self.shape)
        x = arrays.reshape(x, (rows, columns))
        if missing := self.count * self.height - rows:
            x = arrays.pad_rows(x, missing)
        return arrays.reshape(x, (self.count, self.height, columns))

    def join(self, x: Tensor) -> Tensor:
        return arrays.reshape(_flat(x)[: matrix_shape(self.shape)[0]], self.shape)


def _flat(x: Tensor) -> Tensor:
    return arrays.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def _turn(x: Tensor, state: State, side: str, back: bool = False) -> Tensor:
    """Express one side of a stack in its basis, if it has one, or undo that."""
    if (basis := state.get(f"{side}_basis")) is None:
        return x
    if side == INPUT:
        return arrays.matmul(basis, x, transpose_a=not back)
    return arrays.reshape(arrays.matmul(_flat(x), basis, transpose_b=back), tuple(x.shape))


def _sample(gradient: Tensor, squares: Tensor, state: State, side: str) -> Tensor:
    """Return the covariance of one side in one gradient, whitened along the other side."""
    other, axes = (OUTPUT, (0, 1)) if side == INPUT else (INPUT, (2,))
    scales = arrays.sum(squares, axes, keepdims=True)
    mean = arrays.sum(scales) / math.prod(scales.shape)
    x = _turn(gradient, state, other) / arrays.sqrt(scales / (mean + 1e-30) + 1e-3)
    if side == INPUT:
        return arrays.matmul(x, x, transpose_b=True)
    return arrays.matmul(_flat(x), _flat(x), transpose_a=True)


def _iterated(basis: Tensor, covariance: Tensor, step: Step) -> Tensor:
    """Take a step of orthogonal iteration, up to its QR, wherever the covariance is finite."""
    moved = arrays.matmul(covariance, basis)
    trace = arrays.sum(moved * basis, (-2, -1), keepdims=True)
    # The shift holds the directions of which the samples say nothing, and early on these are many.
    shifted = moved / (trace + 1e-30) + (1e-6 + step.count**-3.0) * basis
    return arrays.where(abs(trace) < math.inf, shifted, basis)


def _identities(shape: Shape) -> np.ndarray:
    return np.broadcast_to(np.eye(shape[-1], dtype="float32"), shape)


@register
@dataclass(frozen=True)
class Eigenbasis(SecondMoment):
    """SOAP's form: Adam's division by a root mean square, in the eigenbasis of the gradients.

    A weight counts as a matrix, whose input side is rotated in blocks of at most `block` rows. Its
    output side is rotated if it fits in one block. Vectors, embedding tables and weights with a
    constraint are not rotated, and with `block=1` nothing is.
    """

    beta_2: float = 0.99
    epsilon: float = 1e-8
    block: int = 128

    version = 2
    ranges: ClassVar = {"beta_2": checks.FRACTION, "epsilon": checks.EPSILON}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "block", checks.integer("block", self.block, 1))

    def slots_for(self, form: Form) -> dict[str, Slot]:
        slots = {"rotated_mean_square": Slot(form.shape)}
        for side, shape in _Stack.of(form, self.block).sides.items():
            slots |= {f"{side}_basis": Slot(shape, _identities), f"{side}_covariance": Slot(shape)}
        return slots

    def precondition(
        self, first: FirstMoment, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        m, moved = first(state, gradient, step)
        change, own = self._whitened(m, state, gradient, step)
        return change, {**moved, **own}

    def _whitened(
        self, x: Tensor, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """Return `x` divided by the root in the eigenbasis, and the new slots."""
        stack = _Stack.of(step.form, self.block)

        def rotated(x: Tensor, back: bool = False) -> Tensor:
            if not stack.sides:
                return x
            return stack.join(_turn(_turn(stack.split(x), state, INPUT, back), state, OUTPUT, back))

        r = rotated(gradient)
        squares = arrays.moving_mean(state["rotated_mean_square"], r * r, self.beta_2)
        root = arrays.sqrt(step.debias(self.beta_2) * squares) + self.epsilon
        whitened = rotated((r if x is gradient else rotated(x)) / root, back=True)
        return whitened, {"rotated_mean_square": squares}

    def upkeep(self) -> tuple[Upkeep, ...]:
        return (
            Upkeep(_samples, ("input_covariance", "output_covariance"), self._covariances),
            Upkeep(_refreshes, ("input_basis", "output_basis"), self._bases, arrays.qr),
        )

    def _covariances(self, state: State, gradient: Tensor, step: Step) -> State:
        stack, new = _Stack.of(step.form, self.block), {}
        gradient, squares = stack.split(gradient), stack.split(state["rotated_mean_square"])
        for side in stack.sides:
            name, sample = f"{side}_covariance", _sample(gradient, squares, state, side)
            new[name] = arrays.moving_mean(state[name], sample, COVARIANCE_DECAY)
        return new

    def _bases(self, state: State, gradient: Tensor, step: Step) -> State:
        return {
            f"{side}_basis": _iterated(state[f"{side}_basis"], state[f"{side}_covariance"], step)
            for side in _Stack.of(step.form, self.block).sides
        }


@register
@dataclass(frozen=True)
class EigenbasisFirst(Eigenbasis):
    """`Eigenbasis` applied to the gradient, whose place it then takes in the first moment.

    That saves rotating m as well.
    """

    def precondition(
        self, first: FirstMoment, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        whitened, own = self._whitened(gradient, state, gradient, step)
        m, moved = first(state, whitened, dataclasses.replace(step, gradient=gradient))
        return m, {**moved, **own}
