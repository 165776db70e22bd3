"""A gradient's path: sum over replicas, accumulate, clip, step and average.

Keras's own path clips before it sums over replicas, cannot accumulate on several, and averages
weights on every micro-batch. This one sums first and then acts as one device.
"""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import keras

from keras_ssm.backends import ActiveRunner, Tensor, Variable, arrays
from keras_ssm.backends.base.runner import Gradients
from keras_ssm.backends.base.types import GRADIENT, Job, Program, Values
from keras_ssm.engine.program import COUNT, KNOWN, RATE
from keras_ssm.engine.slots import Layout
from keras_ssm.engine.state import WithState
from keras_ssm.rules.formula import ACCUMULATOR

# The scalars of an update while a subclass's `update_step` runs, which has no argument for them.
_SCALARS = contextvars.ContextVar[Values | None]("scalars", default=None)


class Observer(Protocol):
    """Sees each update just before it is applied."""

    def job(self, layout: Layout) -> Job:
        """Return what to run before the step. It is called outside any branch or replica."""


class WithUpdate(WithState):
    """An optimizer that steps its weights by its formula."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._observer: Observer | None = None

    def watch(self, observer: Observer | None) -> None:
        """Show `observer` the steps that are traced from now on. None ends that."""
        self._observer = observer

    @ActiveRunner.plain
    def apply(
        self, grads: Sequence[Tensor], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Update the weights from gradients, which may be sparse or None."""
        grads, layout = list(grads), self._layout
        weights = self._built_on() if trainable_variables is None else list(trainable_variables)
        if len(grads) == len(weights):
            dtype = layout.dtype if self.built else "float64"
            grads = layout.runner.gradients(grads, weights, self._keeps_rows(), dtype)
        elif trainable_variables is not None:
            raise ValueError(
                "Each weight needs one gradient or None. "
                f"Received: {len(grads)} gradients for {len(weights)} weights"
            )
        super().apply(grads, None if trainable_variables is None else weights)
        self._layout.runner.counted(self._batches())

    def update_step(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Apply the formula to one weight, without clipping, weight decay or SSM's guard.

        `apply` calls this only if a subclass overrides it, after it has clipped, guarded and
        decayed. A first moment that `takes_decay` gets the decay here. Called from elsewhere, it
        takes all sums over the weights as 0, and leaves the model slots as they are.
        """
        layout, outer = self._layout, _SCALARS.get()
        scalars = {**(outer or self._scalars()), RATE: arrays.cast(learning_rate, layout.dtype)}
        grads = {
            self._index(variable): layout.runner.gradient(gradient, variable, self._keeps_rows())
        }
        program = Program(layout.jobs.bare_step, advance=None if outer else layout.jobs.advance)
        layout.runner.xla = self._allows_xla()
        layout.runner.run(program, grads, scalars, self._model_values())

    def _advance(self, grads: list[Tensor], variables: list[Variable]) -> None:
        layout = self._layout
        layout.runner.xla = self._allows_xla()
        watch = (self._observer.job(layout),) if self._observer else ()
        take = self._accumulate if self.gradient_accumulation_steps else self._update
        by_position = dict(zip(map(self._index, variables), grads, strict=True))
        layout.runner.on_replicas(functools.partial(take, watch))(by_position)

    def _accumulate(self, watch: tuple[Job, ...], grads: Gradients) -> None:
        layout, runner, period = self._layout, self._layout.runner, self.gradient_accumulation_steps
        runner.run(Program((layout.jobs.accumulate,)), grads, {}, {})

        def update() -> None:
            totals = [layout.units[i].slots[ACCUMULATOR] for i in runner.trained]
            means = arrays.divide_all([arrays.cast(x, x.dtype) for x in totals], period)
            # A weight that has no gradient in this micro-batch may have had one in another.
            optional = frozenset(runner.trained).difference(grads)
            self._update(watch, dict(zip(runner.trained, means, strict=True)), optional)

        batches = runner.known(self._batches())
        batches = keras.ops.convert_to_tensor(self._batches()) if batches is None else batches
        runner.when((batches + 1) % period == 0, update, self._built_on() + self.variables)

    def _update(
        self, watch: tuple[Job, ...], grads: Gradients, optional: frozenset[int] = frozenset()
    ) -> None:
        layout, runner, jobs = self._layout, self._layout.runner, self._layout.jobs
        if self.clipnorm or self.clipvalue or self.global_clipnorm:
            clipped = runner.on_values(self._clipped, list(grads.values()))
            grads = dict(zip(grads, clipped, strict=True))
        if layout.decays and self._keeps_rows() and not self.lazy:  # All rows must decay.
            decaying = {i: x for i, x in grads.items() if layout.units[i].traits.decay}
            grads = {**grads, **runner.densified(decaying)}
        overridden = type(self).update_step is not WithUpdate.update_step
        last = () if overridden else jobs.step + jobs.finish
        program = Program(watch + last, jobs.terms, jobs.advance, optional)
        scalars, new = runner.run(program, grads, self._scalars(), self._model_values())
        if overridden:
            self._through_update_step(grads, scalars, optional)
        variables = layout.model | {RATE: self._rate_variable()}
        names = [name for name in new if variables[name] is not None]
        runner.assign([variables[name] for name in names], [new[name] for name in names])

    def _through_update_step(
        self, grads: Gradients, scalars: Values, optional: frozenset[int]
    ) -> None:
        """Take stage 3 one weight at a time, through the method of a subclass."""
        runner, jobs = self._layout.runner, self._layout.jobs
        dense = runner.densified(grads) if jobs.guard or jobs.decay else {}
        if jobs.guard:
            guarded = runner.map(jobs.guard, runner.singles(dense), scalars)
            grads = {i: found[GRADIENT] for i, found in zip(dense, guarded, strict=True)}
        runner.run(Program(jobs.decay, optional=optional), dense, scalars, {})
        token = _SCALARS.set(scalars)
        try:
            for i, gradient in grads.items():
                weight = runner.units[i].weight
                step = functools.partial(self.update_step, gradient, weight, scalars[RATE])
                if i in optional:
                    runner.when(keras.ops.any(gradient != 0), step, [weight, *self.variables])
                else:
                    step()
        finally:
            _SCALARS.reset(token)
        runner.run(Program(jobs.finish), {}, scalars, {})

    def _keeps_rows(self) -> bool:
        return (self.lazy or self._formula.promises.sparse) and not self.gradient_accumulation_steps

    def _clipped(self, grads: list[Tensor]) -> list[Tensor]:
        return arrays.clip_all(grads, self.clipvalue) if self.clipvalue else self._clip(grads)

    def _model_values(self) -> Values:
        layout = self._layout
        return {
            name: arrays.whole(arrays.cast(x, layout.dtype)) for name, x in layout.model.items()
        }

    def _scalars(self) -> Values:
        """Return the rate, the number t of this update, the live settings and the decay."""
        live, variables, read = self._formula.live, self._named.scalars, self._layout.runner.known
        values = {RATE: self.learning_rate} | {name: self._live_value(name) for name in live}
        values |= self._layout.decays
        dtype = self._layout.dtype
        scalars = {name: arrays.whole(arrays.cast(x, dtype)) for name, x in values.items()}
        scalars[COUNT] = arrays.whole(keras.ops.convert_to_tensor(self.iterations)) + 1
        if (batches := read(self._batches())) is not None:
            scalars[KNOWN] = {name: read(variables[name]) for name in live if name in variables}
            scalars[KNOWN][COUNT] = batches // (self.gradient_accumulation_steps or 1) + 1
        return scalars
