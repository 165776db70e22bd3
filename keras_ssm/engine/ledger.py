"""An optimizer's variables by name, and whether saved state may fill them.

Loading never raises, so that a model's weights always load. State is taken whole or not at all.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import Variable, storage
from keras_ssm.engine import saved
from keras_ssm.engine.owner import Owner
from keras_ssm.engine.saved import FORMAT, UNBUILT, Manifest, Origin, Saved, Settings
from keras_ssm.rules import Radius, Slot


class FreshStateWarning(UserWarning):
    """Saved optimizer state did not fit, so the optimizer starts afresh."""


@dataclasses.dataclass(frozen=True)
class _Waiting:
    """State that was loaded before `build`, with the settings before and after that."""

    state: Saved
    given: list[Settings]
    before: Settings
    after: Settings


class Ledger:
    """Names every variable of one optimizer, and holds loaded state until its slots exist.

    Args:
        given: The rate and live settings that the optimizer was constructed with.
    """

    def __init__(self, name: str, scalars: dict[str, keras.Variable], given: Settings) -> None:
        self.scalars = scalars
        self.owner = Owner()
        self._name = name
        self._given = [given]  # Its own, and then those of the run that it continues.
        self._weights: Sequence[Variable] | None = None
        self._slots: dict[str, tuple[keras.Variable, Slot]] = {}
        self._waiting: _Waiting | None = None
        self._loaded_early = False

    def variables(self) -> dict[str, keras.Variable]:
        """Return all variables, in the order of `optimizer.variables`."""
        return self.scalars | {name: variable for name, (variable, _) in self._slots.items()}

    def schedule(self, name: str, described: Any) -> None:
        """Replace a setting by a schedule, before `build`."""
        self.scalars.pop(name, None)
        self._given = [self._given[0] | {name: described}]

    def add_slots(
        self,
        weights: Sequence[Variable],
        slots: Mapping[tuple[int, str], tuple[keras.Variable, Slot]],
    ) -> None:
        """Take the slots that `build` made, and fill them with any state that was waiting."""
        self._weights, self._slots = weights, {f"{i}.{name}": x for (i, name), x in slots.items()}
        waiting, self._waiting = self._waiting, None
        if not waiting:
            return
        manifest = waiting.state.manifest
        if cause := self._other_run(manifest) or self._other_weights(manifest):
            self._undo(waiting)
            self._start_afresh(cause)
        else:
            waiting.state.fill({name: variable for name, (variable, _) in self._slots.items()})

    # Saving

    def manifest(self) -> Manifest:
        shapes = {name: tuple(value.shape) for name, value in self._entries().items()}
        return Manifest(FORMAT, shapes, self._origin())

    def save(self, store: Any) -> None:
        saved.write(store, self._origin(), self._entries())

    def _entries(self) -> dict[str, Any]:
        if self._weights is not None:
            return self.variables()
        if self._waiting and (arrays := self._waiting.state.arrays):
            return {**arrays, **self.scalars}
        return self.scalars | {UNBUILT: np.array(1)}

    def _origin(self) -> Origin:
        if self._waiting:
            earlier = self._waiting.state.manifest.origin
            return Origin(self._given, self._current(), earlier.places if earlier else None)
        return Origin(self._given, self._current(), self.owner.places(self._weights or ()))

    def _current(self) -> Settings:
        names = self._given[0].keys() & self.scalars.keys()
        now = {x: float(str(storage.read(self.scalars[x]).astype("float32"))) for x in names}
        return self._given[0] | now

    # Loading

    def load_store(self, store: Any, early: bool = False) -> None:
        """Load one of Keras's stores. After an `early` one, Keras comes with an empty one."""
        expected, self._loaded_early = self._loaded_early, early
        if len(store.keys()):
            self.load(Saved.read(store))
        elif not expected:
            message = f"The file has no state for optimizer '{self._name}', which keeps its own."
            warnings.warn(message, stacklevel=2)

    def load(self, state: Saved | None) -> None:
        """Continue from `state`, or start afresh. None stands for another library's state."""
        if self._waiting:
            self._undo(self._waiting)
            self._waiting = None
        if state is None:
            return self._start_afresh("one of Keras's own optimizers or wrappers saved it")
        manifest, built = state.manifest, self._weights is not None
        empty = UNBUILT in manifest.shapes
        cause = self._other_run(manifest)
        if cause := cause or (self._other_weights(manifest) if built and not empty else None):
            return self._start_afresh(cause)
        given, before = self._given, self._current()
        state.fill(self.variables() if built and not empty else self.scalars)
        if manifest.origin:
            self._given = given + [x for x in manifest.origin.given if x not in given]
        elif changed := _differences(self._current(), given[0]):
            warnings.warn(
                f"Optimizer '{self._name}' continues a run that had {changed}. The file is too old "
                "to tell whether that is meant. If not, load the weights before `compile`.",
                stacklevel=2,
            )
        if empty:
            self._reset_slots()
        elif not built:
            self._waiting = _Waiting(state, given, before, self._current())

    def load_list(self, values: Sequence[Any]) -> None:
        """Set the variables from arrays in their order, or raise and set none."""
        variables, arrays = self.variables(), list(map(storage.read, values))
        if len(variables) != len(arrays):
            later = " until it is built" * (self._weights is None)
            cause = f"there are {len(arrays)}, and it has {len(variables)}{later}"
            raise ValueError(f"The arrays do not fit optimizer '{self._name}': {cause}.")
        for (name, variable), array in zip(variables.items(), arrays, strict=True):
            if array.shape != tuple(variable.shape):
                cause = f"'{name}' has the shape {tuple(variable.shape)}, not {array.shape}"
                raise ValueError(f"The arrays do not fit optimizer '{self._name}': {cause}.")
        for variable, array in zip(variables.values(), arrays, strict=True):
            storage.restore(variable, array)

    def _other_run(self, manifest: Manifest) -> str | None:
        """Say why state is not that of a run with this optimizer's settings, if it is not."""
        if manifest.version > FORMAT:
            return f"it has format {manifest.version}, which needs a later keras_ssm"
        if origin := manifest.origin:
            if any(given in self._given for given in (*origin.given, origin.current)):
                return None
            return f"its run had {_differences(origin.given[0], self._given[0])}"
        if manifest.scalars != set(self.scalars):
            return (
                f"it has the scalars {sorted(manifest.scalars)}, and the optimizer has "
                f"{sorted(self.scalars)} (a scheduled setting has none)"
            )
        return None

    def _other_weights(self, manifest: Manifest) -> str | None:
        """Say why state does not fit the weights and their slots, if it does not."""
        theirs = manifest.slots
        ours = {name: tuple(variable.shape) for name, (variable, _) in self._slots.items()}
        places = manifest.origin and manifest.origin.places, self.owner.places(self._weights or ())
        counts = [len({name.partition(".")[0] for name in x} - {"model"}) for x in (theirs, ours)]
        if None not in places:
            counts = [len(x or ()) for x in places]
        kinds = [sorted({name.partition(".")[2] for name in x}) for x in (theirs, ours)]
        if counts[0] != counts[1] and (all(counts) or None not in places):
            return f"it covers {counts[0]} trainable weights, not {counts[1]}"
        if None not in places and places[0] != places[1]:
            return "it belongs to other weights of the model, since other layers were trainable"
        if kinds[0] != kinds[1]:
            return f"it has the slots {kinds[0]}, and the optimizer has {kinds[1]}"
        for name in ours | theirs:
            if theirs.get(name) != ours.get(name):
                return f"'{name}' has the shape {theirs.get(name)}, not {ours.get(name)}"
        return None

    def _undo(self, waiting: _Waiting) -> None:
        """Take back the settings that came with state, but for those set since."""
        now = self._current()
        for name in waiting.before.keys() & self.scalars.keys():
            if now[name] == waiting.after[name] != waiting.before[name]:
                storage.restore(self.scalars[name], np.array(waiting.before[name]))
        self._given = [x for x in self._given if x in waiting.given] or self._given

    def _start_afresh(self, cause: str) -> None:
        self._reset_slots()
        storage.restore(self.scalars["iteration"], np.array(0))
        warnings.warn(
            f"Optimizer '{self._name}' starts afresh, at step 0 and with its own settings. "
            f"The saved state does not fit it: {cause}.",
            FreshStateWarning,
            stacklevel=2,
        )

    def _reset_slots(self) -> None:
        for variable, slot in self._slots.values():
            storage.restore(variable, slot.first_value(variable.dtype))


def _shown(name: str, value: Any) -> Any:
    return next((word for word, x in Radius.words.get(name, {}).items() if x == value), value)


def _differences(theirs: Settings, ours: Settings) -> str:
    """Return the settings that differ, as text."""
    return ", and ".join(
        f"{name}={_shown(name, theirs.get(name))}, not {_shown(name, ours.get(name))}"
        for name in sorted(ours | theirs)
        if theirs.get(name) != ours.get(name)
    )
