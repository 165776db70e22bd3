"""Data in the forms that `fit` takes, as arrays where that changes nothing, or else as a stream."""

import itertools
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
    if _is_batched(train):
        first = _Pass("training", train)
        first.check(needs_targets)
        if (whole := first.as_arrays()) is None:
            return _stream(first, test, batch_size)
        batch_size = batch_size or len(first.kept[0])
    else:
        whole = _split("training", train)
    if needs_targets and whole.y is None:
        raise ValueError("`data` has no targets for `loss`. Give (x, y), or leave `loss` out.")
    if test is None:
        if len(whole) < 2:
            raise ValueError("`data` needs two examples or more, since some are for testing.")
        arrays = Data(
            "", *whole.divided(5), notes=("A fifth of the data is held out for testing.",)
        )
    elif (scored := _whole("test", test)) is not None:
        if (scored.y is None) != (whole.y is None):
            raise ValueError("Either both splits have targets or neither has.")
        arrays = Data("", whole, scored)
    else:
        raise ValueError("The test batches differ in shape, and those for training do not.")
    return ArrayFeed(arrays, batch_size or DEFAULT_BATCH_SIZE)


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


def _whole(name: str, source: Any) -> Split | None:
    if not _is_batched(source):
        return _split(name, source)
    return _Pass(name, source).as_arrays(once=True)


def _stream(train: "_Pass", test: Any, batch_size: int | None) -> StreamFeed:
    why = "The training batches change with each epoch, differ in shape or do not fit in memory"
    if isinstance(train.source, types.GeneratorType):
        raise ValueError(f"{why}, and a generator gives them only once. Use a PyDataset.")
    if test is None:
        raise ValueError(f"{why}, so none can be held out. Give (training data, test data).")
    size = len(train.kept[0])
    if batch_size not in (None, size):
        raise ValueError(f"{why}, so they keep their size of {size}. Leave `batch_size` out.")
    if _is_batched(test):
        scored = _Pass("test", test).all()
    else:
        scored = _split("test", test).in_batches(size)
    return StreamFeed(train.source, train.kept[0], train.count(), scored)


class _Pass:
    """One pass over a source of batches, as far as memory allows."""

    def __init__(self, name: str, source: Any) -> None:
        self.name, self.source, self.size = name, source, 0
        self.kept: list[Split] = []
        self._rest = self._batches()
        for batch in self._rest:
            self.kept.append(batch)
            self.size += sum(array.nbytes for array in keras.tree.flatten(batch.parts))
            if self.size * max(1, (self._length() or 0) / len(self.kept)) > limits.MOST_BYTES:
                self.size = max(self.size, self.size * (self._length() or 0) // len(self.kept))
                break
        if not self.kept:
            raise ValueError(f"The {name} data has no batches.")

    def check(self, needs_targets: bool) -> None:
        if needs_targets and self.kept[0].y is None:
            raise ValueError(f"The {self.name} batches have no targets for `loss`.")

    def all(self) -> list[Split]:
        limits.memory(f"The {self.name} data", self.size, "Score on fewer examples.")
        return self.kept

    def count(self) -> int:
        return self._length() or len(self.kept) + sum(1 for _ in self._rest)

    def as_arrays(self, once: bool = False) -> Split | None:
        """Return all examples, or None if they cannot be joined or the next pass has others."""
        if not once and self.size > limits.MOST_BYTES:
            return None
        rows = [keras.tree.flatten(batch.parts) for batch in self.all()]
        if len({tuple(array.shape[1:] for array in arrays) for arrays in rows}) > 1:
            return None
        parts = keras.tree.map_structure(
            lambda *x: np.concatenate(x), *(x.parts for x in self.kept)
        )
        whole = Split(*parts)
        if isinstance(self.source, types.GeneratorType):
            return whole
        first, second = _checksums(self.kept), _checksums(self._batches())
        if first == second:
            return whole
        if once or sorted(first) == sorted(second):  # It shuffles. Runs have their own order.
            return whole.take(np.argsort(first))
        return None

    def _length(self) -> int | None:
        """Return the number of batches if the source knows it."""
        source = self.source
        if hasattr(source, "cardinality"):
            length = {-1: MOST_BATCHES + 1, -2: None}.get(n := int(source.cardinality()), n)
        elif isinstance(source, keras.utils.PyDataset):
            length = MOST_BATCHES + 1 if source.num_batches is None else source.num_batches
        else:
            try:
                length = len(source)
            except TypeError:
                length = None
        return length

    def _batches(self) -> Iterator[Split]:
        source, endless = (
            self.source,
            ValueError(
                f"The {self.name} data repeats for ever, or has over {MOST_BATCHES:,} batches. "
                "Give one pass over the data."
            ),
        )
        if (self._length() or 0) > MOST_BATCHES:
            raise endless
        if indexed := isinstance(source, keras.utils.PyDataset):
            source.on_epoch_begin()
            batches = map(source.__getitem__, range(source.num_batches))
        else:
            batches = getattr(source, "as_numpy_iterator", source.__iter__)()
        for number, batch in zip(itertools.count(1), batches):
            if number > MOST_BATCHES:
                raise endless
            yield _split(f"{self.name} batches'", batch)
        if indexed:
            source.on_epoch_end()


def _checksums(batches: Iterable[Split]) -> list[int]:
    return [
        zlib.crc32(b"".join(np.asarray(x).tobytes() for x in row))
        for batch in batches
        for row in zip(*keras.tree.flatten(batch.parts), strict=True)
    ]
