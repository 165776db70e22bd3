"""`threshold="auto"`, and the sign and random switches."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BACKEND,
    RATE,
    assert_close,
    assert_same,
    draw,
    drive,
    fit,
    network,
    numpy,
    on,
    reference,
    snapshot,
    stepper,
    tensors,
    variables_of,
)

import keras_ssm
from keras_ssm import Composed, SwitchMonitor, rules
from keras_ssm.callbacks.probe import Probe

SMALL = 2.0**-9  # With gradients near 1, "auto" keeps some momentum at this rate and drops some.


def test_auto_matches_the_reference_while_it_acts():
    start, gradients = draw(20, [(8, 8)])
    oracle = reference("SSM-auto", 0 * start[0])
    for (gradient,) in gradients:
        oracle.step(gradient, SMALL)
    assert 0.1 < np.concatenate(oracle.kept).mean() < 0.9
    ours = drive(keras_ssm.SSM(SMALL), [0 * start[0]], gradients)
    assert_close(ours, [oracle.weight])


def test_auto_gives_the_same_run_when_the_loss_is_scaled():
    variables, optimizer = variables_of([np.zeros(64)]), keras_ssm.SSM()
    step = stepper(optimizer, variables)
    fresh = snapshot(optimizer.variables)

    def run(gradients, k, threshold="auto"):
        optimizer.set_weights(fresh)
        variables[0].assign(np.zeros(64))
        optimizer.learning_rate, optimizer.threshold = SMALL / k, threshold
        for (gradient,) in gradients:
            step([gradient * np.float32(k)])
        return snapshot(variables)

    @given(st.integers(0, 2**32), st.integers(-50, 50))
    def check(seed, exponent):
        gradients = draw(6, [(64,)], 6.4, seed)[1]
        assert_same(run(gradients, 2.0**exponent), run(gradients, 1.0))

    check()
    gradients = draw(6, [(64,)])[1]
    assert_close(run(gradients, 1000.0), run(gradients, 1.0))
    assert not np.allclose(run(gradients, 64.0, 2.0), run(gradients, 1.0, 2.0))


@pytest.mark.parametrize("curvature", ["gradient", "secant"])
def test_other_estimates_take_a_number(curvature):
    optimizer = keras_ssm.SSM(curvature=curvature)
    with pytest.raises(ValueError, match=f"a number .* with curvature='{curvature}'"):
        optimizer.threshold = "auto"
    assert optimizer.threshold == 30


def test_a_summed_loss_trains_like_a_mean_one():
    mean, summed = network(keras_ssm.SSM(RATE)), network()
    summed.compile(keras_ssm.SSM(RATE / 4), keras.losses.MeanSquaredError(reduction="sum"))
    fit(summed)
    assert 0.1 < fit(mean, callbacks=[SwitchMonitor()]).history["momentum_dropped"][-1] < 0.9
    assert_close(summed.get_weights(), mean.get_weights())


@pytest.mark.parametrize("first", ["auto", 30.0])
def test_a_compiled_step_changes_between_auto_and_a_number(first):
    start, gradients = draw(9, [(30,)], scale=10)
    variables, optimizer = variables_of([0 * start[0]]), keras_ssm.SSM(SMALL, threshold=first)
    step, oracle = stepper(optimizer, variables), reference("SSM-auto", 0 * start[0])
    for t, grads in enumerate(gradients):
        optimizer.threshold = oracle.settings["threshold"] = ["auto", 2.0][t // 2 % 2]
        assert optimizer.get_config()["threshold"] == oracle.settings["threshold"]
        step(grads)
        oracle.step(grads[0], SMALL)
    assert_close(snapshot(variables), [oracle.weight])


def signed(rate=RATE):
    return Composed(rate, rules.Velocity(0.5), switch=rules.Sign())


def random(probability=0.25, seed=0, **arguments):
    return Composed(RATE, rules.Velocity(0.5), switch=rules.Random(probability, seed), **arguments)


@pytest.mark.parametrize("scale", [1.0, 1e-30])
def test_sign_drops_the_momentum_that_opposes_the_gradient(scale):
    pairs = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1], [1, 0]], "float32") * np.float32(scale)
    (ours,) = drive(signed(1.0), [np.zeros(5)], [[pairs[:, 0]], [pairs[:, 1]]])
    assert_close([ours], [-scale * np.array([2.5, 0, 0, -2.5, 1.5])])


def kept_by(optimizer, steps=4, size=4000):
    """Return where each of two weights kept its momentum, in each step after the first."""
    variables, ones, masks = variables_of([np.zeros(size)] * 2), np.ones(size, "float32"), []
    for _ in range(steps):
        before = np.array(snapshot(variables))
        optimizer.apply(tensors([ones, ones]), variables)
        masks.append(before - snapshot(variables) > 1.1 * RATE)
    return np.concatenate(masks[1:])


def test_random_drops_its_share_independently_by_step_weight_and_seed():
    masks = np.concatenate([kept_by(random(seed=seed)) for seed in (0, 1)])
    np.testing.assert_allclose(masks.mean(axis=1), 0.75, atol=0.03)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(len(masks)), atol=0.07)
    assert_same(kept_by(random()), masks[:6])
    assert kept_by(random(0.0)).all()
    assert not kept_by(random(1.0)).any()


def test_monitor_counts_the_draws_that_random_uses():
    watched = random()
    probe = Probe(watched)
    masks = kept_by(watched, size=50)
    assert [x.dropped for _, x in probe.take()] == [(~masks[i::2]).sum() for i in (0, 1)]


def test_probability_can_be_set_through_the_loss_scale_wrapper():
    inner = random(0.0)
    keras.optimizers.LossScaleOptimizer(inner).probability = 1.0
    assert not kept_by(inner).any()


@pytest.mark.parametrize("make", [signed, random])
def test_switch_resumes_from_a_file(make, tmp_path):
    model = network(make(), jit_compile=BACKEND != "torch")
    fit(model, 1)
    model.save(tmp_path / "x.keras")
    loaded = keras.models.load_model(tmp_path / "x.keras")
    assert loaded.optimizer.switch == model.optimizer.switch
    fit(model, 1), fit(loaded, 1)
    assert_same(loaded.get_weights(), model.get_weights())


@on("tensorflow", "jax")
@pytest.mark.parametrize("make", [signed, random])
def test_switch_gives_the_same_run_on_two_devices(make, request):
    single = network(make())
    fit(single)
    if BACKEND == "tensorflow":
        scope = request.getfixturevalue("mirrored").scope()
    else:
        scope = keras.distribution.DataParallel().scope()
    with scope:
        model = network(make())
        fit(model)
    assert_close(model.get_weights(), single.get_weights(), 1e-4)
    if BACKEND == "tensorflow":
        assert_same(*zip(*(map(numpy, x.value.values) for x in model.weights), strict=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"probability": 1.5}, r"`probability` must be .*\[0, 1\]"), ({"seed": 0.5}, "`seed` must")],
)
def test_random_refuses_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        rules.Random(**arguments)
