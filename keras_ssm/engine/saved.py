"""The stored form of an optimizer's state.

It has the scalars `iteration`, `learning_rate` and one for each live setting (the last two kinds
unless scheduled), and an array `<index of the weight>.<slot>` for every slot. State saved before
the slots existed has the marker `unbuilt` in their place. Format 2 lets a setting hold the number
of a word. Format 3 adds `origin`, and slots of any shape. Earlier formats open as they are.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from keras_ssm.backends import Variable, storage
from keras_ssm.backends.base.types import Shape

FORMAT = 3
UNBUILT = "unbuilt"
Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Origin:
    """Which run the state belongs to.

    Attributes:
        given: The rate and live settings that each optimizer of the run was constructed with.
        current: Those at the time of saving, which `load_model` constructs the next one with.
        places: Where each weight stands among all of its model's, if there was a model.
    """

    given: list[Settings]
    current: Settings
    places: list[int] | None


@dataclasses.dataclass(frozen=True)
class Manifest:
    """All that says whether state fits, without its arrays. Formats 1 and 2 have no origin."""

    version: int
    shapes: Mapping[str, Shape]
    origin: Origin | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        if fields["version"] > FORMAT:
            return cls(fields["version"], {})
        shapes = {name: tuple(shape) for name, shape in fields["shapes"].items()}
        return cls(fields["version"], shapes, fields.get("origin") and Origin(**fields["origin"]))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def scalars(self) -> set[str]:
        return {name for name in self.shapes if "." not in name and name != UNBUILT}

    @property
    def slots(self) -> dict[str, Shape]:
        return {name: shape for name, shape in self.shapes.items() if "." in name}


@dataclasses.dataclass(frozen=True)
class Saved:
    """State that was found in a file or a checkpoint.

    Attributes:
        fill: Sets variables from the entries of the same names.
        arrays: The entries, unless a checkpoint still holds them.
    """

    manifest: Manifest
    fill: Callable[[Mapping[str, Variable]], None]
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, store: Any) -> Self | None:
        """Return what one of Keras's stores holds, or None if it is not our state."""
        names = list(store.keys())
        if "format" not in names:
            return None
        # A wrapper adds entries of its own, with a colon in their names.
        arrays = {name: np.asarray(store[name]) for name in names if ":" not in name}
        fields: dict[str, Any] = {"version": int(arrays.pop("format"))}
        if "origin" in arrays and fields["version"] <= FORMAT:
            fields["origin"] = json.loads(arrays.pop("origin").tobytes())
        fields["shapes"] = {name: array.shape for name, array in arrays.items()}

        def fill(variables: Mapping[str, Variable]) -> None:
            for name, variable in variables.items():
                storage.restore(variable, arrays[name])

        return cls(Manifest.from_json(fields), fill, arrays)


def write(store: Any, origin: Origin | None, entries: Mapping[str, Any]) -> None:
    """Put state into one of Keras's stores."""
    store["format"] = np.array(FORMAT)
    if origin:
        store["origin"] = np.frombuffer(json.dumps(dataclasses.asdict(origin)).encode(), "uint8")
    for name, value in entries.items():
        store[name] = storage.read(value)
