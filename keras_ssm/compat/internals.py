"""Every use of a private name of Keras, TensorFlow or torch. tests/test_internals.py pins them."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope

# The methods through which `SwapEMAWeights` acts on one optimizer.
EMA_SWAPS = ("_tf_swap_variables", "_backend_swap_variables")
EMA_FINALIZERS = ("_tf_finalize_ema_values", "_backend_finalize_ema_values")


def is_stateless() -> bool:
    """Whether assignments go to a `keras.StatelessScope` instead of the variables."""
    return bool(in_stateless_scope())


def is_detached(variable: keras.Variable) -> bool:
    """Whether JAX's `fit` holds the variable's value, so that reads fail and writes are lost."""
    return variable._value is None and not is_stateless()


def given_rate(optimizer: keras.Optimizer) -> Any:
    """Return the variable, schedule or function behind `learning_rate`."""
    return optimizer._learning_rate


def decay_exclusions(optimizer: keras.Optimizer) -> tuple[set[Any], re.Pattern[str] | None]:
    """Return the keys of the variables, and the pattern of the names, that do not decay."""
    variables: set[Any] = getattr(optimizer, "_exclude_from_weight_decay", set())
    return variables, getattr(optimizer, "_exclude_from_weight_decay_pattern", None)


def mapped(multi: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizers that a `MultiOptimizer` knows of, even while it is being made."""
    known, mapping = vars(multi).get("_inner_optimizers", ()), vars(multi).get("_optimizer_map")
    values = mapping.values() if hasattr(mapping, "values") else ()
    found = (*known, *values, getattr(mapping, "default_optimizer", None))
    return list({id(x): x for x in found if x is not None}.values())


def refuse_tf_keras(attribute: str) -> None:
    """Raise if `attribute` is the first that Keras 2's `compile` asks an optimizer for."""
    if attribute == "_weights":
        raise ValueError(
            "keras_ssm needs Keras 3, and this model is from Keras 2 (`tf_keras`). Build it with "
            "`import keras`, and leave TF_USE_LEGACY_KERAS unset."
        )


def torch_writes(tensor: Any) -> int:
    """Return how often a torch tensor has been changed in place."""
    return tensor._version


def tensorflow_op_callbacks() -> list[Any]:
    """Return this thread's hooks on every op, such as that of `enable_check_numerics`."""
    from tensorflow.python.eager import context

    return context.context().op_callbacks


@contextlib.contextmanager
def without_tensorflow_op_callbacks() -> Iterator[None]:
    """Suspend those hooks. A rule may compare with an infinity, which they take for a fault."""
    hooks = tensorflow_op_callbacks()
    suspended, hooks[:] = hooks[:], []
    try:
        yield
    finally:
        hooks[:] = suspended


class Optimizer(keras.optimizers.Optimizer):
    """Keras's optimizer, with the private parts that the engine needs under names of our own."""

    def _advance(self, grads: list[Any], variables: list[Any]) -> None:
        """Accumulate, clip, decay, update and average. Keras's `apply` does the rest."""
        raise NotImplementedError

    def _before_step(self) -> None:
        """Raise if the optimizer must not train."""

    def _checkpoint_children(self) -> dict[str, Any]:
        """Return what `tf.train.Checkpoint` saves, by name."""
        raise NotImplementedError

    def _checkpoint_is_foreign(self) -> None:
        """React to a `tf.train.Checkpoint` of one of Keras's own optimizers."""
        raise NotImplementedError

    def _backend_apply_gradients(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        self._before_step()
        self._advance(list(grads), list(variables))

    def _index(self, variable: Any) -> int:
        return self._get_variable_index(variable)

    def _clip(self, grads: list[Any]) -> list[Any]:
        return self._clip_gradients(grads)

    def _decays(self, variable: Any) -> bool:
        return self._use_weight_decay(variable)

    def _built_on(self) -> list[Any]:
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
            self._checkpoint_is_foreign()
        # TensorFlow defers the entries that find no variable, until the manifest has been read.
        return cached_dependencies.get(name) if name == "manifest" else None

    def _read_checkpoint(
        self, names: Collection[str]
    ) -> tuple[dict[str, np.ndarray], Callable[[Mapping[str, keras.Variable]], None]]:
        """Return entries of the checkpoint that is being restored, and a way to claim them.

        Claiming tells `assert_consumed` which variables were filled.
        """
        found = self._deferred_dependencies
        positions = {name: found.pop(name)[-1] for name in names if name in found}
        # TensorFlow itself restores a variable that the checkpoint also holds under another name.
        own = self._checkpoint_children()
        arrays = {x: own[x].numpy() for x in names if x in own and x not in positions}
        for name, position in positions.items():
            (tensor,) = position.value_tensors().values()
            arrays[name] = np.asarray(tensor)

        def claim(variables: Mapping[str, keras.Variable]) -> None:
            for position in positions.values():
                position.checkpoint.matched_proto_ids.add(position.proto_id)
                position.checkpoint.object_by_proto_id[position.proto_id] = self._iterations
            for checkpoint in {position.checkpoint for position in positions.values()}:
                for name, variable in variables.items():
                    variable._maybe_initialize_trackable()
                    variable._update_uid = checkpoint.restore_uid
                    checkpoint.object_by_proto_id[id(self), name] = variable

        return arrays, claim
