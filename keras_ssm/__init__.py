"""SSM and the classic optimizers for Keras 3."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"


def _is_command() -> bool:
    """Whether this process is `keras-ssm` or `python -m keras_ssm`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__
    return Path(program).name in ("keras-ssm", "keras-ssm.exe")


# Importing the package must register the classes, or `load_model` would not find them. Only the
# command puts that off, so that `--help` need not wait for a backend.
if not _is_command():
    from keras_ssm import rules
    from keras_ssm.callbacks import StuckSwitchWarning, SwitchMonitor, SwitchReport
    from keras_ssm.engine import Composed
    from keras_ssm.optimizers import (
        NAG,
        SGD,
        SSM,
        Adadelta,
        Adagrad,
        Adam,
        Momentum,
        NAdam,
        RMSprop,
    )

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
    "SSM",
    "Adadelta",
    "Adagrad",
    "Adam",
    "Composed",
    "Momentum",
    "NAdam",
    "RMSprop",
    "StuckSwitchWarning",
    "SwitchMonitor",
    "SwitchReport",
    "compare",
    "rules",
]
