"""An optimizer's state by name, and the rules for saving and loading it.

It has the scalars `format`, `iteration`, `learning_rate` and one for each live setting (the
last two kinds unless scheduled), and an array `<index of the weight>.<slot>` for every slot.
State saved before the slots existed has the marker `unbuilt` in their place. Format 2 lets a
setting hold the number of a word, such as −1 for "auto", so format 1 opens as it is.
"""

import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np

from keras_ssm.backends import Variable, backend, is_trained

FORMAT = 2
Shapes = Mapping[str, Sequence[int]]


class Ledger:
    """Names every variable of one optimizer, and holds loaded state until its slots exist."""

    def __init__(self, owner: str, initial: dict[str, float]) -> None:
        self.initial = initial
        self.scalars: dict[str, keras.Variable] = {}
        self.slots: dict[str, list[Variable]] = {}  # None for a weight that is not trained.
        self._owner = owner
        self._built = False
        self._waiting_shapes: Shapes = {}
        self._waiting_values: dict[str, np.ndarray] = {}

    def variables(self) -> dict[str, keras.Variable]:
        """Return all variables, in the order of `optimizer.variables`."""
        return self.scalars | {
            f"{i}.{name}": variable
            for name, variables in self.slots.items()
            for i, variable in enumerate(variables)
            if variable is not None
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each entry that `save` writes, apart from `format`."""
        return {name: tuple(value.shape) for name, value in self._entries().items()}

    def check_waiting(self, weights: Sequence[Variable]) -> None:
        """Raise unless the state that is waiting fits the slots that `weights` will get."""
        if self._waiting_shapes:
            own = {
                f"{i}.{name}": tuple(weight.shape)
                for name in self.initial
                for i, weight in enumerate(weights)
                if is_trained(weight) or name == "gradient_accumulator"
            }
            self._check_slots(self._waiting_shapes, own)

    def add_slots(self, slots: dict[str, list[keras.Variable | None]]) -> None:
        """Take the slots that `build` made, and fill them with any state that was waiting."""
        self.slots, self._built = slots, True
        self._assign(self._waiting_values)
        self._waiting_shapes, self._waiting_values = {}, {}

    def forget_slots(self) -> None:
        """Go back to before `build`, which was given no weights."""
        self.slots, self._built = {}, False

    def save(self, store: Any) -> None:
        store["format"] = np.array(FORMAT)
        for name, value in self._entries().items():
            store[name] = keras.ops.convert_to_numpy(value)

    def load(self, store: Any, required: bool = False) -> None:
        """Load all of `store`, or raise and load nothing."""
        values = {name: store[name] for name in store.keys()}  # noqa: SIM118 (not iterable)
        if not values and required:
            self._refuse("its wrapper was saved around an optimizer of another class")
        if not values:
            # As from a model that was never compiled.
            message = f"The file has no state for optimizer '{self._owner}', which keeps its own."
            return warnings.warn(message, stacklevel=2)
        if "format" not in values:
            self._refuse("it is the state of one of Keras's own optimizers or wrappers")
        version = int(values.pop("format"))
        self._expect({name: value.shape for name, value in values.items()}, version)
        if not self._built:
            self._waiting_values = {name: x for name, x in values.items() if "." in name}
        self._assign(values)

    def load_list(self, values: Sequence[Any]) -> None:
        """Load arrays that are in the order of `optimizer.variables`."""
        names = list(self.variables())
        if not self._built and self.initial:
            count = (len(values) - len(names)) // len(self.initial)
            names += [f"{i}.{name}" for name in self.initial for i in range(count)]
        if len(names) != len(values):
            self._refuse(f"it has {len(values)} arrays, and the optimizer has {len(names)}")
        arrays = map(keras.ops.convert_to_numpy, values)
        self.load(dict(zip(names, arrays, strict=True), format=FORMAT))

    @functools.cached_property
    def manifest(self) -> Any:
        """The entry of a `tf.train.Checkpoint` that refuses state which does not fit."""
        return backend.checkpoint_hook(
            lambda: json.dumps({"version": FORMAT, "shapes": self.shapes()}),
            lambda text: self._expect(**json.loads(text)),
        )

    def _expect(self, shapes: Shapes, version: int) -> None:
        """Raise unless state with these names and shapes fits. What can't be told yet waits."""
        if version > FORMAT:
            self._refuse(f"it has format {version}, which needs a later keras_ssm")
        scalars = {name for name in shapes if "." not in name and name != "unbuilt"}
        if scalars != set(self.scalars):
            self._refuse(
                f"it has the scalars {sorted(scalars)}, and the optimizer has "
                f"{sorted(self.scalars)} (a scheduled setting has none)"
            )
        if "unbuilt" in shapes:
            self._waiting_shapes, self._waiting_values = {}, {}
            return self._reset_slots()
        kinds = {name.partition(".")[2] for name in shapes if "." in name}
        if kinds != set(self.initial) and (kinds or not self._built or any(self.slots.values())):
            self._refuse(
                f"it has the slots {sorted(kinds)}, and the optimizer has {sorted(self.initial)}"
            )
        if self._built:
            self._check_slots(shapes, self.shapes())
        else:
            self._waiting_shapes, self._waiting_values = shapes, {}

    def _entries(self) -> dict[str, Any]:
        if self._built or self._waiting_shapes:
            return self.variables() | self._waiting_values
        return self.variables() | {"unbuilt": np.array(1)}

    def _check_slots(self, saved: Shapes, own: Shapes) -> None:
        saved, own = ({k: tuple(v) for k, v in x.items() if "." in k} for x in (saved, own))
        if saved.keys() != own.keys():
            counts = [len({name.partition(".")[0] for name in x}) for x in (saved, own)]
            self._refuse(f"it covers {counts[0]} trainable weights, not {counts[1]}")
        for name, shape in own.items():
            if saved[name] != shape:
                self._refuse(f"'{name}' has the shape {saved[name]}, not {shape}")

    def _reset_slots(self) -> None:
        for name, variables in self.slots.items():
            for variable in variables:
                if variable is not None:
                    backend.restore(variable, np.full(variable.shape, self.initial[name]))

    def _assign(self, values: Mapping[str, np.ndarray]) -> None:
        for name, variable in self.variables().items():
            if name in values:
                backend.restore(variable, values[name])

    def _refuse(self, cause: str) -> NoReturn:
        raise ValueError(
            f"The saved state does not fit optimizer '{self._owner}': {cause}. To take the "
            "weights alone, load them before `compile`, or pass `compile=False` to `load_model`."
        )
