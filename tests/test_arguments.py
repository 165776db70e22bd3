"""Bad arguments, settings that change, and rules of the user's own."""

import dataclasses
import math
import pickle

import keras
import numpy as np
import pytest
from support import (
    RATE,
    assert_close,
    assert_same,
    draw,
    drive,
    every_optimizer,
    expected,
    fit,
    make,
    network,
    reference,
    variables_of,
)

import keras_ssm
from keras_ssm import Composed, rules

SCHEDULE = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)


@pytest.mark.parametrize(
    ("name", "argument", "value", "allowed"),
    [
        ("SGD", "learning_rate", -0.1, "[0, inf)"),
        ("SGD", "learning_rate", math.nan, "[0, inf)"),
        ("SGD", "learning_rate", "0.1", "schedule"),
        ("SGD", "learning_rate", True, "number"),
        ("Momentum", "momentum", 1.5, "[0, 1]"),
        ("NAG", "momentum", None, "[0, 1]"),
        ("Adagrad", "initial_accumulator_value", -1, "[0, inf)"),
        ("RMSprop", "rho", 1.0, "[0, 1)"),
        ("RMSprop", "rho", SCHEDULE, "[0, 1)"),
        ("Adadelta", "epsilon", 0, "[1e-30, inf)"),
        ("Adam", "beta_1", 1, "[0, 1)"),
        ("NAdam", "beta_2", -0.1, "[0, 1)"),
        ("SSM", "threshold", -1, "[0, inf]"),
        ("SSM", "threshold", "Auto", "'auto'"),
        ("SSM", "momentum", "auto", "[0, 1] or a Keras schedule"),
        ("SSM", "threshold", math.nan, "schedule"),
        ("SSM", "curvature", "hessian", "'history', 'gradient', 'secant'"),
        ("SSM", "clipnorm", -1.0, "(0, inf)"),
        ("SSM", "global_clipnorm", 0, "(0, inf)"),
        ("SSM", "weight_decay", -1, "[0, inf)"),
        ("SSM", "loss_scale_factor", 0, "(0, inf)"),
        ("SSM", "gradient_accumulation_steps", 2.5, "integer"),
        ("SSM", "ema_momentum", 2, "[0, 1]"),
        ("SGD", "momentum", 2, "[0, 1]"),
        ("SGD", "nesterov", 0.9, "True or False"),
        ("Adam", "amsgrad", "no", "True or False"),
        ("RMSprop", "centered", 1e-7, "True or False"),
        ("SSM", "lazy", "yes", "True or False"),
        ("SSM", "use_ema", "no", "True or False"),
        ("SSM", "ema_overwrite_frequency", 5, "use_ema=True"),
    ],
)
def test_bad_argument_is_named_with_its_value_and_what_is_allowed(name, argument, value, allowed):
    with pytest.raises(ValueError, match=f"`{argument}` must be") as error:
        getattr(keras_ssm, name)(**{argument: value})
    assert f"Received: {argument}={value!r}" in str(error.value)
    assert allowed in str(error.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: keras_ssm.SSM.from_paper(0), "steps_per_epoch=0"),
        (lambda: keras_ssm.NAG(rho=0.9), "not recognized.*rho"),
        (lambda: Composed(0.1, Delayed(), lazy=True), "all rules are element-wise"),
        (lambda: Composed(0.1, first=rules.One()), "`first` must be an instance"),
        (lambda: Composed(0.1, second=rules.MeanSquare), "`second` must be an instance"),
        (lambda: Composed(0.1, switch=30), "`switch` must be an instance"),
        (lambda: Composed(0.1, switch=rules.Radius()), "momentum for the switch to drop"),
        (lambda: Composed(0.1, Delayed("mean_square"), rules.MeanSquare()), "twice.*mean_square"),
        (lambda: Composed(0.1, Delayed("average")), "Keras uses the slot names"),
    ],
)
def test_parts_that_do_not_fit_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("one", [1, np.float32(1), np.int64(1), np.array(1.0)])
def test_any_real_scalar_is_a_number(one):
    config = keras_ssm.SSM(one, one, one, clipnorm=one).get_config()
    assert [config[x] for x in ("learning_rate", "momentum", "threshold", "clipnorm")] == [1.0] * 4


@pytest.mark.parametrize("dtype", ["complex64", "int32"])
def test_weights_that_are_not_real_floats_are_refused(dtype):
    weight = keras.Variable(np.ones(2, dtype), trainable=False, name="w")
    with pytest.raises(ValueError, match=f"'w' of dtype {dtype}"):
        keras_ssm.SSM().build([weight])


def test_gradients_must_match_the_weights():
    start, (gradients,) = draw(1)
    with pytest.raises(ValueError, match="1 gradients for 2 weights"):
        keras_ssm.SSM().apply(gradients[:1], variables_of(start))


@every_optimizer
def test_no_setting_is_silently_ignored(name):
    optimizer = make(name)
    optimizer.clipnorm = 3  # No step is compiled yet.
    optimizer.build(variables_of(draw(0)[0]))
    config = optimizer.get_config()
    assert config["clipnorm"] == 3.0
    for setting in config.keys() - {
        "name",
        "learning_rate",
        "momentum",
        "threshold",
        "auto_version",
    }:
        with pytest.raises(AttributeError, match=f"`{setting}` can no longer change"):
            setattr(optimizer, setting, 0.25)
    for setting in ("learning_rate", "momentum", "threshold"):
        with pytest.raises(AttributeError, match=setting):
            setattr(optimizer, setting, SCHEDULE)
        with pytest.raises(ValueError if setting in config else AttributeError, match=setting):
            setattr(optimizer, setting, -1.0)
    for setting in {"beta_1", "rho", "lr", "nesterov", "lazy"} - config.keys():
        with pytest.raises(AttributeError, match=setting):
            setattr(optimizer, setting, 0.25)
    assert optimizer.get_config() == config


def test_a_scheduled_setting_cannot_be_set():
    with pytest.raises(AttributeError, match="schedule for `threshold`"):
        keras_ssm.SSM(threshold=SCHEDULE).threshold = 3


@every_optimizer
def test_config_rebuilds_the_optimizer(name):
    optimizer = make(name, SCHEDULE, weight_decay=0.1, use_ema=True, name="mine")
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert type(copy) is type(optimizer)
    assert copy.get_config() == optimizer.get_config()
    assert keras.saving.get_registered_name(type(copy)) == f"keras_ssm>{type(copy).__name__}"


def test_config_has_the_settings_of_now():
    optimizer = Composed(0.1, rules.Velocity(), switch=rules.Radius())
    optimizer.momentum, optimizer.threshold = 0.8, math.inf
    for copy in (
        Composed.from_config(optimizer.get_config()),
        pickle.loads(pickle.dumps(optimizer)),
    ):
        assert (copy.first, copy.switch) == (rules.Velocity(0.8), rules.Radius(math.inf))


@keras.saving.register_keras_serializable("tests")
@dataclasses.dataclass(frozen=True)
class Delayed(rules.FirstMoment):
    """Steps along the gradient of two steps ago."""

    slot: str = "newer"

    def slots(self):
        return {self.slot: 0.0, "older": 0.0}

    def __call__(self, state, gradient, step):
        return step.rate * state["older"], {self.slot: gradient, "older": state[self.slot]}


class Normalised(rules.Gradient):
    def __call__(self, state, gradient, step):
        return step.rate * gradient / keras.ops.max(abs(gradient)), {}


def test_own_rule_may_pass_old_state_on():
    start, gradients = draw(5)
    ours = drive(Composed(RATE, Delayed()), start, gradients)
    assert_close(ours, expected("SGD", start, gradients[:3]))


def test_own_rule_sees_the_whole_tensor():
    start, gradients = draw(1, [(515, 600)])
    wanted = start[0] - RATE * gradients[0][0] / np.abs(gradients[0][0]).max()
    assert_close(drive(Composed(RATE, Normalised()), start, gradients), [wanted])


def test_own_rule_saves_and_resumes(tmp_path):
    model = network(Composed(RATE, Delayed(), rules.MeanSquare(rho=0.5)))
    fit(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    fit(model, 1), fit(loaded, 1)
    assert_same(loaded.get_weights(), model.get_weights())


def test_switch_fits_adams_first_moment():
    (start,), gradients = draw(20, [(8, 8)])
    oracle, kept = reference("Adam", start), []
    for (g,) in gradients:
        kept.append((1 + g**2) ** 1.5 / np.abs(g - oracle.a) > 4)
        oracle.a = oracle.a * kept[-1]
        oracle.step(g, RATE)
    assert 0.2 < np.mean(kept) < 0.8
    optimizer = Composed(RATE, rules.Mean(), rules.DebiasedMeanSquare(), rules.Radius(4))
    assert_close(drive(optimizer, [start], gradients), [oracle.weight])


def test_subclass_may_override_update_step():
    class HalfRate(keras_ssm.Momentum):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate / 2)

    start, gradients = draw(3)
    ours = drive(HalfRate(2 * RATE, weight_decay=0.25), start, gradients)
    assert_close(ours, expected("Momentum", start, gradients, decay=[0.5, 0.5]))
