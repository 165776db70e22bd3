"""The optimizers of the study. Only the rate of each is tuned."""

import dataclasses
import functools
from collections.abc import Callable

import keras
from keras import optimizers

from keras_ssm import rules
from keras_ssm.engine import Composed
from keras_ssm.optimizers import SSM

TRIALS = 11
OURS, REFERENCE, CLIPPED = "SSM", "Momentum", "Clipped momentum"


@dataclasses.dataclass(frozen=True)
class Contender:
    """One optimizer.

    Attributes:
        make: Returns it with its default settings.
        centre: The middle of its grid of rates.
        schedule_free: Whether it runs without a decay, and is scored at its averaged weights.
        matched: Whether its `probability` is set to the share that SSM dropped at the same rate.
    """

    name: str
    make: Callable[[], keras.Optimizer]
    centre: float = 0.05
    schedule_free: bool = False
    matched: bool = False

    def grid(self, shift: int) -> list[float]:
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


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(OURS, SSM),
        Contender("SSM, threshold 30", functools.partial(SSM, threshold=30.0)),
        Contender(REFERENCE, _momentum),
        Contender("SGD", optimizers.SGD),
        Contender("Nesterov", functools.partial(_momentum, nesterov=True)),
        Contender(CLIPPED, functools.partial(_momentum, global_clipnorm=1.0)),
        Contender("Random drop", lambda: _switched(rules.Random()), matched=True),
        Contender("Sign switch", lambda: _switched(rules.Sign())),
        Contender("Adam", optimizers.Adam, centre=0.002),
        Contender("Adam with the switch", _switched_adam, centre=0.002),
        Contender("ScheduleFreeAdamW", optimizers.ScheduleFreeAdamW, 0.005, schedule_free=True),
    )
}
