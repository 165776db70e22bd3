"""The optimizers of a race: from names such as `ssm:threshold=10`, and at other rates."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras

from keras_ssm import checks, optimizers
from keras_ssm.compat import copying
from keras_ssm.engine import Composed
from keras_ssm.experiments import schedules

Optimizers: TypeAlias = Sequence[str] | Mapping[str, keras.Optimizer | str]
DEFAULT = ("ssm", "momentum", "adam", "eigenssm")


def _classes(module: Any, base: type) -> dict[str, type[keras.Optimizer]]:
    """Return a module's optimizers by name, without its base classes and wrappers."""
    return {
        name.lower(): kind
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, base) and kind is not base
        if not name.startswith("_") and not name.endswith("Optimizer")
    }


OURS, _KERAS = _classes(optimizers, Composed), _classes(keras.optimizers, keras.Optimizer)


def parse(text: str) -> tuple[str, keras.Optimizer]:
    """Return the label and the optimizer for `NAME` or `NAME:argument=value,argument=value`."""
    name, _, tail = text.partition(":")
    key = name.lower().removeprefix("keras.")
    if name.lower() in OURS:
        label, kind = OURS[key].__name__, OURS[key]
    elif key in _KERAS:
        label, kind = f"keras.{_KERAS[key].__name__}", _KERAS[key]
    else:
        known = ", ".join([*OURS, *(f"keras.{x}" for x in _KERAS)])
        raise ValueError(f"There is no optimizer {name!r}. Choose from: {known}.")
    return f"{label}:{tail}" if tail else label, make(kind, text)


def make(maker: Callable[..., keras.Optimizer], text: str) -> keras.Optimizer:
    """Call `maker` with the settings that follow the colon in `text`."""
    tail = text.partition(":")[2]
    pairs = [part.partition("=") for part in tail.split(",")] if tail else []
    if not all(argument and value for argument, _, value in pairs):
        raise ValueError(f"Write settings as NAME:argument=value,argument=value. Received: {text}")
    try:
        with blaming(text):
            return maker(**{argument.strip(): _value(value) for argument, _, value in pairs})
    except TypeError as error:
        raise ValueError(f"A setting in {text!r} has the wrong type: {error}") from error


def parse_all(texts: Sequence[str]) -> dict[str, keras.Optimizer]:
    """Return the optimizers by label."""
    return dict(map(parse, texts))


def field(given: Optimizers) -> dict[str, keras.Optimizer]:
    """Return the optimizers by label, from what `compare` takes."""
    if isinstance(given, Mapping):
        found = {str(k): parse(v)[1] if isinstance(v, str) else v for k, v in given.items()}
    else:
        texts = [given] if isinstance(given, str) else list(given)
        found = parse_all(texts) if all(isinstance(x, str) for x in texts) else {}
    if not found or not all(isinstance(x, keras.Optimizer) for x in found.values()):
        checks.refuse("optimizers", given, "names, or a dict of optimizers by label")
    return found


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Name an optimizer, as the user does, in any error."""
    try:
        yield
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"{label}: {error}") from error
    except Exception as error:
        error.add_note(f"The optimizer was {label}.")
        raise


def tunes_itself(optimizer: keras.Optimizer) -> bool:
    """Whether this is EigenSSM at its default rate, which is meant to race with no schedule."""
    default = copying.rate_of(optimizers.EigenSSM())
    return isinstance(optimizer, optimizers.EigenSSM) and copying.rate_of(optimizer) == default


def at_rate(
    optimizer: keras.Optimizer, rate: float, steps: int = 1, speed: float = 1.0
) -> keras.Optimizer:
    """Return a fresh copy of `optimizer` with another learning rate, or another peak.

    Args:
        steps: The length of the run that its schedule was made for.
        speed: How many times as fast the schedule passes, for a shorter run.
    """
    own = copying.rate_of(optimizer)
    if isinstance(own, schedules.LearningRateSchedule):
        peaked = dataclasses.replace(schedules.peaked(own, steps), peak=rate, speed=speed)
        return copying.copy(optimizer, learning_rate=peaked)
    if not isinstance(own, float):
        raise ValueError("It has neither one learning rate nor a schedule for a sweep to set.")
    return copying.copy(optimizer, learning_rate=rate)


def with_decay(optimizer: keras.Optimizer, decay: float) -> keras.Optimizer:
    """Return a fresh copy of `optimizer` with another weight decay."""
    if copying.rate_of(optimizer) is None:
        raise ValueError("It wraps other optimizers, so a sweep cannot set its weight decay.")
    return copying.copy(optimizer, weight_decay=decay)


def with_cosine(optimizer: keras.Optimizer, steps: int) -> keras.Optimizer:
    """Return a copy whose rate warms up to its own and decays, unless it has a schedule."""
    if not isinstance(own := copying.rate_of(optimizer), float):
        return optimizer
    return copying.copy(optimizer, learning_rate=schedules.cosine(float(f"{own:.6g}"), steps))


def _value(text: str) -> Any:
    words = {"true": True, "false": False, "none": None}
    try:
        number = float(text)
    except ValueError:
        return words.get(text.strip().lower(), text.strip())
    # Keras wants integers for counts, which are above 1, and floats for a rate or momentum of 1.
    return int(text) if text.strip().isdigit() and number > 1 else number
