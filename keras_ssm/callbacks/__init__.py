"""Watching an optimizer during `fit`."""

from keras_ssm.callbacks.monitor import StuckSwitchWarning, SwitchMonitor
from keras_ssm.callbacks.report import SwitchReport

__all__ = ["StuckSwitchWarning", "SwitchMonitor", "SwitchReport"]
