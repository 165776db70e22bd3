"""The record of a run, and its form on disk."""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np

from keras_ssm import __version__

FORMAT = 2


@dataclasses.dataclass
class Record:
    """One run of one optimizer with one seed.

    Attributes:
        label: The optimizer's name in tables.
        settings: All that decides the result.
        versions: The software that ran it. There are several entries if that changed on the way.
        epochs: For each finished epoch: `loss`, `score`, `train_loss`, `train_score` and
            `seconds`. A value that is not finite is None.
        status: `running`, `finished`, `diverged` (the loss is not finite) or `collapsed` (the
            final score is no better than the trivial baseline).
        final: The score of the model that training left, unless it is running or diverged.
    """

    label: str
    settings: dict[str, Any]
    versions: list[dict[str, str]] = dataclasses.field(default_factory=list)
    epochs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    status: str = "running"
    final: float | None = None

    def curve(self, key: str = "score") -> np.ndarray:
        """Return one value for each planned epoch, and NaN after an early end."""
        values = [epoch[key] for epoch in self.epochs]
        return np.array(values + [None] * (self.settings["epochs"] - len(values)), float)

    @property
    def rate(self) -> float | str:
        """The learning rate, the peak that was set for a schedule, or the word `schedule`."""
        rate = self.settings["optimizer"].get("learning_rate")
        if isinstance(rate, dict) and rate.get("class_name") == "Peaked":
            rate = rate["config"]["peak"]
        return float(f"{rate:.6g}") if isinstance(rate, float) else "schedule"

    @property
    def decay(self) -> float:
        """The weight decay."""
        return float(self.settings["optimizer"].get("weight_decay", 0))

    @property
    def score(self) -> float:
        """The final score, or NaN."""
        return math.nan if self.final is None else self.final

    @property
    def failed(self) -> bool:
        return self.status in ("diverged", "collapsed")


def versions() -> dict[str, str]:
    """Return the versions of the software that computes a result."""
    backend = keras.config.backend()
    own = {"keras_ssm": __version__, "keras": keras.__version__, "numpy": np.__version__}
    return (
        own
        | {backend: importlib.import_module(backend).__version__}
        | {"python": platform.python_version()}
    )


def digest(value: Any) -> str:
    """Return a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def slug(label: str) -> str:
    """Return a label in a form that suits a file name."""
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[str]:
    """Yield the text of a record, and name the file in any error from parsing it."""
    try:
        yield path.read_text(encoding="utf-8-sig")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a usable {kind} record: {error}") from error


def take_format(fields: dict[str, Any], latest: int) -> int:
    """Remove and return the format number, and raise if it is above `latest`."""
    if (version := fields.pop("format")) > latest:
        raise ValueError(f"it has format {version}, which needs a later keras_ssm")
    return int(version)


def read(path: Path) -> Record:
    """Open a record."""
    with reading(path, "run") as text:
        if take_format(fields := json.loads(text), FORMAT) > 1:
            return Record(**fields)
        record = Record(**fields)
        record.settings = json.loads(text, object_hook=_unguarded)["settings"]
        if record.status in ("finished", "collapsed"):
            record.final = record.epochs[-1]["score"]
        return record


def _unguarded(entry: dict[str, Any]) -> dict[str, Any]:
    """In format 1, "auto" had no guard. Its runs must not pass for those of today's."""
    return entry | {"threshold": "unguarded"} if entry.get("threshold") == "auto" else entry


def write(path: Path, record: Record) -> None:
    """Store a record."""
    text = json.dumps({"format": FORMAT} | dataclasses.asdict(record), indent=1)
    replace(path, lambda file: file.write(f"{text}\n".encode()))


def replace(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Write a file so that it is never found half written."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
