"""Argument checks whose errors name the argument, the value and what is allowed."""

import dataclasses
import math
import numbers
from typing import Any, NoReturn

import numpy as np


def refuse(name: str, value: Any, allowed: str) -> NoReturn:
    """Raise the error that every bad argument gets."""
    raise ValueError(f"`{name}` must be {allowed}. Received: {name}={value!r}")


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`; `brackets` says which ends belong."""

    low: float
    high: float
    brackets: str = "[)"

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"

    def check(self, name: str, value: Any, otherwise: str = "") -> float:
        """Return `value` as a float. `otherwise` tells the user what else `name` accepts."""
        scalar = value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
        if isinstance(scalar, numbers.Real) and not isinstance(scalar, bool):
            number = float(scalar)
            closed_ends = {"[": self.low, "]": self.high}
            if self.low < number < self.high or number in map(closed_ends.get, self.brackets):
                return number
        refuse(name, value, f"a number in {self}{otherwise}")


FRACTION = Range(0, 1)
UNIT = Range(0, 1, "[]")
NON_NEGATIVE = Range(0, math.inf)
POSITIVE = Range(0, math.inf, "()")
# A smaller epsilon may vanish in float32, and a zero gradient would then give 0/0.
EPSILON = Range(1e-30, math.inf)


def integer(name: str, value: Any, least: int) -> int:
    """Return `value` as an int if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        refuse(name, value, f"an integer of at least {least}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool if it is one, or 0 or 1."""
    if value not in (True, False):
        refuse(name, value, "True or False")
    return bool(value)


def base_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments of every Keras optimizer. Keras ignores a negative `clipnorm`."""
    checked = dict(arguments)
    ranges = dict.fromkeys(
        ("clipnorm", "clipvalue", "global_clipnorm", "loss_scale_factor"), POSITIVE
    ) | {"weight_decay": NON_NEGATIVE}
    least = {"gradient_accumulation_steps": 2, "ema_overwrite_frequency": 1}
    for name, value in arguments.items():
        if name == "ema_momentum":
            checked[name] = UNIT.check(name, value)
        elif name == "use_ema":
            flag(name, value)
        elif name in ranges and value is not None:
            checked[name] = ranges[name].check(name, value, " or None")
        elif name in least and value is not None:
            checked[name] = integer(name, value, least[name])
    if checked.get("ema_overwrite_frequency") and not checked.get("use_ema"):
        name = "ema_overwrite_frequency"
        refuse(name, checked[name], "None unless `use_ema=True`")
    return checked
