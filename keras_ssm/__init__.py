"""EigenSSM, SSM and the classic optimizers for Keras 3."""

from typing import TYPE_CHECKING, Any

from keras_ssm import rules
from keras_ssm.callbacks import StuckSwitchWarning, SwitchMonitor, SwitchReport
from keras_ssm.engine import Composed, FreshStateWarning
from keras_ssm.optimizers import (
    NAG,
    SGD,
    SOAP,
    SSM,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    EigenSSM,
    Momentum,
    Muon,
    NAdam,
    Nadam,
    RMSprop,
)

__version__ = "0.4.0"


if TYPE_CHECKING:
    from keras_ssm.experiments.comparison import compare


def __getattr__(name: str) -> Any:
    if name != "compare":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from keras_ssm.experiments.comparison import compare  # Training alone never needs it.

    return compare


__all__ = [
    "NAG",
    "SGD",
    "SOAP",
    "SSM",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Composed",
    "EigenSSM",
    "FreshStateWarning",
    "Momentum",
    "Muon",
    "NAdam",
    "Nadam",
    "RMSprop",
    "StuckSwitchWarning",
    "SwitchMonitor",
    "SwitchReport",
    "compare",
    "rules",
]
