"""The formulas against Keras, torch, optax and a float64 reference."""

import inspect
import math

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CLASSICS,
    FIXED,
    RATE,
    SWITCHED,
    assert_close,
    assert_same,
    draw,
    drive,
    every_kind,
    every_optimizer,
    every_switch,
    expected,
    make,
    numpy,
    on,
    reference,
    snapshot,
    stepper,
    tensors,
    variables_of,
)

import keras_ssm
from keras_ssm.experiments.references.elementwise import radius

RATES = [0.1] * 20 + [0.02] * 20
KERAS = {
    "SGD": keras.optimizers.SGD,
    "Momentum": lambda rate: keras.optimizers.SGD(rate, 0.9),
    "NAG": lambda rate: keras.optimizers.SGD(rate, 0.9, nesterov=True),
    "Adagrad": lambda rate: keras.optimizers.Adagrad(rate, 0.0, 1e-8),
    "RMSprop": lambda rate: keras.optimizers.RMSprop(rate, 0.9, epsilon=1e-8),
    "Adadelta": lambda rate: keras.optimizers.Adadelta(rate, 0.95, 1e-6),
}
OPTAX = {
    "Adagrad": (0.0, 1e-8),
    "RMSprop": (0.9, 1e-8),
    "Adadelta": (0.95, 1e-6),
    "Adam": (),
    "NAdam": (),
}
TORCH = {"SGD": {}, "Adadelta": {"rho": 0.95}, "Adam": {}}


def with_keras(optimizer, start, gradients):
    variables = variables_of(start)
    for rate, step in zip(RATES, gradients, strict=True):
        optimizer.learning_rate = rate
        optimizer.apply(tensors(step), variables)
    return snapshot(variables)


def with_optax(name, start, gradients):
    import jax
    import optax

    def at(rate):
        return getattr(optax, name.lower())(rate, *OPTAX[name])

    with jax.enable_x64():
        weights = [x.astype("float64") for x in start]
        state = at(0.1).init(weights)
        for rate, step in zip(RATES, gradients, strict=True):
            step = [x.astype("float64") for x in step]
            updates, state = at(rate).update(step, state, weights)
            weights = optax.apply_updates(weights, updates)
        return [np.array(x) for x in weights]


def with_torch(name, start, gradients):
    import torch

    weights = [torch.tensor(x, dtype=torch.float64) for x in start]
    optimizer = getattr(torch.optim, name)(weights, **TORCH[name])
    for rate, step in zip(RATES, gradients, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    return [x.numpy() for x in weights]


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize("name", CLASSICS)
def test_classic_with_default_settings_matches_its_oracles(name, scale):
    start, gradients = draw(len(RATES), [(6, 3)], scale)
    start = [np.zeros_like(x) for x in start]  # So that the tolerance is relative to the steps.
    ours = with_keras(getattr(keras_ssm, name)(), start, gradients)
    assert_close(ours, expected(name, start, gradients, RATES))
    if name in KERAS:
        assert_close(ours, with_keras(KERAS[name](0.1), start, gradients))


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize(
    ("name", "oracle"), [*((x, with_optax) for x in OPTAX), *((x, with_torch) for x in TORCH)]
)
@on("torch")
def test_classic_matches_other_libraries(name, oracle, scale):
    start, gradients = draw(len(RATES), [(6, 3)], scale)
    start = [np.zeros_like(x) for x in start]
    ours = with_keras(getattr(keras_ssm, name)(), start, gradients)
    assert_close(ours, oracle(name, start, gradients))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", (0.1, 0.8)),
        ("SGD", (0.1, 0.8, True, 0.01, None, None, 2.0, True, 0.5, 7, 4.0, None, "mine")),
        ("SGD", (0.1, 0.0, True)),
        ("RMSprop", (0.1, 0.8, 0.7, 1e-3)),
        ("RMSprop", (0.1, 0.8, 0.0, 1e-3, True)),
        ("RMSprop", (0.1, 0.8, 0.7, 1e-3, True, 0.01)),
        ("Adam", (0.1, 0.8, 0.7, 1e-12, True, 0.01)),
        ("Adagrad", (0.1, 0.3, 1e-3, 0.01)),
        ("Adadelta", (0.1, 0.8, 1e-3, None, 1.0)),
    ],
)
def test_arguments_in_keras_order_give_keras_run(name, arguments):
    start, gradients = draw(len(RATES))
    ours = getattr(keras_ssm, name)(*arguments)
    ours = type(ours).from_config(ours.get_config())
    wanted = with_keras(getattr(keras.optimizers, name)(*arguments), start, gradients)
    assert_close(with_keras(ours, start, gradients), wanted, 3e-5)


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "Nadam", "Adagrad", "Adadelta"])
def test_every_position_means_what_it_does_in_keras(name):
    theirs = getattr(keras.optimizers, name)
    names = list(inspect.signature(theirs).parameters)[:-1]
    special = {"clipnorm": None, "clipvalue": None, "name": "mine"}
    special |= {"ema_overwrite_frequency": 3, "gradient_accumulation_steps": 2}
    special |= dict.fromkeys(("use_ema", "nesterov", "centered", "amsgrad"), True)
    values = [special.get(x, (i + 1) / 16) for i, x in enumerate(names)]
    assert getattr(keras_ssm, name)(*values).get_config() == theirs(*values).get_config()


@every_switch
def test_ssm_with_nesterov(name):
    start, gradients = draw(8)
    optimizer = keras_ssm.SSM.from_config(make(name, nesterov=True).get_config())
    assert_close(
        drive(optimizer, start, gradients), expected(name, start, gradients, nesterov=True)
    )


def test_ssm_with_nesterov_and_threshold_0_is_keras_nesterov():
    start, gradients = draw(len(RATES))
    ours = with_keras(keras_ssm.SSM(threshold=0, nesterov=True), start, gradients)
    assert_close(ours, with_keras(KERAS["NAG"](0.1), start, gradients))


@every_optimizer
def test_state_has_the_documented_size(name):
    optimizer = make(name)
    optimizer.build(variables_of([np.zeros(9)]))
    two = {"Adadelta", "Adam", "Adam-lazy", "NAdam", "SSM-gradient", "SSM-secant", "EigenSSM"}
    slots = [x for x in optimizer.variables if x.shape != () and "activity" not in x.name]
    assert len(slots) == (0 if name == "SGD" else 2 if name in two else 1)


def test_default_rates():
    rates = {"RMSprop": 0.001, "Adadelta": 1.0, "Adam": 0.001, "NAdam": 0.001}
    for name in CLASSICS:
        assert getattr(keras_ssm, name)().get_config()["learning_rate"] == rates.get(name, 0.01)
    ssm = keras_ssm.SSM()
    settings = (ssm.get_config()["learning_rate"], ssm.momentum, ssm.threshold, ssm.curvature)
    assert settings == (0.05, 0.9, "auto", "history")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NAG", {"momentum": 0.5}),
        ("Adagrad", {"initial_accumulator_value": 0.3, "epsilon": 0.1}),
        ("RMSprop", {"rho": 0.5, "epsilon": 0.1}),
        ("Adadelta", {"rho": 0.5, "epsilon": 0.1}),
        ("Adam", {"beta_1": 0.0, "beta_2": 0.0, "epsilon": 0.1}),
        ("NAdam", {"beta_1": 0.5, "beta_2": 0.7, "epsilon": 0.1}),
    ],
)
def test_settings_reach_the_formula(name, settings):
    start, gradients = draw(6)
    ours = drive(make(name, **settings), start, gradients)
    assert_close(ours, expected(name, start, gradients, **settings))


@pytest.mark.parametrize("name", FIXED)
def test_ssm_matches_the_reference_while_the_switch_acts(name):
    start, gradients = draw(len(RATES), [(8, 8)])
    oracle = reference(name, start[0])
    for rate, (gradient,) in zip(RATES, gradients, strict=True):
        oracle.step(gradient, rate)
    assert 0.2 < np.concatenate(oracle.kept).mean() < 0.8
    assert_close(with_keras(make(name), start, gradients), [oracle.weight])


@every_switch
@pytest.mark.parametrize(("threshold", "twin"), [(0, "Momentum"), (math.inf, "SGD")])
def test_extreme_thresholds_are_exactly_momentum_and_sgd(name, threshold, twin):
    start, gradients = draw(9)
    gradients[2] = gradients[1]  # No bend.
    gradients[3] = [0 * g for g in gradients[3]]
    gradients[8][1] *= 1e30
    # Products with powers of two are exact, so it cannot matter which ones a compiler fuses.
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([4, 5], [RATE, 0.0, RATE])
    ours = drive(make(name, rate, momentum=0.5, threshold=threshold), start, gradients)
    theirs = keras_ssm.Momentum(rate, 0.5) if twin == "Momentum" else keras_ssm.SGD(rate)
    assert_same(ours, drive(theirs, start, gradients))


def test_momentum_is_dropped_when_the_radius_equals_the_threshold():
    gradients = [[np.array([0.5, 0.25], "float32")], [np.zeros(2, "float32")]]
    optimizer = keras_ssm.SSM(1.0, 0.5, threshold=2, curvature="gradient")
    assert_same(drive(optimizer, [np.zeros(2)], gradients), [[-0.5, -0.375]])


@pytest.mark.parametrize("name", FIXED)
def test_switch_is_right_from_tiny_to_huge_gradients(name):
    """After one step on g1, the step on g2 shows whether the momentum stayed."""
    size, curvature = 64, SWITCHED[name]["curvature"]
    variables = variables_of([np.zeros(size)])
    optimizer = make(name, momentum=1.0)
    step = stepper(optimizer, variables)
    fresh = snapshot(optimizer.variables)

    @given(st.integers(0, 2**32), st.integers(-30, 36), st.integers(-6, 6), st.integers(-6, 1))
    def check(seed, exponent, threshold_exponent, rate_exponent):
        random = np.random.default_rng(seed)
        threshold, rate = 10.0**threshold_exponent, 2.0**rate_exponent
        first, second = (
            (random.normal(size=size) * 10.0 ** (exponent - random.uniform(0, 3, size))).astype("f")
            for _ in range(2)
        )
        optimizer.set_weights(fresh)
        optimizer.threshold, optimizer.learning_rate = threshold, rate
        step([first])
        variables[0].assign(np.zeros(size))
        step([second])
        g1, g2 = first.astype("float64"), second.astype("float64")
        found = radius(curvature, g2, g1, rate * g1, rate)
        clear = np.abs(np.log(found / threshold)) > 1e-2
        wanted = -rate * (g1 * (found > threshold) + g2)
        error = np.abs(numpy(variables[0]) - wanted) / (rate * (np.abs(g1) + np.abs(g2)))
        assert error[clear].max() < 1e-5

    check()


def test_from_paper_has_the_printed_constants_and_lowers_the_threshold_after_two_epochs():
    optimizer = keras_ssm.SSM.from_paper(steps_per_epoch=3)
    assert (optimizer.momentum, optimizer.curvature) == (0.999, "secant")
    start, gradients = draw(10, [(200,)], scale=5.0)
    variables, oracle = variables_of(start), reference("SSM-secant", start[0], momentum=0.999)
    for t, step in enumerate(gradients):
        oracle.settings["threshold"] = 60 if t < 6 else 30
        assert optimizer.threshold == oracle.settings["threshold"]
        optimizer.apply(tensors(step), variables)
        oracle.step(step[0], 0.1)
    assert_close(snapshot(variables), [oracle.weight])


@every_kind
def test_update_step_alone_applies_the_formula(name):
    start, (gradients,) = draw(1, [(6, 3)], scale=1 / 32)  # The guard belongs to `apply`.
    optimizer, variables = make(name), variables_of(start)
    optimizer.build(variables)
    for gradient, variable in zip(tensors(gradients), variables, strict=True):
        optimizer.update_step(gradient, variable, 0.5)
    assert_close(snapshot(variables), expected(name, start, [gradients], [0.5]))


@every_optimizer
@on("torch")
def test_large_weights_match_the_reference(name):
    """On torch, a weight this large is updated in pieces."""
    start, gradients = draw(1 if name == "EigenSSM" else 3, [(515, 600)])
    (ours,), (wanted,) = drive(make(name), start, gradients), expected(name, start, gradients)
    # Rounding may flip the switch at a few of so many coordinates.
    assert np.sum(np.abs(ours - wanted) > 1e-5) <= (2 if name in SWITCHED else 0)
