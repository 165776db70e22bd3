"""What a run needs of its data, from arrays in memory or from the user's own stream of batches.

A feed has `steps` batches in an epoch, a `sample` of training examples as the model receives them,
and an `identity`, which is what a record holds of the data.
"""

import dataclasses
import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_ssm.experiments.data import batches
from keras_ssm.experiments.data.dataset import Data, Split

SAMPLE = 8


class ArrayFeed:
    """Batches from arrays, in an order that depends on the seed and the epoch alone."""

    def __init__(self, data: Data, batch_size: int) -> None:
        self.data, self.name, self.batch_size = data, data.name, batch_size
        train, test = len(data.train), len(data.test)
        self.steps = math.ceil(train / batch_size)
        self.sample = data.prepared(data.train.take(slice(SAMPLE)))
        sizes = f"{train:,} training and {test:,} test examples, in batches of {batch_size}."
        self.notes = (*data.notes, sizes)
        self.identity = {
            "train": train,
            "scored": test,
            "augment": data.augment,
            "digest": data.digest,
        }

    def training(self, seed: int, epoch: int) -> dict[str, Any]:
        """Return the data's arguments for `fit`."""
        if self.data.train.y is None:
            order = np.random.default_rng((seed, epoch)).permutation(len(self.data.train))
            return self._bare(self.data.train.take(order))
        return {"x": batches.training(self.data, self.batch_size, seed, epoch)}

    def scoring(self, most: int | None = None) -> dict[str, Any]:
        """Return the data's arguments for `evaluate`, on at most so many examples."""
        if self.data.test.y is None:
            return self._bare(self.data.test.take(slice(most)))
        return {"x": batches.scoring(self.data.subset(None, most), self.batch_size)}

    def scored(self) -> Iterator[Split]:
        """Yield the scored split as the model receives it."""
        return map(self.data.prepared, self.data.test.in_batches(max(self.batch_size, 256)))

    def divided(self, apart: bool) -> tuple["ArrayFeed", "ArrayFeed"]:
        """Return a feed that scores on a tenth of the training split, and one for the test split.

        Args:
            apart: Whether the second must not train on that tenth.
        """
        if len(self.data.train) < 2:
            raise ValueError("Validation needs two training examples or more.")
        kept, held = self.data.train.divided(10)
        tuning = dataclasses.replace(self.data, train=kept, test=held)
        final = dataclasses.replace(self.data, train=kept) if apart else self.data
        return ArrayFeed(tuning, self.batch_size), ArrayFeed(final, self.batch_size)

    def _bare(self, split: Split) -> dict[str, Any]:
        """Only from arrays does Keras give a model's own steps `x` rather than `(x,)`."""
        return {"x": self.data.prepare(split.x), "batch_size": self.batch_size}


class StreamFeed:
    """Training batches that go to `fit` as they are, and test batches in memory."""

    def __init__(self, source: Any, first: Split, steps: int, test: Sequence[Split]) -> None:
        self._source, self._first, self.steps, self._test = source, first, steps, test
        self.name, self.batch_size, self.sample = "", len(first), first.take(slice(SAMPLE))
        self.notes = (
            f"{steps:,} training batches go to `fit` as they come, so seeds may not pair them and "
            "stored runs are not reused.",
        )
        # Nothing shows that a stream is the one that an earlier run saw.
        self.identity = {"batches": steps, "scored": sum(map(len, test)), "once": uuid.uuid4().hex}

    def training(self, seed: int, epoch: int) -> dict[str, Any]:
        if not isinstance(self._source, keras.utils.PyDataset):
            return {"x": self._source}
        # `fit` would shuffle these too, but not by our seed.
        order = np.random.default_rng((seed, epoch)).permutation(self.steps).tolist()
        return {"x": batches.Batches(self._source.__getitem__, order, self._source)}

    def scoring(self, most: int | None = None) -> dict[str, Any]:
        test = self._test if most is None else [self._test[0].take(slice(most))]
        return {"x": batches.Batches(lambda batch: batch.parts, test)}

    def scored(self) -> Iterator[Split]:
        return iter(self._test)

    def divided(self, apart: bool) -> list["StreamFeed"]:
        """Halve the test split, since a stream that reshuffles would leak held-out examples."""
        halves: tuple[list[Split], list[Split]] = ([], [])
        for i, batch in enumerate(self._test):
            for start in range(min(2, len(batch))):
                halves[(i + start) % 2].append(batch.take(slice(start, None, 2)))
        if not all(halves):
            raise ValueError("Validation needs two test examples or more.")
        return [StreamFeed(self._source, self._first, self.steps, half) for half in halves]


Feed: TypeAlias = ArrayFeed | StreamFeed
