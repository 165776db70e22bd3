"""The optimizers of the study."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import optimizers

from keras_ssm import rules
from keras_ssm.engine import Composed
from keras_ssm.experiments.study.networks import HEAD
from keras_ssm.experiments.study.workloads import Workload
from keras_ssm.optimizers import SOAP, SSM, EigenSSM, Muon

TRIALS = 11
SWITCHED, MOMENTUM, CLIPPED = "SSM", "Momentum", "Clipped momentum"
EIGEN, ADAMW, MUON = "EigenSSM", "AdamW", "Muon"
RIVALS = (ADAMW, MUON, MOMENTUM)
ABLATIONS = ("No rotation", "No gain", "SOAP")


@dataclasses.dataclass(frozen=True)
class Contender:
    """One optimizer.

    Attributes:
        make: Returns it with its default settings.
        centre: The middle of its grid of rates, or None if it runs at its defaults alone.
        decay: Where the search for its weight decay starts, or 0 if that is not tuned.
        also: Whether it runs on a workload besides those with windows.
        windows: Whether it tries its whole grid on those workloads.
        traced: Whether its error is recorded all through each run.
        schedule_free: Whether it runs without a decay, and is scored at its averaged weights.
        scheduled: Whether it has the schedule at its default rate too.
    """

    name: str
    make: Callable[[], keras.Optimizer]
    centre: float | None = 0.05
    decay: float = 0.0
    also: Callable[[Workload], bool] = lambda _: False
    windows: bool = True
    traced: bool = False
    schedule_free: bool = False
    scheduled: bool = False

    def enters(self, workload: Workload) -> bool:
        return self.also(workload) or (workload.windows and self.windows)

    def grid(self, shift: int) -> list[float]:
        if self.centre is None:
            return []
        return [self.centre * 2.0 ** (i - TRIALS // 2 + shift) for i in range(TRIALS)]


_momentum = functools.partial(optimizers.SGD, momentum=0.9)


def _sign_switch() -> keras.Optimizer:
    ssm = SSM()
    return Composed(ssm.get_config()["learning_rate"], ssm.first, switch=rules.Sign())


def muon(**settings: Any) -> keras.Optimizer:
    """Return Muon as its authors ask, with tables and the output layer left to AdamW."""
    return Muon(exclude_layers=[HEAD, "positions"], **settings)


def _fixed_rate() -> keras.Optimizer:
    return Composed(0.004, rules.Lead(), rules.EigenbasisFirst())


_racer = functools.partial(Contender, also=lambda _: True, windows=False, traced=True)
_ablation = functools.partial(Contender, centre=None, also=lambda x: x.windows, windows=False)
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(SWITCHED, SSM),
        Contender("SSM, threshold 30", functools.partial(SSM, threshold=30.0)),
        Contender(MOMENTUM, _momentum, also=lambda workload: workload.penalised),
        Contender("SGD", optimizers.SGD),
        Contender("Nesterov", functools.partial(_momentum, nesterov=True)),
        Contender(CLIPPED, functools.partial(_momentum, global_clipnorm=1.0)),
        Contender("Sign switch", _sign_switch),
        Contender("Adam", optimizers.Adam, 0.002),
        Contender("ScheduleFreeAdamW", optimizers.ScheduleFreeAdamW, 0.005, schedule_free=True),
        _racer(ADAMW, optimizers.Adam, 0.004, decay=0.04),
        _racer(MUON, muon, 0.004),
        _racer(EIGEN, EigenSSM, None),
        _ablation("No rotation", functools.partial(EigenSSM, block=1)),
        _ablation("No gain", _fixed_rate),
        _ablation("SOAP", SOAP, scheduled=True),
    )
}
