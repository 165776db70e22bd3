"""The builders' sizes, against counts made by hand."""

import math

import numpy as np
import pytest
from support import numpy, on

from keras_ssm.experiments import models

pytestmark = on("torch")


def count(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def test_lenet():
    by_hand = (25 + 1) * 6 + (150 + 1) * 16 + (400 + 1) * 120 + (120 + 1) * 84 + (84 + 1) * 10
    assert count(models.lenet()) == by_hand == 61_706


@pytest.mark.parametrize(("depth", "total"), [(20, 269_722), (32, 464_154), (22, 272_282)])
def test_resnet(depth, total):
    n = depth // 6
    kernels = 9 * (3 * 16 + 2 * n * 16**2 + sum(c * c // 2 + (2 * n - 1) * c * c for c in (32, 64)))
    shortcuts = 16 * 32 + 32 * 64 if depth % 6 == 4 else 0
    norms = 2 * (16 + 2 * n * (16 + 32 + 64))
    assert count(models.by_name(f"resnet{depth}")((32, 32, 3), 10)) == total
    assert kernels + shortcuts + norms + 650 == total


def test_densenet():
    dense = sum(start + 12 * i for start in (16, 76, 136) for i in range(5))
    by_hand = 27 * 16 + dense * (9 * 12 + 2) + sum(c * c + 2 * c for c in (76, 136)) + 196 * 12 + 10
    assert count(models.densenet()) == by_hand == 192_490


@pytest.mark.parametrize("name", ["resnet8", "resnet10", "densenet7"])
def test_odd_sizes_and_the_penalty(name):
    model = models.by_name(name)((9, 11, 1), 3)
    assert model(np.ones((2, 9, 11, 1))).shape == (2, 3)
    squares = sum((numpy(w) ** 2).sum() for w in model.weights if w.name == "kernel")
    assert float(sum(model.losses)) == pytest.approx(5e-4 / 2 * squares, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("resnet21", r"6n\+2"), ("densenet20", r"3n\+4"), ("vgg", "lenet"), ("lenet", "at least 12")],
)
def test_bad_models(name, message):
    with pytest.raises(ValueError, match=message):
        models.by_name(name)((8, 8, 1), 10)


@pytest.mark.parametrize("builder", [models.lenet, models.mlp])
def test_dense_layer_past_the_memory_limit_is_refused(builder):
    with pytest.raises(ValueError, match="the limit is"):
        builder((3000, 4000, 3), 2)
