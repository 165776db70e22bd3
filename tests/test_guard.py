"""Default SSM on everyday problems whose scale nobody has looked after."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_same, draw, drive, snapshot, stepper, variables_of

import keras_ssm


def perceptron(hidden):
    layers = [keras.layers.Dense(units, activation="relu") for units in hidden]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])


def unexplained(model, optimizer, x, y, epochs, loss="mse"):
    """Return the share of the targets' variance that is left after training."""
    model.compile(optimizer, loss)
    x, y = np.tile(x, (epochs, 1)), np.tile(y, (epochs, 1))
    model.fit(x, y, batch_size=64, shuffle=False, verbose=0)
    return np.mean((model.predict_on_batch(x) - y) ** 2) / y.var()


def houses():
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(640, 4)).astype("float32")
    return x, x @ np.array([[0.8], [-0.4], [0.4], [0.2]], "float32")


@pytest.mark.parametrize("hidden", [(32, 32), ()])
def test_targets_in_their_own_units(hidden):
    x, y = houses()
    assert unexplained(perceptron(hidden), keras_ssm.SSM(), x, 200_000 + 50_000 * y, 30) < 0.1


def test_unscaled_features():
    x, y = houses()
    x = x * [300, 100, 200, 50] + [500, 40, -300, 100]
    left = [
        unexplained(perceptron((32, 32)), keras_ssm.SSM(threshold=word), x, 100 * y, 30)
        for word in ("auto", "unguarded")
    ]
    assert left[0] < 0.1
    assert not left[1] < 0.9


def test_a_summed_loss():
    x, y = houses()
    summed = keras.losses.MeanSquaredError(reduction="sum")
    assert unexplained(perceptron((32, 32)), keras_ssm.SSM(), x, 10 * y, 30, summed) < 0.1


def test_embeddings_travel_far():
    random = np.random.default_rng(0)
    pairs, factors = random.integers(60, size=(1920, 2)), random.normal(size=(2, 60, 2))
    y = (factors[0, pairs[:, 0]] * factors[1, pairs[:, 1]]).sum(1, keepdims=True)
    keras.utils.set_random_seed(0)
    ids = keras.Input((2,), dtype="int32")
    rows = [keras.layers.Embedding(60, 4)(ids[:, i]) for i in (0, 1)]
    model = keras.Model(ids, keras.layers.Dot(1)(rows))
    assert unexplained(model, keras_ssm.SSM(0.8), pairs, y, 8) < 0.05


def test_a_first_step_from_zero_is_the_gradient_cut_to_a_length_of_a_tenth():
    variables, optimizer = variables_of([np.zeros((5, 3)), np.zeros(4)]), keras_ssm.SSM(0.5)
    step = stepper(optimizer, variables)
    fresh = snapshot(optimizer.variables)

    @given(st.integers(0, 2**32), st.floats(-6, 15))
    def check(seed, exponent):
        start, (grads,) = draw(1, [(5, 3), (4,)], 10**exponent, seed)
        optimizer.set_weights(fresh)
        for variable, value in zip(variables, start, strict=True):
            variable.assign(0 * value)
        step(grads)
        norm = np.linalg.norm(np.concatenate([g.ravel() for g in grads]).astype("float64"))
        assert_close(snapshot(variables), [-min(0.5, 0.1 / norm) * g for g in grads])

    check()


@pytest.mark.parametrize("threshold", [0.0, 30.0, "unguarded"])
def test_other_thresholds_have_no_guard(threshold):
    start, gradients = draw(1, scale=1024.0)
    ours = drive(keras_ssm.SSM(0.5, threshold=threshold), start, gradients)
    assert_same(ours, [w - 0.5 * g for w, g in zip(start, gradients[0], strict=True)])


@pytest.mark.parametrize("length", [0.05, 0.3, 30])
def test_a_subclass_that_hands_the_step_back_takes_the_same_steps(length):
    class Own(keras_ssm.SSM):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)

    random = np.random.default_rng(0)
    start = [random.normal(size=shape).astype("float32") for shape in ((20, 15), (100,))]
    # Each step ηg has about this length, and the guard acts above 0.1.
    gradients = [
        [length * random.normal(size=x.shape).astype("float32") for x in start] for _ in range(4)
    ]
    assert_close(drive(Own(), start, gradients), drive(keras_ssm.SSM(), start, gradients))
