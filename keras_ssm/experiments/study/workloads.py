"""The five workloads: data in three splits, a network and a length."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from keras_ssm.experiments import data
from keras_ssm.experiments.data import Data, Split
from keras_ssm.experiments.study import corpora, networks

VOCABULARY = 3000


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where the data is. The images are anything that `data.load` takes."""

    fashion_mnist: str
    cifar10: str
    wordnet: Path


@dataclasses.dataclass(frozen=True)
class Problem:
    """A network and its data. Targets are class numbers, or a column of floats."""

    build: Callable[[], keras.Model]
    train: Split
    validation: Split
    test: Split

    @property
    def regression(self) -> bool:
        return self.train.y.dtype.kind == "f"

    @functools.cached_property
    def digest(self) -> list[str]:
        return [Data("", self.train, split).digest for split in (self.validation, self.test)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """What every optimizer trains.

    Attributes:
        shift: How many doublings all grids of rates move up, to cover this workload.
    """

    name: str
    load: Callable[[Sources], Problem]
    steps: int
    batch_size: int
    shift: int = 0


def _cut(split: Split, *sizes: int) -> list[Split]:
    """Return what is left, and parts of these sizes, drawn in the same way every time."""
    if len(split) < 2 * sum(sizes):
        raise ValueError(f"The study needs {2 * sum(sizes)} examples, but got {len(split)}.")
    *parts, rest = np.split(data.shuffled_rows(split), np.cumsum(sizes))
    return [split.take(rows) for rows in (rest, *parts)]


def _regression(_: Sources) -> Problem:
    table = corpora.diamonds()
    return Problem(lambda: networks.perceptron(table.x.shape[1]), *_cut(table, 5000, 10_000))


def _images(source: str, build: Callable[[], keras.Model], validation: int) -> Problem:
    train, test = (Split(*pair) for pair in data.load(source).arrays())
    if train.x.shape[1:] != (shape := build().input_shape[1:]) or train.y.max() != 9:
        raise ValueError(f"{source} must hold images of shape {shape} in ten classes.")
    train, held = _cut(train, validation)
    return Problem(build, train, held, test)


def _text(
    path: Path, tokenise: Callable[[list[str]], list[list[str]]], validation: int
) -> tuple[list[str], list[Split]]:
    """Return the vocabulary of the training split, and the three splits."""
    definitions, classes = corpora.definitions(path)
    texts = tokenise(definitions)
    train, test, held = _cut(Split(np.arange(len(texts)), classes), 5000, validation)
    vocabulary = corpora.commonest([texts[i] for i in train.x], VOCABULARY)
    tokens = corpora.numbered(texts, vocabulary)
    return vocabulary, [Split(tokens[part.x], part.y) for part in (train, held, test)]


def _transformer(sources: Sources) -> Problem:
    vocabulary, splits = _text(sources.wordnet, corpora.words, 3000)
    return Problem(lambda: networks.transformer(len(vocabulary)), *splits)


def _fine_tuning(sources: Sources) -> Problem:
    vocabulary, splits = _text(sources.wordnet, corpora.word_pieces, 1500)
    return Problem(functools.partial(networks.bert, corpora.bert_weights(vocabulary)), *splits)


def _cnn(sources: Sources) -> Problem:
    return _images(sources.fashion_mnist, networks.convolutional, 4000)


def _resnet(sources: Sources) -> Problem:
    return _images(sources.cifar10, networks.residual, 3000)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("regression", _regression, steps=4000, batch_size=64, shift=1),
        Workload("cnn", _cnn, steps=2000, batch_size=32),
        Workload("transformer", _transformer, steps=1000, batch_size=32),
        Workload("fine-tuning", _fine_tuning, steps=300, batch_size=16, shift=-2),
        Workload("resnet", _resnet, steps=1200, batch_size=32, shift=2),
    )
}
