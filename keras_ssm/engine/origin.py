"""Whether saved state is that of the same run, judged by the rate and the live settings.

State lists the settings that each optimizer of its run was given. An optimizer from `load_model`
was given those of the moment of saving, which the user never chose, so its entry has a `source`.
"""

import contextlib
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import storage
from keras_ssm.rules import Radius

Settings = dict[str, Any]
RATE, SOURCE = "learning_rate", "source"
# A config whose run is known, and one whose file does not say how its run began.
CONFIG, EARLY_FILE = "config", "early file"


class Run:
    """The settings that an optimizer was given, and those of the run that it continues."""

    def __init__(self, given: Settings, from_config: bool = False) -> None:
        self.given: Settings = described(given)
        self.from_config = from_config
        self.earlier: list[Settings] = []

    def entries(self) -> list[Settings]:
        """Return what saved state lists."""
        own = self.given | ({SOURCE: CONFIG} if self.from_config and self.earlier else {})
        return [own, *(x for x in self.earlier if x != own)]

    def misfit(self, entries: list[Settings], current: Settings) -> str | None:
        """Say why state with these entries and current settings is another run's, if it is."""
        if not entries or self._is_same(entries, current) or any(map(self._may_begin, entries)):
            return None
        first = next((x for x in entries if x.get(SOURCE) != CONFIG), entries[0])
        return f"its run had {_differences(first, self.given)}"

    def join(self, entries: list[Settings], current: Settings, name: str) -> None:
        """Continue a run, and warn if that is a guess which changes the settings."""
        if not self._is_same(entries, current):
            warnings.warn(
                f"Optimizer '{name}' continues a run that had {_differences(current, self.given)}. "
                "Its first file is too old to tell whether that is meant. If not, load the weights "
                "before `compile`.",
                stacklevel=2,
            )
        unknown = [self.given | {SOURCE: EARLY_FILE}] * self.from_config
        self.earlier += [x for x in entries or unknown if x not in self.earlier]

    def _is_same(self, entries: list[Settings], current: Settings) -> bool:
        own = [self.given, *[self.given | {SOURCE: CONFIG}] * self.from_config, *self.earlier]
        return any(x in own for x in (*entries, current))

    def _may_begin(self, entry: Settings) -> bool:
        """Whether the run of an early file may have begun like this one. Rates only fall."""
        rates = self.given[RATE], entry[RATE]
        fell = all(isinstance(x, int | float) for x in rates) and rates[0] > rates[1]
        return entry == self.given | {RATE: rates[fell], SOURCE: EARLY_FILE}


def described(value: Any) -> Any:
    """Return a number, schedule or function as JSON that is equal for equal settings."""
    if isinstance(value, keras.Variable | np.ndarray | np.generic) or keras.ops.is_tensor(value):
        value = (value if isinstance(value, np.generic) else storage.read(value)).tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, numbers.Real):
        number = float(value)
        if not number.is_integer():  # Six digits, which float32 keeps.
            number = float(f"{np.float32(number):.6g}")
        return "nan" if math.isnan(number) else number
    if isinstance(value, list | tuple):
        return [described(x) for x in value]
    if isinstance(value, Mapping):
        return _described_config(value)
    if hasattr(value, "get_config") and not isinstance(value, type):
        config = None
        with contextlib.suppress(Exception):  # Keras trains without it.
            config = value.get_config()
        fields = config if isinstance(config, Mapping) else {}
        return described({"class": type(value).__name__, **fields})
    return "a function" if callable(value) else type(value).__name__


def _described_config(config: Mapping[Any, Any]) -> Any:
    """Describe a mapping, which may be an object as Keras serializes it."""
    if "class_name" not in config:
        return {str(key): described(x) for key, x in config.items() if key != "name"}
    kind, inner = config["class_name"], config.get("config")
    if kind in ("function", "__lambda__"):
        return "a function"
    fields = inner if isinstance(inner, Mapping) else {}
    if kind in ("__tensor__", "__numpy__", "__tuple__"):
        return described(fields.get("value", inner))
    return described({"class": kind, **fields})


def _differences(theirs: Settings, ours: Settings) -> str:
    """Return the settings that differ, as text."""

    def shown(name: str, value: Any) -> Any:
        return next((word for word, x in Radius.words.get(name, {}).items() if x == value), value)

    return ", and ".join(
        f"{name}={shown(name, theirs.get(name))}, not {shown(name, ours.get(name))}"
        for name in sorted((ours | theirs).keys() - {SOURCE})
        if theirs.get(name) != ours.get(name)
    )
