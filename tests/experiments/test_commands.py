"""The commands, as a user types them."""

import json

import keras
import numpy as np
import pytest
from PIL import Image
from support import assert_close, numpy, on, reference, rows_of

import keras_ssm
from keras_ssm.compat import copying
from keras_ssm.experiments import data, models
from keras_ssm.experiments.models import choice
from keras_ssm.experiments.paper import protocols, reproduce
from keras_ssm.experiments.surfaces import drawing, functions, trails
from keras_ssm_cli import commands

SMALL = "--data fashion_mnist_small --train-size 16 --test-size 16 --epochs 1 --seeds 1"


@on("torch")
def test_compare_learns_and_reports_a_divergence(command, tmp_path):
    output = command("compare --optimizers ssm sgd:learning_rate=1e9 --epochs 2 --seeds 1")
    assert "SSM at 0.05, seed 0: epoch 2/2" in output.err
    assert "diverged" in output.out.splitlines()[6]
    assert "baseline: commonest class |" in output.out
    ssm, sgd = rows_of(tmp_path / "summary.csv")
    assert (float(ssm["median"]) > 0.6, ssm["diverged"], sgd["diverged"]) == (True, "0", "1")
    assert rows_of(tmp_path / "curves.csv")[1]["score"] == ssm["median"]
    assert Image.open(tmp_path / "curves.png").format == "PNG"


def saved(path, *layers, shape=(28, 28)):
    keras.Sequential([keras.Input(shape), keras.layers.Flatten(), *layers]).save(path)
    return path


@on("torch")
def test_model_file_with_logits_or_probabilities_gives_one_result(command, tmp_path):
    losses = []
    for activation, shape in ((None, (28, 28, 1)), ("softmax", (28, 28))):
        keras.utils.set_random_seed(0)
        path = saved(tmp_path / "m.keras", keras.layers.Dense(10, activation), shape=shape)
        command(f"compare --model {path} --optimizers keras.adamw {SMALL}")
        losses.append(float(rows_of(tmp_path / "curves.csv")[0]["loss"]))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@on("torch")
def test_model_file_that_does_not_fit_is_named(command, tmp_path):
    dense = keras.layers.Dense
    (tmp_path / "cut.keras").write_bytes(saved(tmp_path / "a.keras", dense(3)).read_bytes()[:900])
    for path, message in (
        (saved(tmp_path / "a.keras", dense(3)), "10 classes"),
        (saved(tmp_path / "b.keras", dense(10), shape=(5,)), "examples of shape (5,)"),
        (saved(tmp_path / "c.keras", keras.layers.Rescaling(1 / 255), dense(10)), "--pixels"),
        (tmp_path / "d.keras", "does not exist"),
        (tmp_path / "cut.keras", "not a whole .keras file"),
        ("a.keras --mixed-precision", "keeps its own dtypes"),
        ("lenet --optimizers sgd:learning_rate=1 --learning-rate 2", "not both"),
        ("lenet --optimizers sgd:weight_decay=1 --weight-decay 2", "not both"),
    ):
        assert message in command(f"compare --model {path}", status=2).err
    command(f"compare --model {tmp_path}/c.keras --pixels 0-255 {SMALL}")
    assert data.load(pixels="0-255").arrays()[0][0].max() == 255


@on("torch")
@pytest.mark.parametrize("name", protocols.PROTOCOLS)
def test_reproduce(name, command, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(models, "by_name", lambda x: asked.append(x) or models.mlp)
    images = np.random.default_rng(0).integers(256, size=(4, 12, 12, 3), dtype="uint8")
    labels = np.arange(4) % 2
    np.savez(tmp_path / "x.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    output = command(f"reproduce {name} --data {tmp_path}/x.npz --epochs 1").out
    protocol = protocols.PROTOCOLS[name]
    assert asked == [protocol.model]
    assert f"SHORTENED: 1 of {protocol.epochs} epochs" in output
    for figure in protocol.figures:
        assert all(f"[paper: {value}]" in output for value in figure.paper.values())
    runs = [json.loads(path.read_text()) for path in (tmp_path / "runs").iterdir()]
    assert len(runs) == 3 + len(protocol.thresholds) + len(protocol.controls)
    assert {"Momentum", "SSM.from_paper", "SSM", *protocol.controls} <= {x["label"] for x in runs}
    assert {run["settings"]["data"]["augment"] for run in runs} == {name != "mnist"}


@on("torch")
def test_reproduce_takes_other_optimizers_through_the_same_drops():
    chosen = ["momentum", "momentum:learning_rate=0.02", "adam", "ssm.from_paper:threshold=40"]
    field = reproduce.contestants(protocols.PROTOCOLS["cifar100"], 15, 10, chosen)
    rates = {label: [float(copying.rate_of(x)(t)) for t in (99, 100)] for label, x in field.items()}
    assert rates == {
        "Momentum": pytest.approx([0.1, 0.01]),
        "Momentum:learning_rate=0.02": pytest.approx([0.02, 0.002]),
        "Adam": pytest.approx([0.001, 0.0001]),
        protocols.with_threshold(40): pytest.approx([0.1, 0.01]),
    }
    assert field[protocols.with_threshold(40)].curvature == "secant"
    usual = reproduce.contestants(protocols.PROTOCOLS["cifar10-resnet"], 22, 10)
    assert copying.rate_of(usual["EigenSSM"]) == copying.rate_of(keras_ssm.EigenSSM())


@on("torch")
def test_prices_from_a_csv_or_an_npz_file_are_learnt_in_their_own_unit(command, tmp_path):
    x = np.random.default_rng(0).uniform(50, 300, (200, 2))
    y = (x @ [1000, -200]).round()
    np.savetxt(tmp_path / "x.csv", np.c_[x, y], delimiter=",", header="a,b,Price", comments="")
    np.savez(tmp_path / "x.npz", x_train=x[:160], y_train=y[:160], x_test=x[160:], y_test=y[160:])
    for source in ("x.csv --target price", "x.npz"):
        output = command(
            f"compare --data {tmp_path}/{source} --optimizers ssm --seeds 1 --epochs 9"
        )
        (row,) = rows_of(tmp_path / "summary.csv")
        assert "Regression on targets from" in output.out
        assert float(row["baseline"]) == pytest.approx(y.std(), rel=0.2)
        assert 100 < float(row["median"]) < y.std() / 3


@on("torch")
def test_neither_the_origin_nor_the_unit_of_the_targets_matters(command, tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (100, 2))
    y, errors = x @ [100, 49], []
    for origin, unit in ((0, 1), (1.7e9, 1), (0, 1e-11)):
        table = np.c_[x, origin + unit * y]
        np.savetxt(tmp_path / "x.csv", table, delimiter=",", header="a,b,y", comments="")
        words = f"compare --data {tmp_path}/x.csv --target y --optimizers sgd --seeds 1 --epochs 3"
        command(words)
        errors.append(float(rows_of(tmp_path / "summary.csv")[0]["median"]) / unit)
        if origin:
            path = saved(tmp_path / "m.keras", keras.layers.Dense(1), shape=(2,))
            assert "near 1.7e+09" in command(f"{words} --model {path}", status=2).err
    assert errors == pytest.approx([errors[0]] * 3, rel=1e-4)


@on("torch")
def test_model_file_with_an_output_for_each_stored_label_keeps_them(tmp_path):
    x, y = np.ones((6, 28, 28), "uint8"), np.array([3, 5] * 3)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    loaded = data.load(tmp_path / "x.npz")
    for units, labels in ((10, {3, 5}), (2, {0, 1})):
        path = saved(tmp_path / "m.keras", keras.layers.Dense(units))
        assert set(choice.choose(str(path), loaded, False).data.train.y) == labels


@on("torch")
@pytest.mark.parametrize(
    "words",
    [
        "surface saddle --steps 100000000000",
        "reproduce rosenbrock --epochs 100000000000",
        "reproduce mnist --seeds 100000000000",
        "compare --model resnet9998",
    ],
)
def test_counts_past_their_limits_are_refused(words, command):
    assert "must be at most" in command(words, status=2).err


@on("torch")
def test_size_that_the_model_cannot_take_is_refused_before_the_images_are_read(command, tmp_path):
    assert "first dense layer" in command(f"compare --data {tmp_path} --image-size 2048", 2).err


def test_backend_that_runs_out_of_memory_gives_a_message(command, monkeypatch):
    monkeypatch.setattr(commands, "compare", lambda _: numpy(keras.ops.ones([2**15] * 4)))
    assert "Out of memory. Use smaller batches" in command("compare", status=2).err
    monkeypatch.setattr(commands, "compare", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command("compare")


@on("torch")
@pytest.mark.parametrize(("epochs", "first", "second"), [(220, 1000, 2000), (11, 50, 100)])
def test_shortening_scales_the_rate_schedule(epochs, first, second):
    protocol = protocols.PROTOCOLS["cifar10-resnet"]
    schedule = reproduce.rate_schedule(protocol, epochs, steps_per_epoch=10)
    rates = [numpy(schedule(step)) for step in (first - 1, first, second - 1, second)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.0001])
    assert protocol.figures_at(epochs)[1].title == f"test, epochs {first // 10 + 1}-{epochs}"


@on("torch")
def test_a_short_run_at_a_constant_rate_keeps_the_epochs_of_the_figures():
    titles = [figure.title for figure in protocols.PROTOCOLS["mnist"].figures_at(12)]
    assert titles == ["test, epoch 6", "test, epoch 7", "test, epochs 11-12"]
    titles = [figure.title for figure in protocols.PROTOCOLS["thresholds"].figures_at(2)]
    assert titles == ["test, epochs 1-2", "test, epoch 2"]


@on("torch")
@pytest.mark.parametrize("name", functions.SURFACES)
def test_surface_gradient_matches_finite_differences(name):
    surface, point = functions.SURFACES[name], np.array([0.3, -0.7])
    sides = [[surface.height(*(point + s * 1e-6 * axis)) for axis in np.eye(2)] for s in (1, -1)]
    assert_close([surface.gradient(point)], [np.subtract(*sides) / 2e-6], 1e-6)
    assert not surface.minimum or surface.height(*surface.minimum) == 0


@on("torch")
def test_trail_and_its_drops_match_the_reference():
    surface = functions.SURFACES["rosenbrock"]
    trail = trails.trace(surface, keras_ssm.SSM(0.001, threshold=30), 20)
    oracles = [reference("SSM-history", x, threshold=30) for x in surface.start]
    for point in trail.points[1:]:
        gradient = surface.gradient(np.array([x.weight for x in oracles]))
        assert_close(
            [point], [[x.step(g, 0.001) for x, g in zip(oracles, gradient, strict=True)]], 1e-3
        )
    dropped = [[(radius <= 30).any() for radius in x.radii] for x in oracles]
    assert trail.dropped[:-1].T.tolist() == dropped
    assert 0 < trail.dropped.mean() < 1


@on("torch")
def test_surface_writes_a_gif_and_survives_an_overflow(command, tmp_path):
    output = command("surface beale --optimizers ssm sgd:learning_rate=9 --steps 5 --gif").out
    assert "diverged" in output
    assert Image.open(tmp_path / "beale.gif").n_frames > 1
    assert [row["step"] for row in rows_of(tmp_path / "beale.csv")][:6] == list("012345")


@on("torch")
def test_rosenbrock_gives_momentums_rebound_and_final_height(command, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "write", lambda *_: None)
    command("reproduce rosenbrock")
    point, velocity, heights = np.array([1.0, 0.0]), 0, [100.0]
    for _ in range(20):
        x, y = point
        gradient = np.array([2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)])
        point = point - (velocity := 0.9 * velocity + 0.001 * gradient)
        heights.append((1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2)
    rebound = max(height - min(heights[: i + 1]) for i, height in enumerate(heights))
    cell = rows_of(tmp_path / "summary.csv")[0]["rate 0.001"]
    assert list(map(float, cell.split("/"))) == pytest.approx([rebound, heights[-1]], rel=1e-3)
