"""The models and the gradients that are timed."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import layers

from keras_ssm.experiments import models

IMAGE, CLASSES = (32, 32, 3), 10
# The rows of a table of width 32, and how many of them a gradient names.
TABLES = {
    "rows-1k": (1_000_000, 1_000),
    "rows-100k": (1_000_000, 100_000),
    "rows-1k-of-100k": (100_000, 1_000),
}


@dataclasses.dataclass(frozen=True)
class Load:
    """The gradient of each weight. With `rows`, one gradient holds those rows of a table."""

    shapes: Sequence[tuple[int, ...]]
    gradients: Sequence[np.ndarray]
    rows: np.ndarray | None = None

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))


def _application(kind: Callable[..., keras.Model]) -> Callable[[], keras.Model]:
    return lambda: kind(
        weights=None, input_shape=IMAGE, classes=CLASSES, classifier_activation=None
    )


def _vision_transformer(width: int = 192, blocks: int = 4) -> keras.Model:
    images = keras.Input(IMAGE)
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 8, strides=8)(images))
    for _ in range(blocks):
        normed = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, width // 4)(normed, normed)
        x += layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model(images, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def _perceptron() -> keras.Model:
    hidden = [layers.Dense(128, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(CLASSES)])


# Each gives the logits of `CLASSES`.
MODELS: dict[str, Callable[[], keras.Model]] = {
    "resnet20": models.resnet,
    "mobilenet": _application(keras.applications.MobileNet),
    "densenet121": _application(keras.applications.DenseNet121),
    "transformer": _vision_transformer,
    "perceptron": _perceptron,
}
# The width and the number of blocks of a transformer's weights.
STACKS = {"25m": (512, 8), "250m": (1024, 20), "1000-variables": (64, 125)}


def load(size: str) -> Load:
    """Return the weights' shapes and the gradients for one of the sizes of `keras-ssm speed`."""
    random = np.random.default_rng(0)

    def gradient(shape: tuple[int, ...]) -> np.ndarray:
        return 0.0015 * random.standard_normal(shape, "float32")

    if size in TABLES:
        height, count = TABLES[size]
        rows = random.integers(height, size=count, dtype="int32")
        return Load([(height, 32)], [gradient((count, 32))], rows)
    if size in MODELS:
        shapes = [tuple(x.shape) for x in MODELS[size]().trainable_weights]
    else:
        width, blocks = STACKS[size]
        matrices = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
        shapes = [*matrices, (4 * width,), (width,)] * blocks
    return Load(shapes, list(map(gradient, shapes)))
