"""Data in the forms that `fit` takes, as arrays where that changes nothing, or else as a stream."""

import math
import operator
import os
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_ssm.experiments import limits
from keras_ssm.experiments.data.dataset import Data, Split
from keras_ssm.experiments.data.feeds import ArrayFeed, Feed, StreamFeed
from keras_ssm.experiments.data.loading import load

Given: TypeAlias = Data | str | os.PathLike[str] | keras.utils.PyDataset | Iterable[object]
DEFAULT_BATCH_SIZE = 64
MOST_BATCHES = 200_000  # An epoch that is longer than this is taken to have no end.


def feed(data: Given, batch_size: int | None, needs_targets: bool) -> Feed:
    """Return the batches for the `data` of `compare`."""
    if isinstance(data, str | os.PathLike):
        data = load(data)
    if isinstance(data, Data):
        return ArrayFeed(data, batch_size or DEFAULT_BATCH_SIZE)
    train, test = _two_splits(data, needs_targets)
    batched = _Pass("training", train) if _is_batched(train) else None
    first = batched.kept[0] if batched else _split("training", train)
    if needs_targets and first.y is None:
        raise ValueError("`data` has no targets for `loss`. Give (x, y), or leave `loss` out.")
    whole = first
    if batched:
        if (joined := batched.as_arrays()) is None:
            return _stream(batched, test, batch_size)
        whole, batch_size = joined, batch_size or len(first)
    notes = ("A fifth of the data is held out for testing.",) if test is None else ()
    if test is None:
        if len(whole) < 2:
            raise ValueError("`data` needs two examples or more, since some are for testing.")
        whole, test = whole.divided(5)
    elif not _is_batched(test):
        test = _split("test", test)
    elif (test := _Pass("test", test).as_arrays(once=True)) is None:
        raise ValueError("The test batches differ in shape, and those for training do not.")
    if (test.y is None) != (whole.y is None):
        raise ValueError("Either both splits have targets or neither has.")
    return ArrayFeed(Data("", whole, test, notes=notes), batch_size or DEFAULT_BATCH_SIZE)


def _two_splits(data: Any, needs_targets: bool) -> tuple[Any, Any]:
    """Return the training and the test split, or all the data and None."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return data, None
    if any(map(_is_batched, data)):
        return data[0], data[1]
    if all(map(_is_group, data)):
        lengths = {np.shape(x)[:1] for x in keras.tree.flatten(data)}
        inputs_and_outputs = all(isinstance(x, list) for x in data) and len(lengths) == 1
        return (data, None) if inputs_and_outputs else (data[0], data[1])
    shapes: list[Any] = [getattr(x, "shape", ()) for x in data]
    if not needs_targets and all(shapes) and shapes[0][0] != shapes[1][0]:
        return data[0], data[1]
    return data, None


def _is_group(part: Any) -> bool:
    """Whether this is a few arrays side by side, rather than one array written as a list."""
    return isinstance(part, tuple | list) and any(
        np.ndim(x) if hasattr(x, "shape") else isinstance(x, Mapping) or _is_group(x)
        for x in part[:3]
    )


def _is_batched(source: Any) -> bool:
    return (
        isinstance(source, keras.utils.PyDataset | types.GeneratorType)
        or hasattr(source, "as_numpy_iterator")
        or any(kind.__name__ == "DataLoader" for kind in type(source).__mro__)
    )


def _split(name: str, parts: Any) -> Split:
    """Return `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)` as arrays."""
    parts = parts if isinstance(parts, tuple) or _is_group(parts) else (parts,)
    if not 1 <= len(parts) <= 3:
        raise ValueError(f"The {name} data must be x, (x, y) or (x, y, sample_weight).")

    def convert(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: convert(value) for key, value in part.items()}
        if _is_group(part) and all(np.ndim(x) or isinstance(x, Mapping) for x in part):
            return tuple(map(convert, part))
        array = np.asarray(part.detach().cpu() if hasattr(part, "detach") else part)
        if not array.dtype.hasobject:
            return array
        if all(isinstance(x, bytes | str) for x in array.flat):
            return array.astype(type(array.flat[0]))
        try:
            return array.astype("float32")  # A DataFrame with columns of several types.
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The {name} data holds Python objects. Convert it to dense numeric arrays."
            ) from error

    split = Split(*(None if part is None else convert(part) for part in parts))
    sizes = {len(array) if array.ndim else 0 for array in keras.tree.flatten(split.parts)}
    if len(sizes) != 1 or 0 in sizes:
        raise ValueError(
            f"The {name} arrays need one row per example, and a data set must be batched, as by "
            f"`.batch(32)`. Their lengths: {sizes}"
        )
    return split


def _stream(train: "_Pass", test: Any, batch_size: int | None) -> StreamFeed:
    why = "The training batches change with each epoch, differ in shape or do not fit in memory"
    if isinstance(train.source, types.GeneratorType):
        raise ValueError(f"{why}, and a generator gives them only once. Use a PyDataset.")
    if test is None:
        raise ValueError(f"{why}, so none can be held out. Give (training data, test data).")
    size = len(train.kept[0])
    if batch_size not in (None, size):
        raise ValueError(f"{why}, so they keep their size of {size}. Leave `batch_size` out.")
    scored = (
        _Pass("test", test).all() if _is_batched(test) else _split("test", test).in_batches(size)
    )
    return StreamFeed(train.source, train.kept[0], train.count(), scored)


class _Pass:
    """One pass over a source of batches, as far as memory allows."""

    def __init__(self, name: str, source: Any) -> None:
        self.name, self.source, self.size = name, source, 0
        self.kept: list[Split] = []
        self._length, self._rest = _length(source), self._batches()
        for batch in self._rest:
            self.kept.append(batch)
            self.size += sum(array.nbytes for array in keras.tree.flatten(batch.parts))
            if (all_ := self.size * max(1, self._length / len(self.kept))) > limits.MOST_BYTES:
                self.size = math.ceil(all_)
                break
        if not self.kept:
            raise ValueError(f"The {name} data has no batches.")

    def all(self) -> list[Split]:
        limits.memory(f"The {self.name} data", self.size, "Score on fewer examples.")
        return self.kept

    def count(self) -> int:
        return self._length or len(self.kept) + sum(1 for _ in self._rest)

    def as_arrays(self, once: bool = False) -> Split | None:
        """Return all examples, or None if they cannot be joined or the next pass has others."""
        if not once and self.size > limits.MOST_BYTES:
            return None
        rows = [keras.tree.flatten(batch.parts) for batch in self.all()]
        if len({tuple(array.shape[1:] for array in arrays) for arrays in rows}) > 1:
            return None
        parts = (batch.parts for batch in self.kept)
        whole = Split(*keras.tree.map_structure(lambda *x: np.concatenate(x), *parts))
        if isinstance(self.source, types.GeneratorType):
            return whole
        first, second = _checksums(self.kept), _checksums(self._batches())
        if first == second:
            return whole
        if once or sorted(first) == sorted(second):  # It shuffles. Runs have their own order.
            return whole.take(np.argsort(first))
        return None

    def _batches(self) -> Iterator[Split]:
        source = self.source
        if indexed := isinstance(source, keras.utils.PyDataset):
            source.on_epoch_begin()
            batches = map(source.__getitem__, range(self._length))
        else:
            batches = getattr(source, "as_numpy_iterator", source.__iter__)()
        for number, batch in enumerate(batches, 1):
            if max(number, self._length) > MOST_BATCHES:
                raise ValueError(
                    f"The {self.name} data repeats for ever, or has over {MOST_BATCHES:,} batches. "
                    "Give one pass over the data."
                )
            yield _split(f"{self.name} batches'", batch)
        if indexed:
            source.on_epoch_end()


def _length(source: Any) -> int:
    """Return the number of batches, which is past the limit if endless and 0 if unknown."""
    if hasattr(source, "cardinality"):
        return {-1: MOST_BATCHES + 1, -2: 0}.get(count := int(source.cardinality()), count)
    if isinstance(source, keras.utils.PyDataset):
        return MOST_BATCHES + 1 if source.num_batches is None else source.num_batches
    return operator.length_hint(source)


def _checksums(batches: Iterable[Split]) -> list[int]:
    return [
        zlib.crc32(b"".join(np.asarray(x).tobytes() for x in row))
        for batch in batches
        for row in zip(*keras.tree.flatten(batch.parts), strict=True)
    ]
