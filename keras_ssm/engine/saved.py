"""The stored form of an optimizer's state. docs/saving.md lists the entries."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras
import numpy as np

from keras_ssm.backends import Variable, storage

FORMAT = 4
UNBUILT = "unbuilt"
MODEL = "model."


@dataclasses.dataclass(frozen=True)
class Saved:
    """State in a file or a checkpoint.

    Attributes:
        origin: What says whose state it is. Formats 1 and 2 have none.
        claim: Tells a checkpoint which variables were filled from it.
    """

    version: int
    arrays: Mapping[str, Any]
    origin: dict[str, Any] | None = None
    claim: Callable[[Mapping[str, Variable]], None] = lambda _: None

    @classmethod
    def read(cls, store: Any) -> Self | None:
        """Return what one of Keras's stores holds, or None if it is not our state."""
        names = list(store.keys())
        if "format" not in names:
            return None
        if (version := int(np.asarray(store["format"]))) > FORMAT:
            return cls(version, {})
        # A wrapper adds entries of its own, with a colon in their names.
        arrays = {x: np.asarray(store[x]) for x in names if ":" not in x and x != "format"}
        origin = json.loads(arrays.pop("origin").tobytes()) if "origin" in arrays else None
        return cls(version, arrays, origin)

    def write(self, store: Any) -> None:
        """Put the state into one of Keras's stores."""
        store["format"] = np.array(self.version)
        store["origin"] = np.frombuffer(json.dumps(self.origin).encode(), "uint8")
        for name, value in self.arrays.items():
            store[name] = storage.read(value)

    def manifest(self) -> str:
        """Return what a `tf.train.Checkpoint` holds besides the arrays."""
        shapes = {name: tuple(value.shape) for name, value in self.arrays.items()}
        return json.dumps({"version": self.version, "shapes": shapes, "origin": self.origin})

    @functools.cached_property
    def as_variables(self) -> dict[str, keras.Variable]:
        """The arrays in the only form that a checkpoint saves."""
        return {k: keras.Variable(x, trainable=False) for k, x in self.arrays.items() if "." in k}

    @property
    def places(self) -> list[list[int]]:
        """The weights' positions in each model that held the optimizer. Format 3 knows one."""
        places = (self.origin or {}).get("places") or []
        return [places] if places and isinstance(places[0], int) else places

    @property
    def scalars(self) -> dict[str, Any]:
        return {name: x for name, x in self.arrays.items() if "." not in name and name != UNBUILT}
