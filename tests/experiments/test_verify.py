"""`keras-ssm verify`, on the CPU and at a tiny size."""

import numpy as np
import pytest
from support import on

from keras_ssm import rules
from keras_ssm.experiments import entrants, models, runner
from keras_ssm.experiments.paper.protocols import PROTOCOLS
from keras_ssm.experiments.speed import benchmark, sizes
from keras_ssm.experiments.verify import agreement
from keras_ssm_cli import arguments, main


@pytest.fixture
def verify(tmp_path):
    return lambda words: main(["verify", *words.split(), "--out", str(tmp_path)])


@on("torch")
def test_every_optimizer_and_experiment_is_covered():
    kinds = {type(x) for x in entrants.parse_all(agreement.CASES).values()}
    assert kinds == set(entrants.OURS.values())
    assert set(arguments.EXPERIMENTS) == {*PROTOCOLS, "rosenbrock"}
    assert set(arguments.PAPER_DATA) == {x.data for x in PROTOCOLS.values()}


@on("torch")
def test_no_case_is_so_near_a_tie_that_another_devices_rounding_would_fail_it():
    given, random = agreement.gradients(), np.random.default_rng(1)
    for label, optimizer in entrants.parse_all(agreement.CASES).items():
        wanted = agreement.expected(optimizer, given)
        for _ in range(3):
            rounded = [x * (1 + 1e-6 * random.normal(size=x.shape)) for x in given]
            found = agreement.expected(optimizer, rounded)
            assert agreement.error(found, wanted) < agreement.TOLERANCE / 2, label


@on("tensorflow", "jax")
def test_check_runs_compiled(verify, tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "CASES", ["ssm"])
    assert verify("--cpu --stages check") == 0
    assert "| xla " in (tmp_path / "report.md").read_text()


@on("torch")
@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_wrong_optimizer_stops_the_command(factor, verify, tmp_path, monkeypatch):
    real = rules.DebiasedMeanSquare.__call__

    def wrong(rule, state, gradient, *others):
        return real(rule, state, gradient * factor, *others)

    monkeypatch.setattr(rules.DebiasedMeanSquare, "__call__", wrong)
    monkeypatch.setattr(agreement, "CASES", ["adam", "sgd"])
    with pytest.raises(SystemExit, match=r"Adam .* WRONG.*\n.*SGD .* ok"):
        verify("--cpu --stages check speed")
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


@on("torch")
def test_missing_gpu_or_data_is_refused_before_any_work(verify, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_ssm.experiments.speed.steppers.device", lambda: "cpu")
    assert verify("") == verify("--cpu --experiments cifar100 --cifar100 absent.npz") == 2
    gpu, data = capsys.readouterr().err.splitlines()
    assert ("finds no GPU" in gpu, "absent.npz" in data) == (True, True)
    assert not list(tmp_path.iterdir())


@on("torch")
def test_stopped_command_continues_where_it_was(verify, tmp_path, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(4, 12, 12, 3), dtype="uint8")
    labels = np.arange(4) % 2
    np.savez(tmp_path / "x.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    words = "--cpu --sizes resnet20 --rounds 1 --experiments cifar10-densenet --length 0.02"
    words += f" --cifar10 {tmp_path}/x.npz"
    real, epochs = runner._Training.epoch, []

    def dies_once(training, record):
        epochs.append((record.label, len(record.epochs) + 1))
        if len(epochs) == 5:
            raise KeyboardInterrupt
        real(training, record)

    monkeypatch.setattr(runner._Training, "epoch", dies_once)
    monkeypatch.setattr(models, "by_name", lambda _: models.mlp)
    monkeypatch.setitem(sizes.MODELS, "resnet20", lambda: models.mlp((4,)))
    assert verify(words) == 130
    before = (tmp_path / "report.md").read_text()
    assert before.count("| ok ") == len(agreement.CASES)
    assert "| eigenssm " in before
    monkeypatch.delattr(benchmark, "run")
    assert verify(words) == 0
    assert epochs.pop(4) == ("SSM.from_paper", 2)
    assert epochs == [(x, n) for x in ("Momentum", "SSM.from_paper", "SSM") for n in (1, 2, 3)]
    after = (tmp_path / "report.md").read_text()
    assert after.startswith(before)
    assert "SHORTENED: 3 of 150 epochs" in after
