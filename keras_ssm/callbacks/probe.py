"""Counts, inside the compiled step, of what the switch did."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from keras import ops

from keras_ssm.backends import Tensor, Variable, arrays, path_of, storage
from keras_ssm.backends.base.storage import Tally
from keras_ssm.backends.base.types import Job, Shape, Traits, Values
from keras_ssm.engine import Composed
from keras_ssm.engine.program import Plan, Stage
from keras_ssm.engine.slots import Layout
from keras_ssm.rules import Radius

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
    """Collects `Counts` for each weight of one optimizer, in the steps traced from now on."""

    def __init__(self, optimizer: Composed) -> None:
        self._weights: Sequence[Variable] = ()
        self._tally = Tally((0, 2 + BINS))
        optimizer.watch(self)

    def job(self, layout: Layout) -> Job:
        """Return the job that counts what the switch is about to do."""
        if not self._weights:  # A model may get its weights only in its first step.
            self._weights = [unit.weight for unit in layout.units]
            self._tally = storage.tally((len(self._weights), 2 + BINS), self._weights[0])
        return Job(Stage(layout.constants, _observed), layout.jobs.reads, sink=self._add)

    def _add(self, positions: Sequence[int], results: Sequence[Values]) -> None:
        table = ops.concatenate([result["rows"] for result in results])
        counts = ops.concatenate([table[:, :2], _histograms(table[:, 2:])], axis=1)
        self._tally.add(list(positions), counts)

    def take(self) -> Iterator[tuple[str, Counts]]:
        """Yield for each weight the path of its layer, and its counts since the last call."""
        for weight, row in zip(self._weights, self._tally.take(), strict=True):
            radii = row[2:] * math.prod(weight.shape) / SAMPLES
            yield path_of(weight).rsplit("/", 1)[0], Counts(int(row[0]), int(row[1]), radii)


def _observed(plan: Plan, traits: Traits, values: Values) -> Values:
    """Return a row for each weight: two counts, and the bins of the sampled radii."""
    formula, (state, gradient, step) = plan.formula, plan.unpacked(traits, values)
    gradient = formula.guarded(gradient, step)
    keep, _ = formula.keep(state, gradient, step)
    moving = formula.memory(state) != 0
    if (moved := plan.moved(traits, gradient)) is not None:
        moving &= moved
    # Only an eager step joins weights, and only that may keep tensors for the next one.
    grid = _kept_grid(traits.joined) if traits.joined else _Grid([traits.form.shape])
    counts = [grid.sums(moving & ~ops.cast(keep, "bool")), grid.sums(moving)]
    if math.prod(gradient.shape) and isinstance(formula.switch, Radius):
        sample = grid.sampler(step.count)
        state = {name: sample(x) for name, x in state.items()}
        velocity = formula.first.velocity(formula.memory(state), step)
        radius = formula.switch.radius(state, sample(gradient), velocity, step)
        found = ops.floor(ops.clip((ops.log2(radius) - LOWEST) * PER_OCTAVE, 0, BINS - 1))
        usable = sample(moving) & ~ops.isnan(radius)
        bins = ops.cast(arrays.where(usable, found, float(_NO_SAMPLE)), "int32")
    else:
        bins = ops.full((len(traits.joined) or 1, SAMPLES), _NO_SAMPLE, "int32")
    return {"rows": ops.concatenate([*counts, bins], axis=1)}


class _Grid:
    """Where each weight of a unit lies when the unit is flat, and where it is sampled."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        sizes = np.array([[math.prod(shape)] for shape in shapes])
        ends, spans = sizes.cumsum(axis=0), np.maximum(sizes, 1)
        strides = np.array([[_coprime_stride(span)] for span in spans[:, 0].tolist()])
        places = np.arange(SAMPLES) * strides % spans
        self._joined = len(shapes) > 1
        self._starts, self._ends, self._spans, self._places, self._bases = (
            ops.convert_to_tensor(x, "int32")
            for x in (ends - sizes, ends, spans, places, np.minimum(ends - sizes, ends[-1] - 1))
        )

    def sums(self, mask: Tensor) -> Tensor:
        """Return a column with each weight's count."""
        ones = ops.cast(mask, "int32")
        if not self._joined:
            return ops.reshape(ops.cast(ops.sum(ones), "int32"), (1, 1))
        before = ops.pad(ops.cumsum(ones, dtype="int32"), [(1, 0)])
        return before[self._ends] - before[self._starts]

    def sampler(self, count: Tensor) -> Callable[[Tensor], Tensor]:
        """Sample at even distances, from a start that moves so that every coordinate has a turn."""
        places = (self._places + ops.cast(count, "int32") % self._spans) % self._spans + self._bases
        return lambda x: x[places] if self._joined else ops.take(ops.reshape(x, (-1,)), places)


_kept_grid = functools.lru_cache(maxsize=256)(_Grid)


def _histograms(bins: Tensor) -> Tensor:
    """Return how often each bin stands in each row."""
    count = bins.shape[0]
    cells = ops.reshape(bins + ops.arange(count, dtype="int32")[:, None] * (BINS + 1), (-1,))
    flat = ops.segment_sum(ops.ones_like(cells), cells, count * (BINS + 1))
    return ops.cast(ops.reshape(flat, (count, -1))[:, :BINS], "int32")


def _coprime_stride(size: int) -> int:
    """Return a stride near the golden section that shares no factor with any axis."""
    stride = max(1, round(size * 0.618034))
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride
