"""Saved runs continue exactly, also from the files of earlier releases."""

import shutil
import zipfile

import h5py
import keras
import numpy as np
import pytest
from resume import EVERY_WAY, compiled, names_for, state
from support import (
    BACKEND,
    CONTRACT,
    KERAS,
    ROOT,
    SETTINGS,
    assert_close,
    assert_same,
    fit,
    make,
    multi,
    needs_multi,
    network,
    on,
    python,
    snapshot,
    starts_afresh,
    trained,
)

import keras_ssm

GOLDEN = ROOT / "tests" / "golden"
WAYS = ["keras", "weights", "backup", "h5"] + ["checkpoint"] * (BACKEND == "tensorflow")


def short(path):
    return f"{path.parent.name}-{path.stem}"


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
    for name in CONTRACT:
        model = compiled(name)
        backup = keras.callbacks.BackupAndRestore(folder / f"{name}-live")
        fit(model, callbacks=[SaveEverything(folder, name), backup])
        finals[name] = state(model)
    python(ROOT / "tests" / "resume.py", folder, *WAYS)
    return folder, finals


@pytest.mark.parametrize(("way", "name"), [(way, x) for way in WAYS for x in names_for(way)])
def test_run_resumed_in_a_fresh_process_is_bit_identical(runs, name, way):
    folder, finals = runs
    assert_same(arrays(folder / f"{name}-{way}.npz"), finals[name])


def test_keras_file_continues_on_another_backend(runs, tmp_path):
    folder, finals = runs
    for name in EVERY_WAY:
        shutil.copy(folder / f"{name}.keras", tmp_path)
    other = {"tensorflow": "torch", "jax": "tensorflow", "torch": "jax"}[BACKEND]
    python(ROOT / "tests" / "resume.py", tmp_path, "keras", KERAS_BACKEND=other)
    for name in EVERY_WAY:
        assert_close(arrays(tmp_path / f"{name}-keras.npz"), finals[name], 1e-4)


def earlier_state(model):
    """Return the state without the model slots, which format 3 did not have."""
    values = state(model)
    return values[: len(values) - len(model.optimizer.model_slots)]


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("format-*/*.keras")), ids=short)
@pytest.mark.filterwarnings("ignore:.*too old to tell")
def test_golden_files_open_whole(path):
    """These files stand for what users have stored. Never write them again."""
    folder, name = path.parent, path.stem
    # Keras cannot open the layers of a much later Keras.
    models = [keras.models.load_model(path)] if KERAS >= (3, 15) else []
    if path.with_suffix(".weights.h5").exists():
        models.append(compiled(name))
        models[-1].load_weights(path.with_suffix(".weights.h5"))
    if path.with_suffix(".index").exists() and BACKEND == "tensorflow":
        models.append(compiled(name))
        checkpoint(models[-1]).read(str(folder / name))
    if not models:
        pytest.skip("there is only a file of a later Keras")
    for model in models:
        fit(model, 1)
        # These go on under today's rules.
        if (folder.name, name) not in (("format-2", "SSM-auto"), ("format-3", "EigenSSM")):
            found = state(model) if folder.name == "format-4" else earlier_state(model)
            assert_close(found, arrays(folder / f"{name}-continued.npz"), 1e-4)


@pytest.mark.skipif(KERAS < (3, 15), reason="the file is of a later Keras")
def test_unguarded_runs_open_whole_and_go_on_as_auto(tmp_path):
    path = GOLDEN / "format-2" / "SSM-auto.keras"
    optimizer = keras.models.load_model(path).optimizer
    with zipfile.ZipFile(path) as archive, h5py.File(archive.open("model.weights.h5")) as file:
        stored = {key: np.array(x) for key, x in file["optimizer/vars"].items()}
    assert (optimizer.threshold, stored["threshold"]) == ("auto", -1)
    for i, weight in enumerate(optimizer.trained_weights):
        slots = optimizer.slots_of(weight)
        assert_same(snapshot(slots.values()), [stored[f"{i}.{name}"] for name in slots])
    for config in ({"threshold": "unguarded"}, {"threshold": "auto", "auto_version": 2}):
        assert keras_ssm.rules.Radius.from_config(config).threshold == "auto"
        assert keras_ssm.SSM.from_config(config).threshold == "auto"
    composed = keras_ssm.Composed(0.1, keras_ssm.rules.Velocity(), switch=keras_ssm.rules.Radius())
    assert keras_ssm.Composed.from_config(composed.get_config()).threshold == "auto"
    assert keras_ssm.SSM(**keras_ssm.SSM().get_config()).threshold == "auto"


@pytest.mark.parametrize("built", [False, True])
def test_wrappers_open_their_state_of_format_2(built):
    model = network(keras.optimizers.LossScaleOptimizer(make("Adam"), 2.0, dynamic_growth_steps=3))
    if built:
        model.optimizer.build(model.trainable_variables)
    with starts_afresh(None):
        model.load_weights(GOLDEN / "format-2" / "scaled.weights.h5")
        fit(model, 1)
    assert_close(state(model), arrays(GOLDEN / "format-2" / "scaled-continued.npz"), 1e-4)


@pytest.mark.parametrize("name", ["SSM-auto", "EigenSSM"])
def test_arrays_of_format_3_open_by_position(name):
    """As those of legacy .h5 do, which come in the order of their time's `variables`."""
    with h5py.File(GOLDEN / "format-3" / f"{name}.weights.h5") as file:
        stored = {key: np.array(x) for key, x in file["optimizer/vars"].items()}
    kinds = ["average", "gradient_accumulator", "velocity", "lead", "steering"]
    kinds += ["rotated_mean_square", "input_basis", "input_covariance"]
    kinds += ["output_basis", "output_covariance"]
    order = ["iteration", "learning_rate", "momentum", "threshold"]
    order += [f"{i}.{kind}" for kind in kinds for i in range(4)]
    by_position, by_name = compiled(name), compiled(name)
    by_position.optimizer.set_weights([stored[key] for key in order if key in stored])
    by_name.load_weights(GOLDEN / "format-3" / f"{name}.weights.h5")
    by_name.optimizer.build(by_name.trainable_variables)
    assert_same(*(snapshot(x.optimizer.variables) for x in (by_position, by_name)))


def test_state_of_format_1_keeps_its_threshold_in_an_optimizer_that_defaults_to_auto():
    model = compiled("SSM-auto")
    with pytest.warns(
        UserWarning, match="continues a run that had learning_rate=0.125.*threshold=2.0, not auto"
    ):
        model.load_weights(GOLDEN / "format-1" / "SSM-history.keras")
    fit(model, 1)
    assert_close(earlier_state(model), arrays(GOLDEN / "format-1/SSM-history-continued.npz"), 1e-4)


def scaled(name):
    return keras.optimizers.LossScaleOptimizer(make(name))


def mapped(name):
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(make(name)))


@pytest.mark.parametrize("wrap", [scaled, pytest.param(mapped, marks=needs_multi)])
def test_wrappers_resume_and_do_not_fill_the_wrong_slot(wrap, tmp_path):
    source, target = trained(wrap("Adagrad")), network(wrap("RMSprop"))
    source.save(tmp_path / "x.keras")
    assert_same(state(keras.models.load_model(tmp_path / "x.keras")), state(source))
    target.optimizer.build(target.trainable_variables)
    with pytest.warns(UserWarning, match="sum_of_squares|no state for"):
        target.load_weights(tmp_path / "x.keras")
    assert not any(x.any() for x in snapshot(target.optimizer.variables) if x.ndim)


@needs_multi
def test_multi_optimizer_that_is_not_built_yet_keeps_all_state(tmp_path):
    source, target = (network(multi(keras_ssm.SSM(), keras.optimizers.Adam())) for _ in range(2))
    fit(source, 1)
    source.save_weights(tmp_path / "x.weights.h5")
    with starts_afresh(None):
        target.load_weights(tmp_path / "x.weights.h5")
    fit(source, 1), fit(target, 1)
    assert_same(state(target), state(source))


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


def test_wrong_lists_are_refused():
    optimizer = trained(keras_ssm.SSM(curvature="secant")).optimizer
    values = snapshot(optimizer.variables)
    with pytest.raises(ValueError, match="there are 11, and it has 12"):
        optimizer.set_weights(values[:-1])
    with pytest.raises(ValueError, match=r"'3.previous_gradient' has the shape \(6,\), not \(2,\)"):
        optimizer.set_weights([0 * x for x in values[:-1]] + [values[-3]])
    assert_same(snapshot(optimizer.variables), values)


@pytest.mark.parametrize("stepped", [False, True])
def test_later_format_loads_the_weights_and_refuses_to_train(stepped, tmp_path):
    source, path = trained(keras_ssm.SSM()), tmp_path / "x.weights.h5"
    source.save_weights(path)
    with h5py.File(path, "r+") as file:
        file["optimizer/vars/format"][()] = 99
    model = (trained if stepped else network)(keras_ssm.SSM(1e-3))
    if not stepped:
        model.load_weights(path)
        model.save_weights(path)
        model.load_weights(path)
    with pytest.raises(ValueError, match="format 99, which needs a later keras_ssm"):
        model.load_weights(path) if stepped else fit(model, 1)
    assert_same(model.get_weights(), source.get_weights())
    model.compile(keras_ssm.SSM(), "mse")
    fit(model, 1)


def test_exclusion_that_finds_no_weight_refuses_to_train(tmp_path):
    other = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="other")])
    other.compile(keras_ssm.SGD.from_config(compiled("SGD").optimizer.get_config()), "mse")
    other.optimizer.build(other.trainable_variables)
    other.save(tmp_path / "x.keras")
    loaded = keras.models.load_model(tmp_path / "x.keras")
    with pytest.raises(ValueError, match="out/kernel' is excluded from weight decay, but 0"):
        fit(loaded, 1)
    assert_same(loaded.get_weights(), other.get_weights())


@pytest.mark.skipif(KERAS < (3, 15), reason="the file is of a later Keras")
@pytest.mark.parametrize(("number", "name"), [(1, "Adam"), (2, "SSM-auto")])
def test_run_from_an_early_file_resumes_in_the_script_that_began_it(number, name, tmp_path):
    source = keras.models.load_model(GOLDEN / f"format-{number}" / f"{name}.keras")
    first = source.optimizer.get_config()["learning_rate"]
    source.optimizer.learning_rate = first / 8
    fit(source, 1)
    source.save_weights(tmp_path / "x.weights.h5")

    def rerun(rate):
        model = compiled(name, rate)
        model.load_weights(tmp_path / "x.weights.h5")
        model.optimizer.build(model.trainable_variables)
        return model

    for rate in (first, 2 * first):  # It may have been lowered before the early file.
        with pytest.warns(UserWarning, match="too old to tell"):
            assert_same(state(rerun(rate)), state(source))
    with starts_afresh("learning_rate"):
        assert snapshot([rerun(first / 2).optimizer.iterations]) == [0]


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
