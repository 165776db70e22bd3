"""The runs of one optimizer on one workload: a search on validation, and then the test split."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_ssm.experiments import records, schedules, sweeps
from keras_ssm.experiments.settings import fingerprint, plain
from keras_ssm.experiments.study import measures
from keras_ssm.experiments.study.contenders import Contender
from keras_ssm.experiments.study.records import Run, Setting, StudyRecord
from keras_ssm.experiments.study.training import Arrays, Trainer

VALIDATION_SEEDS, TEST_SEEDS = range(3), range(10, 15)


class Trials:
    """Makes the runs that the record in `folder` lacks."""

    def __init__(self, trainer: Trainer, contender: Contender, folder: Path) -> None:
        self._trainer, self._contender, self._folder = trainer, contender, folder
        workload, optimizer = trainer.workload, plain(contender.make())
        self._default = Setting(float(f"{optimizer.pop('learning_rate'):.6g}"))
        settings = {
            "model": fingerprint(trainer.model(0)),
            "data": trainer.task.digest,
            "steps": workload.steps,
            "batch_size": workload.batch_size,
            "warm_up": schedules.WARM_UP,
            "optimizer": optimizer | ({"decay": "tuned"} if contender.decay else {}),
        }
        self._record = StudyRecord(workload.name, contender.name, settings)
        if (path := self._record.path(folder)).exists():
            self._record = StudyRecord.read(path)

    def validate(self) -> StudyRecord:
        """Return the runs on validation: a whole grid, a search, or the defaults alone."""
        contender, workload = self._contender, self._trainer.workload
        grid = [Setting(rate, contender.decay) for rate in contender.grid(workload.shift)]
        if not grid:
            found = self._runs("validation", [self._default] * contender.traced, VALIDATION_SEEDS)
        elif contender.windows and workload.windows:
            found = self._runs("sweep", grid, VALIDATION_SEEDS)
        else:
            scouted = self._search(grid[len(grid) // 2], VALIDATION_SEEDS[:1])
            found = self._search(measures.best(scouted), VALIDATION_SEEDS[: workload.sweep_seeds])
            found = self._runs("sweep", [measures.best(found)], VALIDATION_SEEDS)
        return dataclasses.replace(self._record, runs=[x for xs in found.values() for x in xs])

    def finish(self) -> StudyRecord:
        """Return those, and the runs with fresh seeds on the test split."""
        contender, workload, record = self._contender, self._trainer.workload, self.validate()
        stages = {"tuned": measures.best(record.by_setting("sweep"))} if contender.centre else {}
        if not stages or (contender.windows and workload.windows):
            stages["default"] = self._default
        seeds = TEST_SEEDS[: workload.test_seeds]
        record.runs += [self._run(*pair, seed) for pair in stages.items() for seed in seeds]
        return record

    def _search(self, start: Setting, seeds: Sequence[int]) -> dict[Setting, list[Run]]:
        def runs_at(setting: Setting) -> list[Run]:
            return self._runs("sweep", [setting], seeds)[setting]

        return measures.search(start, runs_at, decays=bool(self._contender.decay))

    def _runs(
        self, stage: str, settings: Sequence[Setting], seeds: Sequence[int]
    ) -> dict[Setting, list[Run]]:
        return {x: [self._run(stage, x, seed) for seed in seeds] for x in settings}

    def _run(self, stage: str, setting: Setting, seed: int) -> Run:
        for run in self._record.runs:
            if (run.stage, run.setting, run.seed) == (stage, setting, seed):
                return run
        run = self._train(stage, setting, seed)
        self._record.runs.append(run)
        self._record.save(self._folder)
        what = f"{self._record.workload}, {self._record.optimizer}, {stage} at {setting}"
        result = "diverged" if run.diverged else f"error {run.error:.4f}"
        print(f"{what}, seed {seed}: {result}  {run.cpu_seconds:.1f} s", file=sys.stderr)
        return run

    def _train(self, stage: str, setting: Setting, seed: int) -> Run:
        start, test = time.perf_counter(), stage in ("tuned", "default")
        contender, workload, optimizer = self._contender, self._trainer.workload, self._built(seed)
        rates = np.full(workload.steps, setting.rate)
        if stage in ("sweep", "tuned") or contender.scheduled:
            # A rival is told when the data changes, and starts its schedule again.
            lengths = np.diff([0, *filter(None, [workload.turn]), workload.steps])
            rates *= np.hstack([schedules.linear(x, not contender.schedule_free) for x in lengths])
        errors, cpu_seconds = self._trainer.run(
            self._step,
            [variable.value for variable in optimizer.variables],
            np.stack([rates, rates * setting.decay], axis=1),
            seed,
            test,
            functools.partial(self._scored, optimizer),
            curve=contender.traced or (contender.windows and workload.windows and not test),
        )
        return Run(
            stage,
            setting.rate,
            seed,
            errors=[round(error, 5) if math.isfinite(error) else None for error in errors],
            diverged=sweeps.collapsed(errors[-1], self._trainer.guessing_error(test), False),
            seconds=round(time.perf_counter() - start, 1),
            versions=", ".join(map(" ".join, records.versions().items())),
            cpu_seconds=round(cpu_seconds, 3),
            decay=setting.decay,
        )

    def _built(self, seed: int) -> Any:
        optimizer = self._contender.make()
        optimizer.build(self._trainer.model(seed).trainable_variables)
        return optimizer

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        optimizer, contender = self._built(0), self._contender

        def update(state: Arrays, grads: Arrays, weights: Arrays, setting: Any) -> Any:
            rate, shrink = setting
            if contender.centre or contender.scheduled:
                pairs = zip(optimizer.variables, state, strict=True)
                state = [
                    rate if variable is optimizer.learning_rate else x for variable, x in pairs
                ]
            if contender.decay:  # AdamW's, but as an argument, so that all decays share the code.
                weights = [x - shrink * x if x.ndim > 1 else x for x in weights]
            return optimizer.stateless_apply(state, grads, weights)

        return self._trainer.compile(update)

    def _scored(self, optimizer: Any, weights: Arrays, state: Arrays) -> Arrays:
        """Return the weights, or the average x that a schedule-free method is meant to be used at.

        Keras leaves `y = β₁x + (1−β₁)z` in the model, and keeps z in the slots named momentum.
        """
        if not self._contender.schedule_free:
            return weights
        pairs, beta = zip(optimizer.variables, state, strict=True), optimizer.beta_1
        fast = [z for variable, z in pairs if variable.name.endswith("momentum")]
        return [(y - (1 - beta) * z) / beta for y, z in zip(weights, fast, strict=True)]
