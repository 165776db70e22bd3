"""Default SSM on everyday problems whose scale nobody has looked after."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_same,
    draw,
    drive,
    expected,
    on,
    snapshot,
    stepper,
    variables_of,
)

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
        unexplained(perceptron((32, 32)), keras_ssm.SSM(threshold=threshold), x, 100 * y, 30)
        for threshold in ("auto", 30.0)
    ]
    assert left[0] < 0.1
    assert not left[1] < 0.9


@on("jax")
def test_raw_measurements_do_not_kill_the_units_of_a_classifier():
    """The features are positive, and of sizes from 0.1 to 3,000, like those of a medical table."""
    random = np.random.default_rng(0)
    y, sides = random.random((512, 1)) < 0.37, np.tile([0.3, -0.3], 15)
    x = np.geomspace(0.1, 3000, 30) * np.exp(0.3 * random.normal(size=(512, 30)) + y * sides)
    for seed in range(2):
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(48, "relu") for _ in range(2)]
        model = keras.Sequential([*hidden, keras.layers.Dense(1)])
        model.compile(keras_ssm.SSM(), keras.losses.BinaryCrossentropy(from_logits=True))
        model.fit(x, y, 16, epochs=15, verbose=0)
        assert np.mean((model.predict_on_batch(x) > 0) == y) > 0.75


def test_steps_stay_short_after_an_overshoot_but_not_after_a_steady_climb():
    def last_step(lengths):
        steps = [[np.array([x], "float32")] for x in (*lengths, 0.05)]
        weights = [drive(keras_ssm.SSM(1.0, 0.0), [np.zeros(1)], x) for x in (steps[:-1], steps)]
        assert_close(weights[1], expected("SSM-auto", [[0]], steps, [1.0] * 9, momentum=0.0))
        return (weights[0][0] - weights[1][0]).item()

    assert last_step([30, 50, 90]) == pytest.approx(0.05, 1e-4)
    assert last_step([0.1, 1.9]) == pytest.approx(0.05, 1e-4)
    assert last_step([0.1, 1e6]) == pytest.approx(0.005, 0.05)  # One outlier costs a tenth at most.
    assert last_step([1, 3, 1, 5]) == pytest.approx(0.001, 0.1)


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


@pytest.mark.parametrize("threshold", [0.0, 30.0])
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
