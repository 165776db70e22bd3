"""The workloads: data in three splits, a network, an objective and a length."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm.experiments import data
from keras_ssm.experiments.data import Data, Split
from keras_ssm.experiments.study import corpora, networks
from keras_ssm.experiments.study.objectives import (
    Classes,
    Evidence,
    Likelihood,
    Matches,
    Objective,
    Values,
)

VOCABULARY = 3000
PENALTY = keras.regularizers.L2(5e-4)


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where the data is. The images are anything that `data.load` takes."""

    fashion_mnist: str
    cifar10: str
    cifar100: str
    mnist: str
    wordnet: Path


@dataclasses.dataclass(frozen=True)
class Task:
    """A network, what it minimises, and its data.

    Attributes:
        augment: Whether training images are shifted and flipped at random.
        later: What replaces the training split at the workload's `turn`.
    """

    build: Callable[[], keras.Model]
    objective: Objective
    train: Split
    validation: Split
    test: Split
    _: dataclasses.KW_ONLY
    augment: bool = False
    later: Split | None = None

    @functools.cached_property
    def digest(self) -> list[str]:
        return [Data("", self.train, split).digest for split in (self.validation, self.test)]


@dataclasses.dataclass(frozen=True)
class Workload:
    """What every optimizer trains.

    Attributes:
        shift: How many doublings all grids of rates move up, to cover this workload.
        windows: Whether the study of how far a rate can be off covers it.
        penalised: Whether the loss has an L2 penalty, under which momentum is a strong rival.
        turn: The number of steps after which the data changes, if it does.
        unit: The factor by which tables multiply its errors.
        form: How they print them.
        held_out: Whether it had no part in choosing EigenSSM's defaults.
        sweep_seeds: The runs for each setting of a search, on validation.
        test_seeds: The runs for each setting, on the test split.
    """

    name: str
    load: Callable[[Sources], Task]
    steps: int
    batch_size: int
    shift: int = 0
    windows: bool = False
    penalised: bool = False
    turn: int | None = None
    unit: int = 100
    form: str = ".1f"
    held_out: bool = False
    sweep_seeds: int = 3
    test_seeds: int = 5


def _cut(split: Split, *sizes: int) -> list[Split]:
    """Return what is left, and parts of these sizes, drawn in the same way every time."""
    if len(split) < 2 * sum(sizes):
        raise ValueError(f"The study needs {2 * sum(sizes)} examples, but got {len(split)}.")
    *parts, rest = np.split(data.shuffled_rows(split), np.cumsum(sizes))
    return [split.take(rows) for rows in (rest, *parts)]


def _shrunk(images: np.ndarray, factor: int) -> np.ndarray:
    count, side, _, channels = images.shape
    cells = images.reshape(count, side // factor, factor, side // factor, factor, channels)
    return cells.mean(axis=(2, 4))


def _pixels(source: str, pixels: str = "standardised") -> Any:
    return data.load(source, task="classification", pixels=pixels).arrays()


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
        _shrunk(x, 2).reshape(len(x), -1)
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
    train, test = (Split(*pair) for pair in _pixels(source, pixels))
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


def _language(sources: Sources) -> Task:
    texts = np.array(corpora.definitions(sources.wordnet)[0])
    parts = _cut(Split(texts), 500, 1000)
    return Task(networks.language, Likelihood(), *(corpora.prose(x.x.tolist()) for x in parts))


def _augmented(sources: Sources) -> Task:
    images = _images(sources.cifar10, functools.partial(networks.residual, PENALTY), 3000)
    return dataclasses.replace(images, train=images.train.take(slice(5000)), augment=True)


def _overfit(sources: Sources) -> Task:
    (x, y), (test_x, test_y) = _pixels(sources.cifar100)
    if x.shape[1:] != (32, 32, 3) or y.max() != 99:
        raise ValueError(f"{sources.cifar100} must hold images of 32 by 32 pixels in 100 classes.")
    train, test = (Split(_shrunk(a[b < 20], 2), b[b < 20]) for a, b in ((x, y), (test_x, test_y)))
    kept, held = _cut(train, 3600)
    return Task(functools.partial(networks.plain, 20, PENALTY), Classes(), kept, held, test)


def _waves(_: Sources) -> Task:
    build = functools.partial(networks.perceptron, 4, activation="tanh")
    return Task(build, Values(), *_cut(corpora.waves(24_000), 2000, 2000))


def _shift(sources: Sources) -> Task:
    def small(split: Split, *axes: int) -> Split:
        return Split(_shrunk(split.x, 4).transpose(0, *axes, 3).reshape(len(split), -1), split.y)

    images = _images(sources.mnist, networks.convolutional, 4000, "0-1")
    later, *scored = (small(x, 2, 1) for x in (images.train, images.validation, images.test))
    build = functools.partial(networks.perceptron, 7 * 7, 10)
    return Task(build, Classes(), small(images.train, 1, 2), scored[0], scored[1], later=later)


def _vision_transformer(sources: Sources) -> Task:
    return _images(sources.fashion_mnist, networks.vision_transformer, 4000)


def _retrieval(sources: Sources) -> Task:
    images = _images(sources.mnist, networks.convolutional, 4000, "0-1")
    splits = (images.train, images.validation, images.test)
    halves = (Split(_shrunk(x.x, 2).reshape(len(x), 2, -1), x.y) for x in splits)
    return Task(functools.partial(networks.two_towers, 7 * 14), Matches(), *halves)


def _forecast(_: Sources) -> Task:
    splits = (corpora.mackey_glass(count, seed) for seed, count in enumerate((30_000, 4000, 8000)))
    return Task(networks.temporal, Values(), *splits)


def _longer(workload: Workload) -> Workload:
    name, steps = f"long-{workload.name}", 5 * workload.steps
    return dataclasses.replace(
        workload, name=name, steps=steps, windows=False, sweep_seeds=1, test_seeds=3
    )


_prices = functools.partial(_diamonds, scaled=False)
_slow = functools.partial(Workload, sweep_seeds=1, test_seeds=3)
_MAIN = (
    Workload("regression", _diamonds, steps=4000, batch_size=64, shift=1, windows=True, form=".2f"),
    Workload("cnn", _cnn, steps=2000, batch_size=32, windows=True),
    Workload("transformer", _transformer, steps=1000, batch_size=32, windows=True),
    Workload("fine-tuning", _fine_tuning, steps=300, batch_size=16, shift=-2, windows=True),
    Workload("resnet", _resnet, steps=1200, batch_size=32, shift=2, windows=True),
    Workload("prices", _prices, steps=4000, batch_size=64, shift=3, unit=1, form=".0f"),
    Workload("autoencoder", _autoencoder, steps=1500, batch_size=64, shift=1, form=".2f"),
    Workload("lstm", _lstm, steps=800, batch_size=16, shift=4),
    Workload("recommender", _recommender, steps=1500, batch_size=256, shift=2, penalised=True),
    Workload("vae", _vae, steps=1500, batch_size=64, shift=2, unit=1),
    Workload("waves", _waves, steps=1200, batch_size=500, shift=3, form=".2f"),
    Workload("shift", _shift, steps=15_100, batch_size=32, shift=2, turn=15_000),
    _slow("language", _language, steps=5000, batch_size=16, shift=1, unit=1, form=".3f"),
    _slow("augmented", _augmented, steps=8000, batch_size=32, shift=2, penalised=True),
    _slow("overfit", _overfit, steps=6000, batch_size=64, shift=2, penalised=True),
)
_held_out = functools.partial(Workload, held_out=True, test_seeds=3)
_HELD_OUT = (
    _held_out("denoiser", _denoiser, steps=600, batch_size=16, shift=2, form=".2f"),
    _held_out("pretrained-resnet", _pretrained_resnet, steps=200, batch_size=16, sweep_seeds=1),
    _held_out("vision-transformer", _vision_transformer, steps=4000, batch_size=16, sweep_seeds=1),
    _held_out("retrieval", _retrieval, steps=4000, batch_size=64, shift=1, sweep_seeds=1),
    _held_out("forecast", _forecast, steps=4000, batch_size=32, shift=1, form=".2f", sweep_seeds=1),
)
_LONG = [_longer(x) for x in _MAIN if x.name in ("regression", "cnn", "autoencoder")]
WORKLOADS = {workload.name: workload for workload in (*_MAIN, *_HELD_OUT, *_LONG)}
