"""Counts, inside the compiled step, of what the switch did."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
from keras import ops

from keras_ssm.backends import Tally, Tensor, Variable, backend, path_of
from keras_ssm.formula import Formula
from keras_ssm.rules import Radius, Step

SAMPLES = 128  # Radii drawn from each weight in each step.
PER_OCTAVE = 8
LOWEST, HIGHEST = -40, 60  # The histogram's range, as powers of two.
BINS = (HIGHEST - LOWEST) * PER_OCTAVE
_NO_SAMPLE = BINS


@dataclasses.dataclass(frozen=True)
class Counts:
    """What the switch did to some coordinates, summed over steps.

    Attributes:
        dropped: How often a coordinate lost its momentum.
        moving: How often a coordinate had momentum to lose.
        radii: A histogram of the radius at those times, estimated from samples.
    """

    dropped: int = 0
    moving: int = 0
    radii: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(BINS))

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.dropped + other.dropped, self.moving + other.moving, self.radii + other.radii
        )

    @property
    def share(self) -> float:
        return self.dropped / self.moving if self.moving else 0.0

    def quantile(self, q: float) -> float:
        """Return the centre of the bin that holds quantile `q`, or NaN without samples."""
        total = np.cumsum(self.radii)
        if not total[-1]:
            return math.nan
        found = np.searchsorted(total, max(q * total[-1], np.finfo(float).tiny))
        return float(2 ** (LOWEST + (found + 0.5) / PER_OCTAVE))


class Probe:
    """Collects `Counts` for each weight of one optimizer."""

    def __init__(self) -> None:
        self._weights: Sequence[Variable] = ()
        self._tally = Tally((0, 2 + BINS))

    def prepare(self, weights: Sequence[Variable]) -> None:
        """Make the counters. A model may get its weights only in its first step."""
        if not self._weights:
            self._weights = weights
            self._tally = backend.tally((len(weights), 2 + BINS), weights[0])

    @staticmethod
    def observe(
        formula: Formula, step: Step, slots: dict[str, Variable], gradient: Tensor
    ) -> Tensor:
        """Return the two counts and the bins of the sampled radii, for one weight before a step."""
        assert formula.switch is not None
        dtype, size = ops.dtype(gradient), math.prod(gradient.shape)
        state = {name: backend.cast(slot, dtype) for name, slot in slots.items()}
        velocity = formula.first.velocity(formula.memory(state), step)
        keep, _ = formula.switch(state, gradient, velocity, step)
        moving = ops.not_equal(formula.memory(state), 0)
        counts = [ops.sum(ops.cast(x, "int32")) for x in (moving & ~ops.cast(keep, "bool"), moving)]
        bins = ops.full((SAMPLES,), _NO_SAMPLE, "int32")
        if size and isinstance(formula.switch, Radius):
            # Evenly spaced, with a start that moves so that every coordinate gets its turn.
            stride = _coprime_stride(size)
            places = ops.convert_to_tensor(np.arange(SAMPLES) * stride % size, "int32")
            places = (places + ops.cast(step.count, "int32") % size) % size

            def sample(x: Tensor) -> Tensor:
                return ops.take(ops.reshape(x, (-1,)), places, axis=0)

            state = {name: sample(x) for name, x in state.items()}
            memory = formula.memory(state)
            velocity = formula.first.velocity(memory, step)
            radius = formula.switch.radius(state, sample(gradient), velocity, step)
            found = ops.floor(ops.clip((ops.log2(radius) - LOWEST) * PER_OCTAVE, 0, BINS - 1))
            usable = ops.not_equal(memory, 0) & ~ops.isnan(radius)
            bins = ops.cast(ops.where(usable, found, _NO_SAMPLE), "int32")
        return ops.concatenate([ops.cast(ops.stack(counts), "int32"), bins])

    def record(self, indices: list[int], observations: Sequence[Tensor]) -> None:
        """Add the results of `observe` for the weights at `indices`."""
        table, count = ops.stack(list(map(backend.whole, observations))), len(indices)
        offsets = ops.convert_to_tensor(np.arange(count)[:, None] * (BINS + 1), "int32")
        cells = ops.reshape(table[:, 2:] + offsets, (-1,))
        ones = ops.ones((count * SAMPLES,), "int32")
        histograms = ops.reshape(ops.segment_sum(ones, cells, count * (BINS + 1)), (count, -1))
        histograms = ops.cast(histograms[:, :BINS], "int32")
        self._tally.add(indices, ops.concatenate([table[:, :2], histograms], axis=1))

    def take(self) -> Iterator[tuple[str, Counts]]:
        """Yield for each weight the path of its layer, and its counts since the last call."""
        for weight, row in zip(self._weights, self._tally.take(), strict=True):
            radii = row[2:] * math.prod(weight.shape) / SAMPLES
            yield path_of(weight).rsplit("/", 1)[0], Counts(int(row[0]), int(row[1]), radii)


def _coprime_stride(size: int) -> int:
    """Return a stride near the golden section that shares no factor with any axis."""
    stride = max(1, round(size * 0.618034))
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride
