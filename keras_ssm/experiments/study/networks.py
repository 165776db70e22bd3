"""The study's networks, small enough to train in seconds on one core."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_ssm.experiments.study.corpora import ALPHABET, LETTERS, NOUN_CLASSES, TOKENS, WINDOW

HEAD = "head"  # The name of every output layer.


def perceptron(features: int, outputs: int = 1, activation: str = "relu") -> keras.Model:
    """Three hidden layers."""
    hidden = [layers.Dense(64, activation=activation) for _ in range(3)]
    return keras.Sequential([keras.Input((features,)), *hidden, layers.Dense(outputs, name=HEAD)])


def convolutional() -> keras.Model:
    """Two strided convolutions and two dense layers, without normalisation."""
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(16, 4, strides=3, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10, name=HEAD),
        ]
    )


def _normalised(x: Any, filters: int, size: int, stride: int = 1, *, penalty: Any) -> Any:
    x = layers.Conv2D(filters, size, stride, "same", use_bias=False, kernel_regularizer=penalty)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def residual(penalty: Any = None) -> keras.Model:
    """A batch-normalised ResNet with two blocks, on patches of 4 by 4 pixels."""
    convolve, inputs = functools.partial(_normalised, penalty=penalty), keras.Input((32, 32, 3))
    x = ops.relu(convolve(inputs, 16, 4, stride=4))
    for filters, stride in ((16, 1), (32, 2)):
        y = convolve(ops.relu(convolve(x, filters, 3, stride)), filters, 3)
        x = ops.relu(y + (convolve(x, filters, 1, stride) if stride > 1 else x))
    return keras.Model(inputs, layers.Dense(10, name=HEAD)(layers.GlobalAveragePooling2D()(x)))


def plain(classes: int, penalty: Any) -> keras.Model:
    """Three batch-normalised convolutions, on images of 16 by 16 pixels."""
    x = inputs = keras.Input((16, 16, 3))
    for filters, stride in ((16, 2), (32, 2), (64, 1)):
        x = ops.relu(_normalised(x, filters, 3, stride, penalty=penalty))
    return keras.Model(inputs, layers.Dense(classes, name=HEAD)(layers.GlobalAveragePooling2D()(x)))


class _PatchProduct(layers.Conv2D):
    """An unpadded convolution as one product. On 2 by 2 pixels, XLA's own is 20 times as slow."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        size, stride = self.kernel_size[0], self.strides[0]
        span = inputs.shape[1] - size + 1
        starts = [slice(i, i + span, stride) for i in range(size)]
        patches = ops.concatenate([inputs[:, i, j] for i in starts for j in starts], axis=-1)
        return ops.matmul(patches, ops.reshape(kernel, (-1, self.filters)))


def resnet18(weights: Mapping[str, np.ndarray]) -> keras.Model:
    """The first three of ResNet-18's four stages with timm's weights, and a new classifier.

    It takes pixels from 0 to 1. On images this small, the fourth stage would see one position.
    """

    def convolve(x: Any, name: str, norm: str, stride: int = 1) -> Any:
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        size, filters = len(kernel), kernel.shape[-1]
        kind = _PatchProduct if name.startswith("layer3") else layers.Conv2D
        convolution = kind(filters, size, stride, use_bias=False)
        normalisation = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = normalisation(convolution(layers.ZeroPadding2D(size // 2)(x)))
        convolution.set_weights([kernel])
        kinds = ("weight", "bias", "running_mean", "running_var")
        normalisation.set_weights([weights[f"{norm}.{kind}"] for kind in kinds])
        return x

    inputs = keras.Input((32, 32, 3))
    mean, deviation = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], "float32")
    x = ops.relu(convolve((inputs - mean) / deviation, "conv1", "bn1", stride=2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3) for i in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = ops.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride > 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = ops.relu(x + convolve(y, f"{block}.conv2", f"{block}.bn2"))
    return keras.Model(inputs, layers.Dense(10, name=HEAD)(layers.GlobalAveragePooling2D()(x)))


def denoiser() -> keras.Model:
    """A U-Net with two levels."""
    inputs = keras.Input((28, 28, 1))
    fine = layers.Conv2D(8, 4, 2, "same", activation="relu")(inputs)
    x = layers.Conv2D(16, 4, 2, "same", activation="relu")(fine)
    x = layers.Conv2D(16, 3, 1, "same", activation="relu")(x)
    x = layers.Conv2DTranspose(8, 2, 2, activation="relu")(x)
    x = layers.Conv2DTranspose(1, 4, 2, "same", name=HEAD)(layers.Concatenate()([x, fine]))
    return keras.Model(inputs, x)


def autoencoder(pixels: int) -> keras.Model:
    """Five hidden layers of tanh, which narrow to 16 units."""
    hidden = [layers.Dense(units, activation="tanh") for units in (96, 48, 16, 48, 96)]
    return keras.Sequential([keras.Input((pixels,)), *hidden, layers.Dense(pixels, name=HEAD)])


class _Sample(layers.Layer):
    """Draws from a normal distribution, with its divergence from the standard one as a penalty."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x: Any) -> Any:
        mean, log_variance = ops.split(x, 2, axis=-1)
        divergence = (ops.square(mean) + ops.exp(log_variance) - 1 - log_variance) / 2
        self.add_loss(ops.mean(ops.sum(divergence, axis=-1)))
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        return mean + ops.exp(log_variance / 2) * noise

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape[:-1], input_shape[-1] // 2)


def variational(pixels: int) -> keras.Model:
    """A VAE with 8 latent values, and one hidden layer on each side."""
    encoder = [layers.Dense(96, activation="relu"), layers.Dense(16), _Sample()]
    decoder = [layers.Dense(96, activation="relu"), layers.Dense(pixels, name=HEAD)]
    return keras.Sequential([keras.Input((pixels,)), *encoder, *decoder])


def recurrent() -> keras.Model:
    """An LSTM that predicts each next letter."""
    return keras.Sequential(
        [
            keras.Input((LETTERS,), dtype="int32"),
            layers.Embedding(len(ALPHABET), 16),
            layers.LSTM(64, return_sequences=True),
            layers.Dense(len(ALPHABET), name=HEAD),
        ]
    )


class _Affinity(layers.Layer):
    """The dot product of two vectors, whose squares times `weight` are a penalty."""

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def call(self, user: Any, film: Any) -> Any:
        squares = ops.sum(ops.square(user) + ops.square(film), axis=-1)
        self.add_loss(self.weight * ops.mean(squares))
        return ops.sum(user * film, axis=-1, keepdims=True)


def recommender(users: int, films: int) -> keras.Model:
    """Matrix factorisation of rank 16, with a bias for each user and film."""
    pair = keras.Input((2,), dtype="int32")
    vectors, biases = (
        [layers.Embedding(count, width)(pair[:, i]) for i, count in enumerate((users, films))]
        for width in (16, 1)
    )
    # Of 0.05, 0.1 and 0.15, this penalty gives tuned Adam its lowest validation error.
    return keras.Model(pair, layers.Add()([_Affinity(0.1)(*vectors), *biases]))


class _Positions(layers.Layer):
    """Adds a learnt vector for each position."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        self.table = self.add_weight(input_shape[1:], initializer="uniform")

    def call(self, x: Any) -> Any:
        return x + self.table


def transformer(vocabulary: int, width: int = 32, blocks: int = 2) -> keras.Model:
    """BERT's encoder with two heads, and a classifier on the mean over the tokens."""

    def normalise(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=1e-12, name=f"{name}-LayerNorm")(x)

    tokens = keras.Input((TOKENS,), dtype="int32")
    present = ops.not_equal(tokens, 0)
    x = layers.Embedding(vocabulary, width, name="words")(tokens)
    x = normalise(_Positions(name="positions")(x), "embeddings")
    for block in (f"encoder-layer-{i}" for i in range(blocks)):
        attention = layers.MultiHeadAttention(2, width // 2, name=f"{block}-attention")
        y = attention(x, x, attention_mask=present[:, None])
        x = normalise(x + y, f"{block}-attention-output")
        y = layers.Dense(4 * width, activation="gelu", name=f"{block}-intermediate-dense")(x)
        x = normalise(x + layers.Dense(width, name=f"{block}-output-dense")(y), f"{block}-output")
    mean = layers.GlobalAveragePooling1D()(x, mask=present)
    return keras.Model(tokens, layers.Dense(NOUN_CLASSES, name=HEAD)(mean))


def language(width: int = 48, blocks: int = 2) -> keras.Model:
    """A causal transformer on letters, with two heads and normalisation before each part."""
    tokens = keras.Input((LETTERS,), dtype="int32")
    x = _Positions(name="positions")(layers.Embedding(len(ALPHABET), width)(tokens))
    for _ in range(blocks):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(2, width // 2)(y, y, use_causal_mask=True)
        y = layers.Dense(4 * width, activation="relu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(y)
    head = layers.Dense(len(ALPHABET), name=HEAD)
    return keras.Model(tokens, head(layers.LayerNormalization()(x)))


def vision_transformer(width: int = 32) -> keras.Model:
    """Two blocks with dropout, on 16 patches of 7 by 7 pixels."""
    inputs = keras.Input((28, 28, 1))
    patches = ops.transpose(ops.reshape(inputs, (-1, 4, 7, 4, 7)), (0, 1, 3, 2, 4))
    x = _Positions(name="positions")(layers.Dense(width)(ops.reshape(patches, (-1, 16, 49))))
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(2, width // 2)(y, y)
        y = layers.Dense(2 * width, activation="relu")(layers.LayerNormalization()(x))
        x += layers.Dropout(0.1)(layers.Dense(width)(y))
    mean = layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))
    return keras.Model(inputs, layers.Dense(10, name=HEAD)(mean))


def two_towers(pixels: int) -> keras.Model:
    """A perceptron for each half of an image. Both end in vectors of length 4."""

    def tower(x: Any) -> Any:
        for _ in range(2):
            x = layers.Dense(64, activation="relu")(x)
        return 4 * layers.UnitNormalization()(layers.Dense(32, bias_initializer="uniform")(x))

    halves = keras.Input((2, pixels))
    return keras.Model(halves, ops.stack([tower(halves[:, i]) for i in range(2)], axis=1))


def temporal() -> keras.Model:
    """Five convolutions in time, each of which halves the window."""
    hidden = [layers.Conv1D(24, 2, strides=2, activation="gelu") for _ in range(5)]
    head = [layers.Flatten(), layers.Dense(1, name=HEAD)]
    return keras.Sequential([keras.Input((WINDOW, 1)), *hidden, *head])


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
        elif layer.weights and layer.name != HEAD:
            parts = [layer.name.replace("-", ".")]  # torch refuses a dot in a name.
            if isinstance(layer, layers.MultiHeadAttention):
                inner = ("self.query", "self.key", "self.value", "output.dense")
                parts = [f"{parts[0]}.{part}" for part in inner]
            values = [weights[f"{part}.{kind}"].T for part in parts for kind in ("weight", "bias")]
            pairs = zip(values, layer.weights, strict=True)
            layer.set_weights([value.reshape(weight.shape) for value, weight in pairs])
    return model
