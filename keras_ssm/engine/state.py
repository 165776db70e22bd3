"""An optimizer's slots, and its side of Keras's saving and loading."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.backends import Variable, is_trained, path_of, storage, wide
from keras_ssm.backends.base.types import Form, Traits, Unit
from keras_ssm.engine.exclusions import Exclusions
from keras_ssm.engine.owner import Owner
from keras_ssm.engine.program import Constants
from keras_ssm.engine.saved import Manifest, Saved
from keras_ssm.engine.settings import Rate, WithSettings
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE, Formula
from keras_ssm.rules.step import Slot


@dataclasses.dataclass
class Layout:
    """What `build` made. As plain attributes, Keras and TensorFlow would try to track these.

    Attributes:
        units: One for each weight.
        dtype: That of the step's scalars.
        swapped: The exact averages that now stand, rounded, in half-precision weights.
    """

    constants: Constants
    units: list[Unit]
    dtype: str
    swapped: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


class WithState(WithSettings):
    """An optimizer whose slots are those of a formula."""

    def __init__(
        self, learning_rate: Rate, formula: Formula, lazy: bool, jit_compile: bool, **kwargs: Any
    ) -> None:
        exclusions = Exclusions(**kwargs.pop("weight_decay_exclusions", {}))
        super().__init__(learning_rate, formula, lazy, jit_compile, **kwargs)
        self._exclusions = exclusions
        # Behind a function, because Keras would adopt a list of variables as optimizer state.
        self._excluded: Callable[[], list[Variable]] = list
        self._layout = self._lay_out([])

    def belong_to(self, owner: Owner) -> None:
        """Learn which model holds this optimizer. Keras does not tell."""
        self._ledger.owner = owner

    def _allows_xla(self) -> bool:
        owner = self._ledger.owner
        eager = getattr(owner.model, "run_eagerly", False)
        return self.jit_compile and not (owner.forbids_xla or eager)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exclude weights from weight decay, as in Keras. The exclusions are saved too."""
        if self.built:
            raise ValueError("Call `exclude_from_weight_decay` before the optimizer is built.")
        if isinstance(var_names, str):
            checks.refuse("var_names", var_names, "a list of strings")
        given = list(var_list or ())
        self._exclusions = Exclusions(
            list(var_names or ()), [path_of(v) for v in given if v.trainable]
        )
        self._excluded = lambda: given

    # Slots

    @property
    def trained_weights(self) -> list[Variable]:
        """The weights that the optimizer was built on."""
        return [unit.weight for unit in self._layout.units]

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

    def build(self, variables: Sequence[Variable]) -> None:
        """Create the slots of the rules for each of `variables`."""
        if self.built:
            return
        weights = list(variables)
        for weight in weights:
            if not keras.backend.is_float_dtype(weight.dtype):
                raise ValueError(
                    "Only real floating-point weights can be trained. "
                    f"Received: '{path_of(weight)}' of dtype {weight.dtype}"
                )
        storage.check_placement([*weights, self._batches()])
        wanted = [self._formula.slots_for(Form.of(x)) if is_trained(x) else {} for x in weights]
        with storage.creating():
            if self._exclusions and weights:
                everything = self._ledger.owner.weights
                excluded = self._exclusions.resolve(weights, self._excluded(), everything)
                super().exclude_from_weight_decay(excluded, self._exclusions.names)
            super().build(weights)
            made = self._make_slots(weights, wanted)
            units = [self._unit(i, x, made, tuple(wanted[i])) for i, x in enumerate(weights)]
            self._layout = self._lay_out(units)
            self._ledger.add_slots(weights, made)

    def _lay_out(self, units: list[Unit]) -> Layout:
        formula = self._formula.bind(dict.fromkeys(self._formula.live))
        momentum = self.ema_momentum if self.use_ema else None
        constants = Constants(formula, self.lazy, momentum, self.ema_overwrite_frequency)
        exact = any(unit.traits.dtype == "float64" for unit in units)
        return Layout(constants, units, "float64" if exact else "float32")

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
        def start(shape: Any, dtype: str) -> Any:
            return keras.ops.convert_to_tensor(slot.first_value(dtype), dtype)

        initializer = start if slot.start else "zeros"
        if tuple(slot.shape) == tuple(weight.shape):
            return self.add_variable_from_reference(weight, name, initializer)
        # With the weight's name in its own, it would match the weight's entry in a layout map.
        with storage.creating(weight):
            return self.add_variable(slot.shape, initializer, weight.dtype, name=f"{name}_{index}")

    def _unit(
        self, index: int, weight: Variable, made: Mapping[Any, Any], names: tuple[str, ...]
    ) -> Unit:
        keys = [(index, name) for name in (AVERAGE, ACCUMULATOR, *names)]
        slots = {key[1]: made[key][0] for key in keys if key in made}
        decays = bool(self.weight_decay and self._decays(weight))
        position = index if self._formula.promises.indexed else None
        traits = Traits(Form.of(weight), wide(weight.dtype), decays, position, names)
        return Unit(weight, slots, traits, (index,), (traits.form.shape,))

    def _build_for_owner(self) -> None:
        """Build now, for state that cannot wait."""
        if self.built and not self._built_on():
            # Keras's loader of legacy .h5 files builds the optimizer on an empty list.
            self.built = False
        model = self._ledger.owner.model
        if getattr(model, "optimizer", None) is self and (weights := self._ledger.owner.to_train()):
            self.build(weights)

    # Saving and loading

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self._exclusions:
            config["weight_decay_exclusions"] = dataclasses.asdict(self._exclusions)
        if self._ledger.owner.forbids_xla or not self.jit_compile:
            config["jit_compile"] = False
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(dict(config), custom_objects))

    def save_own_variables(self, store: Any) -> None:
        self._ledger.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._ledger.load_store(store)

    def load_from_wrapper(self, store: Any) -> None:
        """Load state that was saved without the wrapper that this optimizer now has."""
        self._ledger.load_store(store, early=True)

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Set all of `self.variables`."""
        self._build_for_owner()
        self._ledger.load_list(weights)

    @functools.cached_property
    def _manifest_hook(self) -> Any:
        """The entry of a `tf.train.Checkpoint` that says what the others hold."""

        def load(text: str) -> None:
            manifest = Manifest.from_json(json.loads(text))
            if manifest.slots:
                self._build_for_owner()
            self._ledger.load(Saved(manifest, self._restore_deferred))

        return storage.checkpoint_hook(lambda: json.dumps(self._ledger.manifest().to_json()), load)

    def _checkpoint_children(self) -> dict[str, Any]:
        return {"manifest": self._manifest_hook} | self._ledger.variables()

    def _checkpoint_is_foreign(self) -> None:
        self._ledger.load(None)
