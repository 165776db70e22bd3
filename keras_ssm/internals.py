"""Every use of a private name of Keras or TensorFlow. tests/test_internals.py pins each one."""

from collections.abc import Sequence
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope


def is_stateless() -> bool:
    """Whether assignments go to a `keras.StatelessScope` instead of the variables."""
    return bool(in_stateless_scope())


def is_detached(variable: keras.Variable) -> bool:
    """Whether JAX's `fit` holds the variable's value, so that reads fail and writes are lost."""
    return variable._value is None and not is_stateless()


class Optimizer(keras.optimizers.Optimizer):
    """Keras's optimizer, with the private parts that the engine needs under names of our own."""

    # Whether the file that is being loaded has state for this optimizer's wrapper.
    _state_is_due = False

    def _advance(self, grads: list[Any], variables: list[Any]) -> None:
        """Accumulate, clip, decay, update and average. Keras's `apply` does the rest."""
        raise NotImplementedError

    def _checkpoint_children(self) -> dict[str, Any]:
        """Return what `tf.train.Checkpoint` saves, by name."""
        raise NotImplementedError

    def _backend_apply_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        self._advance(list(grads), list(variables))

    def _index(self, variable: Any) -> int:
        return self._get_variable_index(variable)

    def _clip(self, grads: list[Any]) -> list[Any]:
        return self._clip_gradients(grads)

    def _decays(self, variable: Any) -> bool:
        return self._use_weight_decay(variable)

    def _weights(self) -> list[Any]:
        return list(self._trainable_variables)

    def _batches(self) -> keras.Variable:
        """Return the count of calls to `apply`, which is the clock of schedules."""
        return self._iterations

    def _rate_variable(self) -> keras.Variable | None:
        """Return the learning rate's variable, or None for a schedule or a function."""
        return self._learning_rate if isinstance(self._learning_rate, keras.Variable) else None

    def _keras_slots(self) -> dict[str, list[keras.Variable | None]]:
        """Return the slots that Keras's `build` made, in the order in which it made them."""
        slots = {}
        if self.use_ema:
            slots["average"] = list(self._model_variables_moving_average)
        if self.gradient_accumulation_steps:
            slots["gradient_accumulator"] = list(self._accumulated_gradients)
        return slots

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = self._checkpoint_children()
        if save_type == "checkpoint":
            return children
        return {name: x for name, x in children.items() if isinstance(x, keras.Variable)}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if cached_dependencies is None:  # Attribute tracking asks, not a restore.
            return super()._lookup_dependency(name)
        if name == "_variables":
            raise ValueError(
                f"The checkpoint does not fit optimizer '{self.name}': it holds the state of one "
                "of Keras's own optimizers."
            )
        return cached_dependencies.get(name)

    def _finish_deferred_restore(self) -> None:
        """Fill new slots from a `tf.train.Checkpoint` that was restored before they existed."""
        if getattr(self, "_self_unconditional_deferred_dependencies", None):
            for name, child in self._checkpoint_children().items():
                self._handle_deferred_dependencies(name, child)
