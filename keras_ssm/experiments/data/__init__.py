"""Data sets in one clean form, whatever their source."""

from keras_ssm.experiments.data.dataset import Data, Split, shuffled_rows
from keras_ssm.experiments.data.loading import from_arrays, load

__all__ = ["Data", "Split", "from_arrays", "load", "shuffled_rows"]
