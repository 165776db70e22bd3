"""What a workload minimises, and the error by which it is scored."""

import abc
import math
from typing import Any

import keras
import numpy as np
from keras import ops


class Objective(abc.ABC):
    """A loss, to which the network's own penalties are added, and an error."""

    @abc.abstractmethod
    def loss(self, y: Any, outputs: Any) -> Any:
        """Return the losses of a batch, which are then averaged."""

    @abc.abstractmethod
    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        """Return the error on a split, given the mean of the network's penalties there."""

    @abc.abstractmethod
    def guessing_error(self, y: np.ndarray) -> float:
        """Return the error of the best constant answer."""


class Classes(Objective):
    """Cross-entropy, scored by the share of wrong classes."""

    def loss(self, y: Any, outputs: Any) -> Any:
        return keras.losses.sparse_categorical_crossentropy(y, outputs, from_logits=True)

    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        return float(np.mean(outputs.argmax(axis=-1) != y))

    def guessing_error(self, y: np.ndarray) -> float:
        return float(1 - np.bincount(y.ravel()).max() / y.size)


class Likelihood(Classes):
    """Cross-entropy, scored by itself."""

    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        return float(np.mean(self.loss(y, outputs)))

    def guessing_error(self, y: np.ndarray) -> float:
        shares = np.unique(y, return_counts=True)[1] / y.size
        return float(-shares @ np.log(shares))


class Matches(Objective):
    """Each example has two vectors, and the first should pick the second out of many.

    The loss is the cross-entropy of that choice in a batch, and the error the share of wrong
    choices among 100. The targets are not used.
    """

    CHOICES = 100

    def loss(self, y: Any, outputs: Any) -> Any:
        return -ops.diagonal(ops.log_softmax(outputs[:, 0] @ outputs[:, 1].T))

    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        groups = outputs.reshape(-1, self.CHOICES, *outputs.shape[1:])
        chosen = (groups[:, :, 0] @ groups[:, :, 1].swapaxes(1, 2)).argmax(axis=-1)
        return float(np.mean(chosen != np.arange(self.CHOICES)))

    def guessing_error(self, y: np.ndarray) -> float:
        return 1 - 1 / self.CHOICES


class Values(Objective):
    """The mean square error, scored by its root."""

    def loss(self, y: Any, outputs: Any) -> Any:
        return keras.losses.mean_squared_error(y, outputs)

    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        return math.sqrt(np.mean((outputs.astype("float64") - y) ** 2))

    def guessing_error(self, y: np.ndarray) -> float:
        return self.error(y, y.mean(axis=0), 0.0)


class Evidence(Objective):
    """A VAE's negative evidence bound in nats: cross-entropy summed over pixels, plus penalty."""

    def loss(self, y: Any, outputs: Any) -> Any:
        return ops.sum(ops.binary_crossentropy(y, outputs, from_logits=True), axis=-1)

    def error(self, y: np.ndarray, outputs: np.ndarray, penalty: float) -> float:
        return float(np.mean(self.loss(y, outputs))) + penalty

    def guessing_error(self, y: np.ndarray) -> float:
        mean = y.mean(axis=0).clip(1e-6, 1 - 1e-6)
        return self.error(y, np.broadcast_to(np.log(mean / (1 - mean)), y.shape), 0.0)
