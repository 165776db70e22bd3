"""The step as pure functions, which use nothing but their arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras

from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import CHANGE, GRADIENT, WEIGHT, Function, Job, Traits, Values
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE, Formula
from keras_ssm.rules.step import Step

# The scalars of a step besides the live settings and the weight decays.
RATE, COUNT = "learning_rate", "iteration"
# Holds the scalars whose values Python has, as in `Step.known`, on a backend where there are any.
KNOWN = ":known"
# Starts the name of a scalar that `Rule.advance` returned.
SHARED = ":shared "


@dataclasses.dataclass(frozen=True)
class Constants:
    """All that a compiled step holds as constants.

    Attributes:
        formula: With its live settings blank.
        identity: Equal for formulas that are sure to have the same code.
        scheduled: The live settings that follow a schedule.
        dtypes: The wide dtypes of the weights.
    """

    formula: Formula = dataclasses.field(compare=False)
    identity: Hashable
    scheduled: tuple[str, ...]
    dtypes: frozenset[str]
    lazy: bool
    ema_momentum: float | None
    ema_period: int | None


class Plan:
    """The formula with the scalars of one update, for weights of one dtype."""

    def __init__(self, constants: Constants, scalars: Values, dtype: str) -> None:
        self.constants, promises = constants, constants.formula.promises
        known = dict.fromkeys(constants.scheduled, math.nan) | scalars.get(KNOWN, {})
        values = {k: arrays.cast(scalars[k], dtype) for k in (RATE, COUNT, *constants.formula.live)}
        shared = {
            name.removeprefix(SHARED): arrays.cast(x, dtype) if "float" in str(x.dtype) else x
            for name, x in scalars.items()
            if name.startswith(SHARED)
        }
        self.formula = constants.formula.bind(values)
        self.common = Step(
            values[RATE],
            values[COUNT],
            known=known,
            number=number(scalars),
            overwrite=promises.built_in and promises.elementwise and not constants.lazy,
            shared=shared,
        )
        self._scalars, self._dtype = scalars, dtype

    def _decay(self, name: str) -> Tensor:
        """Return a weight decay, times the rate unless the first moment `takes_decay`."""
        decay, step = arrays.cast(self._scalars[name], self._dtype), self.common
        return (
            decay if self.formula.first.takes_decay else step.once(name, lambda: step.rate * decay)
        )

    def unpacked(self, traits: Traits, values: Values) -> tuple[Values, Tensor, Step]:
        """Return what a rule sees of one weight: its state, its gradient and the step."""
        weight = values.get(WEIGHT) if self.constants.formula.promises.reads_weight else None
        step = dataclasses.replace(self.common, index=traits.index, form=traits.form, weight=weight)
        if traits.optional:
            step = dataclasses.replace(step, overwrite=False)
        return {name: values[name] for name in traits.slots}, values[GRADIENT], step

    def moved(self, traits: Traits, gradient: Tensor) -> Tensor:
        """Return a mask, to broadcast, of what takes a step. None stands for everything."""
        if self.constants.lazy:
            return arrays.touched(gradient, traits.joined)
        return keras.ops.any(gradient != 0) if traits.optional else None

    def terms(self, traits: Traits, values: Values) -> Values:
        """Stage 1: return one weight's terms of the sums."""
        terms = {
            name: self.common.rate * 0 + x if isinstance(x, int | float) else arrays.whole(x)
            for name, x in self.formula.terms(*self.unpacked(traits, values)).items()
        }
        given = keras.ops.any(values[GRADIENT] != 0) if traits.optional else None
        return _where(given, terms, {})

    def descend(self, traits: Traits, values: Values, bare: bool = False) -> Values:
        """Stage 3: apply the formula to one weight. Unless `bare`, guard and decay it too."""
        state, gradient, step = self.unpacked(traits, values)
        takes_decay = self.formula.first.takes_decay
        if traits.decay and takes_decay:
            step = dataclasses.replace(step, decay=self._decay(traits.decay) * values[WEIGHT])
        guarded = gradient if bare else self.formula.guarded(gradient, step)
        change, new = self.formula(state, guarded, step)
        if traits.decay and not (takes_decay or bare):
            change = arrays.add_product(change, self._decay(traits.decay), values[WEIGHT])
        new = {CHANGE: change, **{name: new[name] for name in state if name in new}}
        return _where(self.moved(traits, gradient), new, state)

    def guard(self, traits: Traits, values: Values) -> Values:
        """Apply SSM's guard alone, for a subclass that takes the step itself."""
        return {GRADIENT: self.formula.guarded(*self.unpacked(traits, values)[1:])}

    def maintain(self, traits: Traits, values: Values, index: int) -> Values:
        """Do one of the rules' periodic tasks for one weight."""
        state, gradient, step = self.unpacked(traits, values)
        new = self.formula.upkeep()[index].update(state, gradient, step)
        return _where(self.moved(traits, gradient), new, state)

    def decay(self, traits: Traits, values: Values) -> Values:
        """Decay one weight, for a subclass that takes the step itself."""
        new = {CHANGE: self._decay(traits.decay) * values[WEIGHT]} if traits.decay else {}
        return _where(keras.ops.any(values[GRADIENT] != 0) if traits.optional else None, new, {})

    def average(self, traits: Traits, values: Values) -> Values:
        """Move the average of `use_ema`, and write it to the weight when that is due."""
        step, period, weight = self.common, self.constants.ema_period, values[WEIGHT]
        mean = arrays.moving_mean(values[AVERAGE], weight, self.constants.ema_momentum or 0.0)
        mean = arrays.where(step.once("later", lambda: step.count > 1), mean, weight)
        if not period:
            return {AVERAGE: mean}
        due = step.once("due", lambda: arrays.cast(step.number % period, traits.dtype) == 0)
        return {AVERAGE: mean, WEIGHT: arrays.where(due, mean, weight)}


def number(scalars: Values) -> Tensor:
    """Return the number t of this update: an integer, in a tensor unless Python knows it."""
    return scalars.get(KNOWN, {}).get(COUNT, scalars[COUNT])


def _where(mask: Tensor, new: Values, old: Values) -> Values:
    if mask is None:
        return new
    return {name: arrays.where(mask, x, old.get(name, 0.0)) for name, x in new.items()}


@dataclasses.dataclass(frozen=True)
class Stage:
    """A function of a `Plan`, a weight's traits and its values, as a `Job` binds it."""

    constants: Constants
    function: Callable[..., Values]
    arguments: tuple[Hashable, ...] = ()

    def __call__(self, scalars: Values) -> Function:
        plans = {x: Plan(self.constants, scalars, x) for x in self.constants.dtypes}
        return lambda traits, x: self.function(plans[traits.dtype], traits, x, *self.arguments)


def advance(
    constants: Constants, model: Values, sums: Values, scalars: Values
) -> tuple[Values, Values]:
    """Stage 2: return `scalars` with those that all weights share, and the new model slots."""
    dtype = max(constants.dtypes)
    plan = Plan(constants, scalars, dtype)
    sums = {name: arrays.cast(x, dtype) for name, x in sums.items()}
    shared, new = plan.formula.advance(model, sums, plan.common)
    tensors = {
        SHARED + k: arrays.cast(x, dtype) if isinstance(x, (int, float)) else x
        for k, x in shared.items()
    }
    return {**scalars, **tensors}, new


def _accumulate(scalars: Values) -> Function:
    return lambda traits, values: {ACCUMULATOR: values[ACCUMULATOR] + values[GRADIENT]}


def _clear(scalars: Values) -> Function:
    return lambda traits, values: {ACCUMULATOR: keras.ops.zeros_like(values[ACCUMULATOR])}


def _due(due: Callable[[Any], Any]) -> Callable[[Values], Tensor]:
    return lambda scalars: due(number(scalars))


class Jobs:
    """All that one optimizer asks a backend to do to its weights.

    Attributes:
        step: The formula, and then the rules' periodic tasks.
        bare_step: The same, for a gradient that is guarded and a weight that is decayed.
        finish: What follows for all weights: the average, and emptying the accumulators.
    """

    def __init__(self, constants: Constants, kinds: Sequence[Traits], accumulates: bool) -> None:
        formula, promises = constants.formula, constants.formula.promises
        slots = tuple(dict.fromkeys(name for traits in kinds for name in traits.slots))
        decays, stage = any(x.decay for x in kinds), functools.partial(Stage, constants)
        self.reads = reads = (GRADIENT, *slots, *[WEIGHT] * (promises.reads_weight or decays))
        flat = promises.joinable and not constants.lazy
        linear = promises.linear and not (decays or constants.lazy)
        descend = Job(stage(Plan.descend), reads, (CHANGE, *slots), flat, linear, promises.late)
        upkeep = [
            Job(stage(Plan.maintain, (i,)), reads, x.slots, due=_due(x.due), finish=x.finish)
            for i, x in enumerate(formula.upkeep())
            if set(x.slots) & set(slots)
        ]
        self.terms = Job(stage(Plan.terms), reads, flat=flat) if promises.advances else None
        self.advance = functools.partial(advance, constants) if promises.advances else None
        self.step = (descend, *upkeep)
        self.bare_step = (dataclasses.replace(descend, bind=stage(Plan.descend, (True,))), *upkeep)
        self.guard = Job(stage(Plan.guard), reads) if formula.guard else None
        decay = Job(stage(Plan.decay), (GRADIENT, WEIGHT), (CHANGE,), flat)
        self.decay = (decay,) * (decays and not formula.first.takes_decay)
        self.accumulate = Job(_accumulate, (GRADIENT, ACCUMULATOR), (ACCUMULATOR,), flat=True)
        pair = (AVERAGE, WEIGHT)
        average = Job(stage(Plan.average), pair, pair[: 1 + bool(constants.ema_period)], flat=True)
        clear = Job(_clear, (ACCUMULATOR,), (ACCUMULATOR,), flat=True)
        self.finish = (average,) * (constants.ema_momentum is not None) + (clear,) * accumulates
