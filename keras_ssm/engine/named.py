"""An optimizer's variables by name, and whether saved state may fill them.

State is taken whole or not at all, and what does not fit never keeps a model's weights out.
"""

import dataclasses
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import Variable, is_trained, storage
from keras_ssm.backends.base.form import Form
from keras_ssm.compat import models
from keras_ssm.engine import upgrade
from keras_ssm.engine.origin import RATE, Run, Settings, described
from keras_ssm.engine.saved import FORMAT, MODEL, UNBUILT, Saved
from keras_ssm.rules import Slot
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE, Formula


class FreshStateWarning(UserWarning):
    """Saved optimizer state did not fit, so the optimizer starts afresh."""


class NamedVariables:
    """Names every variable of one optimizer, and holds loaded state until its slots exist.

    Attributes:
        waiting: Loaded state without slots to fill, or of a later format.
    """

    def __init__(
        self, optimizer: Any, formula: Formula, scalars: dict[str, Variable], given: Settings
    ) -> None:
        self.scalars, self.run = scalars, Run(given)
        self.waiting: Saved | None = None
        self._optimizer, self._name, self._formula = weakref.ref(optimizer), optimizer.name, formula
        self._weights: Sequence[Variable] | None = None
        self._slots: dict[str, keras.Variable] = {}
        self._starts: dict[str, Slot] = {}
        self._own: dict[str, Any] = {}  # What the scalars of the state that waits have replaced.

    def variables(self) -> dict[str, keras.Variable]:
        """Return all variables, in the order of `optimizer.variables`."""
        return self.scalars | self._slots

    def schedule(self, name: str, schedule: Any) -> None:
        """Replace a setting by a schedule, before `build`."""
        self.scalars.pop(name, None)
        self.run = Run(self.run.given | {name: schedule})

    def add_slots(
        self,
        weights: Sequence[Variable],
        slots: Mapping[tuple[Any, str], tuple[keras.Variable, Slot]],
    ) -> None:
        """Take the slots that `build` made, and fill them with any state that was waiting."""
        self._weights = weights
        self._slots = {f"{i}.{name}": variable for (i, name), (variable, _) in slots.items()}
        self._starts = {f"{i}.{name}": slot for (i, name), (_, slot) in slots.items()}
        self._take_up()

    def asked_rate(self) -> float:
        """Return the user's rate. A rule may show the rate in use in its variable."""
        rate, ask = number(self.scalars[RATE]), getattr(self._formula.first, "asked_rate", None)
        model = {k: x for k, x in self._entries().items() if k.startswith(MODEL)}
        if ask and model:
            return ask(rate, {name.removeprefix(MODEL): number(x) for name, x in model.items()})
        return rate

    def saved(self) -> Saved:
        """Return the state, with variables in place of the arrays that have one."""
        now = {name: x for name, x in self._current().items() if name in self.run.given}
        origin = {"given": self.run.entries(), "current": self.run.given | described(now)}
        if old := self.waiting:
            return Saved(old.version, self._entries(), origin | {"places": old.places})
        marker = {UNBUILT: np.array(1)} if self._weights is None else {}
        return Saved(FORMAT, self.variables() | marker, origin | {"places": self._places()})

    def _entries(self) -> dict[str, Any]:
        return {**(self.waiting.arrays if self.waiting else {}), **self.variables()}

    def _current(self) -> dict[str, Any]:
        values: dict[str, Any] = {name: storage.read(x) for name, x in self.scalars.items()}
        return values | ({RATE: self.asked_rate()} if RATE in values else {})

    def _places(self) -> list[list[int]]:
        """Return where the weights stand among all of each model that holds the optimizer."""
        indices = [{id(x): i for i, x in enumerate(model.weights)} for model in self._models()]
        places = [[index.get(id(x), -1) for x in self._weights or ()] for index in indices]
        return [x for x in places if max(x, default=0) >= 0]

    def _models(self) -> list[keras.Model]:
        return models.holders(self._optimizer())

    # Loading

    def load(self, state: Saved | None) -> None:
        """Continue from `state`, or start afresh. None stands for another library's state."""
        self._take_back()
        if state is None:
            return self._start_afresh("one of Keras's own optimizers or wrappers saved it")
        if state.version > FORMAT:
            self.waiting = state
            return None
        scalars = upgrade.upgraded_settings(state.scalars, self._formula)
        state = dataclasses.replace(state, arrays={**state.arrays, **scalars})
        if cause := self._other_run(state):
            return self._start_afresh(cause)
        self._own = self._current()
        self._fill(state, self.scalars)
        self.run.join(*self._settings(state), self._name)
        if UNBUILT in state.arrays:
            return self._reset_slots()
        self.waiting = state
        self._take_up()

    def load_list(self, values: Sequence[Any]) -> None:
        """Set the variables from arrays in their order, or raise and set none."""
        variables, given = self.variables(), list(map(storage.read, values))
        arrays: Mapping[str, Any] = dict(zip(variables, given, strict=False))
        later = " until it is built" * (self._weights is None)
        count = f"there are {len(given)}, and it has {len(variables)}{later}"
        cause = count if len(given) != len(variables) else _other_shapes(arrays, variables)
        if cause and len(names := self._earlier_names()) == len(given):
            arrays = self._upgraded(Saved(3, dict(zip(names, given, strict=True)))).arrays
            cause = _other_shapes(arrays, variables)
        if cause:
            raise ValueError(f"The arrays do not fit optimizer '{self._name}': {cause}.")
        self.waiting = None
        self._fill(Saved(FORMAT, upgrade.upgraded_settings(arrays, self._formula)), variables)
        self.run.join([], self.run.given, self._name)

    def _take_up(self) -> None:
        """Fill the slots with the state that waits, once both exist."""
        if self._weights is not None and self.waiting and self.waiting.version <= FORMAT:
            state = self._upgraded(self.waiting)
            if cause := self._other_run(state) or self._other_weights(state):
                return self._start_afresh(cause)
            self._fill(state, self._slots)
            self.waiting = None

    def _earlier_names(self) -> list[str]:
        """Return the order of the variables in format 3 or less."""
        weights = {i: x for i, x in enumerate(self._weights or ()) if is_trained(x)}
        slots = {i: upgrade.earlier_slots(self._formula, Form.of(x)) for i, x in weights.items()}
        kinds = dict.fromkeys(name for names in slots.values() for name in names)
        of_keras = [x for x in self._slots if x.partition(".")[2] in (AVERAGE, ACCUMULATOR)]
        of_rules = [f"{i}.{name}" for name in kinds for i in slots if name in slots[i]]
        return [*self.scalars, *of_keras, *of_rules]

    def _upgraded(self, state: Saved) -> Saved:
        if state.version == FORMAT:
            return state
        forms = [Form.of(weight) for weight in self._weights or ()]
        arrays = upgrade.upgraded(dict(state.arrays), self._formula, forms)
        starts = {x: self._start(x) for x in self._slots if x.startswith(MODEL)}
        return dataclasses.replace(state, version=FORMAT, arrays=starts | arrays | state.scalars)

    def _fill(self, state: Saved, variables: Mapping[str, keras.Variable]) -> None:
        for name, variable in variables.items():
            storage.restore(variable, np.asarray(state.arrays[name]))
        state.claim(variables)

    def _settings(self, state: Saved) -> tuple[list[Settings], Settings]:
        """Return the entries of the state's run, and its settings when it was saved."""
        fields = state.origin or {"given": [], "current": state.scalars}
        *entries, current = (
            upgrade.upgraded_settings(described(x), self._formula)
            for x in (*fields["given"], fields["current"])
        )
        return entries, self.run.given | {x: current[x] for x in current if x != "iteration"}

    def _other_run(self, state: Saved) -> str | None:
        """Say why state is not that of a run with this optimizer's settings, if it is not."""
        if cause := self.run.misfit(*self._settings(state)):
            return cause
        if state.scalars.keys() != self.scalars.keys():
            return (
                f"it has the scalars {sorted(state.scalars)}, and the optimizer has "
                f"{sorted(self.scalars)} (a scheduled setting has none)"
            )
        return None

    def _other_weights(self, state: Saved) -> str | None:
        """Say why state does not fit the weights and their slots, if it does not."""
        theirs = {name: array for name, array in state.arrays.items() if "." in name}
        ours = self._slots
        names = [[x.split(".", 1) for x in y if not x.startswith(MODEL)] for y in (theirs, ours)]
        places = state.places, self._places()
        counts = [len(x[0]) for x in places] if all(places) else [len(dict(x)) for x in names]
        if counts[0] != counts[1] and (all(counts) or all(places)):
            return f"it covers {counts[0]} trainable weights, not {counts[1]}"
        # Format 3 may have the places in a larger model, which shared the optimizer.
        size = max((len(x.weights) for x in self._models()), default=0)
        possible = [x for x in places[0] if 0 <= max(x, default=0) < size]
        if possible and places[1] and not any(x in places[1] for x in possible):
            return "it belongs to other weights of the model, since other layers were trainable"
        kinds = [sorted({kind for _, kind in x}) for x in names]
        if kinds[0] != kinds[1]:
            return f"it has the slots {kinds[0]}, and the optimizer has {kinds[1]}"
        return _other_shapes(theirs, ours)

    def _take_back(self) -> None:
        """Drop the state that waits, and the settings that came with it but for those set since."""
        loaded, self.waiting = self.waiting.scalars if self.waiting else {}, None
        for name in loaded.keys() & self.scalars.keys():
            now = storage.read(self.scalars[name])
            if now == np.asarray(loaded[name], now.dtype):
                storage.restore(self.scalars[name], np.asarray(self._own[name]))

    def _start_afresh(self, cause: str) -> None:
        self._take_back()
        self._fill(Saved(FORMAT, self._current() | {"iteration": 0}), self.scalars)
        self._reset_slots()
        self.run.earlier = []
        warnings.warn(
            f"Optimizer '{self._name}' starts afresh, at step 0 and with its own settings. "
            f"The saved state does not fit it: {cause}.",
            FreshStateWarning,
            stacklevel=2,
        )

    def _reset_slots(self) -> None:
        for name, variable in self._slots.items():
            storage.restore(variable, self._start(name))

    def _start(self, name: str) -> np.ndarray:
        return self._starts[name].first_value(self._slots[name].dtype)


def number(value: Any) -> float:
    """Return the shortest decimal that has a scalar's value, so that 0.9 reads back as 0.9."""
    return float(str(storage.read(value)[()]))


def _other_shapes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    for name in {**ours, **theirs}:
        shapes = [tuple(x[name].shape) if name in x else None for x in (theirs, ours)]
        if shapes[0] != shapes[1]:
            return f"'{name}' has the shape {shapes[0]}, not {shapes[1]}"
    return None
