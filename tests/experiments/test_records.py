"""Stored runs: those of earlier releases, and damaged ones. Never write the golden files again."""

import json
import re
import shutil

import keras
import pytest
from stored_race import race
from support import ROOT, on

import keras_ssm
from keras_ssm.experiments import comparison, curves, records, runner, settings

pytestmark = on("torch")
GOLDEN = ROOT / "tests" / "golden"
FIXED = "SSM:threshold=30"


@pytest.fixture
def trained(monkeypatch):
    """The label, the seed and the number of each epoch that gets trained."""
    real, epochs = runner._Training.epoch, []

    def epoch(training, record):
        epochs.append((record.label, record.settings["seed"], len(record.epochs) + 1))
        real(training, record)

    monkeypatch.setattr(runner._Training, "epoch", epoch)
    monkeypatch.setattr(comparison.Comparison, "write", lambda *_: None)
    return epochs


def killed(release, out):
    shutil.copytree(GOLDEN / f"runs-{release}" / "killed", out / "runs")
    return out


def assert_as_if_never_killed(runs, release):
    whole = sorted((GOLDEN / f"runs-{release}" / "whole").iterdir())
    for record, path in zip(runs, whole, strict=True):
        wanted = [epoch["score"] for epoch in json.loads(path.read_text())["epochs"]]
        assert [*record.curve(), record.score] == pytest.approx([*wanted, wanted[-1]], rel=1e-5)


def test_format_1_opens_whole():
    path = GOLDEN / "format-1" / "record.json"
    record, stored = records.read(path), json.loads(path.read_text())
    assert {"format": 1, **vars(record)} == stored | {"final": stored["epochs"][-1]["score"]}
    assert (record.status, record.rate, len(record.curve())) == ("collapsed", 0.1, 20)


@pytest.mark.parametrize(("release", "threshold"), [("0.1.0", 30.0), ("0.2.0", "unguarded")])
def test_run_of_an_earlier_default_starts_again_and_says_why(
    release, threshold, tmp_path, trained, capsys
):
    before = {x: x.read_bytes() for x in (killed(release, tmp_path) / "runs").iterdir()}
    assert list(race(tmp_path).runs) == ["SSM"]
    assert trained == [("SSM", seed, epoch) for seed in (0, 1) for epoch in (1, 2, 3)]
    said = [x for x in capsys.readouterr().err.splitlines() if x.startswith("SSM starts again")]
    assert len(said) == 2
    assert re.search(rf"seed1.*{release}.*threshold={threshold}.*running.* in epoch 1", said[1])
    assert before == {x: x.read_bytes() for x in before}
    old = [records.read(x) for x in sorted(before) if x.suffix == ".json"]
    assert [row["epoch"] for row in curves.rows(old)] == [1, 2, 3, 1]


def test_new_version_of_a_rule_never_reuses_a_result(tmp_path, trained, monkeypatch, capsys):
    race(tmp_path, ["momentum"], seeds=1, epochs=1)
    monkeypatch.setattr(keras_ssm.rules.Velocity, "version", 9, raising=False)
    for _ in range(2):
        race(tmp_path, ["momentum"], seeds=1, epochs=1)
    assert len(trained) == 2
    assert capsys.readouterr().err.count("took other steps (rule_versions=None)") == 1
    wrapped = keras.optimizers.LossScaleOptimizer(keras_ssm.Momentum())
    assert settings.plain(wrapped)["rule_versions"] == {"Velocity": 9}


def test_unchanged_algorithm_keeps_the_key_of_its_stored_runs():
    stored = records.read(min((GOLDEN / "runs-0.1.0" / "whole").iterdir()))
    assert settings.of_optimizer(keras_ssm.SSM(threshold=30)) == stored.settings["optimizer"]


def test_records_are_found_by_their_settings(tmp_path, trained):
    result = race(killed("0.1.0", tmp_path), {"mine": FIXED})
    assert_as_if_never_killed(result.runs["mine"], "0.1.0")
    assert trained == [("mine", 1, 2), ("mine", 1, 3)]
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:300], None])
def test_run_without_whole_state_goes_back_to_the_start(damage, tmp_path, trained):
    (state,) = (killed("0.1.0", tmp_path) / "runs").glob("*.npz")
    state.write_bytes(damage(state.read_bytes())) if damage else state.unlink()
    assert_as_if_never_killed(race(tmp_path, [FIXED]).runs[FIXED], "0.1.0")
    assert [epoch for *_, epoch in trained] == [1, 2, 3]


def test_run_goes_back_to_the_last_whole_epoch(tmp_path, trained, monkeypatch, capsys):
    wanted, real = race(None, epochs=5, seeds=1).runs["SSM"][0].curve(), runner._Training.epoch

    def dies(training, record):
        if len(record.epochs) == 3:
            raise KeyboardInterrupt
        real(training, record)

    with monkeypatch.context() as patch:
        patch.setattr(runner._Training, "epoch", dies)
        with pytest.raises(KeyboardInterrupt):
            race(tmp_path, epochs=5, seeds=1)
    _, last = sorted((tmp_path / "runs").glob("*.npz"))
    last.write_bytes(b"")
    trained.clear()
    assert race(tmp_path, epochs=5, seeds=1).runs["SSM"][0].curve().tolist() == wanted.tolist()
    assert [epoch for *_, epoch in trained] == [3, 4, 5]
    assert "epoch3.npz is not whole" in capsys.readouterr().err
    assert not list((tmp_path / "runs").glob("*.npz"))
