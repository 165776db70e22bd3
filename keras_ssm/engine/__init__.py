"""The optimizer that applies the one formula. Only the engine creates or assigns variables."""

from keras_ssm.engine.composed import Composed
from keras_ssm.engine.ledger import FreshStateWarning

__all__ = ["Composed", "FreshStateWarning"]
