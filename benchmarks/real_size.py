"""EigenSSM against tuned rivals on larger models, through `fit`.

    python benchmarks/real_size.py language minilm minilm-lora

It needs the `hub` and `study` extras. Each run has a process and a file of its own, so the
seconds include compiling, the peak memory is that run's, and a rerun makes only what is missing.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import resource
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import keras_ssm
from keras_ssm.experiments import records, report, schedules, settings, sweeps
from keras_ssm.experiments.data import Split, shuffled_rows
from keras_ssm.experiments.speed.timing import clock
from keras_ssm.experiments.study import contenders, corpora, measures, networks
from keras_ssm.experiments.study.records import Run, Setting

MINILM = "hf://sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "hf://distilbert/distilbert-base-uncased"
CEILING, BASE_RATE = "EigenSSM, ceiling", "EigenSSM, base rate"
MEASURED = ("test", "seconds", "peak_mb", "moved")
Splits = list[tuple[Any, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A model and its data.

    Attributes:
        make: From WordNet's nouns and a number of examples, gives the model and three splits.
        rivals: The rate at which each one's search starts.
        checks: How often a run is scored.
    """

    make: Callable[[Split, int], tuple[keras.Model, Splits]]
    steps: int
    batch_size: int
    rivals: Mapping[str, float]
    decay: float
    checks: int
    metric: str
    seeds: int = 1


def language(nouns: Split, count: int) -> tuple[keras.Model, Splits]:
    """A causal transformer of 3.2 million weights, which sees each letter once."""
    parts = [corpora.prose(x.tolist()) for x in np.split(nouns.x, [150, 450])]
    parts[2] = parts[2].take(slice(count))
    return networks.language(width=256, blocks=4), [(part.x, part.y) for part in parts]


def classifier(preset: str, rank: int, nouns: Split, count: int) -> tuple[keras.Model, Splits]:
    """A pretrained encoder that names a noun's class from 16 tokens of its definition."""
    from keras_hub import models

    tokens = models.TextClassifierPreprocessor.from_preset(preset, sequence_length=16)
    model = models.TextClassifier.from_preset(
        preset, num_classes=corpora.NOUN_CLASSES, preprocessor=None
    )
    if rank:
        model.backbone.enable_lora(rank)
    parts = map(nouns.take, np.split(np.arange(3000 + count), [1000, 3000]))
    return model, [(keras.tree.map_structure(np.array, tokens(x.x.tolist())), x.y) for x in parts]


def _fine_tuning(preset: str, rank: int, rate: float) -> Problem:
    make = functools.partial(classifier, preset, rank)
    rivals = {"AdamW": rate} | ({BASE_RATE: 0.032} if rank else {CEILING: rate})
    return Problem(make, 200, 16, rivals, decay=0.01, checks=1, metric="accuracy", seeds=3)


PROBLEMS = {
    "language": Problem(
        language, 500, 64, {"AdamW": 2e-3, "Muon": 4e-3}, 0.1, checks=10, metric="loss"
    ),
    "minilm": _fine_tuning(MINILM, 0, 4e-4),
    "minilm-lora": _fine_tuning(MINILM, 8, 8e-3),
    "distilbert": _fine_tuning(DISTILBERT, 0, 1e-4),
    "distilbert-lora": _fine_tuning(DISTILBERT, 8, 2e-3),
}


def optimizer(name: str, setting: Setting, steps: int) -> keras.Optimizer:
    if name == "EigenSSM":
        return keras_ssm.EigenSSM()
    if name in (CEILING, BASE_RATE):
        return keras_ssm.EigenSSM(
            **{"learning_rate" if name == CEILING else "base_rate": setting.rate}
        )
    rate = schedules.cosine(setting.rate, steps)
    if name == "Muon":
        return contenders.muon(learning_rate=rate, weight_decay=setting.decay)
    adamw = keras.optimizers.AdamW(rate, setting.decay)
    adamw.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return adamw


def train(wordnet: Path, problem: str, name: str, setting: Setting, steps: int, seed: int) -> Any:
    """Return one run's errors on validation and test, its seconds without scoring, and more."""
    keras.utils.set_random_seed(seed)
    texts, classes = corpora.definitions(wordnet)
    chosen, nouns = PROBLEMS[problem], Split(np.array(texts), classes)
    model, (*scored, (x, y)) = chosen.make(
        nouns.take(shuffled_rows(nouns)), steps * chosen.batch_size
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer(name, setting, steps), loss, metrics=["accuracy"])
    before = [keras.ops.convert_to_numpy(weight) for weight in model.trainable_weights]
    found: dict[str, Any] = {"validation": [], "test": [], "seconds": []}
    for rows in np.split(np.random.default_rng(seed).permutation(len(y)), chosen.checks):
        part, start = Split(x, y).take(rows).parts, clock()
        model.fit(*part, chosen.batch_size, shuffle=False, verbose=0)
        found["seconds"].append(round(clock() - start, 1))
        for key, split in zip(("validation", "test"), scored, strict=True):
            score = model.evaluate(*split, 50, verbose=0, return_dict=True)[chosen.metric]
            found[key].append(round(score if chosen.metric == "loss" else 100 - 100 * score, 4))
    found["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    pairs = zip(map(keras.ops.convert_to_numpy, model.trainable_weights), before, strict=True)
    moved = sum(np.sum((new - old) ** 2, dtype=float) for new, old in pairs)
    return found | {"moved": round(float(moved / sum(old.size for old in before)) ** 0.5, 5)}


def stored(args: argparse.Namespace, problem: str, name: str, setting: Setting, seed: int) -> Any:
    """Return a run from its file, after making it if need be."""
    steps = args.steps or PROBLEMS[problem].steps
    key = {"problem": problem, "steps": steps, "seed": seed, "setting": setting}
    key["optimizer"] = settings.of_optimizer(optimizer(name, setting, steps))
    path = args.out / "runs" / f"{problem}-{records.slug(name)}-{records.digest(key)}.json"
    if not path.exists():
        with concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as pool:
            run = pool.submit(train, args.wordnet, problem, name, setting, steps, seed).result()
        text = json.dumps(key | {"versions": records.versions()} | run)
        path.parent.mkdir(parents=True, exist_ok=True)
        records.replace(path, lambda file: file.write(f"{text}\n".encode()))
    return json.loads(path.read_text())


def tuned(args: argparse.Namespace, problem: str, name: str) -> Setting:
    """Halve and double a rival's rate on validation, until the best has a worse one each side."""

    def runs_at(setting: Setting) -> list[Run]:
        errors = stored(args, problem, name, setting, 0)["validation"]
        return [Run("sweep", setting.rate, 0, errors, False, 0.0, "")]

    start = Setting(PROBLEMS[problem].rivals[name], PROBLEMS[problem].decay)
    return measures.best(measures.search(start, runs_at, decays=False))


def race(args: argparse.Namespace, problem: str, axes: Axes) -> list[report.Row]:
    """Draw each optimizer's median test error against the seconds, and return its row."""
    rivals = {name: tuned(args, problem, name) for name in PROBLEMS[problem].rivals}
    found: list[report.Row] = []
    for name, setting in ({"EigenSSM": Setting(0.0)} | rivals).items():
        runs = [
            stored(args, problem, name, setting, seed)
            for seed in range(args.seeds or PROBLEMS[problem].seeds)
        ]
        median = {key: np.median([run[key] for run in runs], axis=0) for key in MEASURED}
        label = f"{name} {setting.rate:g}" if setting.rate else name
        axes.plot(np.cumsum(median["seconds"]), median["test"], "o-", markersize=4, label=label)
        found.append(
            {
                "Run": problem,
                "Optimizer": label,
                "Test error": sweeps.show([run["test"][-1] for run in runs], False),
                "Seconds": round(median["seconds"].sum()),
                "Peak MB": round(median["peak_mb"]),
                "Moved": f"{median['moved']:.2g}",
            }
        )
    unit = "loss" if PROBLEMS[problem].metric == "loss" else "% wrong"
    axes.set(title=problem, xlabel="seconds, with compiling", ylabel=f"test {unit}")
    axes.set_xlim(0, 1.1 * axes.dataLim.x1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="lower left")
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--steps", type=int, help="a multiple of 10 (default: 500 or 200)")
    parser.add_argument("--seeds", type=int, help="default: 1 for language, and else 3")
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet/data.noun"))
    parser.add_argument("--out", type=Path, default=Path("results/real-size"))
    arguments = parser.parse_args()
    figure = Figure(figsize=(4 * len(arguments.problems), 3.4), layout="constrained")
    panels = zip(
        arguments.problems,
        figure.subplots(1, len(arguments.problems), squeeze=False)[0],
        strict=True,
    )
    print(report.table([row for panel in panels for row in race(arguments, *panel)]))
    figure.savefig(arguments.out / "seconds.png", dpi=100)
