"""Screen designs for the switch on the study's four open workloads. docs/study.md has the results.

    KERAS_BACKEND=jax python benchmarks/screen.py OUT.csv FASHION_MNIST DATA_NOUN DESIGN...

A design is `NAME:c=CONSTANT`, with `:momentum=0.95` or `:adam=1` to change what the switch acts on.
Each trains one seed at four rates. Runs that OUT.csv has already are skipped.
"""

import csv
import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax import numpy as jnp

from keras_ssm.experiments.study import training, workloads

SEED = 100  # The study uses other seeds.
LOWEST_RATE = {"regression": 0.00625, "cnn": 0.00625, "transformer": 0.003125}
LOWEST_RATE["fine-tuning"] = 0.003125
ADAM_RATE = 1 / 32


@dataclasses.dataclass
class View:
    """What a design may use of one tensor. It may update the scalar `memory`."""

    weight: Any
    gradient: Any
    previous: Any
    velocity: Any
    rate: Any
    count: Any
    memory: Any

    @property
    def bend(self) -> Any:
        return abs(self.gradient - self.velocity / self.rate)


def running_mean(x: View, c: Any) -> Any:
    x.memory += jnp.maximum(1 / x.count, 0.001) * (x.bend.mean() - x.memory)
    return x.bend < c * x.memory


def steered(x: View, share: Any) -> Any:
    limit = jnp.where(x.memory > 0, x.memory, 3 * x.bend.mean())
    keep = x.bend <= limit
    x.memory = limit * jnp.exp(jnp.clip(0.05 * ((1 - keep.mean()) / share - 1), -0.05, 0.2))
    return keep


def restart(x: View, c: Any) -> Any:
    lengths = jnp.linalg.norm(x.velocity) * jnp.linalg.norm(x.gradient)
    return jnp.vdot(x.velocity, x.gradient) >= -c * lengths


def fan_in(weight: Any) -> int:
    return math.prod(weight.shape[:-1] or weight.shape)


# Each returns where momentum stays.
DESIGNS: dict[str, Callable[[View, Any], Any]] = {
    "none": lambda x, c: jnp.array(True),
    "fixed": lambda x, c: (1 + x.gradient**2) ** 1.5 > c * x.bend,
    "sign": lambda x, c: x.gradient * x.velocity >= 0,
    "running-mean": running_mean,
    "row-mean": lambda x, c: x.bend <= c * x.bend.mean(axis=-1, keepdims=True),
    "steered": steered,
    "restart": restart,
    "step": lambda x, c: x.rate * x.bend < c,
    "step-gradient": lambda x, c: x.rate * abs(x.gradient - x.previous) < c,
    "step-secant": lambda x, c: x.rate * abs(x.gradient - x.previous) < c * abs(x.velocity),
    "step-weights": lambda x, c: x.rate * x.bend < c * jnp.sqrt(jnp.mean(x.weight**2) + 1e-4),
    "step-fan-in": lambda x, c: x.rate * x.bend < c / math.sqrt(fan_in(x.weight)),
}


def update(design: str, adam: bool, state: Any, grads: Any, weights: Any, rate: Any) -> Any:
    slots, t, c, momentum = state
    t, moved, kept = t + 1, [], []
    for g, weight, (u, square, previous, memory) in zip(grads, weights, slots, strict=True):
        view = View(weight, g, previous, rate * u if adam else u, rate, t, memory)
        u = momentum * jnp.where(DESIGNS[design](view, c), u, 0) + (0.1 if adam else rate) * g
        step = u
        if adam:
            square = 0.999 * square + 0.001 * g * g
            step = rate * u / (1 - 0.9**t) / (jnp.sqrt(square / (1 - 0.999**t)) + 1e-8)
        moved.append(weight - step)
        kept.append((u, square, g if design in ("step-gradient", "step-secant") else previous))
        kept[-1] += (view.memory,)
    return moved, (kept, t, c, momentum)


def screen(out: Path, trainer: training.Trainer, designs: list[str]) -> None:
    name, model = trainer.workload.name, trainer.model(SEED)
    done = {tuple(row[:3]) for row in csv.reader(out.read_text().splitlines())}
    step = functools.cache(lambda *kind: trainer.compile(functools.partial(update, *kind)))
    for text in designs:
        design, *pairs = text.split(":")
        given = {"c": 0, "momentum": 0.9, "adam": 0} | dict(pair.split("=") for pair in pairs)
        c, momentum, adam = (jnp.float32(float(value)) for value in given.values())
        zero = jnp.float32(0)
        slots = [(*[jnp.zeros(x.shape)] * 3, zero) for x in model.trainable_variables]
        for rate in (LOWEST_RATE[name] * 4**i * (ADAM_RATE if adam else 1) for i in range(4)):
            if (key := (name, text, f"{rate:g}")) not in done:
                rates = rate * training.schedule(trainer.workload.steps)
                state = slots, zero, c, momentum
                errors = trainer.run(step(design, bool(adam)), state, rates, SEED, checks=2)
                with out.open("a") as file:
                    print(*key, f"{errors[0]:.4f}", f"{errors[-1]:.4f}", sep=",", file=file)


if __name__ == "__main__":
    table, images, nouns, *chosen = sys.argv[1:]
    if not (path := Path(table)).exists():
        path.write_text("workload,design,rate,halfway_error,final_error\n")
    for workload in map(workloads.WORKLOADS.get, LOWEST_RATE):
        problem = workload.load(workloads.Sources(images, "", Path(nouns)))
        screen(path, training.Trainer(workload, problem), chosen)
