"""`keras_ssm.compare`: results, fairness, and records that survive a kill."""

import contextlib
import itertools
import json
import math

import keras
import numpy as np
import pytest
from support import fit_by_hand, make, network, on, regression, rows_of, weights_of

import keras_ssm
from keras_ssm.compat import copying
from keras_ssm.experiments import comparison, entrants, runner, schedules, scores
from keras_ssm.experiments.baselines import Baseline
from keras_ssm.experiments.records import Record

DATA = (regression(), tuple(array[:8] for array in regression()))


def psnr(y, prediction):
    return -10 * keras.ops.log10(keras.losses.mean_squared_error(y, prediction))


PSNR = keras.metrics.MeanMetricWrapper(psnr, name="psnr")


def compare(build=network, data=DATA, **changes):
    defaults = {"loss": "mse", "optimizers": ["ssm"], "epochs": 2, "seeds": 1, "batch_size": 16}
    return keras_ssm.compare(build, data, **defaults | changes)


@on("torch")
def test_regression_score_is_that_of_training_by_hand():
    result = compare(metric=["mae"], optimizers={"mine": make("Momentum")}, epochs=3)
    w1, b1, w2, b2 = weights_of(fit_by_hand("Momentum", steps=3, batch_size=16))
    x, y = DATA[1]
    error = np.abs(np.tanh(x @ w1 + b1) @ w2 + b2 - y).mean()
    assert result.rows[0]["median"] == pytest.approx(error, rel=1e-4)
    assert not result.higher_is_better


def with_dropout():
    layers = [keras.layers.Dense(6), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(2)])


def curves_of(result):
    return [[x.curve("train_loss").tolist(), x.curve().tolist()] for x in result.runs["SSM"]]


@pytest.mark.parametrize("name", ["ssm:use_ema=true", pytest.param("eigenssm", marks=on("torch"))])
def test_killed_run_continues_exactly_and_a_finished_one_is_reused(name, tmp_path, monkeypatch):
    settings = {"epochs": 3, "batch_size": 4, "optimizers": {"SSM": name}}
    wanted = curves_of(compare(with_dropout, **settings))
    real, epochs = runner._Training.epoch, []

    def dies_once(training, record):
        epochs.append(len(record.epochs))
        if epochs == [0, 1, 2]:
            raise KeyboardInterrupt
        return real(training, record)

    monkeypatch.setattr(runner._Training, "epoch", dies_once)
    with pytest.raises(KeyboardInterrupt):
        compare(with_dropout, out=tmp_path, **settings)
    for _ in range(2):
        assert curves_of(compare(with_dropout, out=tmp_path, **settings)) == wanted
    assert epochs == [0, 1, 2, 2]
    (path,) = (tmp_path / "runs").iterdir()
    assert json.loads(path.read_text())["versions"][0]["keras"] == keras.__version__


@on("torch")
def test_other_settings_get_a_record_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison.Comparison, "write", lambda *_: None)

    def scaled(factor):
        return lambda y, prediction: factor * keras.losses.mean_squared_error(y, prediction)

    def excluding(name, kind=keras_ssm.SSM):
        optimizer = kind(weight_decay=0.1)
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
        {"optimizers": excluding("bias", keras.optimizers.SGD)},
        {"optimizers": excluding("kernel", keras.optimizers.SGD)},
        {"data": ((*DATA[0], np.arange(16.0)), DATA[1])},
        {"loss_weights": [2.0]},
        {"schedule": "cosine"},
        {"callbacks": [keras.callbacks.EarlyStopping(patience=1)]},
        {"callbacks": [keras.callbacks.EarlyStopping(patience=2)]},
        {"callbacks": [keras.callbacks.LearningRateScheduler(lambda _: 0.01)]},
        {"callbacks": [keras.callbacks.LearningRateScheduler(lambda _: 0.02)]},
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
def test_sweep_covers_every_pair_of_rate_and_decay():
    def final(rate, decay):
        sgd = keras.optimizers.SGD(rate, weight_decay=decay)
        return compare(optimizers={"x": sgd}, seeds=2).runs["x"][1].score

    grid = {"learning_rates": [1e-4, 0.1], "weight_decays": [0, 1, 40]}
    result = compare(optimizers=["sgd", "eigenssm"], **grid)
    trials, row = result.trials["SGD"], result.rows[0]
    assert [(x.rate, x.decay) for (x,) in trials.values()] == list(
        itertools.product(*grid.values())
    )
    rate, decay = min(trials, key=lambda pair: (trials[pair][0].failed, trials[pair][0].score))
    assert (row["learning_rate"], row["weight_decay"]) == (rate, decay)
    assert row["median"] == pytest.approx(final(rate, decay), rel=1e-5)
    assert result.sweep == {"SGD": {x: trials[x, decay] for x in grid["learning_rates"]}}
    assert list(result.trials["EigenSSM"]) == [(None, 0), (None, 1), (None, 40)]
    assert [x.get_xscale() for x in result.plot_sweep().axes] == ["log", "symlog"]
    single = compare(optimizers=["sgd:learning_rate=0.1"], weight_decays=[1], seeds=2)
    assert single.runs["SGD:learning_rate=0.1"][1].score == pytest.approx(final(0.1, 1), rel=1e-5)


@on("torch")
@pytest.mark.parametrize("sign", [1, -1])
def test_steps_and_seconds_to_the_best_rivals_last_score(sign):
    def record(errors, seconds, status="finished"):
        epochs = [
            {"score": sign * x, "seconds": seconds + 10 * (not i)} for i, x in enumerate(errors)
        ]
        final = None if status == "diverged" else sign * errors[-1]
        return Record("", {"epochs": 4, "optimizer": {}}, [], epochs, status, final)

    runs = {
        "quick": [record([9, x, 2, 1], 2) for x in (5, 6, 99)],
        "stopped": [record([7, 3], 1)],
        "slow": [record([9, 8, 7, 6], 1)],
        "wild": [record([8], 1, "diverged")],
    }
    result = comparison.Comparison(runs, {}, "score", sign < 0, Baseline("mean", 10), "", 400)
    quick, *others = result.rows
    # From 6 to 2 in the third epoch, it passes 3 after three quarters of it.
    found = [quick[x] for x in ("rival", "steps_to_rival", "seconds_to_rival", "seconds")]
    assert found == ["stopped", 275, 15.5, 18]
    assert all(x["rival"] == "quick" and math.isnan(x["seconds_to_rival"]) for x in others)
    lines = str(result).splitlines()
    assert ("275 of 400 steps, 15.5 s" in lines[2], "never" in lines[3]) == (True, True)


@on("torch")
def test_eigen_ssm_races_by_default_and_only_a_single_rate_changes_it():
    plain = keras_ssm.compare(network, DATA, loss="mse", epochs=2, seeds=2, batch_size=16)
    assert list(plain.runs) == ["SSM", "Momentum", "Adam", "EigenSSM"]
    field = {"ours": "eigenssm", "capped": "eigenssm:learning_rate=0.01"}
    swept = compare(optimizers=field, learning_rates=[1e-5, 1e-4], schedule="cosine")
    assert (list(swept.sweep), swept.rows[0]["note"]) == (["capped"], "not tuned")
    assert swept.runs["ours"][0].score == plain.runs["EigenSSM"][1].score
    assert compare(optimizers=["eigenssm"], learning_rates=[2e-5]).rows[0]["learning_rate"] == 2e-5


@on("torch")
def test_divergence_is_a_row_and_labels_stay_text(tmp_path):
    label = r"=1+$\bad{$/../x"
    result = compare(
        optimizers={label: keras_ssm.SGD(1e20), "_a": keras_ssm.SGD(0.1)}, epochs=4, out=tmp_path
    )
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


@on("torch")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": DATA[0][0]}, "no targets for `loss`"),
        ({"data": (DATA[0], DATA[1][:1])}, "both splits have targets"),
        ({"data": ((DATA[0][0],) * 4, DATA[1])}, r"must be x, \(x, y\) or"),
        ({"epochs": 10**11}, "`epochs` must be at most 100,000"),
        ({"seeds": 10**11}, "`seeds` must be at most 1,000"),
        ({"schedule": "linear"}, "`schedule` must be"),
        ({"callbacks": [keras.callbacks.EarlyStopping]}, "`callbacks` must be"),
        ({"optimizers": {"mine": keras_ssm.SSM(lambda: 0.1)}, "learning_rates": [1]}, "^mine: "),
        ({"data": ((DATA[0][0], DATA[1][1]), DATA[1])}, "one row per example"),
        ({"optimizers": ["adamm"]}, "no optimizer 'adamm'.*keras.adamw"),
        ({"optimizers": ["ssm:threshold"]}, "argument=value"),
        ({"optimizers": ["ssm:threshold=-1"]}, "`threshold` must be"),
        ({"optimizers": [keras_ssm.SSM]}, "`optimizers` must be"),
        ({"learning_rates": [0]}, "`learning_rates` must be"),
        ({"weight_decays": [-1]}, "`weight_decays` must be"),
        ({"metric": ["mae", "mse"]}, "one metric"),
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
    with pytest.raises(ValueError, match="the same weights twice"):
        compare(lambda: keras.Sequential([keras.Input((4,)), backbone]), seeds=2)


@on("torch")
def test_names_and_directions():
    label, optimizer = entrants.parse("keras.SGD:momentum=0.9,nesterov=true,clipnorm=1")
    assert isinstance(optimizer, keras.optimizers.SGD)
    assert (optimizer.momentum, optimizer.nesterov, optimizer.clipnorm) == (0.9, True, 1.0)
    assert label.startswith("keras.SGD:")
    labels = entrants.parse_all(["adamw", "muon", "soap", "keras.muon", "Lion"])
    assert list(labels) == ["AdamW", "Muon", "SOAP", "keras.Muon", "keras.Lion"]


@on("torch")
def test_direction_is_told_only_where_there_is_no_doubt():
    higher = ("accuracy", "top_5_acc", "AUC", "r2_score", keras.metrics.MeanIoU(2))
    lower = ("mse", "kl_loss", keras.metrics.Hinge(name="acc"), keras.losses.CosineSimilarity())
    assert [scores.describe(x, None)[1] for x in higher + lower] == [True] * 5 + [False] * 4
    for kind in vars(keras.metrics).values():  # Keras marks its own for EarlyStopping.
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            marked = kind()._direction, scores.describe(kind(), None)[1]
            assert marked in (("up", True), ("down", False)) or marked[0] is None, kind
    for metric in (PSNR, "psnr", "previous", "recall_loss", keras.ops.psnr, keras.metrics.Mean()):
        with pytest.raises(ValueError, match="`higher_is_better` must be True or False"):
            scores.describe(metric, None)


@on("torch")
def test_sweep_follows_the_direction_of_a_wrapped_score():
    settings = {"optimizers": ["sgd"], "learning_rates": [1e-6, 0.1], "metric": PSNR}
    with pytest.raises(ValueError, match=r"higher_is_better.*'psnr'"):
        compare(**settings)
    assert compare(**settings, higher_is_better=True).rows[0]["learning_rate"] == 0.1


@on("torch")
@pytest.mark.parametrize("rates", [(), (0.1,)])
def test_kerass_optimizer_keeps_its_exclusions_from_weight_decay(rates):
    ours, rival = keras_ssm.SGD(0.1, weight_decay=2), keras.optimizers.SGD(0.1, weight_decay=2)
    for optimizer in (ours, rival):
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma"])
    field = {"ours": ours, "rival": rival, "all": keras.optimizers.SGD(0.1, weight_decay=2)}
    found = [row["median"] for row in compare(optimizers=field, learning_rates=rates).rows]
    assert found[1] == pytest.approx(found[0], rel=1e-5)
    assert found[1] != pytest.approx(found[2], rel=1e-3)
    rival.exclude_from_weight_decay(var_list=network().weights)
    with pytest.raises(ValueError, match=r"^rival: .*var_names"):
        compare(optimizers={"rival": rival})


class Triangle(keras.optimizers.schedules.LearningRateSchedule):
    """A schedule that Keras could not rebuild from its config."""

    def __init__(self, top, at):
        self.top, self.at = top, at

    def __call__(self, step):
        return self.top * (1 - keras.ops.abs(keras.ops.cast(step, "float32") / self.at - 1))

    def get_config(self):
        return vars(self)


def test_a_rate_sets_the_peak_of_a_schedule():
    result = compare(
        optimizers={"x": keras_ssm.SGD(Triangle(7, 2))}, learning_rates=[0.1], epochs=4
    )
    rates = (0, 0.05, 0.1, 0.05)
    w1, b1, w2, b2 = weights_of(fit_by_hand("SGD", 4, 16, lambda t, _: rates[t]))
    error = np.mean((np.tanh(DATA[1][0] @ w1 + b1) @ w2 + b2 - DATA[1][1]) ** 2)
    assert result.rows[0]["median"] == pytest.approx(error, rel=1e-4)
    assert result.rows[0]["learning_rate"] == 0.1


@on("torch")
def test_peaks_are_exact_and_a_shorter_run_passes_the_whole_schedule():
    assert schedules.peaked(Triangle(3, 70_001), 100_000).peak == 3
    fast = entrants.at_rate(keras_ssm.SGD(Triangle(3, 50)), 0.5, steps=100, speed=2)
    assert [float(copying.rate_of(fast)(t)) for t in (0, 25, 50)] == pytest.approx([0, 0.5, 0])
    rates = [float(schedules.cosine(0.2, 200)(t)) for t in (0, 10, 105, 200)]
    assert rates == pytest.approx([0.2 / 11, 0.2, 0.1, 0], abs=1e-6)


@on("torch")
def test_notebook_gets_a_table_and_a_figure_that_one_bad_run_cannot_flatten():
    field = {"<b>": keras_ssm.SGD(0.15), "wild": keras_ssm.SGD(6)}
    result = compare(optimizers=field, metric="mae", epochs=6)
    good, wild = (runs[0] for runs in result.runs.values())
    assert (good.status, wild.status, wild.score > 1e5) == ("finished", "collapsed", True)
    assert repr(result) == str(result)
    assert "baseline: mean" in repr(result).splitlines()[4]
    assert "<td>&lt;b&gt;</td>" in result._repr_html_()
    figure = result.plot()
    for axes, key in zip(figure.axes, ("score", "train_loss"), strict=True):
        low, high = axes.get_ylim()
        assert low < good.curve(key).min() < good.curve(key).max() < high < 2 * good.curve(key)[0]
    assert figure.get_suptitle() == "epochs: 6, seeds: 1"
    assert figure._repr_png_().startswith(b"\x89PNG")
