"""What an optimizer knows of the model that holds it."""

import weakref
from collections.abc import Sequence

import keras

from keras_ssm.backends import Variable


class Owner:
    """A model that has the optimizer as an attribute, or none, as in a custom loop.

    Attributes:
        forbids_xla: Whether the user gave that model `jit_compile=False`.
    """

    def __init__(self, model: keras.Model | None = None) -> None:
        self._model = weakref.ref(model) if model is not None else lambda: None
        self.forbids_xla = False

    @property
    def model(self) -> keras.Model | None:
        return self._model()

    @property
    def weights(self) -> list[Variable]:
        """All the model's weights. Freezing a layer changes neither them nor their order."""
        return [] if self.model is None else self.model.weights

    def places(self, weights: Sequence[Variable]) -> list[list[int]]:
        """Return where each weight stands among the model's, with −1 for one that does not."""
        places = {id(weight): i for i, weight in enumerate(self.weights)}
        return [[places.get(id(weight), -1) for weight in weights]] if places else []

    def to_train(self) -> list[Variable]:
        """Return the weights that `fit` would build the optimizer on, if the model has any yet."""
        return self.model.trainable_variables if self.model is not None and self.model.built else []
