"""What is timed, against what, and how the times become a table."""

import dataclasses
import functools
import gc
import importlib.util
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm import checks, optimizers
from keras_ssm.callbacks import SwitchMonitor
from keras_ssm.experiments import models, records, report
from keras_ssm.experiments.models import networks
from keras_ssm.experiments.speed import steppers
from keras_ssm.experiments.speed.steppers import Problem, Stepper

Named = tuple[str, dict[str, Any]]
OURS, KERAS = "keras_ssm", "Keras"
FIT_BATCH = 32


@dataclasses.dataclass(frozen=True)
class Entry:
    """One of our optimizers, and its peer in Keras, optax and torch.optim."""

    ours: Named
    keras: Named
    optax: Named
    torch: Named


_MOMENTUM = {"momentum": 0.9}
_NESTEROV = {"momentum": 0.9, "nesterov": True}
_MOMENTUM_PEERS = (("SGD", _MOMENTUM), ("sgd", _MOMENTUM), ("SGD", _MOMENTUM))
_ADAM_PEERS: tuple[Named, Named, Named] = (("Adam", {}), ("adam", {}), ("Adam", {}))
ENTRIES = {
    "ssm": Entry(("SSM", {}), *_MOMENTUM_PEERS),
    "ssm-gradient": Entry(("SSM", {"curvature": "gradient"}), *_ADAM_PEERS),
    "ssm-secant": Entry(("SSM", {"curvature": "secant"}), *_ADAM_PEERS),
    "momentum": Entry(("Momentum", {}), *_MOMENTUM_PEERS),
    "nag": Entry(("NAG", {}), ("SGD", _NESTEROV), ("sgd", _NESTEROV), ("SGD", _NESTEROV)),
    **{
        name.lower(): Entry((name, {}), (name, {}), (name.lower(), {}), (name, {}))
        for name in ("SGD", "Adagrad", "RMSprop", "Adadelta", "Adam")
    },
    "nadam": Entry(("NAdam", {}), ("Nadam", {}), ("nadam", {}), ("NAdam", {})),
}


def _transformer(width: int, blocks: int) -> list[tuple[int, ...]]:
    matrices = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    return [*matrices, (4 * width,), (width,)] * blocks


def problem(size: str) -> Problem:
    """Return the weights' shapes and the gradients for one of the sizes of `keras-ssm speed`."""
    random = np.random.default_rng(0)

    def gradient(shape: tuple[int, ...]) -> np.ndarray:
        # At this scale the default switch drops a few percent, as it does in training.
        return 0.0015 * random.standard_normal(shape, "float32")

    if size.startswith("rows-"):
        count = {"rows-1k": 1_000, "rows-100k": 100_000}[size]
        rows = random.integers(1_000_000, size=count, dtype="int32")
        return Problem([(1_000_000, 32)], [gradient((count, 32))], rows)
    shapes = {
        "resnet20": lambda: [tuple(x.shape) for x in models.resnet().trainable_weights],
        "25m": lambda: _transformer(512, 8),
        "250m": lambda: _transformer(1024, 20),
        "1000-variables": lambda: _transformer(64, 125),
    }[size]()
    return Problem(shapes, list(map(gradient, shapes)))


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, np.ndarray]:
    """Give everyone a turn in each round, in rotating order, and return the times they report."""
    names, times = list(turns), {name: np.zeros(rounds) for name in turns}
    for i in range(rounds):
        for name in np.roll(names, i):
            times[name][i] = turns[name]()
    return times


def ratio(ours: np.ndarray, theirs: np.ndarray) -> dict[str, float]:
    """Return the median and the quartiles of the ratios within rounds."""
    low, median, high = np.quantile(ours / theirs, [0.25, 0.5, 0.75]).round(3).tolist()
    return {"ratio": median, "ratio_q1": low, "ratio_q3": high}


def _seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _turn(stepper: Stepper) -> float:
    """Time steps for 20 ms or more, after one in which the last library's threads go idle."""
    repeats = math.ceil(0.02 / _seconds(stepper.step))
    return float(np.median([_seconds(stepper.step) for _ in range(repeats)]))


def _contestants(entry: Entry, task: Problem, mode: str, others: bool) -> dict[str, Stepper]:
    def build(module: Any, named: Named) -> Stepper:
        return steppers.with_keras(getattr(module, named[0])(**named[1]), task, mode)

    found: dict[str, Stepper | None] = {
        OURS: build(optimizers, entry.ours),
        KERAS: build(keras.optimizers, entry.keras),
    }
    if others and importlib.util.find_spec("optax"):
        found["optax"] = steppers.with_optax(*entry.optax, task)
    if others and importlib.util.find_spec("torch"):
        name, arguments = entry.torch
        for form in ("foreach", "fused"):
            found[f"torch {form}"] = steppers.with_torch(name, arguments | {form: True}, task)
    return {name: stepper for name, stepper in found.items() if stepper}


def _first_steps(field: Mapping[str, Stepper]) -> dict[str, float]:
    """Time each first step. Keras's Adadelta, for one, cannot take sparse rows under XLA."""
    seconds = {}
    for who, stepper in field.items():
        try:
            seconds[who] = _seconds(stepper.step)
        except Exception as error:
            if who in (OURS, "copy"):
                raise
            print(f"  {who} is left out: it raised {type(error).__name__}", file=sys.stderr)
    return seconds


def _updates(size: str, names: Sequence[str], rounds: int, others: bool) -> Iterator[report.Row]:
    task = problem(size)
    dense = task.rows is None
    # Five copies of the largest problem would not fit in memory.
    others = others and size in ("resnet20", "25m")
    copy = {"copy": steppers.copier(task)} if dense else {}
    for mode in steppers.modes():
        for name in names:
            print(f"{size}, {mode}: {name}", file=sys.stderr, flush=True)
            field = _contestants(ENTRIES[name], task, mode, others)
            first = _first_steps(field | copy)
            field = {who: stepper for who, stepper in field.items() if who in first}
            turns = {who: functools.partial(_turn, x) for who, x in (field | copy).items()}
            times = interleave(turns, rounds)
            for who, stepper in field.items():
                seconds, state = float(np.median(times[who])), stepper.state_bytes() / task.size
                # An update must read the gradient, and read and write the weight and its state.
                copies = (12 + 2 * state) / 8
                share = np.median(copies * times["copy"] / times[who]) if dense else math.nan
                yield _row(size, mode, name, who, seconds, ratio(times[OURS], times[who])) | {
                    "ns_per_weight": round(1e9 * seconds / task.size, 3),
                    "first_step_s": round(first[who], 2),
                    "state_bytes_per_weight": round(state, 1),
                    "peak_extra_mb": round(stepper.peak_bytes() / 1e6, 1),
                    "bandwidth_share": round(float(share), 2),
                }
            del field, turns, stepper
            gc.collect()


class _Clock(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for the device.
        self.ends.append(time.perf_counter())


def _fit_turn(model: keras.Model, data: tuple[np.ndarray, np.ndarray]) -> float:
    clock = _Clock()
    model.fit(*data, batch_size=FIT_BATCH, verbose=0, callbacks=[clock])
    return float(np.median(np.diff(clock.ends)))


def _fits(rounds: int) -> Iterator[report.Row]:
    random = np.random.default_rng(0)
    count = 4 * FIT_BATCH
    data = random.standard_normal((count, 32, 32, 3), "float32"), random.integers(10, size=count)
    for mode in steppers.modes():
        print(f"fit, {mode}: ssm", file=sys.stderr, flush=True)
        field = {
            OURS: optimizers.SSM(0.01),
            KERAS: keras.optimizers.SGD(0.01, 0.9),
            "SwitchMonitor on": optimizers.SSM(0.01),
        }
        turns = {}
        for who, optimizer in field.items():
            keras.utils.set_random_seed(0)
            model = models.resnet()
            model.compile(optimizer, networks.LOGITS, jit_compile=mode == "xla")
            turns[who] = functools.partial(_fit_turn, model, data)
        monitor = SwitchMonitor()  # It stays on the last model, which then compiles only once.
        monitor.set_model(model)
        monitor.on_train_begin()
        first = {who: _seconds(turn) for who, turn in turns.items()}
        times = interleave(turns, rounds)
        for who in field:
            row = _row(
                "fit", mode, "ssm", who, np.median(times[who]), ratio(times[OURS], times[who])
            )
            yield row | {"first_step_s": round(first[who], 2)}


def _row(
    size: str, mode: str, name: str, who: str, seconds: Any, ratios: dict[str, float]
) -> dict[str, Any]:
    labels = {"backend": keras.config.backend(), "mode": mode, "size": size, "optimizer": name}
    details = ("ns_per_weight", "first_step_s", "state_bytes_per_weight", "peak_extra_mb")
    return {
        **labels,
        "library": who,
        "ms": round(1e3 * float(seconds), 3),
        **ratios,
        **dict.fromkeys((*details, "bandwidth_share"), math.nan),
    }


def run(sizes: Sequence[str], names: Sequence[str], rounds: int, others: bool, out: Path) -> str:
    """Time the optimizers, write `speed.csv`, and return the table."""
    checks.integer("rounds", rounds, 1)
    if keras.config.backend() != "tensorflow" and any(x.startswith("rows-") for x in sizes):
        raise ValueError("The sizes rows-1k and rows-100k need the tensorflow backend.")
    out.mkdir(parents=True, exist_ok=True)
    rows: list[report.Row] = []
    for size in sizes:
        chosen = names or (list(ENTRIES) if size in ("25m", "rows-1k", "rows-100k") else ["ssm"])
        rows += _fits(rounds) if size == "fit" else _updates(size, chosen, rounds, others)
        report.write_csv(out / "speed.csv", rows)
    software = ", ".join(f"{name} {version}" for name, version in records.versions().items())
    machine = f"{steppers.device()} on {platform.machine()} with {os.cpu_count()} cores"
    return f"{machine}; {software}\n\n{report.table(list(map(_for_reading, rows)))}"


def _for_reading(row: report.Row) -> report.Row:
    spread = f"{row['ratio']:.2f} ({row['ratio_q1']:.2f}-{row['ratio_q3']:.2f})"
    columns = {
        **{key: row[key] for key in ("size", "mode", "optimizer", "library", "ms")},
        "ours / this": "" if row["library"] == OURS else spread,
        "ns/weight": row["ns_per_weight"],
        "first step s": row["first_step_s"],
        "state B/weight": row["state_bytes_per_weight"],
        "peak extra MB": row["peak_extra_mb"],
        "of copy bandwidth": row["bandwidth_share"],
    }
    return {key: "" if value != value else value for key, value in columns.items()}
