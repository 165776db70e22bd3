"""A data set in memory: its two splits, and how its inputs are prepared."""

import dataclasses
import functools
import hashlib
from typing import Any

import keras
import numpy as np


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs, targets and sample weights, each an array or a nest with one row per example."""

    x: Any
    y: Any = None
    weights: Any = None

    def __len__(self) -> int:
        return len(keras.tree.flatten(self.x)[0])

    @property
    def parts(self) -> tuple[Any, ...]:
        """The split as `fit` takes a batch: `(x,)`, `(x, y)` or `(x, y, weights)`."""
        if self.y is None and self.weights is not None:
            raise ValueError("Sample weights need targets.")
        return tuple(part for part in (self.x, self.y, self.weights) if part is not None)

    def take(self, rows: np.ndarray | slice) -> "Split":
        return Split(*keras.tree.map_structure(lambda array: array[rows], self.parts))

    def in_batches(self, size: int) -> list["Split"]:
        return [self.take(slice(start, start + size)) for start in range(0, len(self), size)]

    def divided(self, shares: int) -> tuple["Split", "Split"]:
        """Return all but one of so many equal shares, and that one. Each time they are the same."""
        held, kept = np.split(shuffled_rows(self), [max(1, len(self) // shares)])
        return self.take(kept), self.take(held)


@dataclasses.dataclass(frozen=True)
class Data:
    """A training split, the split that is scored, and how to prepare the inputs.

    Attributes:
        classes: The number of classes, or None if the targets are used as they are.
        scale: The offset and divisor that prepare an input, or None to leave it alone.
        augment: Whether training images are padded by 4, cropped at random and flipped.
        labels: The stored label of each class. The targets are indices into this.
        notes: What was decided while loading.
        origin: What was subtracted from targets that float32 could not have told apart, if any.
    """

    name: str
    train: Split
    test: Split
    classes: int | None = None
    scale: tuple[np.ndarray, np.ndarray] | None = None
    augment: bool = False
    labels: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    origin: np.ndarray | None = None

    @functools.cached_property
    def digest(self) -> str:
        """A hash of everything that affects training and scores."""
        digest = hashlib.sha256(repr((self.classes, self.augment)).encode())
        parts = (self.train.parts, self.test.parts, self.scale or ())
        for array in keras.tree.flatten(parts):
            digest.update(repr((array.shape, array.dtype.str)).encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view("uint8").data)
        return digest.hexdigest()[:16]

    def prepare(self, x: Any) -> Any:
        """Return inputs as the model receives them."""
        if self.scale is None:
            return x
        # NumPy is slow to repeat three channels, and quick to repeat a whole example.
        offset, divisor = (np.broadcast_to(part, x.shape[1:]).copy() for part in self.scale)
        x = x.astype("float32")
        x -= offset
        x /= divisor
        return x

    def prepared(self, split: Split) -> Split:
        """Return a split as the model receives it."""
        return dataclasses.replace(split, x=self.prepare(split.x))

    def arrays(self) -> tuple[tuple[Any, Any], ...]:
        """Return `((x_train, y_train), (x_test, y_test))`, prepared for `model.fit`."""
        return tuple((self.prepare(split.x), split.y) for split in (self.train, self.test))

    def subset(self, train: int | None, test: int | None) -> "Data":
        """Return at most so many examples of each split, the same ones every time."""
        splits = {
            name: split.take(shuffled_rows(split)[:size])
            for name, split, size in (("train", self.train, train), ("test", self.test, test))
            if size is not None and size < len(split)
        }
        return dataclasses.replace(self, **splits)  # type: ignore[arg-type]


def shuffled_rows(split: Split) -> np.ndarray:
    """Return the rows shuffled, in the same way every time."""
    return np.random.default_rng(0).permutation(len(split))
