"""A gradient's path: sum over replicas, accumulate, clip, step and average.

Keras's own path clips before it sums over replicas, cannot accumulate on several, and averages
weights on every micro-batch. This one sums first and then acts as one device.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import keras

from keras_ssm.backends import Tensor, Variable, arrays, is_trained
from keras_ssm.backends.base.runner import Group
from keras_ssm.backends.base.types import Reuse, Scalars, Unit
from keras_ssm.engine.program import COUNT, DECAY, GUARDED_SQUARES, RATE, SHARED, SQUARES, Program
from keras_ssm.rules.formula import ACCUMULATOR

# By the position of the weight.
Gradients = Mapping[int, Tensor]
# The scalars, on their way through a subclass's `update_step`, which has no argument for them.
_SCALARS = contextvars.ContextVar[Scalars | None]("scalars", default=None)


class Observer(Protocol):
    """Sees each update just before it is applied."""

    def prepare(self, units: Sequence[Unit]) -> None:
        """Called outside any branch or replica, with one unit for each weight."""

    def observe(self, program: Program, groups: Sequence[Group], scalars: Scalars) -> None:
        """Called with the gradients that the step will use."""


@dataclasses.dataclass(frozen=True)
class Update:
    """One call of `apply`, with all that the optimizer hands over for it.

    Attributes:
        units: One for each of the optimizer's weights.
        scalars: Reads the scalars of the step, on the replica that calls it.
        state: Returns every variable that a step may write.
        clip: Clips dense gradients, if the user asked for that.
        own_step: The `update_step` of a subclass that overrides it.
        starts_guarded: Whether the optimizer was constructed with SSM's guard on.
        model: The model slots.
        rate: The learning rate's variable, if it has one.
    """

    program: Program
    units: Sequence[Unit]
    scalars: Callable[[], Scalars]
    state: Callable[[], list[Variable]]
    clip: Callable[[list[Tensor]], list[Tensor]] | None = None
    own_step: Callable[[Tensor, Variable, Tensor], None] | None = None
    observer: Observer | None = None
    starts_guarded: bool = False
    model: Mapping[str, Variable] = dataclasses.field(default_factory=dict)
    rate: Variable = None

    def apply(self, grads: Gradients, period: int | None, last: Callable[[], Tensor]) -> None:
        """Take a step, or with a `period`, accumulate until `last` says that it is over."""

        def on_one(summed: list[Tensor]) -> None:
            local = dict(zip(grads, summed, strict=True))
            self._accumulate(local, period, last()) if period else self._update(local)

        if self.observer:
            self.observer.prepare(self.units)
        self.program.runner.on_replicas(on_one, list(grads.values()), self.units[0].weight)

    def step(self, grads: Gradients, scalars: Scalars) -> None:
        """Apply the formula, to gradients that need no guard or have been through it."""
        if (outer := _SCALARS.get()) is None:
            scalars = self.program.advance(self.model, {}, scalars)[0]
        else:
            scalars = {**scalars, **{k: x for k, x in outer.items() if k.startswith(SHARED)}}
            scalars |= {GUARDED_SQUARES: outer[SQUARES]} if SQUARES in outer else {}
        self._run("step", self._groups(grads), scalars)

    def _accumulate(self, grads: Gradients, period: int, last: Tensor) -> None:
        self._run("accumulate", self._groups(grads), {})

        def update() -> None:
            totals = {i: self.units[i].slots[ACCUMULATOR] for i in self._trained}
            sums = [arrays.cast(total, total.dtype) for total in totals.values()]
            means = dict(zip(totals, arrays.divide_all(sums, period), strict=True))
            self._update(means, absent=[i for i in totals if i not in grads])
            self._run("clear", self._everything(), {})

        self.program.runner.when(last, update, self.state())

    def _update(self, grads: Gradients, absent: Sequence[int] = ()) -> None:
        """Take one step. `grads` also covers `absent`, whose last micro-batch gave None."""
        program, runner, scalars = self.program, self.program.runner, self.scalars()
        tensors = list(grads.values())
        guards = program.guards(scalars)
        if self.clip or (guards is not False and any(map(runner.is_rows, tensors))):
            tensors = runner.on_values(self.clip or list, tensors)
        grads = dict(zip(grads, tensors, strict=True))
        earlier = {i: grads.pop(i) for i in absent}
        groups = self._groups(grads)
        if guards is not False:
            inputs = [*(x for _, grouped in groups for x in grouped), *earlier.values()]
            scalars = {**scalars, SQUARES: self._squares(inputs, guards, scalars[RATE])}
        if program.constants.formula.promises.advances:
            scalars = self._advanced(groups, earlier, scalars)
        if self.observer:
            self.observer.observe(program, groups, scalars)
        self._step(grads, groups, scalars)
        for i, gradient in earlier.items():
            step = functools.partial(
                self._step, {i: gradient}, self._groups({i: gradient}), scalars
            )
            runner.when(keras.ops.any(gradient != 0), step, self.state())
        if program.constants.ema_momentum is not None:
            self._run("average", self._everything(), {COUNT: scalars[COUNT]})

    def _advanced(self, groups: Sequence[Group], earlier: Gradients, scalars: Scalars) -> Scalars:
        """Sum the terms and advance the model slots. Return the scalars for the step."""
        parts = self._run("sums", groups, scalars)
        for i, gradient in earlier.items():
            (terms,) = self._run("sums", self._groups({i: gradient}), scalars)
            given = keras.ops.any(gradient != 0)
            parts.append({k: arrays.where(given, x, 0.0) for k, x in dict(terms).items()})
        sums: dict[str, Tensor] = {}
        for name, term in (pair for part in parts for pair in dict(part).items()):
            sums[name] = sums.get(name, 0) + term
        scalars = {**scalars, RATE: scalars[RATE] + 0}  # On torch, it is the variable itself.
        scalars, new = self.program.advance(self.model, sums, scalars)
        for name, value in new.items():
            if (variable := self.rate if name == RATE else self.model[name]) is not None:
                self.program.runner.rewrite(lambda _, x: [x], [variable], [value])
        return scalars

    def _squares(self, grads: Sequence[Tensor], guards: Tensor, rate: Tensor) -> Tensor:
        """Return what the guard needs. The sum reads every gradient, so a branch may save it."""
        total = functools.partial(arrays.sum_of_squares, grads, keras.ops.dtype(rate))
        return total() if self.starts_guarded else arrays.cond(guards, total, lambda: 0 * rate)

    def _step(self, grads: Gradients, groups: Sequence[Group], scalars: Scalars) -> None:
        if not self.own_step:
            self._run("step", groups, scalars)
            return
        grads = {i: self.program.guarded(self.units[i], x, scalars) for i, x in grads.items()}
        if DECAY in scalars and not self.program.constants.formula.first.takes_decay:
            self._run("decay", groups, scalars)
        token = _SCALARS.set(scalars)
        try:
            for i, gradient in grads.items():
                self.own_step(gradient, self.units[i].weight, scalars[RATE])
        finally:
            _SCALARS.reset(token)

    @property
    def _trained(self) -> list[int]:
        return [i for i, unit in enumerate(self.units) if is_trained(unit.weight)]

    def _everything(self) -> list[Group]:
        return self._groups(dict.fromkeys(self._trained))

    def _groups(self, inputs: Gradients) -> list[Group]:
        return self.program.runner.groups(self.units, inputs, self._joinable)

    @property
    def _joinable(self) -> bool:
        promises = self.program.constants.formula.promises
        return promises.elementwise and not promises.indexed

    def _run(self, name: str, groups: Sequence[Group], scalars: Scalars) -> list[Any]:
        program, constants = self.program, self.program.constants
        shared = constants.formula.promises.built_in
        key = (name, constants, *program.known) if shared else name
        reuse = Reuse(key, shared, flat=shared and self._joinable and not constants.lazy)
        return [program.runner.run(getattr(program, name), x, scalars, reuse) for x in groups]
