"""The stages of `keras-ssm verify`, and the report that they add to."""

import dataclasses
import math
import platform
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import keras

from keras_ssm.experiments import records, report
from keras_ssm.experiments.paper import reproduce, rosenbrock
from keras_ssm.experiments.paper.protocols import PROTOCOLS
from keras_ssm.experiments.speed import benchmark, steppers
from keras_ssm.experiments.speed.entries import ENTRIES
from keras_ssm.experiments.verify import agreement


class Disagreement(Exception):
    """An optimizer left its reference, so its times and races would mean nothing."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to run.

    Attributes:
        stages: Any of `check`, `speed` and `paper`.
        sizes: What `keras-ssm speed` times, in so many `rounds`.
        experiments: What `keras-ssm reproduce` runs, at `length` times the paper's epochs.
        sources: Where each of the paper's data sets is, by its name.
    """

    stages: Collection[str]
    sizes: Sequence[str]
    rounds: int
    experiments: Sequence[str]
    length: float
    sources: Mapping[str, str]
    effort: reproduce.Effort


def verify(plan: Plan, on_cpu: bool, out: Path) -> str:
    """Run the stages, keep `report.md` up to date, and return it."""
    if steppers.device() == "cpu" and not on_cpu:
        raise ValueError(
            f"The {keras.config.backend()} backend finds no GPU. Install its GPU build, choose "
            "another with KERAS_BACKEND, or pass --cpu."
        )
    trained = [x for x in plan.experiments if x in PROTOCOLS and "paper" in plan.stages]
    for protocol in {PROTOCOLS[name].data: PROTOCOLS[name] for name in trained}.values():
        reproduce.load(protocol, plan.sources[protocol.data])  # Better to fail now than in a day.
    software = ", ".join(f"{name} {version}" for name, version in records.versions().items())
    machine = f"{_device_name()}; {software}"
    out.mkdir(parents=True, exist_ok=True)
    text = f"# {machine}"
    for title, body in _sections(plan, machine, out):
        text += f"\n\n## {title}\n\n{body}"
        _write(out / "report.md", text)
    return text


def _sections(plan: Plan, machine: str, out: Path) -> Iterator[tuple[str, str]]:
    if "check" in plan.stages:
        checks = agreement.check()
        rows = [
            x._asdict() | {"error": f"{x.error:.1e}", "result": "ok" if x.passed else "WRONG"}
            for x in checks
        ]
        yield "Agreement with the float64 references", report.table(rows)
        if not all(x.passed for x in checks):
            raise Disagreement(f"{report.table(rows)}\n\nAn optimizer is wrong on {machine}.")
    for size in plan.sizes if "speed" in plan.stages else ():
        folder = out / "speed" / f"{size}-{records.digest([machine, plan.rounds])}"
        if not (table := folder / "table.md").exists():
            names = list(ENTRIES) if size == "25m" else ["ssm", "eigenssm"]
            _write(table, benchmark.run([size], names, plan.rounds, True, folder))
        yield f"Speed: {size}", table.read_text(encoding="utf-8").strip()
    for name in plan.experiments if "paper" in plan.stages else ():
        if name not in PROTOCOLS:
            yield name, rosenbrock.rosenbrock(None, out / name)
            continue
        epochs = math.ceil(round(plan.length * PROTOCOLS[name].epochs, 6))
        source = plan.sources[PROTOCOLS[name].data]
        yield name, reproduce.reproduce(name, out / name, source, (), epochs, plan.effort)


def _write(path: Path, text: str) -> None:
    records.replace(path, lambda file: file.write(f"{text}\n".encode()))


def _device_name() -> str:
    if steppers.device() == "cpu":
        return f"{platform.machine()} CPU"
    if keras.config.backend() == "tensorflow":
        import tensorflow as tf

        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        return str(details.get("device_name", "GPU"))
    if keras.config.backend() == "jax":
        import jax

        return str(jax.devices()[0].device_kind)
    import torch

    return str(torch.cuda.get_device_name())
