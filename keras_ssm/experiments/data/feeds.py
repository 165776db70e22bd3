"""What a run needs of its data, from arrays in memory or from the user's own stream of batches."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.experiments.data import batches
from keras_ssm.experiments.data.dataset import Data, Split

SAMPLE = 8
Arguments: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ArrayFeed:
    """Batches from arrays, in an order that depends on the seed and the epoch alone."""

    data: Data
    batch_size: int

    def __post_init__(self) -> None:
        checks.integer("batch_size", self.batch_size, 1)

    @property
    def name(self) -> str:
        return self.data.name

    @property
    def notes(self) -> tuple[str, ...]:
        train, test = len(self.data.train), len(self.data.test)
        sizes = f"{train:,} training and {test:,} test examples, in batches of {self.batch_size}."
        return (*self.data.notes, sizes)

    @property
    def steps(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(len(self.data.train) / self.batch_size)

    @property
    def sample(self) -> Split:
        """A few training examples, as the model receives them."""
        return self._prepared(self.data.train.take(slice(SAMPLE)))

    @property
    def identity(self) -> dict[str, Any]:
        """What a record holds of the data."""
        data = self.data
        sizes = {"train": len(data.train), "scored": len(data.test)}
        return sizes | {"augment": data.augment, "digest": data.digest}

    def training(self, seed: int, epoch: int) -> Arguments:
        """Return the data's arguments for `fit`."""
        if self.data.train.y is None:
            order = np.random.default_rng((seed, epoch)).permutation(len(self.data.train))
            return self._bare(self.data.train.take(order))
        return {"x": batches.training(self.data, self.batch_size, seed, epoch)}

    def scoring(self, most: int | None = None) -> Arguments:
        """Return the data's arguments for `evaluate`, on at most so many examples."""
        if self.data.test.y is None:
            return self._bare(self.data.test.take(slice(most)))
        return {"x": batches.scoring(self.data.subset(None, most), self.batch_size)}

    def scored(self) -> Iterator[Split]:
        """Yield the scored split as the model receives it."""
        return map(self._prepared, self.data.test.in_batches(max(self.batch_size, 256)))

    def divided(self, apart: bool) -> tuple["ArrayFeed", "ArrayFeed"]:
        """Return a feed that scores on validation data, and one that scores on the test split.

        Args:
            apart: Whether the second must not train on the validation data.
        """
        if len(self.data.train) < 2:
            raise ValueError("Validation needs two training examples or more.")
        tuning = self.data.for_validation()
        final = dataclasses.replace(self.data, train=tuning.train) if apart else self.data
        return ArrayFeed(tuning, self.batch_size), ArrayFeed(final, self.batch_size)

    def _bare(self, split: Split) -> Arguments:
        """Only from arrays does Keras give a model's own steps `x` rather than `(x,)`."""
        return {"x": self.data.prepare(split.x), "batch_size": self.batch_size}

    def _prepared(self, split: Split) -> Split:
        return dataclasses.replace(split, x=self.data.prepare(split.x))


@dataclasses.dataclass(frozen=True)
class StreamFeed:
    """Training batches that go to `fit` as they are, and test batches in memory."""

    source: Any
    first: Split
    steps: int
    test: Sequence[Split]
    name: str = ""

    @property
    def batch_size(self) -> int:
        return len(self.first)

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            f"{self.steps:,} training batches go to `fit` as they come, so seeds may not pair "
            "them and stored runs are not reused.",
        )

    @property
    def sample(self) -> Split:
        return self.first.take(slice(SAMPLE))

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        # Nothing shows that a stream is the one that an earlier run saw.
        return {"batches": self.steps, "scored": sum(map(len, self.test)), "once": uuid.uuid4().hex}

    def training(self, seed: int, epoch: int) -> Arguments:
        if isinstance(self.source, keras.utils.PyDataset):
            order = np.random.default_rng((seed, epoch)).permutation(self.steps)
            return {"x": _Reordered(self.source, order)}
        return {"x": self.source}

    def scoring(self, most: int | None = None) -> Arguments:
        test = self.test if most is None else [self.test[0].take(slice(most))]
        return {"x": _Reordered([batch.parts for batch in test], np.arange(len(test)))}

    def scored(self) -> Iterator[Split]:
        return iter(self.test)

    def divided(self, apart: bool) -> tuple["StreamFeed", "StreamFeed"]:
        """Halve the test split, since a stream that reshuffles would leak held-out examples."""
        halves: tuple[list[Split], list[Split]] = ([], [])
        for i, batch in enumerate(self.test):
            for start in range(min(2, len(batch))):
                halves[(i + start) % 2].append(batch.take(slice(start, None, 2)))
        if not all(halves):
            raise ValueError("Validation needs two test examples or more.")
        return dataclasses.replace(self, test=halves[0]), dataclasses.replace(self, test=halves[1])


class _Reordered(keras.utils.PyDataset):
    """Batches in a given order. `fit` shuffles those of a PyDataset too, but not by our seed."""

    def __init__(self, source: Any, order: np.ndarray) -> None:
        options = ("workers", "use_multiprocessing", "max_queue_size")
        super().__init__(
            **{name: getattr(source, name) for name in options if hasattr(source, name)}
        )
        self._source, self._order = source, order

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self._source[int(self._order[index])]

    def on_epoch_begin(self) -> None:
        if isinstance(self._source, keras.utils.PyDataset):
            self._source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        if isinstance(self._source, keras.utils.PyDataset):
            self._source.on_epoch_end()


Feed: TypeAlias = ArrayFeed | StreamFeed
