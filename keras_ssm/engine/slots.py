"""An optimizer's slots."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import ActiveRunner, Variable, is_trained, path_of, storage, wide
from keras_ssm.backends.base.runner import Runner
from keras_ssm.backends.base.types import Form, Traits, Unit
from keras_ssm.engine.program import Constants, Jobs
from keras_ssm.engine.settings import WithSettings
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE
from keras_ssm.rules.step import Slot


@dataclasses.dataclass
class Layout:
    """What `build` made. As plain attributes, Keras and TensorFlow would try to track these.

    Attributes:
        units: One for each weight.
        dtype: That of the step's scalars.
        decays: Each weight decay, by the name of its scalar.
        model: The slots that the rules keep once for the model.
        swapped: The exact averages that now stand, rounded, in half-precision weights.
    """

    constants: Constants
    jobs: Jobs
    runner: Runner
    units: list[Unit]
    dtype: str
    decays: dict[str, float]
    model: dict[str, keras.Variable]
    swapped: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


def _initializer(slot: Slot) -> Any:
    def start(shape: Any, dtype: str) -> Any:
        return keras.ops.convert_to_tensor(slot.first_value(dtype), dtype)

    return start if slot.start else "zeros"


class WithSlots(WithSettings):
    """An optimizer whose slots are those of a formula."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._layout = self._lay_out([], {})

    @property
    def trained_weights(self) -> list[Variable]:
        """The weights that the optimizer was built on."""
        return [unit.weight for unit in self._layout.units]

    @property
    def model_slots(self) -> Mapping[str, keras.Variable]:
        """The scalars that the rules keep once for the model, by name."""
        return self._layout.model

    def slots_of(self, weight: Variable) -> Mapping[str, keras.Variable]:
        """Return one weight's slots by name."""
        return self._layout.units[self._index(weight)].slots

    def add_variable(
        self, shape: Any, initializer: Any = "zeros", dtype: Any = None, *args: Any, **kwargs: Any
    ) -> keras.Variable:
        """Add a variable, in float32 where Keras asks for half precision."""
        if dtype is not None and keras.backend.is_float_dtype(dtype):
            dtype = wide(dtype)
        return super().add_variable(shape, initializer, dtype, *args, **kwargs)

    def add_variable_from_reference(
        self, reference_variable: Variable, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        """Add a slot with the shape, device and layout of a weight."""
        with storage.creating(reference_variable):
            return super().add_variable_from_reference(reference_variable, name, initializer)

    def _build_slots(
        self, weights: Sequence[Variable]
    ) -> dict[tuple[Any, str], tuple[keras.Variable, Slot]]:
        """Create all slots, and return them by the weight's position and their name."""
        for weight in weights:
            if not keras.backend.is_float_dtype(weight.dtype):
                raise ValueError(
                    "Only real floating-point weights can be trained. "
                    f"Received: '{path_of(weight)}' of dtype {weight.dtype}"
                )
        storage.check_placement([*weights, self._batches()])
        wanted = [self._formula.slots_for(Form.of(x)) if is_trained(x) else {} for x in weights]
        super().build(weights)
        made = self._make_slots(weights, wanted)
        decays: dict[float, str] = {}
        units = [self._unit(i, x, made, tuple(wanted[i]), decays) for i, x in enumerate(weights)]
        self._layout = layout = self._lay_out(units, {name: x for x, name in decays.items()})
        own: dict[tuple[Any, str], tuple[keras.Variable, Slot]] = {}
        for name, start in self._formula.model_slots().items() if weights else ():
            first = _initializer(Slot((), start))
            layout.model[name] = self.add_variable((), first, layout.dtype, name=f"model_{name}")
            own["model", name] = (layout.model[name], Slot((), start))
        return made | own

    def _lay_out(self, units: list[Unit], decays: dict[str, float]) -> Layout:
        formula = self._formula.bind(dict.fromkeys(self._formula.live))
        promises, kinds = formula.promises, [unit.traits for unit in units]
        constants = Constants(
            formula,
            identity=formula if promises.built_in else object(),
            scheduled=tuple(name for name in formula.live if name not in self._named.scalars),
            dtypes=frozenset([traits.dtype for traits in kinds] or ["float32"]),
            lazy=self.lazy,
            ema_momentum=self.ema_momentum if self.use_ema else None,
            ema_period=self.ema_overwrite_frequency,
        )
        jobs = Jobs(constants, kinds, bool(self.gradient_accumulation_steps))
        runner = ActiveRunner(units, promises.joinable, promises.stackable)
        return Layout(constants, jobs, runner, units, max(constants.dtypes), decays, {})

    def _make_slots(
        self, weights: Sequence[Variable], wanted: Sequence[Mapping[str, Slot]]
    ) -> dict[tuple[int, str], tuple[keras.Variable, Slot]]:
        """Return all slots by weight and name, in the order of `self.variables`."""
        made = {
            (i, name): (variable, Slot(tuple(variable.shape)))
            for name, variables in self._keras_slots().items()
            for i, variable in enumerate(variables)
            if variable is not None
        }
        for name in dict.fromkeys(name for slots in wanted for name in slots):
            for i, weight in enumerate(weights):
                if slot := wanted[i].get(name):
                    made[i, name] = (self._add_slot(i, weight, name, slot), slot)
        return made

    def _add_slot(self, index: int, weight: Variable, name: str, slot: Slot) -> keras.Variable:
        initializer = _initializer(slot)
        if tuple(slot.shape) == tuple(weight.shape):
            return self.add_variable_from_reference(weight, name, initializer)
        # With the weight's name in its own, it would match the weight's entry in a layout map.
        with storage.creating(weight):
            return self.add_variable(slot.shape, initializer, weight.dtype, name=f"{name}_{index}")

    def _unit(
        self,
        index: int,
        weight: Variable,
        made: Mapping[Any, Any],
        names: tuple[str, ...],
        decays: dict[float, str],
    ) -> Unit:
        """Return a weight's unit, and add its decay to `decays` if that is a new one."""
        keys = [(index, name) for name in (AVERAGE, ACCUMULATOR, *names)]
        slots = {key[1]: made[key][0] for key in keys if key in made}
        decay = self._decays(weight) and self._formula.second.decay_for(
            Form.of(weight), self.weight_decay
        )
        scalar = decays.setdefault(decay, f":decay {len(decays)}") if decay else None
        promises = self._formula.promises
        # An element-wise rule ignores the kind of weight, so that all of one shape share its code.
        form = Form(tuple(weight.shape)) if promises.elementwise else Form.of(weight)
        position = index if promises.indexed else None
        return Unit(weight, slots, Traits(form, wide(weight.dtype), scalar, position, names))
