"""The paper's three networks and a perceptron. Each is uncompiled, and outputs logits."""

import re
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_ssm import checks
from keras_ssm.experiments import limits

Shape = tuple[int, ...]
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def mlp(input_shape: Shape, classes: int = 1) -> keras.Model:
    """A perceptron with two hidden layers of 64 ReLUs and `classes` outputs."""
    inputs = keras.Input(input_shape)
    x = _dense(layers.Dense(64, activation="relu"), inputs)
    x = layers.Dense(64, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(classes, dtype="float32")(x), name="mlp")


def lenet(input_shape: Shape = (28, 28, 1), classes: int = 10) -> keras.Model:
    """LeNet-5 with ReLU and max pooling, for images of at least 12 by 12 pixels."""
    x = inputs = _images(input_shape, least=12)
    x = layers.MaxPooling2D()(layers.Conv2D(6, 5, padding="same", activation="relu")(x))
    x = layers.MaxPooling2D()(layers.Conv2D(16, 5, activation="relu")(x))
    x = _dense(layers.Dense(120, activation="relu"), x)
    x = layers.Dense(84, activation="relu")(x)
    return keras.Model(inputs, layers.Dense(classes, dtype="float32")(x), name="lenet")


def resnet(
    input_shape: Shape = (32, 32, 3), classes: int = 10, depth: int = 20, l2: float = 5e-4
) -> keras.Model:
    """A CIFAR ResNet with three stages of n blocks, and 16, 32 and 64 filters.

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        depth: 6n+2 for the original form, whose shortcuts have no weights, or 6n+4 for the
            pre-activation form, whose shortcuts are 1x1 convolutions where the shape changes.
        l2: The penalty on kernels. It adds `l2` times each kernel to its gradient.
    """
    blocks, extra = divmod(limits.count("depth", depth, 8), 6)
    if extra not in (2, 4):
        checks.refuse("depth", depth, "6n+2 or 6n+4, such as 20 or 22")
    pre_activation = extra == 4
    inputs = _images(input_shape, least=4)
    x = _conv(inputs, 16, l2)
    x = x if pre_activation else _activate(x)
    for stage, filters in enumerate((16, 32, 64)):
        for i in range(blocks):
            block = _pre_activation_block if pre_activation else _block
            x = block(x, filters, 2 if stage and not i else 1, l2)
    x = _activate(x) if pre_activation else x
    return keras.Model(inputs, _head(x, classes, l2), name=f"resnet{depth}")


def densenet(
    input_shape: Shape = (32, 32, 3),
    classes: int = 10,
    depth: int = 19,
    growth: int = 12,
    l2: float = 5e-4,
) -> keras.Model:
    """A CIFAR DenseNet with three blocks of n layers, without bottlenecks or compression.

    Args:
        input_shape: Height, width and channels.
        classes: The number of outputs.
        depth: 3n+4.
        growth: The number of channels that each layer adds.
        l2: As in `resnet`.
    """
    count, extra = divmod(limits.count("depth", depth, 7) - 4, 3)
    if extra:
        checks.refuse("depth", depth, "3n+4, such as 19 or 40")
    inputs = _images(input_shape, least=4)
    x = _conv(inputs, 16, l2)
    for block in range(3):
        if block:
            x = layers.AveragePooling2D(2)(_conv(_activate(x), x.shape[-1], l2, size=1))
        for _ in range(count):
            x = layers.Concatenate()([x, _conv(_activate(x), growth, l2)])
    return keras.Model(inputs, _head(_activate(x), classes, l2), name=f"densenet{depth}")


def by_name(name: str) -> Callable[[Shape, int], keras.Model]:
    """Return the builder for `mlp`, `lenet`, `resnet`, `resnet22`, `densenet40` and so on."""
    if name in ("lenet", "mlp"):
        return lenet if name == "lenet" else mlp
    match = re.fullmatch(r"(resnet|densenet)-?(\d{1,4})?", name)
    if not match:
        checks.refuse("model", name, "mlp, lenet, resnet[DEPTH], densenet[DEPTH] or a .keras file")
    builder: Any = resnet if match[1] == "resnet" else densenet
    depth = {"depth": int(match[2])} if match[2] else {}
    return lambda shape, classes: builder(shape, classes, **depth)


def _images(shape: Shape, least: int) -> Any:
    if len(shape) != 3 or min(shape[:2]) < least:
        allowed = f"(height, width, channels) with both sides of at least {least}"
        checks.refuse("input_shape", tuple(shape), allowed)
    return keras.Input(shape)


def _dense(layer: layers.Dense, x: Any) -> Any:
    flat = layers.Flatten()(x)
    # The kernel, its gradient and two slots, in float32.
    size = 16 * flat.shape[1] * layer.units
    limits.memory("Training the first dense layer", size, "Use smaller images, or a resnet.")
    return layer(flat)


def _penalty(l2: float) -> Any:
    # Keras adds `l2 * sum(w²)` to the loss, whose gradient is twice the usual `l2 * w`.
    return keras.regularizers.L2(l2 / 2) if l2 else None


def _conv(x: Any, filters: int, l2: float, size: int = 3, stride: int = 1) -> Any:
    return layers.Conv2D(
        filters,
        size,
        stride,
        padding="same",
        use_bias=False,
        kernel_initializer="he_normal",
        kernel_regularizer=_penalty(l2),
    )(x)


def _normalise(x: Any) -> Any:
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def _activate(x: Any) -> Any:
    return layers.ReLU()(_normalise(x))


def _block(x: Any, filters: int, stride: int, l2: float) -> Any:
    y = _normalise(_conv(_activate(_conv(x, filters, l2, stride=stride)), filters, l2))
    if stride > 1:
        padding = [[0, 0], [0, 0], [0, 0], [0, filters - x.shape[-1]]]
        x = keras.ops.pad(layers.MaxPooling2D(1, stride)(x), padding)
    return layers.ReLU()(layers.Add()([x, y]))


def _pre_activation_block(x: Any, filters: int, stride: int, l2: float) -> Any:
    active = _activate(x)
    y = _conv(_activate(_conv(active, filters, l2, stride=stride)), filters, l2)
    return layers.Add()([_conv(active, filters, l2, 1, stride) if stride > 1 else x, y])


def _head(x: Any, classes: int, l2: float) -> Any:
    pooled = layers.GlobalAveragePooling2D()(x)
    return layers.Dense(classes, kernel_regularizer=_penalty(l2), dtype="float32")(pooled)
