"""Data sets in one clean form, whatever their source."""

from keras_ssm.experiments.data.dataset import Data, Split, shuffled_rows
from keras_ssm.experiments.data.loading import load

__all__ = ["Data", "Split", "load", "shuffled_rows"]
