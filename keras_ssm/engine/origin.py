"""Whether saved state is that of the same run, judged by the rate and the live settings.

State lists the settings that each optimizer of its run was given. An optimizer from `load_model`
was given those of the moment of saving, which the user never chose, so its entry has a `source`.
"""

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_ssm.backends import storage
from keras_ssm.rules import Radius

Settings = dict[str, Any]
SOURCE = "source"
# The config of a run that is known, and that of a file which does not say how its run began.
CONFIG, EARLY_FILE = "config", "early file"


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


def may_have_begun(given: Settings, entry: Settings) -> bool:
    """Whether the run of an early file's `entry` may have begun with `given`. Rates only fall."""
    rates = given["learning_rate"], entry["learning_rate"]
    higher = all(isinstance(x, int | float) for x in rates) and rates[0] > rates[1]
    lowered = {"learning_rate": rates[1]} if higher else {}
    return entry == given | lowered | {SOURCE: EARLY_FILE}


def unique(entries: Sequence[Settings]) -> list[Settings]:
    return [entry for i, entry in enumerate(entries) if entry not in entries[:i]]


def differences(theirs: Settings, ours: Settings) -> str:
    """Return the settings that differ, as text."""

    def shown(name: str, value: Any) -> Any:
        return next((word for word, x in Radius.words.get(name, {}).items() if x == value), value)

    return ", and ".join(
        f"{name}={shown(name, theirs.get(name))}, not {shown(name, ours.get(name))}"
        for name in sorted((ours | theirs).keys() - {SOURCE})
        if theirs.get(name) != ours.get(name)
    )
