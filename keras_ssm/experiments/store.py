"""A folder of runs: records found by their settings, and the state of unfinished ones."""

import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_ssm import __version__
from keras_ssm.experiments import records
from keras_ssm.experiments.records import Record

_KEPT_STATES = 2


class Store:
    """The runs in `folder`. Labels and file names are for people, and decide nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._found: dict[str, tuple[Path, Record]] = {}
        for path in sorted(folder.glob("*.json")):
            try:
                record = records.read(path)
            except ValueError:  # `open` reports it if it stands in the way of a run.
                continue
            key = records.digest(record.settings)
            if key not in self._found or len(record.epochs) > len(self._found[key][1].epochs):
                self._found[key] = path, record

    def open(self, label: str, settings: dict[str, Any]) -> "Files":
        """Return the files of the run with these settings, which may be yet to be written."""
        if (key := records.digest(settings)) in self._found and self._found[key][0].exists():
            path = self._found[key][0]
            record = records.read(path)
            record.label = label
            return Files(path, record)
        # With the format in the hash, no name of format 1 can stand for other settings.
        name = records.digest([records.FORMAT, settings])
        path = self.folder / f"{records.slug(label)[:40]}-seed{settings['seed']}-{name}.json"
        if path.exists():
            records.read(path)
            raise ValueError(f"{path} holds other settings than its name says. Move it away.")
        record = Record(label, settings, [records.versions()])
        for old_path, old in self._found.values():
            if why := _superseded(old, record):
                print(f"{label} starts again: {old_path} {why}", file=sys.stderr)
        self._found[key] = path, record
        return Files(path, record)


def _superseded(old: Record, new: Record) -> str | None:
    """Describe `old` if it is the same run as `new`, but for what a release has changed."""
    then, now = old.settings["optimizer"], new.settings["optimizer"]
    release = (old.versions or [{}])[0].get("keras_ssm")
    if (
        not old.epochs
        or records.digest(old.settings | {"optimizer": now}) != records.digest(new.settings)
        or (then["class"], old.rate, old.decay) != (now["class"], new.rate, new.decay)
        or (release, then.get("rule_versions")) == (__version__, now.get("rule_versions"))
    ):
        return None
    changed = [f"{x}={then.get(x)}" for x in sorted(then | now) if then.get(x) != now.get(x)]
    return (
        f"is from keras_ssm {release}, and took other steps ({', '.join(changed)}). It stays as "
        f"it is: {old.status}, with the score {old.epochs[-1]['score']} in epoch {len(old.epochs)}."
    )


class Files:
    """The record of one run and, while it is unfinished, the state after its last two epochs."""

    def __init__(self, path: Path, record: Record) -> None:
        self.path, self.record = path, record

    def state(self, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray] | None:
        """Return the latest whole state, and take the record back to its epoch, or to the start."""
        epochs = self.record.epochs
        while epochs:
            path = self._state_path(len(epochs))
            try:
                with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                    state = [file[f"arr_{i}"] for i in range(len(file.files))]
                # State from before the rules had model slots lacks these scalars, which come last.
                if [x.shape for x in state] + [()] * (len(shapes) - len(state)) == list(shapes):
                    return state
                raise ValueError("it holds other variables")
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                if path.exists():
                    print(
                        f"{path} is not whole ({error}), so that epoch is redone.", file=sys.stderr
                    )
            epochs.pop()
        return None

    def save(self, state: Sequence[np.ndarray] | None) -> None:
        """Store an epoch. Wherever a kill strikes, the record on disk has its state beside it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        epoch, kept = len(self.record.epochs), []
        if self.record.status == "running" and state is not None:
            records.replace(self._state_path(epoch), lambda file: np.savez(file, *state))
            kept = [self._state_path(epoch - back) for back in range(_KEPT_STATES)]
        records.write(self.path, self.record)
        for path in set(self.path.parent.glob(f"{self.path.stem}.epoch*.npz")) - set(kept):
            path.unlink()

    def _state_path(self, epoch: int) -> Path:
        return self.path.with_suffix(f".epoch{epoch}.npz")
