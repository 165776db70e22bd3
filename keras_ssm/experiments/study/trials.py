"""The runs of one optimizer on one workload: a sweep, the tuned rate, and the defaults."""

import dataclasses
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_ssm.callbacks.probe import Counts, Probe
from keras_ssm.experiments import records, sweeps
from keras_ssm.experiments.settings import fingerprint, plain
from keras_ssm.experiments.study import measures, training
from keras_ssm.experiments.study.contenders import UNGUARDED, Contender
from keras_ssm.experiments.study.records import Run, StudyRecord
from keras_ssm.experiments.study.training import Arrays, Trainer
from keras_ssm.experiments.study.workloads import LONG

SWEEP_SEEDS, TEST_SEEDS = range(3), range(10, 15)
_MOST_RATES = 60
_WATCHED_EVERY = 20  # Counting what the switch drops in every step would double the time.


class Trials:
    """Makes the runs that the record in `folder` lacks.

    Args:
        ours: Unguarded SSM's runs on this workload, for a contender that is matched to them.
    """

    def __init__(
        self, trainer: Trainer, contender: Contender, folder: Path, ours: StudyRecord | None = None
    ) -> None:
        self._trainer, self._contender, self._folder, self._ours = trainer, contender, folder, ours
        workload, optimizer = trainer.workload, plain(contender.make())
        self._default_rate = float(f"{optimizer.pop('learning_rate'):.6g}")
        settings = {
            "model": fingerprint(trainer.model(0)),
            "data": trainer.task.digest,
            "steps": workload.steps,
            "batch_size": workload.batch_size,
            "warm_up": training.WARM_UP,
            "optimizer": optimizer,
        } | ({"matched_to": records.digest(ours.settings)} if contender.matched and ours else {})
        self._record = StudyRecord(workload.name, contender.name, settings)
        if (path := self._record.path(folder)).exists():
            self._record = StudyRecord.read(path)

    def sweep(self) -> StudyRecord:
        """Return the runs on validation: the whole grid, or enough to bracket the best rate."""
        contender, workload = self._contender, self._trainer.workload
        grid, seeds = contender.grid(workload.shift), SWEEP_SEEDS[: workload.sweep_seeds]
        found: dict[float, list[Run]] = {}
        if contender.windows and workload.windows:
            found = {rate: [self._run("sweep", rate, seed) for seed in seeds] for rate in grid}
        elif grid:
            scouted = self._bracket(grid[len(grid) // 2], seeds[:1])
            found = self._bracket(measures.best_rate(scouted), seeds)
        runs = [run for rate in sorted(found) for run in found[rate]]
        return dataclasses.replace(self._record, runs=runs)

    def _bracket(self, start: float, seeds: Sequence[int]) -> dict[float, list[Run]]:
        """Halve and double the rate until the best one has a neighbour on each side."""
        found: dict[float, list[Run]] = {}
        rates = [start]
        while rates and len(found) < _MOST_RATES:
            found |= {rate: [self._run("sweep", rate, seed) for seed in seeds] for rate in rates}
            rates = measures.untried(found)
        return found

    def finish(self) -> StudyRecord:
        """Return the sweep, and the runs with fresh seeds on the test split."""
        record = self.sweep()
        rates = {"tuned": measures.best_rate(record.sweep)} if record.runs else {}
        if not (rates and self._trainer.workload.part == LONG):
            rates["default"] = self._default_rate
        seeds = TEST_SEEDS[: min(self._trainer.workload.test_seeds, self._contender.seeds)]
        record.runs += [self._run(*pair, seed) for pair in rates.items() for seed in seeds]
        return record

    def _run(self, stage: str, rate: float, seed: int) -> Run:
        for run in self._record.runs:
            if (run.stage, run.rate, run.seed) == (stage, rate, seed):
                return run
        run = self._train(stage, rate, seed)
        self._record.runs.append(run)
        self._record.save(self._folder)
        what = (
            f"{self._record.workload}, {self._record.optimizer}, {stage} at {rate:g}, seed {seed}"
        )
        result = "diverged" if run.diverged else f"error {run.error:.4f}"
        print(f"{what}: {result}  {run.cpu_seconds:.1f} s", file=sys.stderr, flush=True)
        return run

    def _train(self, stage: str, rate: float, seed: int) -> Run:
        start, contender, test = time.perf_counter(), self._contender, stage != "sweep"
        optimizer, dropped = self._built(seed), None
        if contender.matched and self._ours:
            shares = [run.dropped or 0.0 for run in self._ours.by_rate("sweep")[rate]]
            optimizer.probability = dropped = statistics.median(shares)
        steps = self._trainer.workload.steps
        shape = training.schedule(steps, decay=not contender.schedule_free)
        watch = contender.name == UNGUARDED and not test
        windows = contender.windows and self._trainer.workload.windows
        turns = itertools.count(1)

        def step(*arguments: Any) -> Any:
            watched = watch and next(turns) % _WATCHED_EVERY == _WATCHED_EVERY // 2
            return (self._watched[0] if watched else self._step)(*arguments)

        errors, cpu_seconds = self._trainer.run(
            step,
            [variable.value for variable in optimizer.variables],
            rate * (shape if stage != "default" or contender.scheduled else np.ones(steps)),
            seed,
            test,
            functools.partial(self._scored, optimizer),
            curve=contender.traced and stage == contender.main_stage if test else windows,
        )
        if watch:
            dropped = round(sum((x for _, x in self._watched[1].take()), Counts()).share, 6)
        return Run(
            stage,
            rate,
            seed,
            errors=[round(error, 5) if math.isfinite(error) else None for error in errors],
            diverged=sweeps.collapsed(errors[-1], self._trainer.guessing_error(test), False),
            dropped=dropped,
            seconds=round(time.perf_counter() - start, 1),
            versions=", ".join(map(" ".join, records.versions().items())),
            cpu_seconds=round(cpu_seconds, 3),
        )

    def _built(self, seed: int) -> Any:
        optimizer = self._contender.make()
        optimizer.build(self._trainer.model(seed).trainable_variables)
        return optimizer

    def _compile(self, optimizer: keras.Optimizer) -> Callable[..., Any]:
        def update(state: Arrays, grads: Arrays, weights: Arrays, rate: Any) -> Any:
            pairs = zip(optimizer.variables, state, strict=True)
            state = [rate if variable is optimizer.learning_rate else x for variable, x in pairs]
            return optimizer.stateless_apply(state, grads, weights)

        return self._trainer.compile(update)

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        return self._compile(self._built(0))

    @functools.cached_property
    def _watched(self) -> tuple[Callable[..., Any], Any]:
        optimizer = self._built(0)
        return self._compile(optimizer), Probe(optimizer)

    def _scored(self, optimizer: Any, weights: Arrays, state: Arrays) -> Arrays:
        """Return the weights, or the average x that a schedule-free method is meant to be used at.

        Keras leaves `y = β₁x + (1−β₁)z` in the model, and keeps z in the slots named momentum.
        """
        if not self._contender.schedule_free:
            return weights
        pairs, beta = zip(optimizer.variables, state, strict=True), optimizer.beta_1
        fast = [z for variable, z in pairs if variable.name.endswith("momentum")]
        return [(y - (1 - beta) * z) / beta for y, z in zip(weights, fast, strict=True)]
