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
from keras_ssm.engine import origin, upgrade
from keras_ssm.engine.origin import SOURCE, Settings
from keras_ssm.engine.saved import FORMAT, MODEL, UNBUILT, Saved
from keras_ssm.rules import Slot
from keras_ssm.rules.formula import ACCUMULATOR, AVERAGE, Formula

RATE = "learning_rate"


class FreshStateWarning(UserWarning):
    """Saved optimizer state did not fit, so the optimizer starts afresh."""


class Ledger:
    """Names every variable of one optimizer, and holds loaded state until its slots exist.

    Attributes:
        given: The rate and live settings that the optimizer was constructed with.
        from_config: Whether those came from a config.
        waiting: State that was loaded before `build`. Its scalars are in use already.
        later: The format of loaded state that only a later release can read, or None.
    """

    def __init__(
        self, optimizer: Any, formula: Formula, scalars: dict[str, Variable], given: Settings
    ) -> None:
        self.scalars = scalars
        self.given: Settings = origin.described(given)
        self.from_config = False
        self.later: int | None = None
        self._optimizer, self._name, self._formula = weakref.ref(optimizer), optimizer.name, formula
        self._run: list[Settings] = []  # The entries of the run that it continues.
        self._weights: Sequence[Variable] | None = None
        self._slots: dict[str, tuple[keras.Variable, Slot]] = {}
        self.waiting: Saved | None = None
        self._replaced: dict[str, np.ndarray] = {}  # The scalars before the state that waits.

    def variables(self) -> dict[str, keras.Variable]:
        """Return all variables, in the order of `optimizer.variables`."""
        return self.scalars | {name: variable for name, (variable, _) in self._slots.items()}

    def _entries(self) -> dict[str, Any]:
        """Return all variables, and the arrays that wait for theirs."""
        return {**(self.waiting.arrays if self.waiting else {}), **self.variables()}

    def schedule(self, name: str, schedule: Any) -> None:
        """Replace a setting by a schedule, before `build`."""
        self.scalars.pop(name, None)
        self.given, self._run = self.given | {name: origin.described(schedule)}, []

    def add_slots(
        self,
        weights: Sequence[Variable],
        slots: Mapping[tuple[Any, str], tuple[keras.Variable, Slot]],
    ) -> None:
        """Take the slots that `build` made, and fill them with any state that was waiting."""
        self._weights, self._slots = weights, {f"{i}.{name}": x for (i, name), x in slots.items()}
        if self.waiting:
            state = self._upgraded(self.waiting)
            if cause := self._other_run(state) or self._other_weights(state):
                return self._start_afresh(cause)
            self._fill(state, {name: variable for name, (variable, _) in self._slots.items()})
            self.waiting = None

    def asked_rate(self) -> float:
        """Return the user's rate. A rule may show the rate in use in its variable."""
        rate = number(self.scalars[RATE])
        if ask := getattr(self._formula.first, "asked_rate", None):
            entries = self._entries()
            names = [name for name in entries if name.startswith(MODEL)]
            if names:
                return ask(rate, {x.removeprefix(MODEL): number(entries[x]) for x in names})
        return rate

    def saved(self) -> Saved:
        """Return the state, with variables in place of the arrays that have one."""
        current = {x: storage.read(self.scalars[x]) for x in self.given if x in self.scalars}
        rate = {RATE: self.asked_rate()} if RATE in self.scalars else {}
        fields = {
            "given": self._own_run(),
            "current": self.given | origin.described(current | rate),
            "places": self._places(),
        }
        if self.later:
            return Saved(self.later, {}, fields)
        if waiting := self.waiting:
            fields["places"] = _places(waiting)
            return Saved(waiting.version, self._entries(), fields)
        marker = {UNBUILT: np.array(1)} if self._weights is None else {}
        return Saved(FORMAT, self.variables() | marker, fields)

    def _places(self) -> list[list[int]]:
        """Return where the weights stand among all of each model that holds the optimizer."""
        found = []
        for model in models.holders(self._optimizer()):
            index = {id(weight): i for i, weight in enumerate(model.weights)}
            places = [index.get(id(weight), -1) for weight in self._weights or ()]
            if max(places, default=0) >= 0:
                found.append(places)
        return found

    def _own_run(self) -> list[Settings]:
        marked = self.from_config and self._run
        return origin.unique([self.given | ({SOURCE: origin.CONFIG} if marked else {}), *self._run])

    # Loading

    def load(self, state: Saved | None) -> None:
        """Continue from `state`, or start afresh. None stands for another library's state."""
        self.later = state.version if state and state.version > FORMAT else None
        if state is None:
            return self._start_afresh("one of Keras's own optimizers or wrappers saved it")
        if self.later:
            return None
        scalars = upgrade.upgraded_settings(state.scalars, self._formula)
        state = dataclasses.replace(state, arrays={**state.arrays, **scalars})
        empty = UNBUILT in state.arrays
        whole = self._weights is not None and not empty
        state = self._upgraded(state) if whole else state
        if cause := self._other_run(state) or (whole and self._other_weights(state)):
            return self._start_afresh(cause)
        self._take_back()
        self._replaced = {name: storage.read(x) for name, x in self.scalars.items()}
        if RATE in self.scalars:
            self._replaced[RATE] = np.array(self.asked_rate())
        self._fill(state, self.variables() if whole else self.scalars)
        self._join(state)
        if empty:
            self._reset_slots()
        elif not whole:
            self.waiting = state

    def load_list(self, values: Sequence[Any]) -> None:
        """Set the variables from arrays in their order, or raise and set none."""
        variables, given = self.variables(), list(map(storage.read, values))
        arrays = dict(zip(variables, given, strict=False))
        if len(given) != len(variables) or _other_shapes(arrays, variables):
            names = self._earlier_names()
            if len(names) == len(given):
                arrays = dict(self._upgraded(Saved(3, dict(zip(names, given, strict=True)))).arrays)
            elif len(given) != len(variables):
                later = " until it is built" * (self._weights is None)
                cause = f"there are {len(given)}, and it has {len(variables)}{later}"
                raise ValueError(f"The arrays do not fit optimizer '{self._name}': {cause}.")
        if wrong := _other_shapes(arrays, variables):
            raise ValueError(f"The arrays do not fit optimizer '{self._name}': {wrong}.")
        self._fill(Saved(FORMAT, upgrade.upgraded_settings(arrays, self._formula)), variables)
        self._join(None)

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
        new = {k: x for k, x in self._slots.items() if k.startswith(MODEL)}
        starts = {name: slot.first_value(variable.dtype) for name, (variable, slot) in new.items()}
        return dataclasses.replace(state, version=FORMAT, arrays=starts | arrays | state.scalars)

    def _fill(self, state: Saved, variables: Mapping[str, keras.Variable]) -> None:
        for name, variable in variables.items():
            storage.restore(variable, np.asarray(state.arrays[name]))
        state.claim(variables)

    def _settings(self, state: Saved) -> tuple[list[Settings], Settings]:
        """Return the entries of the state's run, and its settings when it was saved."""
        fields = state.origin or {"given": [], "current": state.scalars}
        *entries, current = (
            upgrade.upgraded_settings(origin.described(x), self._formula)
            for x in (*fields["given"], fields["current"])
        )
        return entries, self.given | {x: current[x] for x in current if x != "iteration"}

    def _is_ours(self, state: Saved) -> bool:
        entries, current = self._settings(state)
        sources = [origin.EARLY_FILE, origin.CONFIG] if self.from_config else [origin.EARLY_FILE]
        ours = [self.given, *(self.given | {SOURCE: x} for x in sources), *self._run]
        return any(x in ours for x in (*entries, current))

    def _join(self, state: Saved | None) -> None:
        """Note that this optimizer continues the run of `state`. Arrays alone tell nothing."""
        entries, current = self._settings(state) if state else ([], self.given)
        unknown = [self.given | {SOURCE: origin.EARLY_FILE}] if self.from_config else []
        if state and not self._is_ours(state):
            warnings.warn(
                f"Optimizer '{self._name}' continues a run that had "
                f"{origin.differences(current, self.given)}. Its first file is too old to tell "
                "whether that is meant. If not, load the weights before `compile`.",
                stacklevel=2,
            )
        self._run = origin.unique([*self._run, *(entries or unknown)])

    def _other_run(self, state: Saved) -> str | None:
        """Say why state is not that of a run with this optimizer's settings, if it is not."""
        entries, _ = self._settings(state)
        possible = not entries or any(origin.may_have_begun(self.given, x) for x in entries)
        if not (possible or self._is_ours(state)):
            first = next((x for x in entries if x.get(SOURCE) != origin.CONFIG), entries[0])
            return f"its run had {origin.differences(first, self.given)}"
        if state.scalars.keys() != self.scalars.keys():
            return (
                f"it has the scalars {sorted(state.scalars)}, and the optimizer has "
                f"{sorted(self.scalars)} (a scheduled setting has none)"
            )
        return None

    def _other_weights(self, state: Saved) -> str | None:
        """Say why state does not fit the weights and their slots, if it does not."""
        theirs = {name: array for name, array in state.arrays.items() if "." in name}
        ours = {name: variable for name, (variable, _) in self._slots.items()}
        names = [[x.split(".", 1) for x in y if not x.startswith(MODEL)] for y in (theirs, ours)]
        places = _places(state), self._places()
        counts = [len(x[0]) for x in places] if all(places) else [len(dict(x)) for x in names]
        if counts[0] != counts[1] and (all(counts) or all(places)):
            return f"it covers {counts[0]} trainable weights, not {counts[1]}"
        # Format 3 may have the places in a larger model, which shared the optimizer.
        size = max((len(x.weights) for x in models.holders(self._optimizer())), default=0)
        possible = [x for x in places[0] if 0 <= max(x, default=0) < size]
        if possible and places[1] and not any(x in places[1] for x in possible):
            return "it belongs to other weights of the model, since other layers were trainable"
        kinds = [sorted({kind for _, kind in x}) for x in names]
        if kinds[0] != kinds[1]:
            return f"it has the slots {kinds[0]}, and the optimizer has {kinds[1]}"
        return _other_shapes(theirs, ours)

    def _take_back(self) -> None:
        """Drop the state that waits, and the settings that came with it but for those set since."""
        waiting, self.waiting = self.waiting, None
        for name, variable in self.scalars.items() if waiting else ():
            now = storage.read(variable)
            if waiting and now == np.asarray(waiting.arrays[name], now.dtype):
                storage.restore(variable, self._replaced[name])

    def _start_afresh(self, cause: str) -> None:
        if self.waiting:
            self._take_back()
        elif RATE in self.scalars:
            storage.restore(self.scalars[RATE], np.array(self.asked_rate()))
        self._run = []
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


def number(value: Any) -> float:
    """Return the shortest decimal that has a scalar's value, so that 0.9 reads back as 0.9."""
    return float(str(storage.read(value)[()]))


def _places(state: Saved) -> list[list[int]]:
    """Return the weights' positions in each model that held the optimizer. Format 3 knows one."""
    places = (state.origin or {}).get("places") or []
    return [places] if places and isinstance(places[0], int) else places


def _other_shapes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str | None:
    for name in {**ours, **theirs}:
        shapes = [tuple(x[name].shape) if name in x else None for x in (theirs, ours)]
        if shapes[0] != shapes[1]:
            return f"'{name}' has the shape {shapes[0]}, not {shapes[1]}"
    return None
