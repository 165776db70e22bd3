"""The workloads: data in three splits, a network, an objective and a length."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from keras_ssm.experiments import data
from keras_ssm.experiments.data import Data, Split
from keras_ssm.experiments.study import corpora, networks
from keras_ssm.experiments.study.objectives import Classes, Evidence, Objective, Values

VOCABULARY = 3000
# The parts of the study. EigenSSM's defaults were chosen on MAIN and LONG, and then frozen.
MAIN, HELD_OUT, LONG = "main", "held out", "long"


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where the data is. The images are anything that `data.load` takes."""

    fashion_mnist: str
    cifar10: str
    wordnet: Path


@dataclasses.dataclass(frozen=True)
class Task:
    """A network, what it minimises, and its data."""

    build: Callable[[], keras.Model]
    objective: Objective
    train: Split
    validation: Split
    test: Split

    @functools.cached_property
    def digest(self) -> list[str]:
        return [Data("", self.train, split).digest for split in (self.validation, self.test)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """What every optimizer trains.

    Attributes:
        shift: How many doublings all grids of rates move up, to cover this workload.
        windows: Whether the study of how far a rate can be off covers it.
        unit: The factor by which tables multiply its errors.
        form: How they print them.
        sweep_seeds: The runs for each rate, on validation.
        test_seeds: The runs for each setting, on the test split.
    """

    name: str
    load: Callable[[Sources], Task]
    steps: int
    batch_size: int
    shift: int = 0
    windows: bool = False
    unit: int = 100
    form: str = ".1f"
    part: str = MAIN
    sweep_seeds: int = 3
    test_seeds: int = 5


def _cut(split: Split, *sizes: int) -> list[Split]:
    """Return what is left, and parts of these sizes, drawn in the same way every time."""
    if len(split) < 2 * sum(sizes):
        raise ValueError(f"The study needs {2 * sum(sizes)} examples, but got {len(split)}.")
    *parts, rest = np.split(data.shuffled_rows(split), np.cumsum(sizes))
    return [split.take(rows) for rows in (rest, *parts)]


def _diamonds(_: Sources, scaled: bool = True) -> Task:
    table = corpora.diamonds(scaled)
    build = functools.partial(networks.perceptron, table.x.shape[1])
    return Task(build, Values(), *_cut(table, 5000, 10_000))


def _recommender(_: Sources) -> Task:
    table = corpora.ratings()
    build = functools.partial(networks.recommender, *(table.x.max(axis=0) + 1).tolist())
    return Task(build, Values(), *_cut(table, 5000, 10_000))


def _reconstruction(source: str, build: Callable[[int], keras.Model], objective: Objective) -> Task:
    """Return the task of reproducing images, which are halved in size."""
    images = _images(source, networks.convolutional, 2000, "0-1")
    halved = (
        x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(len(x), -1)
        for x in (images.train.x, images.validation.x, images.test.x)
    )
    return Task(lambda: build(14 * 14), objective, *(Split(x, x) for x in halved))


def _autoencoder(sources: Sources) -> Task:
    return _reconstruction(sources.fashion_mnist, networks.autoencoder, Values())


def _vae(sources: Sources) -> Task:
    return _reconstruction(sources.fashion_mnist, networks.variational, Evidence())


def _lstm(sources: Sources) -> Task:
    starts = corpora.letters(corpora.definitions(sources.wordnet)[0])
    return Task(networks.recurrent, Classes(), *_cut(starts, 1000, 2000))


def _images(
    source: str, build: Callable[[], keras.Model], validation: int, pixels: str = "standardised"
) -> Task:
    train, test = (Split(*pair) for pair in data.load(source, pixels=pixels).arrays())
    if train.x.shape[1:] != (shape := build().input_shape[1:]) or train.y.max() != 9:
        raise ValueError(f"{source} must hold images of shape {shape} in ten classes.")
    train, held = _cut(train, validation)
    return Task(build, Classes(), train, held, test)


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


def _transformer(sources: Sources) -> Task:
    vocabulary, splits = _text(sources.wordnet, corpora.words, 3000)
    return Task(lambda: networks.transformer(len(vocabulary)), Classes(), *splits)


def _fine_tuning(sources: Sources) -> Task:
    vocabulary, splits = _text(sources.wordnet, corpora.word_pieces, 1500)
    return Task(
        functools.partial(networks.bert, corpora.bert_weights(vocabulary)), Classes(), *splits
    )


def _cnn(sources: Sources) -> Task:
    return _images(sources.fashion_mnist, networks.convolutional, 4000)


def _resnet(sources: Sources) -> Task:
    return _images(sources.cifar10, networks.residual, 3000)


def _denoiser(sources: Sources) -> Task:
    images, random = (
        _images(sources.fashion_mnist, networks.denoiser, 1000, "0-1"),
        np.random.default_rng(0),
    )
    clean = (images.train.x[:10_000], images.validation.x, images.test.x[:2000])
    splits = (Split(x + 0.3 * random.standard_normal(x.shape, "float32"), x) for x in clean)
    return Task(networks.denoiser, Values(), *splits)


def _pretrained_resnet(sources: Sources) -> Task:
    images = _images(sources.cifar10, networks.residual, 1000, "0-1")
    build = functools.partial(networks.resnet18, corpora.resnet_weights())
    test = images.test.take(data.shuffled_rows(images.test)[:1500])
    return dataclasses.replace(images, build=build, test=test)


def _longer(workload: Workload) -> Workload:
    name, steps = f"long-{workload.name}", 5 * workload.steps
    return dataclasses.replace(
        workload, name=name, steps=steps, windows=False, part=LONG, test_seeds=3
    )


_prices = functools.partial(_diamonds, scaled=False)
_MAIN = (
    Workload("regression", _diamonds, steps=4000, batch_size=64, shift=1, windows=True, form=".2f"),
    Workload("cnn", _cnn, steps=2000, batch_size=32, windows=True),
    Workload("transformer", _transformer, steps=1000, batch_size=32, windows=True),
    Workload("fine-tuning", _fine_tuning, steps=300, batch_size=16, shift=-2, windows=True),
    Workload("resnet", _resnet, steps=1200, batch_size=32, shift=2, windows=True),
    Workload("prices", _prices, steps=4000, batch_size=64, shift=3, unit=1, form=".0f"),
    Workload("autoencoder", _autoencoder, steps=1500, batch_size=64, shift=1, form=".2f"),
    Workload("lstm", _lstm, steps=800, batch_size=16, shift=4),
    Workload("recommender", _recommender, steps=1500, batch_size=256, shift=2),
    Workload("vae", _vae, steps=1500, batch_size=64, shift=2, unit=1),
)
_held_out = functools.partial(Workload, part=HELD_OUT, test_seeds=3)
_HELD_OUT = (
    _held_out("denoiser", _denoiser, steps=600, batch_size=16, shift=2, form=".2f"),
    _held_out("pretrained-resnet", _pretrained_resnet, steps=200, batch_size=16, sweep_seeds=1),
)
_LONG = [_longer(x) for x in _MAIN if x.name in ("regression", "cnn", "autoencoder")]
WORKLOADS = {workload.name: workload for workload in (*_MAIN, *_HELD_OUT, *_LONG)}
