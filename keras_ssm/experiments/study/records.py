"""Study records on disk: one file of JSON lines for each workload and optimizer.

The first line holds `format`, `workload`, `optimizer` and `settings`, and each further line is a
`Run`. Format 1 lacks `cpu_seconds`, and formats 1 and 2 lack `decay`. The file is named
by a hash of the settings, so that changed ones start afresh.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from keras_ssm.experiments import records

FORMAT = 3


class Setting(NamedTuple):
    """What is tuned: the peak of the rate, and AdamW's weight decay."""

    rate: float
    decay: float = 0.0

    def __str__(self) -> str:
        return f"{self.rate:.2g}" + (f", decay {self.decay:.2g}" if self.decay else "")


@dataclasses.dataclass(frozen=True)
class Run:
    """One training run.

    Attributes:
        stage: `sweep` and `validation` are scored on validation, `tuned` and `default` on the test
            split. The second of each pair is at the optimizer's defaults.
        errors: At even intervals, or the last alone. None if it blew up.
        diverged: Whether it blew up, or ended no better than the best constant answer.
        versions: The software that ran it.
        cpu_seconds: The processor time of its steps, without compiling and scoring.
        dropped: The share of momentum dropped, which some records of formats 1 and 2 hold.
    """

    stage: str
    rate: float
    seed: int
    errors: list[float | None]
    diverged: bool
    seconds: float
    versions: str
    cpu_seconds: float | None = None
    decay: float = 0.0
    dropped: float | None = None

    @property
    def setting(self) -> Setting:
        return Setting(self.rate, self.decay)

    @property
    def failed(self) -> bool:
        return self.diverged

    @property
    def error(self) -> float:
        """The last error, which is infinite after a divergence."""
        last = self.errors[-1]
        return math.inf if self.diverged or last is None else last

    score = error


@dataclasses.dataclass
class StudyRecord:
    """All runs of one optimizer on one workload."""

    workload: str
    optimizer: str
    settings: dict[str, Any]
    runs: list[Run] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Open a record."""
        with records.reading(path, "study") as text:
            head, *runs = map(json.loads, text.splitlines())
            records.take_format(head, FORMAT)
            return cls(**head, runs=[Run(**run) for run in runs])

    def path(self, folder: Path) -> Path:
        name = records.slug(f"{self.workload} {self.optimizer}")
        return folder / f"{name}-{records.digest(self.settings)}.jsonl"

    def save(self, folder: Path) -> None:
        """Replace the file in one step, so that a kill loses at most the run in progress."""
        head = dataclasses.asdict(self)
        runs = head.pop("runs")
        text = "".join(f"{json.dumps(line)}\n" for line in ({"format": FORMAT} | head, *runs))
        folder.mkdir(parents=True, exist_ok=True)
        records.replace(self.path(folder), lambda file: file.write(text.encode()))

    def stage(self, stage: str) -> list[Run]:
        """Return the runs of a stage, in the order of their seeds."""
        return sorted((run for run in self.runs if run.stage == stage), key=lambda run: run.seed)

    def by_setting(self, stage: str) -> dict[Setting, list[Run]]:
        """Return the runs of a stage for each setting that has all the seeds, from the lowest."""
        runs = self.stage(stage)
        found = {s: [x for x in runs if x.setting == s] for s in sorted({x.setting for x in runs})}
        most = max(map(len, found.values()), default=0)
        return {setting: runs for setting, runs in found.items() if len(runs) == most}

    @property
    def sweep(self) -> dict[float, list[Run]]:
        """The sweep's runs for each rate, where nothing else is tuned."""
        return {setting.rate: runs for setting, runs in self.by_setting("sweep").items()}


Records = Mapping[str, Mapping[str, StudyRecord]]  # By workload, then by optimizer.
