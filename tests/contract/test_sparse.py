"""Sparse gradients equal dense ones."""

import keras
import numpy as np
import pytest
from support import (
    CONTRACT,
    assert_close,
    both_forms,
    draw,
    drive,
    expected,
    make,
    on,
    snapshot,
    stepper,
    tensors,
    variables_of,
)

pytestmark = pytest.mark.parametrize("name", [*CONTRACT, "SGD"])
REPEATS = ([4, 1, 4, 4], [0, 0, 2, 1], [4, 2, 4, 0])  # One shape, to compile once.
FEATURES = {
    "plain": {},
    "clipnorm": {"clipnorm": 1.0, "loss_scale_factor": 4.0},
    "global_clipnorm": {"global_clipnorm": 1.0, "weight_decay": 0.5, "use_ema": True},
    "weight_decay": {"weight_decay": 0.5},
    "clipvalue": {"clipvalue": 0.5},
    "accumulation": {"gradient_accumulation_steps": 2, "clipnorm": 1.0},
}


@pytest.mark.parametrize("features", FEATURES)
def test_sparse_equals_dense(name, features):
    start, sparse_steps, dense_steps = both_forms()
    ours = drive(make(name, **FEATURES[features]), start, sparse_steps)
    assert_close(ours, drive(make(name, **FEATURES[features]), start, dense_steps))


@on("tensorflow", "jax")
def test_sparse_under_dynamic_loss_scaling(name):
    start, sparse_steps, dense_steps = both_forms(REPEATS)
    variables = variables_of(start)
    step = stepper(keras.optimizers.LossScaleOptimizer(make(name), 2.0), variables, jit=False)
    for grads in sparse_steps:
        step(grads)
    halved = [[g / 2 for g in grads] for grads in dense_steps]
    assert_close(snapshot(variables), expected(name, start, halved))


@on("tensorflow")
def test_sparse_under_xla(name):
    start, sparse_steps, dense_steps = both_forms(REPEATS)
    variables = variables_of(start)
    step = stepper(make(name, clipnorm=1.0), variables)
    for grads in sparse_steps:
        step(tensors(grads))
    assert_close(snapshot(variables), drive(make(name, clipnorm=1.0), start, dense_steps))


@on("tensorflow")
def test_embedding_trains_like_a_dense_layer_on_one_hot_rows(name):
    tokens = np.array([[1, 1, 4], [0, 4, 4], [2, 1, 1], [4, 4, 4], [3, 0, 0]])
    (table,), ((targets,),) = draw(0, [(5, 2)])[0], draw(1, [(5, 3, 2)])[1]
    results = []

    class Product(keras.Layer):
        def build(self, shape):
            self.table = self.add_weight((5, 2), name="embeddings")  # The name makes it a table.

        def call(self, x):
            return keras.ops.matmul(x, self.table)

    for layer, x in (
        (keras.layers.Embedding(5, 2), tokens),
        (Product(), np.eye(5, dtype="float32")[tokens]),
    ):
        model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), layer])
        model.set_weights([table])
        model.compile(make(name), "mse")
        model.fit(x, targets, batch_size=2, epochs=2, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert_close(*results)
