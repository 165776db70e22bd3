"""Study records on disk: one file of JSON lines for each workload and optimizer.

The first line holds `format`, `workload`, `optimizer` and `settings`, and each further line is a
`Run`. Format 1 lacks `cpu_seconds`. The file is named by a hash of the settings, so that changed
ones start afresh.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from keras_ssm.experiments import records

FORMAT = 2


@dataclasses.dataclass(frozen=True)
class Run:
    """One training run.

    Attributes:
        stage: `sweep` is scored on validation, `tuned` and `default` on the test split.
        errors: At even intervals, or the last alone. None if it blew up.
        diverged: Whether it blew up, or ended no better than the best constant answer.
        dropped: The share of momentum dropped, where that was measured or set.
        versions: The software that ran it.
        cpu_seconds: The processor time of its steps, without compiling and scoring.
    """

    stage: str
    rate: float
    seed: int
    errors: list[float | None]
    diverged: bool
    dropped: float | None
    seconds: float
    versions: str
    cpu_seconds: float | None = None

    @property
    def error(self) -> float:
        """The last error, which is infinite after a divergence."""
        last = self.errors[-1]
        return math.inf if self.diverged or last is None else last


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

    @property
    def sweep(self) -> dict[float, list[Run]]:
        """The sweep's runs for each rate, without the rates that only the first seed tried."""
        found = self.by_rate("sweep")
        most = max(map(len, found.values()), default=0)
        return {rate: runs for rate, runs in found.items() if len(runs) == most}

    def by_rate(self, stage: str) -> dict[float, list[Run]]:
        """Return the runs of a stage for each rate, from the lowest."""
        runs = self.stage(stage)
        return {r: [x for x in runs if x.rate == r] for r in sorted({x.rate for x in runs})}


Records = Mapping[str, Mapping[str, StudyRecord]]  # By workload, then by optimizer.
