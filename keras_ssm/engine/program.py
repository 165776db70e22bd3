"""The parts of a step that a backend may compile. They use nothing but their arguments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.runner import Runner
from keras_ssm.backends.base.types import Descent, Move, Rewrite, Scalars, Traits, Unit
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE, Formula
from keras_ssm.rules.step import Step

# The scalars of a step besides the live settings. The last two may be absent.
RATE, COUNT, DECAY, SQUARES = "learning_rate", "iteration", "weight decay", "sum of squares"
# Stands for SQUARES where the gradient has been through the guard already.
GUARDED_SQUARES = "sum of squares, guarded"
# Starts the name of a scalar that `Rule.advance` returned.
SHARED = "shared "
Units = Sequence[Unit]


@dataclasses.dataclass(frozen=True)
class Constants:
    """All that a compiled step holds as constants. The formula's live settings are blank."""

    formula: Formula
    lazy: bool
    ema_momentum: float | None
    ema_period: int | None


@dataclasses.dataclass(frozen=True)
class Program:
    """The jobs of one update.

    Attributes:
        known: The scalars whose values Python has, as in `Step.known`.
    """

    constants: Constants
    runner: Runner
    known: Mapping[str, float]

    def step(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> None:
        """Decay the weights and apply the formula."""
        plans, stackable = self.plans(scalars), self.constants.formula.promises.stackable
        alike: dict[tuple[Traits, str, int], tuple[Move, list[Descent]]] = {}
        for unit, gradient in zip(units, grads, strict=True):
            plan = plans(unit.traits.dtype)
            decays = unit.traits.decays and DECAY in scalars
            if decays and self.runner.is_rows(gradient) and not self.constants.lazy:
                self.runner.rewrite(plan.decayed, [unit.weight])
                decays = False
            move = plan.move(unit, decays, gradient)
            descent = Descent(unit.weight, [unit.slots[x] for x in unit.traits.slots], gradient)
            if stackable and (limit := self.runner.stack_limit(descent)):
                kind = (unit.traits, unit.weight.dtype, limit)
                alike.setdefault(kind, (move, []))[1].append(descent)
            else:
                self.runner.descend(move, *descent)
        for (_, _, limit), (move, descents) in alike.items():
            self.runner.descend_together(move, descents, limit)

    def sums(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> Any:
        """Return the sum of each kind of term."""
        plans, dtype = self.plans(scalars), keras.ops.dtype(scalars[RATE])
        sums: dict[str, Tensor] = {}
        for unit, gradient in zip(units, grads, strict=True):
            plan, wide = plans(unit.traits.dtype), unit.traits.dtype
            state = {name: arrays.cast(unit.slots[name], wide) for name in unit.traits.slots}
            step = plan.step(unit.traits, arrays.cast(unit.weight, wide))
            dense = self.runner.gradient(gradient, unit.weight, keep_rows=False)
            for name, term in plan.formula.terms(state, dense, step).items():
                sums[name] = sums.get(name, 0) + arrays.whole(arrays.cast(term, dtype))
        return sums

    def advance(self, model: Scalars, sums: Scalars, scalars: Scalars) -> tuple[Scalars, Scalars]:
        """Return `scalars` with those that all weights share, and the new model slots."""
        dtype = keras.ops.dtype(scalars[RATE])
        plan = Plan(self, scalars, dtype)
        model = {name: arrays.whole(arrays.cast(x, dtype)) + 0 for name, x in model.items()}
        shared, new = plan.formula.advance(model, sums, plan.common)
        shared = {k: arrays.cast(x, dtype) if type(x) is float else x for k, x in shared.items()}
        return {**scalars, **{SHARED + name: x for name, x in shared.items()}}, new

    def decay(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> None:
        """Decay the weights, for a subclass that takes the step itself."""
        for unit in units:
            if unit.traits.decays:
                self.runner.rewrite(Plan(self, scalars, unit.traits.dtype).decayed, [unit.weight])

    def accumulate(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> None:
        for unit, gradient in zip(units, grads, strict=True):
            self.runner.rewrite(lambda total, x: [total + x], [unit.slots[ACCUMULATOR]], [gradient])

    def clear(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> None:
        """Empty the accumulators."""
        for unit in units:
            self.runner.rewrite(lambda x: [keras.ops.zeros_like(x)], [unit.slots[ACCUMULATOR]])

    def average(self, units: Units, grads: Sequence[Tensor], scalars: Scalars) -> None:
        """Move the averages of `use_ema`, and write them to the weights when that is due."""
        count, period = scalars[COUNT], self.constants.ema_period
        later = count > 1
        due = period and count % period == 0

        def average(mean: Tensor, weight: Tensor) -> list[Tensor]:
            moved = arrays.moving_mean(mean, weight, self.constants.ema_momentum or 0.0)
            mean = arrays.where(later, moved, weight)
            return [mean, arrays.where(due, mean, weight)] if period else [mean]

        for unit in units:
            pair = [unit.slots[AVERAGE], unit.weight]
            self.runner.rewrite(average, *((pair, []) if period else (pair[:1], pair[1:])))

    def plans(self, scalars: Scalars) -> Callable[[str], "Plan"]:
        """Return the plan for each dtype."""
        made: dict[str, Plan] = {}
        return lambda dtype: made.get(dtype) or made.setdefault(dtype, Plan(self, scalars, dtype))

    def guarded(self, unit: Unit, gradient: Tensor, scalars: Scalars) -> Tensor:
        """Apply the guard alone, for a subclass that takes the step itself."""
        if SQUARES not in scalars:
            return gradient
        plan, weight = Plan(self, scalars, unit.traits.dtype), unit.weight
        step = plan.step(unit.traits, arrays.cast(weight, unit.traits.dtype))
        return plan.guarded(self.runner.gradient(gradient, weight, keep_rows=False), step)

    def guards(self, scalars: Scalars) -> Tensor:
        """Return whether SSM's guard is on: a bool, unless only the step can tell."""
        guard = self.constants.formula.guard
        return guard.bind(scalars).guards(Step(None, None, known=self.known)) if guard else False


class Plan:
    """The formula with the scalars of one update, for weights of one dtype."""

    def __init__(self, program: Program, scalars: Scalars, dtype: str) -> None:
        values = {name: arrays.cast(value, dtype) for name, value in scalars.items()}
        self._constants, self._runner = program.constants, program.runner
        self.formula = self._constants.formula.bind(values)
        number = program.known.get(COUNT, scalars[COUNT])
        promises = self._constants.formula.promises
        overwrite = promises.built_in and promises.elementwise and not self._constants.lazy
        step = Step(
            values[RATE], values[COUNT], known=program.known, number=number, overwrite=overwrite
        )
        self._decay = values.get(DECAY)
        if DECAY in values and not self.formula.first.takes_decay:
            self._decay = step.rate * values[DECAY]
        self._guard = self.formula.guard if SQUARES in values else None
        squares = values.get(SQUARES, values.get(GUARDED_SQUARES))
        shared = {
            name.removeprefix(SHARED): values[name] if keras.backend.is_float_dtype(x.dtype) else x
            for name, x in scalars.items()
            if name.startswith(SHARED)
        }
        self.common = dataclasses.replace(step, squares=squares, shared=shared)
        self._shared: dict[Traits, Rewrite] = {}

    def step(self, traits: Traits, weight: Tensor) -> Step:
        """Return what the rules see of one weight."""
        if not self._constants.formula.promises.reads_weight:
            weight = None
        return dataclasses.replace(self.common, index=traits.index, form=traits.form, weight=weight)

    def guarded(self, gradient: Tensor, step: Step) -> Tensor:
        """Return the gradient that the formula gets."""
        return self._guard.guarded(gradient, step) if self._guard else gradient

    def move(self, unit: Unit, decays: bool, gradient: Tensor) -> Move:
        """Return the step of one unit, for its backend to take."""
        promises, lazy = self._constants.formula.promises, self._constants.lazy
        change: Rewrite = functools.partial(self._change, unit, decays)
        if len(unit.members) == 1 and not self._runner.is_rows(gradient):
            change = self._shared.setdefault(unit.traits, self._runner.reusable(change))
        return Move(
            change,
            late=tuple(name in promises.late for name in unit.traits.slots),
            elementwise=promises.elementwise and not lazy,
            blind=not (decays or promises.reads_weight),
            linear=promises.linear and not decays,
        )

    def decayed(self, weight: Tensor) -> list[Tensor]:
        weight -= self._decay * weight
        return [weight]

    def _change(self, unit: Unit, decays: bool, weight: Tensor, *tensors: Tensor) -> list[Tensor]:
        *slots, gradient = tensors
        state = dict(zip(unit.traits.slots, slots, strict=True))
        step = self.step(unit.traits, weight)
        if decays and self.formula.first.takes_decay:
            step, decays = dataclasses.replace(step, decay=self._decay * weight), False
        change, new = self.formula(state, self.guarded(gradient, step), step)
        if decays:
            change = arrays.add_product(change, self._decay, weight)
        results = [change, *(new[name] for name in state)]
        if self._constants.lazy:
            touched = unit.touched(gradient)
            pairs = zip(results, (0.0, *slots), strict=True)
            return [arrays.where(touched, moved, resting) for moved, resting in pairs]
        return results
