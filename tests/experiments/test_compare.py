"""`keras_ssm.compare`: results, fairness, and records that survive a kill."""

import json
import math

import keras
import numpy as np
import pytest
from support import ROOT, fit_by_hand, make, network, on, regression, rows_of, weights_of

import keras_ssm
from keras_ssm.experiments import comparison, entrants, records, runner

DATA = (regression(), regression(8))


def compare(build=network, data=DATA, **changes):
    defaults = {"loss": "mse", "optimizers": ["ssm"], "epochs": 2, "seeds": 1, "batch_size": 16}
    return keras_ssm.compare(build, data, **defaults | changes)


def test_regression_score_is_that_of_training_by_hand():
    result = compare(metric="mae", optimizers={"mine": make("Momentum")}, epochs=3)
    w1, b1, w2, b2 = weights_of(fit_by_hand("Momentum", steps=3, batch_size=16))
    x, y = DATA[1]
    error = np.abs(np.tanh(x @ w1 + b1) @ w2 + b2 - y).mean()
    assert result.rows[0]["median"] == pytest.approx(error, rel=1e-4)
    assert not result.higher_is_better


def with_dropout():
    layers = [keras.layers.Dense(6), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2)])


def scores(result):
    return [[x.curve("train_loss").tolist(), x.curve().tolist()] for x in result.runs["SSM"]]


def test_killed_run_continues_exactly_and_a_finished_one_is_reused(tmp_path, monkeypatch):
    settings = {"epochs": 3, "batch_size": 4, "optimizers": {"SSM": keras_ssm.SSM(use_ema=True)}}
    wanted = scores(compare(with_dropout, **settings))
    real, epochs = runner._epoch, []

    def dies_once(task, model, record, variables):
        epochs.append(len(record.epochs))
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return real(task, model, record, variables)

    monkeypatch.setattr(runner, "_epoch", dies_once)
    with pytest.raises(KeyboardInterrupt):
        compare(with_dropout, out=tmp_path, **settings)
    for _ in range(2):
        assert scores(compare(with_dropout, out=tmp_path, **settings)) == wanted
    assert epochs == [0, 1, 2, 2]
    (path,) = (tmp_path / "runs").iterdir()
    assert json.loads(path.read_text())["versions"][0]["keras"] == keras.__version__


@on("torch")
def test_other_settings_get_a_record_of_their_own(tmp_path):
    def scaled(factor):
        return lambda y, prediction: factor * keras.losses.mean_squared_error(y, prediction)

    def excluding(name):
        optimizer = keras_ssm.SSM(weight_decay=0.1)
        optimizer.exclude_from_weight_decay(var_names=[name])
        return {"SSM": optimizer}

    changes = [
        {},
        {"epochs": 1},
        {"batch_size": 8},
        {"learning_rates": [0.01]},
        {"optimizers": {"SSM": keras_ssm.SSM(threshold=1)}},
        {"optimizers": excluding("bias")},
        {"optimizers": excluding("kernel")},
        {"optimizers": {"SSM": keras_ssm.SGD()}},
        {"data": (regression(), regression(9))},
        {"build": with_dropout},
        {"loss": scaled(2)},
        {"loss": scaled(3)},
        {"metric": "mae"},
        {"metric": scaled(2), "higher_is_better": False},
        {"metric": scaled(3), "higher_is_better": False},
        {"mixed_precision": True},
    ]
    seen = {}
    for count, change in enumerate(changes, 1):
        compare(out=tmp_path, **change)
        now = {path: path.read_bytes() for path in (tmp_path / "runs").iterdir()}
        assert len(now) == count, change
        assert seen.items() <= now.items()
        seen = now
    for path in seen:
        path.write_text("{")
    with pytest.raises(ValueError, match="not a usable run record"):
        compare(out=tmp_path)


@on("torch")
def test_sweep_chooses_on_validation_and_scores_fresh_seeds_on_test(tmp_path):
    rates = [1e-4, 0.1, 1e20]
    result = compare(optimizers=["sgd"], learning_rates=rates, seeds=2, epochs=3, out=tmp_path)
    assert (result.rows[0]["learning_rate"], result.rows[0]["note"]) == (0.1, "")
    assert [x.status for x in result.sweep["SGD"][1e20]] == ["diverged"] * 2
    seeds = {(row["scored_on"], row["seed"]) for row in rows_of(tmp_path / "curves.csv")}
    assert seeds == {("validation", "0"), ("validation", "1"), ("test", "2"), ("test", "3")}
    assert result.sweep["SGD"][0.1][0].settings["data"]["train"] == 15
    assert (tmp_path / "sweep.png").exists()
    assert "edge of the grid" in str(compare(optimizers=["sgd"], learning_rates=rates[:2]))


@on("torch")
def test_divergence_is_a_row_and_labels_stay_text(tmp_path):
    label = r"=1+$\bad{$/../x"
    result = compare(optimizers={label: keras_ssm.SGD(1e20), "_a": keras_ssm.SGD()}, out=tmp_path)
    assert math.isnan(result.rows[0]["median"])
    assert [row["diverged"] for row in result.rows] == [1, 0]
    assert "diverged" in str(result).splitlines()[2]
    assert rows_of(tmp_path / "summary.csv")[0]["optimizer"] == f"'{label}"
    assert len(list((tmp_path / "runs").glob("*.json"))) == 2


@on("torch")
def test_seeds_pair_the_start_and_the_batches():
    twins = {"SSM": keras_ssm.SSM(0.01, threshold=0), "Momentum": keras_ssm.Momentum(0.01)}
    runs = compare(with_dropout, optimizers=twins, seeds=2, batch_size=4).runs
    ssm, momentum = ([x.curve().tolist() for x in runs[label]] for label in twins)
    assert ssm == momentum
    assert ssm[0] != ssm[1]


@on("tensorflow")
def test_tf_data_with_named_inputs():
    import tensorflow as tf

    def build():
        inputs = {"a": keras.Input((4,), name="a")}
        return keras.Model(inputs, network()(inputs["a"]))

    sets = [tf.data.Dataset.from_tensor_slices(({"a": x}, y)).batch(3) for x, y in DATA]
    assert compare(build, sets).rows[0]["median"] == pytest.approx(compare().rows[0]["median"])


@on("torch")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": DATA[0]}, r"must be a pair \(x, y\)"),
        ({"data": ((DATA[0][0], DATA[1][1]), DATA[1])}, "one row per example"),
        ({"optimizers": ["adamm"]}, "no optimizer 'adamm'.*keras.adamw"),
        ({"optimizers": ["ssm:threshold"]}, "argument=value"),
        ({"optimizers": ["ssm:threshold=-1"]}, "`threshold` must be"),
        ({"optimizers": [keras_ssm.SSM]}, "`optimizers` must be"),
        ({"learning_rates": [0]}, "`learning_rates` must be"),
        ({"seeds": 0}, "`seeds` must be"),
        ({"metric": lambda y, p: y}, "higher_is_better"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        compare(**changes)


@on("torch")
def test_layers_shared_between_runs_are_refused():
    backbone = network()
    with pytest.raises(ValueError, match="an earlier run trained"):
        compare(lambda: keras.Sequential([keras.Input((4,)), backbone]), seeds=2)


@on("torch")
def test_names_and_directions():
    label, optimizer = entrants.parse("keras.SGD:momentum=0.9,nesterov=true,clipnorm=1")
    assert isinstance(optimizer, keras.optimizers.SGD)
    assert (optimizer.momentum, optimizer.nesterov, optimizer.clipnorm) == (0.9, True, 1.0)
    assert label.startswith("keras.SGD:")
    assert [entrants.parse(x)[0] for x in ("adam", "keras.adam", "Lion")] == [
        *("Adam", "keras.Adam", "keras.Lion")
    ]
    metrics = ("accuracy", keras.metrics.R2Score(), "mse", keras.metrics.Hinge(name="acc"))
    assert [comparison._score(x, None)[1] for x in metrics] == [True, True, False, False]


@on("torch")
def test_stored_record_of_format_1_opens_whole():
    """This file stands for what users have stored. Never write it again."""
    path = ROOT / "tests" / "golden" / "format-1" / "record.json"
    record = records.read(path)
    assert {"format": 1, **vars(record)} == json.loads(path.read_text())
    assert (record.status, record.rate, len(record.curve())) == ("collapsed", 0.1, 20)
