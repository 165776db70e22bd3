"""Run records on disk: one JSON file for each run, named by a hash of its settings."""

import contextlib
import dataclasses
import hashlib
import importlib
import json
import os
import platform
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np

from keras_ssm import __version__

FORMAT = 1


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
            final accuracy is no better than always answering the most common class).
    """

    label: str
    settings: dict[str, Any]
    versions: list[dict[str, str]] = dataclasses.field(default_factory=list)
    epochs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    status: str = "running"

    def curve(self, key: str = "score") -> np.ndarray:
        """Return one value for each planned epoch, and NaN after a divergence."""
        values = [epoch[key] for epoch in self.epochs]
        return np.array(values + [None] * (self.settings["epochs"] - len(values)), float)

    @property
    def rate(self) -> float | str:
        """The learning rate, or the word `schedule`."""
        rate = self.settings["optimizer"].get("learning_rate")
        return float(f"{rate:.6g}") if isinstance(rate, float) else "schedule"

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


def take_format(fields: dict[str, Any], latest: int) -> None:
    """Remove the format number from `fields`, and raise if it is above `latest`."""
    if (version := fields.pop("format")) > latest:
        raise ValueError(f"it has format {version}, which needs a later keras_ssm")


def read(path: Path) -> Record:
    """Open a record."""
    with reading(path, "run") as text:
        take_format(fields := json.loads(text), FORMAT)
        return Record(**fields)


class Files:
    """The record of one run and, while it is unfinished, the state after its last epoch."""

    def __init__(self, folder: Path, record: Record) -> None:
        label = slug(record.label)[:40]
        self._fresh = record
        self.path = folder / f"{label}-seed{record.settings['seed']}-{digest(record.settings)}.json"

    def open(self) -> Record:
        """Return the stored record, or a new one."""
        if not self.path.exists():
            return self._fresh
        record = read(self.path)
        if digest(record.settings) != digest(self._fresh.settings):
            raise ValueError(f"{self.path} holds other settings than its name says. Move it away.")
        return dataclasses.replace(record, label=self._fresh.label)

    def state(self, record: Record) -> list[np.ndarray]:
        """Return the values of all variables after the record's last epoch."""
        path = self._state_path(len(record.epochs))
        try:
            with np.load(path, allow_pickle=False) as file:
                return [file[f"arr_{i}"] for i in range(len(file.files))]
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"The unfinished run {self.path} cannot continue without {path.name}: {error}. "
                "Delete the record to start that run again."
            ) from error

    def save(self, record: Record, state: Sequence[np.ndarray]) -> None:
        """Store an epoch. Wherever a kill strikes, the record on disk has its state beside it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        epoch = len(record.epochs)
        if record.status == "running":
            replace(self._state_path(epoch), lambda file: np.savez(file, *state))
        text = json.dumps({"format": FORMAT} | dataclasses.asdict(record), indent=1)
        replace(self.path, lambda file: file.write(f"{text}\n".encode()))
        self._state_path(epoch - 1).unlink(missing_ok=True)

    def _state_path(self, epoch: int) -> Path:
        return self.path.with_suffix(f".epoch{epoch}.npz")


def replace(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Write a file so that it is never found half written."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
