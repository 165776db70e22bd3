"""The study's networks, small enough to train in seconds on one core."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_ssm.experiments.study.corpora import NOUN_CLASSES, TOKENS


def perceptron(features: int) -> keras.Model:
    """Three hidden layers and one output."""
    hidden = [layers.Dense(64, activation="relu") for _ in range(3)]
    return keras.Sequential([keras.Input((features,)), *hidden, layers.Dense(1)])


def convolutional() -> keras.Model:
    """Two strided convolutions and two dense layers, without normalisation."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 4, strides=3, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )


def residual() -> keras.Model:
    """A batch-normalised ResNet with two blocks, on patches of 4 by 4 pixels."""

    def convolve(x: Any, filters: int, size: int, stride: int = 1) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    inputs = keras.Input((32, 32, 3))
    x = ops.relu(convolve(inputs, 16, 4, stride=4))
    for filters, stride in ((16, 1), (32, 2)):
        y = convolve(ops.relu(convolve(x, filters, 3, stride)), filters, 3)
        x = ops.relu(y + (convolve(x, filters, 1, stride) if stride > 1 else x))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


class _Positions(layers.Layer):
    """Adds a learnt vector for each position."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(input_shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(vocabulary: int, width: int = 32, blocks: int = 2) -> keras.Model:
    """BERT's encoder with two heads, and a classifier on the mean over the tokens."""

    def normalise(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=1e-12, name=f"{name}.LayerNorm")(x)

    tokens = keras.Input((TOKENS,), dtype="int32")
    present = ops.not_equal(tokens, 0)
    x = layers.Embedding(vocabulary, width, name="words")(tokens)
    x = normalise(_Positions(name="positions")(x), "embeddings")
    for block in (f"encoder.layer.{i}" for i in range(blocks)):
        attention = layers.MultiHeadAttention(2, width // 2, name=f"{block}.attention")
        y = attention(x, x, attention_mask=present[:, None])
        x = normalise(x + y, f"{block}.attention.output")
        y = layers.Dense(4 * width, activation="gelu", name=f"{block}.intermediate.dense")(x)
        x = normalise(x + layers.Dense(width, name=f"{block}.output.dense")(y), f"{block}.output")
    mean = layers.GlobalAveragePooling1D()(x, mask=present)
    return keras.Model(tokens, layers.Dense(NOUN_CLASSES, name="head")(mean))


def bert(weights: Mapping[str, np.ndarray]) -> keras.Model:
    """`transformer` with the weights of BERT-Tiny, and a new classifier."""
    words, positions, segments = (
        weights[f"embeddings.{kind}_embeddings.weight"]
        for kind in ("word", "position", "token_type")
    )
    model = transformer(*words.shape)
    tables = {"words": words, "positions": positions[:TOKENS] + segments[0]}
    for layer in model.layers:
        if layer.name in tables:
            layer.set_weights([tables[layer.name]])
        elif layer.weights and layer.name != "head":
            parts = [layer.name]
            if isinstance(layer, layers.MultiHeadAttention):
                inner = ("self.query", "self.key", "self.value", "output.dense")
                parts = [f"{layer.name}.{part}" for part in inner]
            values = [weights[f"{part}.{kind}"].T for part in parts for kind in ("weight", "bias")]
            pairs = zip(values, layer.weights, strict=True)
            layer.set_weights([value.reshape(weight.shape) for value, weight in pairs])
    return model
