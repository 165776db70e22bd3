"""The tuning study: its measures, its runs, its data and its published tables."""

import dataclasses
import json
import math
import sys

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import ROOT, assert_close, fit_by_hand, network, numpy, on, python, regression, rows_of

from keras_ssm.experiments import schedules, sweeps
from keras_ssm.experiments.data import Split
from keras_ssm.experiments.study import (
    contenders,
    corpora,
    measures,
    networks,
    objectives,
    race,
    training,
    trials,
    windows,
    workloads,
)
from keras_ssm.experiments.study.records import Run, Setting, StudyRecord
from keras_ssm_cli import arguments, main

pytestmark = on("jax")
CONTENDERS = contenders.CONTENDERS


def run(*errors, diverged=False):
    return Run("sweep", 0.0, 0, list(errors), diverged, 0.0, "")


def sweep(*rows):
    """Give each row of final errors a rate of 1, 2, 4 and so on. None is a divergence."""
    return {2**i: [run(x, diverged=x is None) for x in row] for i, row in enumerate(rows)}


def test_tuning_prefers_a_safe_rate_and_sets_the_target():
    found = sweep([0.5, 0.5, 0.5], [0.3, 0.2, 0.1], [0.1, 0.1, None])
    assert measures.best(found) == 2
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
    assert sweeps.share_to_target([0.9, 0.5, 0.1, 0.6], 0.4) == pytest.approx(2.25 / 4)
    assert sweeps.share_to_target([0.3, 0.2], 0.4) == 0.5
    found = {1: [run(0.6, 0.4)], 2: [run(0.1, 0.1), run(0.1, 0.1), run(0.1, None, diverged=True)]}
    assert measures.fastest(found, 0.4) == 1
    assert measures.fastest(found, 0.3) == math.inf


@pytest.mark.parametrize(
    ("ends", "rate"), [([0.9], 2), ([0.9, 0.8], 4), ([0.8, 0.9], 0.5), ([None], 0.5)]
)
def test_search_without_a_sound_run_goes_the_way_the_error_falls(ends, rate):
    found = {Setting(2**i): [run(x, diverged=True)] for i, x in enumerate(ends)}
    assert measures.untried(found, decays=False) == [Setting(rate)]


def test_schedule_warms_up_and_decays():
    assert schedules.linear(40)[[0, 1, 2, 21, 39]] == pytest.approx([0.5, 1, 1, 0.5, 1 / 38])
    assert schedules.linear(40, decay=False)[[0, 1, 39]].tolist() == [0.5, 1, 1]


@pytest.fixture
def toy(monkeypatch):
    """Make every workload a tiny regression, with three rates and two seeds of each kind."""
    split = Split(*regression())
    task = workloads.Task(
        network, objectives.Values(), split, split, Split(split.x, split.y + 0.25)
    )
    for name in workloads.WORKLOADS:
        workload = workloads.Workload(name, lambda _: task, 20, 16, windows=name == "cnn")
        monkeypatch.setitem(workloads.WORKLOADS, name, workload)
    monkeypatch.setattr(contenders, "TRIALS", 3)
    monkeypatch.setattr(trials, "VALIDATION_SEEDS", range(2))
    monkeypatch.setattr(trials, "TEST_SEEDS", range(10, 12))
    return training.Trainer(workloads.WORKLOADS["cnn"], task)


def error_of(weights, shift=0.0):
    x, y = regression()
    outputs = np.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]
    return math.sqrt(np.mean((outputs - y - shift) ** 2))


@pytest.mark.parametrize(("name", "threshold"), [("Momentum", 0.0), ("SSM", "auto")])
def test_runs_match_training_by_hand(toy, tmp_path, name, threshold):
    record = trials.Trials(toy, CONTENDERS[name], tmp_path).finish()
    best, default = measures.best(record.by_setting("sweep")), CONTENDERS[name].make()
    assert list(record.by_setting("tuned")) == [best]
    assert list(record.by_setting("default")) == [pytest.approx((float(default.learning_rate), 0))]
    assert {(x.stage == "sweep", x.seed < 10) for x in record.runs} == {
        (True, True),
        (False, False),
    }
    for found in record.runs:
        rates = found.rate * (np.ones(20) if found.stage == "default" else schedules.linear(20))
        done = fit_by_hand("SSM-auto", 20, 16, lambda t, _, x=rates: x[t], threshold=threshold)
        wanted = error_of([x.weight for x in done], 0 if found.stage == "sweep" else 0.25)
        assert found.errors[-1] == pytest.approx(wanted, abs=2e-5)


def test_eigenssm_runs_at_its_defaults_and_is_scored_at_the_weights_that_it_leaves(toy, tmp_path):
    record = trials.Trials(toy, CONTENDERS["EigenSSM"], tmp_path).finish()
    done = fit_by_hand("EigenSSM", 20, 16, lambda *_: 0.1, block=128, base_rate=0.008, beta_2=0.98)
    stages = [(x.stage, len(x.errors)) for x in record.runs]
    assert stages == [("validation", 10)] * 2 + [("default", 10)] * 2
    for found, shift in zip(record.runs[1:3], (0, 0.25), strict=True):
        wanted = error_of([x.weight for x in done], shift)
        assert found.errors[-1] == pytest.approx(wanted, abs=1e-4)


def test_search_surrounds_the_best_rate_and_decay_and_runs_keras_adamw(toy, tmp_path):
    trainer = training.Trainer(workloads.WORKLOADS["vae"], toy.task)
    best = trials.Trials(trainer, CONTENDERS["AdamW"], tmp_path).finish().stage("tuned")[0].setting
    found = StudyRecord.read(next(tmp_path.iterdir())).by_setting("sweep")
    assert best.rate > 4 * CONTENDERS["AdamW"].centre
    assert {Setting(best.rate * x, best.decay) for x in (0.5, 2)} < found.keys()
    assert len({x.decay for x in found if x.rate == best.rate}) > 1
    assert best == min(found, key=lambda x: np.median([y.error for y in found[x]]))
    strongest = max(found, key=math.prod)
    optimizer = keras.optimizers.AdamW(weight_decay=strongest.decay)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model = network(optimizer)
    for share in schedules.linear(20):
        model.optimizer.learning_rate = strongest.rate * share
        model.train_on_batch(*regression())
    assert found[strongest][0].error == pytest.approx(error_of(model.get_weights()), abs=1e-4)


def test_race_measures_against_adamws_last_error():
    def record(stage, seconds, *curves):
        runs = [Run(stage, 1, i, x, False, 0, "", seconds) for i, x in enumerate(curves)]
        earlier = "sweep" if stage == "tuned" else "validation"
        return StudyRecord("", "", {}, runs + [dataclasses.replace(x, stage=earlier) for x in runs])

    field = {
        "AdamW": record("tuned", 2.0, [0.9, 0.4], [0.9, 0.6]),
        "Muon": record("tuned", 3.0, [0.9, 0.25], [0.9, 0.25]),
        "EigenSSM": record("default", 4.0, [0.5, 0.2], [0.7, 0.2]),
    }
    row = race.tables({"cnn": field})["EigenSSM against tuned rivals"].splitlines()[-1]
    assert [x.strip() for x in row.split("|")[2:-1]] == [
        *("20.0", "50.0", "25.0", "", "-60.0% ± 86.1", "-20.0% ± 0.0", "0.62", "1.25")  # t = 4.303
    ]


def test_schedule_free_is_scored_at_the_mean_of_its_fast_weights(toy, tmp_path):
    (found, *_) = trials.Trials(toy, CONTENDERS["ScheduleFreeAdamW"], tmp_path).validate().runs
    model, fast = network(keras.optimizers.ScheduleFreeAdamW()), []
    for share in schedules.linear(20, decay=False):
        model.optimizer.learning_rate = found.rate * share
        model.train_on_batch(*regression())
        fast.append([numpy(x) for x in model.optimizer.variables[2::2]])
    means = [np.mean(values, axis=0) for values in zip(*fast, strict=True)]
    assert found.errors[-1] == pytest.approx(error_of(means), abs=2e-5)


def test_seed_fixes_the_batches_and_each_pass_sees_every_example(toy):
    rows = np.arange(16)
    task = dataclasses.replace(toy.task, train=Split(rows, rows), later=Split(rows + 16, rows))
    trainer = training.Trainer(dataclasses.replace(toy.workload, batch_size=4, turn=16), task)
    one, again, other = (np.array([x for x, _ in trainer.batches(seed)]) for seed in (1, 1, 2))
    assert (one == again).all() != (one == other).all()
    assert np.sort(one.reshape(5, 16)).tolist() == [[*rows]] * 4 + [[*(rows + 16)]]


def test_blow_up_and_collapse_both_count_as_diverged(toy, tmp_path):
    def first(centre):
        contender = dataclasses.replace(CONTENDERS["SGD"], centre=centre)
        return trials.Trials(toy, contender, tmp_path).validate().runs[0]

    blown, stuck = first(1e9), first(1e-9)
    assert (blown.diverged, blown.errors[-1], blown.error) == (True, None, math.inf)
    assert stuck.errors[-1] > regression()[1].std()
    assert stuck.diverged
    assert not first(0.1).diverged


def test_command_resumes(toy, tmp_path, capsys, monkeypatch):
    words = ["study", "--workloads", "cnn", "--out", str(tmp_path)]
    chosen = ["--optimizers", "SGD", "AdamW", "EigenSSM"]
    names = ["Momentum", "SGD", "AdamW", "EigenSSM"]
    save, saved = StudyRecord.save, []

    def stop_once(record, folder):
        save(record, folder)
        saved.append(record.runs[-1])
        if len(saved) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(StudyRecord, "save", stop_once)
    assert main(words + chosen) == 130
    assert main(words + chosen) == 0
    first = capsys.readouterr().out
    stored = [x for path in (tmp_path / "runs").iterdir() for x in StudyRecord.read(path).runs]
    assert len(saved) == len(stored)
    assert main(words + chosen) == 0
    assert (capsys.readouterr().out, len(saved)) == (first, len(stored))
    assert [row["optimizer"] for row in rows_of(tmp_path / "summary.csv")] == names
    assert {Image.open(tmp_path / x).format for x in ("rates.png", "steps.png")} == {"PNG"}

    longer = dataclasses.replace(workloads.WORKLOADS["cnn"], steps=30)
    monkeypatch.setitem(workloads.WORKLOADS, "cnn", longer)
    assert main([*words, "--optimizers", "Momentum"]) == 0
    assert len(list((tmp_path / "runs").iterdir())) == len(names) + 1


def test_bad_input_is_named_before_any_training(tmp_path, capsys, monkeypatch):
    (tmp_path / "x.txt").write_text("no nouns")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    for words, message in (
        ("--optimizers Lion", "among ['SSM'"),
        ("--workloads vae --optimizers SGD", "ones that run on ['vae']"),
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


def test_resnet_computes_what_torch_does_with_the_same_weights():
    torch.manual_seed(0)
    stored, functional = {}, torch.nn.functional

    def convolve(x, name, norm, size, stride=1):
        kernel = stored[f"{name}.weight"] = torch.randn(4, x.shape[1], size, size) / 4
        kinds = ("running_mean", "running_var", "weight", "bias")
        values = [stored.setdefault(f"{norm}.{kind}", torch.rand(4) + 0.1) for kind in kinds]
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, size // 2), *values)

    images = torch.rand(2, 32, 32, 3)
    x = (images - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = functional.max_pool2d(convolve(x.permute(0, 3, 1, 2), "conv1", "bn1", 7, 2).relu(), 3, 2, 1)
    for block in ("layer1.0", "layer1.1", "layer2.0", "layer2.1", "layer3.0", "layer3.1"):
        stride = 2 if block in ("layer2.0", "layer3.0") else 1
        y = convolve(x, f"{block}.conv1", f"{block}.bn1", 3, stride).relu()
        if stride == 2:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 1, 2)
        x = (x + convolve(y, f"{block}.conv2", f"{block}.bn2", 3)).relu()
    model = networks.resnet18({name: value.numpy() for name, value in stored.items()})
    wanted = x.mean((2, 3)).numpy() @ model.get_layer("head").get_weights()[0]
    assert_close([model.predict_on_batch(images.numpy())], [wanted], 1e-4)


def test_objectives_against_worked_examples():
    pixels, logits = np.array([[1.0, 0.0], [1.0, 1.0]]), np.log([[3.0, 1.0], [3.0, 1.0]])
    evidence, values, classes = objectives.Evidence(), objectives.Values(), objectives.Classes()
    assert evidence.error(pixels, logits, 0.5) == pytest.approx(0.5 - math.log(0.75 * 0.5))
    assert evidence.guessing_error(pixels) == pytest.approx(math.log(2), abs=1e-4)
    assert values.guessing_error(pixels) == pytest.approx(math.sqrt(0.125))
    assert classes.error(np.array([[0, 1]]), logits[None], 9.0) == 0.5
    assert objectives.Likelihood().error(np.array([0, 1]), logits, 9.0) == pytest.approx(
        -math.log(0.75 * 0.25) / 2
    )
    pairs = np.stack([np.eye(100), np.eye(100)[[1, 0, *range(2, 100)]]], axis=1)
    assert objectives.Matches().error(None, pairs, 0.0) == 0.02
    assert objectives.Matches().loss(None, pairs)[5] == pytest.approx(math.log(99 + math.e) - 1)
    assert classes.guessing_error(np.array([[2, 2], [2, 0]])) == 0.25


def test_each_letter_is_the_target_of_the_one_before():
    split = corpora.letters(["too short", "ab-cdefghijklmnopq"])
    assert split.x.tolist() == [[1, 2, 0, *range(3, 16)]]
    assert split.y.tolist() == [[2, 0, *range(3, 17)]]


def test_golden_record_opens_and_a_later_format_is_refused(tmp_path):
    golden = ROOT / "tests" / "golden" / "format-1" / "study.jsonl"
    record = StudyRecord.read(golden)
    record.save(tmp_path)
    assert StudyRecord.read(record.path(tmp_path)) == record
    added = {"cpu_seconds": None, "decay": 0.0}
    stored = [json.loads(line) | added for line in golden.read_text().splitlines()]
    assert list(map(dataclasses.asdict, record.runs)) == stored[1:]
    assert (len(record.runs), measures.best(record.sweep)) == (43, 0.1)
    (tmp_path / "later").write_text(golden.read_text().replace('"format": 1', '"format": 4'))
    with pytest.raises(ValueError, match="format 4, which needs a later"):
        StudyRecord.read(tmp_path / "later")


def test_golden_record_of_format_2_opens():
    record = StudyRecord.read(ROOT / "tests" / "golden" / "format-2" / "study.jsonl")
    assert [(x.seed, len(x.errors), x.cpu_seconds > 0) for x in record.runs] == [
        (seed, 10, True) for seed in range(10, 15)
    ]


def test_golden_record_of_format_3_keeps_its_decays():
    path = ROOT / "tests" / "golden" / "format-3" / "study.jsonl"
    stored = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    runs = StudyRecord.read(path).runs
    assert list(map(dataclasses.asdict, runs)) == stored
    assert len({run.decay for run in runs}) > 1


def test_published_tables_follow_from_the_committed_records():
    found = map(StudyRecord.read, (ROOT / "benchmarks" / "results" / "study" / "runs").iterdir())
    by_name = {(x.workload, x.optimizer): x for x in found}
    records = {
        name: {x: by_name[name, x] for x in CONTENDERS if CONTENDERS[x].enters(workload)}
        for name, workload in workloads.WORKLOADS.items()
    }
    pages = "".join((ROOT / "docs" / x).read_text("utf-8") for x in ("eigen.md", "study.md"))
    tables = race.tables(records) | windows.tables(windows.covered(records))
    for title in (
        "EigenSSM against tuned rivals",
        "Ablation",
        "SSM against momentum",
        windows.WIDTHS,
    ):
        rows = tables[title].replace(" ", "").splitlines()
        assert "\n".join(rows[2:]) in pages.replace(" ", ""), title
    assert tuple(workloads.WORKLOADS) == arguments.WORKLOADS
