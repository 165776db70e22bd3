"""Stored runs: those of earlier releases, and damaged ones. Never write the golden files again."""

import json
import shutil

import pytest
from stored_race import race
from support import ROOT, on

from keras_ssm.experiments import comparison, records, runner

pytestmark = on("torch")
GOLDEN = ROOT / "tests" / "golden"
THEN = {"0.1.0": "SSM:threshold=30", "0.2.0": "SSM:threshold=unguarded"}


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


@pytest.mark.parametrize(("release", "label"), THEN.items())
def test_same_command_finishes_an_earlier_default_under_its_own_name(
    release, label, tmp_path, trained
):
    result = race(killed(release, tmp_path))
    assert list(result.runs) == ["SSM", label]
    assert_as_if_never_killed(result.runs[label], release)
    new = [("SSM", seed, epoch) for seed in (0, 1) for epoch in (1, 2, 3)]
    assert trained == [*new, (label, 1, 2), (label, 1, 3)]
    assert str(race(tmp_path)) == str(result)
    assert len(trained) == 8
    assert list(race(tmp_path, learning_rates=[0.05]).runs) == ["SSM", label]
    for other in ({"batch_size": 24}, {"learning_rates": [0.01]}):
        assert list(race(tmp_path, seeds=1, **other).runs) == ["SSM"]


@pytest.mark.parametrize(("release", "label"), THEN.items())
def test_records_are_found_by_their_settings(release, label, tmp_path, trained):
    result = race(killed(release, tmp_path), {"mine": label})
    assert_as_if_never_killed(result.runs["mine"], release)
    assert trained == [("mine", 1, 2), ("mine", 1, 3)]
    assert len(list((tmp_path / "runs").iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:300], None])
def test_run_without_whole_state_goes_back_to_the_start(damage, tmp_path, trained):
    (state,) = (killed("0.1.0", tmp_path) / "runs").glob("*.npz")
    state.write_bytes(damage(state.read_bytes())) if damage else state.unlink()
    assert_as_if_never_killed(race(tmp_path, ["ssm:threshold=30"]).runs[THEN["0.1.0"]], "0.1.0")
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
