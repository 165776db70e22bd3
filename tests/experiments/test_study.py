"""The tuning study: its measures, its runs, its data and its published tables."""

import dataclasses
import math
import runpy
import sys

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, assert_close, fit_by_hand, network, numpy, on, python, regression, rows_of

from keras_ssm.experiments.data import Split
from keras_ssm.experiments.study import (
    contenders,
    corpora,
    measures,
    networks,
    training,
    trials,
    views,
    workloads,
)
from keras_ssm.experiments.study.sheets import Run, Sheet
from keras_ssm_cli import main

pytestmark = on("jax")
CONTENDERS = contenders.CONTENDERS


def run(*errors, diverged=False):
    return Run("sweep", 0.0, 0, list(errors), diverged, None, 0.0, "")


def sweep(*rows):
    """Give each row of final errors a rate of 1, 2, 4 and so on. None is a divergence."""
    return {2**i: [run(x, diverged=x is None) for x in row] for i, row in enumerate(rows)}


def test_tuning_prefers_a_safe_rate_and_sets_the_target():
    found = sweep([0.5, 0.5, 0.5], [0.3, 0.2, 0.1], [0.1, 0.1, None])
    assert measures.best_rate(found) == 2
    assert measures.target(found) == pytest.approx(0.22)


def test_window_ends_at_a_bad_median_and_at_one_diverged_seed():
    good, bad = [0.1, 0.2, 0.9], [0.1, 0.21, 0.21]
    found = sweep(good, bad, good, good, good, [0.1, 0.1, None], good, good)
    assert measures.window(found, 0.2) == [4, 8, 16]
    assert measures.window(found, 0.05) == []


@given(st.lists(st.sampled_from("+-"), min_size=1, max_size=11).map("".join))
def test_window_is_the_longest_row_of_good_rates(marks):
    found = measures.window(sweep(*([0.1 if x == "+" else 0.3] for x in marks)), 0.2)
    longest = max(marks.split("-"), key=len)
    assert found == [2 ** (marks.index(longest) + i) for i in range(len(longest))]


def test_time_to_the_target_is_interpolated_and_ignores_unsafe_rates():
    assert measures.share_to_target(run(0.9, 0.5, 0.1, 0.6), 0.4) == pytest.approx(2.25 / 4)
    assert measures.share_to_target(run(0.3, 0.2), 0.4) == 0.5
    found = {1: [run(0.6, 0.4)], 2: [run(0.1, 0.1), run(0.1, 0.1), run(0.1, None, diverged=True)]}
    assert measures.fastest(found, 0.4) == 1
    assert measures.fastest(found, 0.3) == math.inf


def test_schedule_warms_up_and_decays():
    assert training.schedule(40)[[0, 1, 2, 21, 39]] == pytest.approx([0.5, 1, 1, 0.5, 1 / 38])
    assert training.schedule(40, decay=False)[[0, 1, 39]].tolist() == [0.5, 1, 1]


@pytest.fixture
def toy(monkeypatch):
    """Make every workload a tiny regression, with three rates and two seeds of each kind."""
    split = Split(*regression())
    problem = workloads.Problem(network, split, split, Split(split.x, split.y + 0.25))
    for name in workloads.WORKLOADS:
        workload = workloads.Workload(name, lambda _: problem, steps=20, batch_size=16)
        monkeypatch.setitem(workloads.WORKLOADS, name, workload)
    monkeypatch.setattr(contenders, "TRIALS", 3)
    monkeypatch.setattr(trials, "SWEEP_SEEDS", range(2))
    monkeypatch.setattr(trials, "TEST_SEEDS", range(10, 12))
    return training.Trainer(workload, problem)


def error_of(weights, shift=0.0):
    x, y = regression()
    outputs = np.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
    return math.sqrt(np.mean((outputs - y - shift) ** 2))


@pytest.mark.parametrize(("name", "oracle"), [("Momentum", "Momentum"), ("SSM", "SSM-auto")])
def test_runs_match_training_by_hand(toy, tmp_path, name, oracle):
    sheet = trials.Trials(toy, CONTENDERS[name], tmp_path).finish()
    best, default = measures.best_rate(sheet.by_rate("sweep")), CONTENDERS[name].make()
    assert list(sheet.by_rate("tuned")) == [best]
    assert list(sheet.by_rate("default")) == [pytest.approx(numpy(default.learning_rate))]
    assert {(x.stage == "sweep", x.seed < 10) for x in sheet.runs} == {(True, True), (False, False)}
    for found in sheet.runs:
        rates = found.rate * (np.ones(20) if found.stage == "default" else training.schedule(20))
        done = fit_by_hand(oracle, 20, 16, lambda t, _, rates=rates: rates[t])
        wanted = error_of([x.weight for x in done], 0 if found.stage == "sweep" else 0.25)
        assert found.errors[-1] == pytest.approx(wanted, abs=2e-5)
        if (name, found.stage) == ("SSM", "sweep"):
            kept = np.concatenate([x.kept[9] for x in done])
            assert found.dropped == pytest.approx(1 - kept.mean(), abs=1e-6)


def test_schedule_free_is_scored_at_the_mean_of_its_fast_weights(toy, tmp_path):
    (found, *_) = trials.Trials(toy, CONTENDERS["ScheduleFreeAdamW"], tmp_path).sweep().runs
    model, fast = network(keras.optimizers.ScheduleFreeAdamW()), []
    for share in training.schedule(20, decay=False):
        model.optimizer.learning_rate = found.rate * share
        model.train_on_batch(*regression())
        fast.append([numpy(x) for x in model.optimizer.variables[2::2]])
    means = [np.mean(values, axis=0) for values in zip(*fast, strict=True)]
    assert found.errors[-1] == pytest.approx(error_of(means), abs=2e-5)


def test_seed_fixes_the_batches_and_each_pass_sees_every_example(toy):
    trainer = training.Trainer(dataclasses.replace(toy.workload, batch_size=4), toy.problem)
    np.testing.assert_array_equal(trainer.batches(1), trainer.batches(1))
    assert (trainer.batches(1) != trainer.batches(2)).any()
    assert (np.sort(trainer.batches(1).reshape(5, 16)) == np.arange(16)).all()


def test_blow_up_and_collapse_both_count_as_diverged(toy, tmp_path):
    def first(centre):
        contender = dataclasses.replace(CONTENDERS["SGD"], centre=centre)
        return trials.Trials(toy, contender, tmp_path).sweep().runs[0]

    blown, stuck = first(1e9), first(1e-9)
    assert (blown.diverged, blown.errors[-1], blown.error) == (True, None, math.inf)
    assert stuck.errors[-1] > regression()[1].std()
    assert stuck.diverged
    assert not first(0.1).diverged


def test_command_resumes_and_matches_the_random_drop_to_ssm(toy, tmp_path, capsys, monkeypatch):
    words = ["study", "--workloads", "cnn", "--out", str(tmp_path)]
    save, saved = Sheet.save, []

    def stop_once(sheet, folder):
        save(sheet, folder)
        saved.append(sheet.runs[-1])
        if len(saved) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Sheet, "save", stop_once)
    assert main(words) == 130
    assert main(words) == 0
    first = capsys.readouterr().out
    assert len(saved) == 10 * len(CONTENDERS)
    assert main(words) == 0
    assert (capsys.readouterr().out, len(saved)) == (first, 10 * len(CONTENDERS))
    assert [row["optimizer"] for row in rows_of(tmp_path / "summary.csv")] == list(CONTENDERS)
    assert Image.open(tmp_path / "rates.png").format == "PNG"
    sheets = {x.optimizer: x for x in map(Sheet.read, (tmp_path / "runs").iterdir())}
    for rate, runs in sheets["SSM"].by_rate("sweep").items():
        assert 0 < runs[0].dropped == sheets["Random drop"].by_rate("sweep")[rate][0].dropped

    longer = dataclasses.replace(workloads.WORKLOADS["cnn"], steps=30)
    monkeypatch.setitem(workloads.WORKLOADS, "cnn", longer)
    assert main([*words, "--optimizers", "Momentum"]) == 0
    assert len(list((tmp_path / "runs").iterdir())) == len(CONTENDERS) + 1


def test_bad_input_is_named_before_any_training(tmp_path, capsys, monkeypatch):
    (tmp_path / "x.txt").write_text("no nouns")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for words, message in (
        ("--optimizers Lion", "among ['SSM'"),
        (f"--workloads transformer --wordnet {tmp_path}/x.txt", "not WordNet's data.noun"),
        (f"--workloads transformer --wordnet {tmp_path}/none", "No such file"),
        ("--workloads resnet --cifar10 fashion_mnist_small", "images of shape (32, 32, 3)"),
        ("--workloads cnn --fashion-mnist fashion_mnist_small", "needs 8000 examples"),
        (f"--workloads fine-tuning --wordnet {nouns(tmp_path)}", 'pip install ".[study]"'),
    ):
        assert main(["study", *words.split(), "--out", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_command_starts_in_a_process_of_its_own_and_chooses_jax(monkeypatch, tmp_path):
    monkeypatch.delenv("KERAS_BACKEND", raising=False)
    words = ["-m", "keras_ssm", "study", "--optimizers", "Lion"]
    assert "among ['SSM'" in python(*words, check=False, cwd=tmp_path).stderr
    refused = python(*words, check=False, cwd=tmp_path, KERAS_BACKEND="torch")
    assert (refused.returncode, "jax for the study" in refused.stderr) == (2, True)


def nouns(folder, newline="\n"):
    lines = [
        "  1 The licence | comes first",
        '00000001 05 n 01 cat 0 000 | A small cat; "an example"  ',
        "00000002 28 n 01 day 0 000 | cats' time  ",
        "00000003 05 n 01 kitten 0 000 | a small cat  ",
    ]
    (folder / "data.noun").write_text("\n".join(lines), newline=newline)
    return folder / "data.noun"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_definitions_are_distinct_and_become_tokens(tmp_path, newline, monkeypatch):
    texts, classes = corpora.definitions(nouns(tmp_path, newline))
    assert (texts, classes.tolist()) == (["a small cat", "cats' time"], [2, 25])
    vocabulary = corpora.commonest([["cat", "a", "cat", "time", "time", "time"]], 4)
    rows = corpora.numbered(corpora.words(texts), vocabulary)
    assert rows.tolist() == [[1, 1, 3] + [0] * 9, [1, 2] + [0] * 10]
    known = dict.fromkeys(["c", "cat", "##a", "##s", "'", "t", "##i", "##im", "##e"], 0)
    monkeypatch.setattr(corpora, "_bert_vocabulary", lambda: known)
    wanted = ["[CLS]", "cat", "##s", "'", "t", "##im", "##e", "[SEP]"]
    assert corpora.word_pieces(texts[1:]) == [wanted]


def test_bert_computes_what_torch_does_with_the_same_weights():
    torch.manual_seed(0)
    width, tokens = 8, np.array([[2, 5, 3, 4] + [0] * 8, [1, 2, 3] * 4], "int32")
    tables = {"word": 6, "position": 20, "token_type": 2}
    stored = {f"embeddings.{k}_embeddings.weight": torch.randn(n, width) for k, n in tables.items()}
    words, positions, segments = stored.values()
    parts = {"embeddings.LayerNorm": torch.nn.LayerNorm(width, 1e-12)}
    blocks = [
        torch.nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, "gelu", 1e-12, True)
        for _ in range(2)
    ]
    for i, block in enumerate(blocks):
        named = {
            "attention.output.dense": block.self_attn.out_proj,
            "attention.output.LayerNorm": block.norm1,
            "intermediate.dense": block.linear1,
            "output.dense": block.linear2,
            "output.LayerNorm": block.norm2,
        }
        parts |= {f"encoder.layer.{i}.{name}": part for name, part in named.items()}
        for kind in ("weight", "bias"):
            joined = torch.nn.init.normal_(getattr(block.self_attn, f"in_proj_{kind}"), std=0.5)
            for name, value in zip(("query", "key", "value"), joined.chunk(3), strict=True):
                stored[f"encoder.layer.{i}.attention.self.{name}.{kind}"] = value
    for name, part in parts.items():
        for kind, value in part.named_parameters():
            stored[f"{name}.{kind}"] = torch.nn.init.normal_(value, std=0.5)
    x = parts["embeddings.LayerNorm"](words[tokens] + positions[:12] + segments[0])
    for block in blocks:
        x = block(x, src_key_padding_mask=torch.tensor(tokens == 0))
    means = np.array([x[0, :4].mean(0).tolist(), x[1].mean(0).tolist()])
    model = networks.bert({name: value.detach().numpy() for name, value in stored.items()})
    assert_close([numpy(model(tokens))], [means @ model.get_layer("head").get_weights()[0]], 1e-4)


def test_screened_design_is_the_one_that_ships(toy, tmp_path):
    screen = runpy.run_path(str(ROOT / "benchmarks" / "screen.py"))
    (out := tmp_path / "screen.csv").write_text("workload,design,rate,halfway_error,final_error\n")
    trainer = training.Trainer(workloads.WORKLOADS["cnn"], toy.problem)
    for _ in range(2):
        screen["screen"](out, trainer, ["step:c=0.002"])
    first, *others = rows_of(out)
    rates = float(first["rate"]) * training.schedule(20)
    done = fit_by_hand("SSM-auto", 20, 16, lambda t, _: rates[t])
    assert len(others) == 3
    assert float(first["final_error"]) == pytest.approx(error_of([x.weight for x in done]), 1e-3)


def test_golden_record_opens_and_a_later_format_is_refused(tmp_path):
    golden = ROOT / "tests" / "golden" / "format-1" / "study.jsonl"
    sheet = Sheet.read(golden)
    sheet.save(tmp_path)
    assert sheet.path(tmp_path).read_text() == golden.read_text()
    assert (len(sheet.runs), measures.best_rate(sheet.by_rate("sweep"))) == (43, 0.1)
    (tmp_path / "later").write_text(golden.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(ValueError, match="format 2, which needs a later"):
        Sheet.read(tmp_path / "later")


def test_published_tables_follow_from_the_committed_records():
    found = map(Sheet.read, (ROOT / "docs" / "results" / "study" / "runs").iterdir())
    by_name = {(x.workload, x.optimizer): x for x in found}
    sheets = {w: {name: by_name[w, name] for name in CONTENDERS} for w in workloads.WORKLOADS}
    page = (ROOT / "docs" / "study.md").read_text(encoding="utf-8")
    for title, table in views.tables(sheets).items():
        assert table in page, title
