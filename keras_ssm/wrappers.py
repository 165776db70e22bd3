"""Keras's `LossScaleOptimizer` and `MultiOptimizer`, as seen from the optimizer inside them."""

from typing import Any

import keras

from keras_ssm import internals
from keras_ssm.backends import backend


def unwrap(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Return the optimizers that do the work."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return unwrap(optimizer.inner_optimizer)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return list(optimizer.optimizers)
    return [optimizer]


def mend(wrapper: keras.Optimizer) -> None:
    """Correct the two methods through which a wrapper would corrupt the optimizer inside it."""
    kind = type(wrapper)

    def check_finite(grads: list[Any]) -> Any:
        # Keras asks the first replica alone, so an overflow on another would reach the weights.
        return backend.on_all_replicas(kind.check_finite(wrapper, grads))

    def load_own_variables(store: Any) -> None:
        # Keras fills inner slots by position. Ours check and load their own entry right after.
        ours = [x for x in unwrap(wrapper) if isinstance(x, internals.Optimizer)]
        kept = {id(variable) for optimizer in ours for variable in optimizer.variables}
        values = {name: store[name] for name in store.keys()}  # noqa: SIM118 (not iterable)
        for optimizer in ours:
            optimizer._state_is_due = bool(values)
        for i, variable in enumerate(wrapper.variables):
            if id(variable) in kept and str(i) in values:
                values[str(i)] = variable
        kind.load_own_variables(wrapper, values)

    wrapper.load_own_variables = load_own_variables
    if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
        wrapper.check_finite = check_finite


def _forward(name: str) -> property:
    """Return a wrapper's property for a live setting. Around other optimizers it does nothing."""

    def target(wrapper: keras.Optimizer) -> internals.Optimizer | None:
        ours = [x for x in unwrap(wrapper) if isinstance(x, internals.Optimizer)]
        if ours and isinstance(wrapper, keras.optimizers.MultiOptimizer):
            raise AttributeError(f"Use `{name}` on one of `optimizer.optimizers`.")
        return wrapper.inner_optimizer if ours else None

    def read(wrapper: keras.Optimizer) -> Any:
        if inner := target(wrapper):
            return getattr(inner, name)
        if name not in vars(wrapper):
            raise AttributeError(f"'{type(wrapper).__name__}' object has no attribute '{name}'")
        return vars(wrapper)[name]

    def write(wrapper: keras.Optimizer, value: Any) -> None:
        if inner := target(wrapper):
            setattr(inner, name, value)
        else:
            vars(wrapper)[name] = value

    return property(read, write)


# Under mixed_float16, `compile` wraps the optimizer unasked. Without these properties,
# `model.optimizer.threshold = 10` would then set an attribute that nothing reads.
for _kind in (keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer):
    for _name in ("momentum", "threshold"):
        setattr(_kind, _name, _forward(_name))
