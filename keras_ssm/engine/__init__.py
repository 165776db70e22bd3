"""The optimizer that applies the one formula. Only the engine creates or assigns variables."""

from keras_ssm.engine.composed import Composed
from keras_ssm.engine.named import FreshStateWarning

__all__ = ["Composed", "FreshStateWarning"]
