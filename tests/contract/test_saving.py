"""Saved runs continue exactly, and state that does not fit is refused."""

import shutil

import keras
import numpy as np
import pytest
from resume import compiled, state
from support import (
    BACKEND,
    ROOT,
    SETTINGS,
    assert_close,
    assert_same,
    every_optimizer,
    fit,
    make,
    network,
    on,
    python,
    snapshot,
)

import keras_ssm
from keras_ssm.wrappers import unwrap

GOLDEN = ROOT / "tests" / "golden"
WAYS = ["keras", "weights", "backup", "h5"] + ["checkpoint"] * (BACKEND == "tensorflow")


def checkpoint(model):
    import tensorflow as tf

    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def arrays(path):
    with np.load(path) as file:
        return list(file.values())


class SaveEverything(keras.callbacks.Callback):
    """Changes the settings after one epoch, and saves between two micro-batches."""

    def __init__(self, folder, name):
        super().__init__()
        self.stem, self.name = folder / name, name

    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0:
            for setting in {"momentum", "threshold"} & SETTINGS[self.name].keys():
                if SETTINGS[self.name][setting] != "auto":
                    setattr(self.model.optimizer, setting, 0.7)
            self.model.optimizer.learning_rate = 0.03
            for suffix in (".keras", ".h5"):
                self.model.save(f"{self.stem}{suffix}")
            self.model.save_weights(f"{self.stem}.weights.h5")
            if BACKEND == "tensorflow":
                checkpoint(self.model).write(str(self.stem))

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            shutil.copytree(f"{self.stem}-live", self.stem)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Train for two epochs, and repeat the second one in a fresh process from each kind of file."""
    folder, finals = tmp_path_factory.mktemp("runs"), {}
    for name in SETTINGS:
        model = compiled(name)
        backup = keras.callbacks.BackupAndRestore(folder / f"{name}-live")
        fit(model, callbacks=[SaveEverything(folder, name), backup])
        finals[name] = state(model)
    python(ROOT / "tests" / "resume.py", folder, *WAYS)
    return folder, finals


@every_optimizer
@pytest.mark.parametrize("way", WAYS)
def test_run_resumed_in_a_fresh_process_is_bit_identical(runs, name, way):
    folder, finals = runs
    assert_same(arrays(folder / f"{name}-{way}.npz"), finals[name])


def test_keras_file_continues_on_another_backend(runs, tmp_path):
    folder, finals = runs
    for name in SETTINGS:
        shutil.copy(folder / f"{name}.keras", tmp_path)
    other = {"tensorflow": "torch", "jax": "tensorflow", "torch": "jax"}[BACKEND]
    python(ROOT / "tests" / "resume.py", tmp_path, "keras", KERAS_BACKEND=other)
    for name in SETTINGS:
        assert_close(arrays(tmp_path / f"{name}-keras.npz"), finals[name], 1e-4)


@every_optimizer
def test_golden_files_open_whole(name):
    """These files stand for what users have stored. Never write them again."""
    (path,) = GOLDEN.glob(f"format-*/{name}.keras")
    folder, models = path.parent, [keras.models.load_model(path)]
    if name in ("SSM-secant", "SSM-auto"):
        models.append(compiled(name))
        models[-1].load_weights(folder / f"{name}.weights.h5")
    if name in ("SSM-secant", "SSM-auto") and BACKEND == "tensorflow":
        models.append(compiled(name))
        checkpoint(models[-1]).read(str(folder / name))
    for model in models:
        fit(model, 1)
        assert_close(state(model), arrays(folder / f"{name}-continued.npz"), 1e-4)


def test_state_of_format_1_keeps_its_threshold_in_an_optimizer_that_defaults_to_auto():
    model = compiled("SSM-auto")
    model.load_weights(GOLDEN / "format-1" / "SSM-history.keras")
    fit(model, 1)
    assert_close(state(model), arrays(GOLDEN / "format-1" / "SSM-history-continued.npz"), 1e-4)


def trained(optimizer):
    model = network(optimizer)
    fit(model, 1)
    return model


def wrapped(name):
    return keras.optimizers.LossScaleOptimizer(make(name))


def multi(name):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(make(name)))


MISFITS = {
    "slots": (lambda: make("Adagrad"), lambda: make("RMSprop"), "sum_of_squares.*mean_square"),
    "no slots": (lambda: make("SGD"), lambda: make("RMSprop"), r"slots \[\]"),
    "scalars": (lambda: make("Momentum"), lambda: make("SSM-history"), "scalars.*threshold"),
    "estimate": (lambda: make("SSM-secant"), lambda: make("SSM-history"), "previous_gradient"),
    "average": (lambda: make("Adagrad", use_ema=True), lambda: make("Adagrad"), "average"),
    "keras": (keras.optimizers.Adam, lambda: make("Adam"), "Keras's own"),
}


@pytest.mark.parametrize("case", MISFITS)
def test_state_that_does_not_fit_is_refused_and_nothing_is_loaded(case, tmp_path):
    saved, loading, cause = MISFITS[case]
    source, target = trained(saved()), trained(loading())
    before = snapshot(target.optimizer.variables)
    source.save_weights(tmp_path / "x.weights.h5")
    for model in (target, network(loading())):
        with pytest.raises(ValueError, match=f"does not fit.*{cause}"):
            model.load_weights(tmp_path / "x.weights.h5")
    if BACKEND == "tensorflow":
        checkpoint(source).write(str(tmp_path / "x"))
        with pytest.raises(ValueError, match=f"does not fit.*{cause}"):
            checkpoint(target).read(str(tmp_path / "x"))
    assert_same(snapshot(target.optimizer.variables), before)


@pytest.mark.parametrize("wrap", [wrapped, multi])
def test_wrappers_resume_and_do_not_fill_the_wrong_slot(wrap, tmp_path):
    source, target = trained(wrap("Adagrad")), trained(wrap("RMSprop"))
    source.save(tmp_path / "x.keras")
    assert_same(state(keras.models.load_model(tmp_path / "x.keras")), state(source))
    before = snapshot(unwrap(target.optimizer)[0].variables)
    with pytest.raises(ValueError, match=r"sum_of_squares|another class"):
        target.load_weights(tmp_path / "x.keras")
    assert_same(snapshot(unwrap(target.optimizer)[0].variables), before)


def test_wrappers_that_are_not_built_yet_keep_the_loss_scale(tmp_path):
    def scaled():
        inner = make("Adam")
        return network(keras.optimizers.LossScaleOptimizer(inner, 2.0, dynamic_growth_steps=3))

    source, target = scaled(), scaled()
    fit(source, 1)
    source.save_weights(tmp_path / "x.weights.h5")
    target.load_weights(tmp_path / "x.weights.h5")
    fit(source, 1), fit(target, 1)
    assert snapshot([target.optimizer.dynamic_scale]) == [8.0]
    assert_same(state(target), state(source))


@pytest.mark.parametrize(
    ("frozen", "cause"),
    [(("hidden", None), "covers 2 trainable weights, not 4"), (("hidden", "out"), "shape")],
)
def test_state_of_other_weights_is_refused(frozen, cause, tmp_path):
    source, target = network(), network()
    for model, layer in zip((source, target), frozen, strict=True):
        if layer:
            model.get_layer(layer).trainable = False
        model.compile(keras_ssm.SSM(), "mse")
    fit(source, 1)
    source.save_weights(tmp_path / "x.weights.h5")
    target.load_weights(tmp_path / "x.weights.h5")
    for _ in range(2):  # A second try must not start from lost state.
        with pytest.raises(ValueError, match=cause):
            fit(target, 1)


def test_later_format_and_wrong_lists_are_refused():
    optimizer, store = trained(keras_ssm.SSM()).optimizer, {}
    optimizer.save_own_variables(store)
    with pytest.raises(ValueError, match="format 3, which needs a later keras_ssm"):
        optimizer.load_own_variables(store | {"format": 3})
    with pytest.raises(ValueError, match="7 arrays, and the optimizer has 8"):
        optimizer.set_weights(snapshot(optimizer.variables)[:-1])


def test_state_survives_being_saved_again_before_the_first_step(tmp_path):
    source, middle, target = trained(make("Adam")), network(make("Adam")), trained(make("Adam"))
    fit(source, 1)
    for saver, loader in ((source, middle), (middle, target)):
        saver.save_weights(tmp_path / "x.weights.h5")
        loader.load_weights(tmp_path / "x.weights.h5")
    assert_same(state(target), state(source))


def test_file_from_before_the_first_step_starts_afresh(tmp_path):
    compiled("Adam").save(tmp_path / "x.keras")
    fresh, used, loaded = (
        compiled("Adam"),
        compiled("Adam"),
        keras.saving.load_model(tmp_path / "x.keras"),
    )
    fit(used, 1)
    used.load_weights(tmp_path / "x.keras")
    for model in (fresh, used, loaded):
        fit(model, 1)
        assert_same(state(model), state(fresh))


def test_weights_of_an_uncompiled_model_load(tmp_path):
    network().save_weights(tmp_path / "x.weights.h5")
    model = trained(keras_ssm.SSM())
    with pytest.warns(UserWarning, match="no state for optimizer"):
        model.load_weights(tmp_path / "x.weights.h5")
    assert_same(model.get_weights(), network().get_weights())


def test_exclusions_follow_their_weights_into_a_partly_frozen_model():
    source = compiled("SGD")
    fit(source, 1)
    model = network()
    model.get_layer("hidden").trainable = False
    optimizer = keras_ssm.SGD.from_config(source.optimizer.get_config())
    for _ in range(3):
        optimizer.apply([0 * w for w in model.trainable_weights], model.trainable_weights)
    assert_same(model.get_weights(), network().get_weights())


@on("tensorflow")
def test_checkpoint_is_consumed_whole_and_the_model_exports(tmp_path):
    import tensorflow as tf

    source, target = trained(make("Adam")), trained(make("Adam"))
    fit(source, 1)
    checkpoint(source).write(str(tmp_path / "x"))
    checkpoint(target).read(str(tmp_path / "x")).assert_consumed()
    assert_same(state(target), state(source))
    tf.saved_model.save(source, str(tmp_path / "saved"))
    assert (tmp_path / "saved" / "saved_model.pb").exists()
