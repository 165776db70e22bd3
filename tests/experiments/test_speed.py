"""`keras-ssm speed`. No test here depends on a time."""

import numpy as np
import pytest
from support import on, rows_of

from keras_ssm.experiments import models
from keras_ssm.experiments.speed import sizes, steppers, timing
from keras_ssm.experiments.speed.entries import ENTRIES, OURS


def test_speed_reports_every_library(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sizes.STACKS, "25m", (128, 1))
    command("speed --sizes 25m --optimizers ssm adam --rounds 1")
    rows = rows_of(tmp_path / "speed.csv")
    libraries = ["keras_ssm", "Keras", "optax", "torch foreach", "torch fused"]
    assert [row["library"] for row in rows] == libraries * 2 * len(steppers.modes())
    assert [row["state_bytes_per_weight"] for row in rows[:10]] == ["4.0"] * 5 + ["8.0"] * 5


@pytest.mark.parametrize("name", ["ssm", "ssm-secant", "adadelta", "nadam"])
@on("jax")
def test_xla_needs_no_temporary_as_large_as_a_weight(name):
    shapes = [(256, 256)] * 2
    load = sizes.Load(shapes, [np.ones(shape, "float32") for shape in shapes])
    stepper = steppers.with_keras(ENTRIES[name].in_keras()[OURS], load, "xla")
    stepper.step()
    assert stepper.peak_bytes() < 256 * 256


@on("torch")
def test_rounds_interleave_and_ratios_are_paired():
    order = []
    turns = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    times = timing.interleave(turns, 3)
    assert "".join(order) == "abbaab"
    assert timing.ratio(times["a"], times["b"])["ratio"] == round(5 / 6, 3)
    assert timing.typical([1, 1, 7, 1, 1, 7, 9, 9, 9], period=3) == 3


@on("torch")
def test_speed_times_fit_steps(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sizes.MODELS, "resnet20", lambda: models.lenet(sizes.IMAGE))
    command("speed --sizes fit --rounds 1")
    libraries = [row["library"] for row in rows_of(tmp_path / "speed.csv")]
    assert libraries == ["keras_ssm", "Keras", "SwitchMonitor on"]
    assert "tensorflow backend" in command("speed --sizes rows-1k", status=2).err
