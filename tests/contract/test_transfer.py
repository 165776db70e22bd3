"""A model's weights always load, and optimizer state that no longer fits starts afresh."""

import dataclasses
import json

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from resume import state
from support import (
    BACKEND,
    assert_close,
    assert_same,
    draw,
    fit,
    make,
    network,
    numpy,
    on,
    regression,
    snapshot,
    starts_afresh,
    trained,
    variables_of,
)

import keras_ssm
from keras_ssm import SSM

PolynomialDecay = keras.optimizers.schedules.PolynomialDecay
WAYS = ["weights"] + ["checkpoint"] * (BACKEND == "tensorflow")


def decaying(steps=4):
    return PolynomialDecay(0.05, steps, 0.0)


@pytest.fixture
def transfer(tmp_path):
    def transfer(source, target, way="weights", **arguments):
        if way == "weights":
            source.save_weights(tmp_path / "x.weights.h5")
            return target.load_weights(tmp_path / "x.weights.h5", **arguments)
        import tensorflow as tf

        tf.train.Checkpoint(model=source).write(str(tmp_path / "x"))
        tf.train.Checkpoint(model=target).read(str(tmp_path / "x")).expect_partial()

    return transfer


def reloaded(model, path, **arguments):
    model.save(path / "x.keras")
    return keras.models.load_model(path / "x.keras", **arguments)


def assert_trains_as_if_compiled_after_loading(target, weights, twin):
    assert_same(target.get_weights(), weights)
    twin.set_weights(weights)
    fit(target, 1), fit(twin, 1)
    assert_same(state(target), state(twin))


MISFITS = {
    "rate": (SSM, lambda: SSM(1e-4), "learning_rate=0.05, not 0.0001"),
    "momentum": (SSM, lambda: SSM(momentum=0.5), "momentum=0.9, not 0.5"),
    "threshold": (SSM, lambda: SSM(threshold=30), "threshold=auto, not 30"),
    "schedule": (lambda: SSM(decaying()), lambda: SSM(decaying(3)), "'decay_steps': 4.*3"),
    "first schedule": (SSM, lambda: SSM(decaying()), "0.05, not .*PolynomialDecay"),
    "slots": (lambda: make("Adagrad"), lambda: make("RMSprop"), "sum_of_squares.*mean_square"),
    "no slots": (lambda: make("SGD"), lambda: make("RMSprop"), r"slots \[\]"),
    "average": (lambda: make("Adagrad", use_ema=True), lambda: make("Adagrad"), "average"),
    "keras": (keras.optimizers.Adam, keras_ssm.Adam, "Keras's own"),
}


@pytest.mark.parametrize(
    ("case", "way", "built"),
    [(case, "weights", False) for case in MISFITS]
    + [(case, way, True) for case in ("rate", "slots", "keras") for way in WAYS]
    + [("slots", way, False) for way in WAYS[1:]],
)
def test_state_of_another_run_starts_afresh(case, way, built, transfer):
    saved, loading, cause = MISFITS[case]
    source, target = trained(saved()), (trained if built else network)(loading())
    with starts_afresh(cause):
        transfer(source, target, way)
        assert_trains_as_if_compiled_after_loading(target, source.get_weights(), network(loading()))


def test_keras_optimizer_with_as_many_variables_skips_our_state(transfer):
    def frozen_bias(optimizer):
        model = network(optimizer)
        model.get_layer("out").bias.trainable = False
        fit(model, 1)
        return model

    source, target = frozen_bias(keras_ssm.Momentum()), frozen_bias(keras.optimizers.Adam())
    with pytest.warns(UserWarning, match="keeps its own state"):
        transfer(source, target)
    assert_same(target.get_weights(), source.get_weights())


@pytest.mark.parametrize("way", WAYS)
def test_resume_keeps_a_lowered_rate_through_a_chain_of_files(way, transfer, tmp_path):
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    source, target = network(SSM()), network(SSM())
    fit(source, callbacks=[plateau])
    with starts_afresh(None):
        middle = reloaded(source, tmp_path)  # Its optimizer is constructed with the lowered rate.
        middle.optimizer.learning_rate = source.optimizer.learning_rate = 0.01
        transfer(middle, target, way)
        fit(source, 1), fit(target, 1)
    assert numpy(target.optimizer.learning_rate) == np.float32(0.01)
    assert_same(state(target), state(source))


@pytest.mark.parametrize("rate", [1e-3, 1e-4])
def test_rate_that_only_a_config_had_does_not_name_the_run(rate, transfer, tmp_path):
    source, target = trained(keras_ssm.Adam(1e-3)), network(keras_ssm.Adam(rate))
    source.optimizer.learning_rate = 1e-4
    middle, again = reloaded(source, tmp_path), reloaded(source, tmp_path)
    middle.optimizer.learning_rate = 1e-6
    with starts_afresh(None if rate == 1e-3 else "learning_rate=0.001, not 0.0001"):
        transfer(middle, target)
        transfer(middle, again)
    rates = [x.optimizer.get_config()["learning_rate"] for x in (target, again)]
    assert rates == [1e-6 if rate == 1e-3 else 1e-4, 1e-6]


@dataclasses.dataclass(frozen=True)
class Showing(keras_ssm.rules.Gradient):
    """Stands for a rule that writes the rate in use into the variable, and notes that it did."""

    def model_slots(self):
        return {"shown": 0.0}

    def asked_rate(self, rate, model):
        return 0.1 if rate == model["shown"] else rate


@on("torch")
@pytest.mark.parametrize("built", [False, True])
def test_rate_that_a_rule_shows_is_saved_but_never_taken_for_the_users(built):
    weights, store = variables_of(draw(0)[0]), {}
    source, target = (keras_ssm.Composed(0.1, Showing()) for _ in range(2))
    source.build(weights)
    source.learning_rate = 0.003
    source.variables[-1].assign(0.003)
    source.save_own_variables(store)
    assert json.loads(store["origin"].tobytes())["current"] == {"learning_rate": 0.1}
    if built:
        target.build(weights)
    target.load_own_variables(store)
    assert (numpy(target.learning_rate), target.get_config()["learning_rate"]) == (
        np.float32(0.003),
        0.1,
    )
    with starts_afresh("Keras's own"):
        target.load_own_variables({"0": 0})
    assert numpy(target.learning_rate) == np.float32(0.1)


class Constant(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, config):
        self.config = config

    def __call__(self, step):
        return 0.01

    def get_config(self):
        return self.config()


ALIKE = {
    "none": lambda _: Constant(lambda: None),
    "failing": lambda _: Constant(lambda: 1 / 0),
    "objects": lambda _: Constant(lambda: {(1, 2): object(), "f": abs, "s": {1}, "n": np.nan}),
    "arrays": lambda i: Constant(lambda: {"x": (np.array, tuple)[i]([0.1, 2])}),
    "nested": lambda i: Constant(lambda: {"x": PolynomialDecay(0.1, 4, name="ab"[i])}),
    "name": lambda i: PolynomialDecay(0.1, 4, name="ab"[i]),
    "rounding": lambda i: PolynomialDecay((0.01, float(np.float32(0.1) ** 2))[i], (4, 4.0)[i]),
    "variable": lambda i: PolynomialDecay((0.05, SSM().learning_rate)[i], 4),
}


@on("torch", "jax")
@pytest.mark.parametrize("case", ALIKE)
def test_schedules_that_are_alike_resume(case):
    weights, store = variables_of(draw(0)[0]), {}
    source, target = (keras_ssm.Momentum(ALIKE[case](i)) for i in range(2))
    source.apply(weights, weights)
    source.save_own_variables(store)
    with starts_afresh(None):
        target.load_own_variables(store)
        target.build(weights)
    assert_same(snapshot(target.variables), snapshot(source.variables))


@on("torch")
@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | st.text() | st.binary() | st.complex_numbers(),
        lambda x: st.tuples(x, x) | st.dictionaries(st.text() | st.integers(), x, max_size=3),
    )
)
def test_schedule_with_any_config_resumes(config):
    source, target = (keras_ssm.SGD(Constant(lambda: {"x": config})) for _ in range(2))
    source.save_own_variables(store := {})
    with starts_afresh(None):
        target.load_own_variables(store | {"iteration": 7})
    assert numpy(target.iterations) == 7


def test_schedule_of_format_3_is_recognized():
    """That format has nested values as Keras serializes them."""
    config = {"x": (0.1, decaying()), "y": np.ones(2), "f": decaying}
    optimizer = keras_ssm.SGD(Constant(lambda: config))
    stored = {"learning_rate": {"class": "Constant"} | keras.saving.serialize_keras_object(config)}
    origin = json.dumps({"given": [stored], "current": stored, "places": None}).encode()
    with starts_afresh(None):
        optimizer.load_own_variables(
            {"format": 3, "iteration": 7, "origin": np.frombuffer(origin, "uint8")}
        )
    assert numpy(optimizer.iterations) == 7


def test_schedule_may_start_from_the_rate_that_it_replaces():
    models = [network(kind(0.05)) for kind in (keras_ssm.SGD, keras.optimizers.SGD)]
    for model in models:
        model.optimizer.learning_rate = PolynomialDecay(model.optimizer.learning_rate, 4)
        fit(model, 1)
    assert_close(*(x.get_weights() for x in models))


@pytest.mark.parametrize("sharing", ["attribute", "compile"])
def test_optimizer_that_two_models_hold_resumes(sharing, transfer, tmp_path):
    source, target = network(SSM()), network(SSM())
    larger = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), source])
    if sharing == "attribute":
        larger.d_optimizer = source.optimizer
    else:
        larger.compile(source.optimizer, "mse")
    fit(source, 1)
    with starts_afresh(None):
        transfer(source, target)
        target.optimizer.build(target.trainable_variables)
        assert_same(state(target), state(source))
        assert_same(state(reloaded(source, tmp_path)), state(source))
        store = {}  # Format 3 had the places in the model that came last.
        source.optimizer.save_own_variables(store)
        origin = json.loads(store["origin"].tobytes()) | {"places": [2, 3, 4, 5]}
        store["origin"] = np.frombuffer(json.dumps(origin).encode(), "uint8")
        target.optimizer.load_own_variables(store)


def test_resume_continues_its_schedule_also_with_new_clipping(transfer):
    source, target = trained(SSM(decaying(9))), network(SSM(decaying(9), clipnorm=1e9))
    with starts_afresh(None):
        transfer(source, target)
        fit(source, 1), fit(target, 1)
    assert_close(state(target), state(source))


def test_frozen_base_inside_a_new_model_opens(tmp_path):
    base = trained(SSM())
    base.trainable = False
    model = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(2)])
    model.compile(SSM(), "mse")
    fit(model, 1)
    with pytest.warns(keras_ssm.FreshStateWarning, match="covers 4 trainable weights, not 0"):
        bare, whole = (reloaded(model, tmp_path, compile=x) for x in (False, True))
    assert_same(bare.get_weights(), model.get_weights())
    fit(model, 1), fit(whole, 1)
    assert_same(state(whole), state(model))


@pytest.mark.parametrize("change", ["freeze", "quantize"])
def test_model_that_changed_after_fit_opens(change, tmp_path):
    model = network(SSM(weight_decay=0.1))
    model.optimizer.exclude_from_weight_decay([model.get_layer("hidden").kernel])
    fit(model, 1)
    if change == "freeze":
        model.get_layer("hidden").trainable = False
    else:
        model.quantize("int8")
    with starts_afresh("covers 4 trainable weights, not 2"):
        loaded = reloaded(model, tmp_path)
    assert_same(loaded.get_weights(), model.get_weights())


def lora(model):
    model.get_layer("hidden").enable_lora(2)


def freeze(model):
    model.get_layer("hidden").trainable = False


@pytest.mark.parametrize("change", [freeze, lora])
@pytest.mark.parametrize("early", [True, False])
def test_other_trainable_weights_train_afresh(change, early, transfer):
    source, target = trained(SSM()), network()
    source.optimizer.learning_rate = 0.0
    if early:
        change(target)
    target.compile(SSM(), "mse")
    with starts_afresh("covers 4 trainable weights, not [25]"):
        transfer(source, target)
        if not early:
            change(target)
        fit(target, 1)
    assert numpy(target.optimizer.iterations) == 4
    assert target.evaluate(*regression(), verbose=0) < source.evaluate(*regression(), verbose=0)


@pytest.mark.filterwarnings("ignore:A total of")
def test_skip_mismatch_trains(transfer):
    layers = [keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)]
    source, target = trained(SSM()), keras.Sequential([keras.Input((4,)), *layers])
    target.compile(SSM(), "mse")
    with starts_afresh(r"'2.velocity' has the shape \(6, 2\), not \(6, 1\)"):
        transfer(source, target, skip_mismatch=True)
        assert_same(target.get_weights()[:2], source.get_weights()[:2])
        x, y = regression()
        target.fit(x, y[:, :1], 4, verbose=0)
    assert numpy(target.optimizer.iterations) == 4


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("built", [False, True])
def test_twin_layers_never_get_each_others_state(built, way, transfer):
    def twins(frozen):
        layers = [keras.layers.Dense(size, "tanh") for size in (4, 4, 2)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.set_weights(draw(0, [tuple(w.shape) for w in model.weights])[0])
        layers[frozen].trainable = False
        model.compile(SSM(), "mse")
        if built:
            model.optimizer.build(model.trainable_variables)
        return model

    source, same, swapped = twins(0), twins(0), twins(1)
    fit(source, 1)
    with starts_afresh("other layers were trainable"):
        transfer(source, swapped, way)
        assert_trains_as_if_compiled_after_loading(swapped, source.get_weights(), twins(1))
    with starts_afresh(None):  # Its layers have other names.
        transfer(source, same, way)
        same.optimizer.build(same.trainable_variables)
    assert_same(state(same), state(source))


@pytest.mark.parametrize("policies", [("float32", "mixed_float16"), ("mixed_float16", "float32")])
def test_state_crosses_between_float32_and_mixed_float16(policies, transfer):
    keras.config.set_dtype_policy(policies[0])
    source = network(SSM())
    fit(source, 3)
    keras.config.set_dtype_policy(policies[1])
    target = network(SSM())
    with starts_afresh(None):
        transfer(source, target)
        target.optimizer.build(target.trainable_variables)
    inner = [getattr(x.optimizer, "inner_optimizer", x.optimizer) for x in (target, source)]
    assert numpy(inner[0].iterations) > 0
    assert_same(*(snapshot(x.variables) for x in inner))
    assert_same(target.get_weights(), source.get_weights())


@on("tensorflow")
def test_checkpoint_survives_being_written_again_before_the_first_step(transfer):
    source, middle, target = trained(SSM()), network(SSM()), network(SSM())
    transfer(source, middle, "checkpoint")
    transfer(middle, target, "checkpoint")
    assert_same(state(target), state(source))


@on("tensorflow")
def test_checkpoint_of_a_custom_loop_waits_for_the_weights(tmp_path):
    import tensorflow as tf

    weights, path = variables_of(draw(0)[0]), str(tmp_path / "x")
    source, middle, target = (keras_ssm.Adam() for _ in range(3))
    source.apply(weights, weights)
    for saver, loader in ((source, middle), (middle, target)):
        tf.train.Checkpoint(optimizer=saver, step=saver.iterations).write(path)
        checkpoint = tf.train.Checkpoint(optimizer=loader, step=loader.iterations)
        status = checkpoint.read(path)
    target.build(weights)
    status.assert_consumed()
    assert_same(snapshot(target.variables), snapshot(source.variables))
