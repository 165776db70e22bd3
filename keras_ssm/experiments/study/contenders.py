"""The optimizers of the study. Only the rate of each is tuned."""

import dataclasses
import functools
from collections.abc import Callable

import keras
from keras import optimizers

from keras_ssm import rules
from keras_ssm.engine import Composed
from keras_ssm.experiments.study.networks import HEAD
from keras_ssm.experiments.study.workloads import HELD_OUT, LONG, MAIN, Workload
from keras_ssm.optimizers import SSM, EigenSSM

TRIALS = 11
SWITCHED, UNGUARDED, MOMENTUM, CLIPPED = "SSM", "SSM, unguarded", "Momentum", "Clipped momentum"
EIGEN, ADAM = "EigenSSM", "Adam"
RIVALS = (ADAM, "AdamW", "Muon", "ScheduleFreeAdamW")
ABLATIONS = ("No rotation", "No gain", "SOAP")


@dataclasses.dataclass(frozen=True)
class Contender:
    """One optimizer.

    Attributes:
        make: Returns it with its default settings.
        centre: The middle of its grid of rates, or None if it runs at its defaults alone.
        parts: The parts of the study that it runs in, besides the workloads with windows.
        windows: Whether it tries its whole grid on those workloads.
        traced: Whether its test error is recorded all through a run.
        schedule_free: Whether it runs without a decay, and is scored at its averaged weights.
        matched: Whether its `probability` is set to what unguarded SSM dropped at that rate.
        scheduled: Whether it has the schedule at its default rate too.
        seeds: The most runs on the test split for one setting.
    """

    name: str
    make: Callable[[], keras.Optimizer]
    centre: float | None = 0.05
    parts: tuple[str, ...] = ()
    windows: bool = True
    traced: bool = False
    schedule_free: bool = False
    matched: bool = False
    scheduled: bool = False
    seeds: int = 5

    @property
    def main_stage(self) -> str:
        return "tuned" if self.centre else "default"

    def enters(self, workload: Workload) -> bool:
        return workload.part in self.parts or (workload.windows and self.windows)

    def grid(self, shift: int) -> list[float]:
        if self.centre is None:
            return []
        return [self.centre * 2.0 ** (i - TRIALS // 2 + shift) for i in range(TRIALS)]


_momentum = functools.partial(optimizers.SGD, momentum=0.9)


def _switched(switch: rules.Switch) -> keras.Optimizer:
    """Return default SSM with another switch."""
    ssm = SSM()
    return Composed(ssm.get_config()["learning_rate"], ssm.first, switch=switch)


def _switched_adam() -> keras.Optimizer:
    # With the epsilon of Keras's Adam. At Adam's rates, "auto" would hardly ever act.
    second = rules.DebiasedMeanSquare(epsilon=1e-7)
    return Composed(0.001, rules.Mean(), second, rules.Radius(30.0))


def _muon() -> keras.Optimizer:
    """Return Muon as its documentation asks: with tables and the output layer left to AdamW."""
    return optimizers.Muon(exclude_layers=[HEAD, "words", "positions"])


def _soap() -> keras.Optimizer:
    """Return SOAP on EigenSSM's bases. It gets the schedule, but like the others only one rate."""
    return Composed(0.003, rules.Mean(), rules.Eigenbasis())


def _ablation(name: str, make: Callable[[], keras.Optimizer], scheduled: bool = False) -> Contender:
    return Contender(name, make, None, (MAIN,), windows=False, scheduled=scheduled, seeds=3)


_RIVAL = (MAIN, HELD_OUT)
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(SWITCHED, SSM, parts=(MAIN,)),
        Contender(UNGUARDED, functools.partial(SSM, threshold="unguarded")),
        Contender("SSM, threshold 30", functools.partial(SSM, threshold=30.0)),
        Contender(MOMENTUM, _momentum, parts=(MAIN,)),
        Contender("SGD", optimizers.SGD),
        Contender("Nesterov", functools.partial(_momentum, nesterov=True)),
        Contender(CLIPPED, functools.partial(_momentum, global_clipnorm=1.0)),
        Contender("Random drop", lambda: _switched(rules.Random()), matched=True),
        Contender("Sign switch", lambda: _switched(rules.Sign())),
        Contender(ADAM, optimizers.Adam, 0.002, (*_RIVAL, LONG), traced=True),
        Contender("Adam with the switch", _switched_adam, centre=0.002),
        Contender(
            "ScheduleFreeAdamW", optimizers.ScheduleFreeAdamW, 0.005, _RIVAL, schedule_free=True
        ),
        Contender("AdamW", optimizers.AdamW, None, _RIVAL, windows=False),
        Contender("Muon", _muon, 0.004, _RIVAL, windows=False),
        Contender(EIGEN, EigenSSM, None, (*_RIVAL, LONG), windows=False, traced=True),
        _ablation("No rotation", functools.partial(EigenSSM, block=1)),
        _ablation("No gain", lambda: Composed(0.004, rules.Lead(), rules.EigenbasisFirst())),
        _ablation("SOAP", _soap, scheduled=True),
    )
}
