"""SSM and the eight classic optimizers: each is a choice of rules for `Composed`.

All take the `**kwargs` of `Composed`, and a `learning_rate` η that may be a Keras schedule.
"""

from typing import Any, Self

import keras

from keras_ssm import checks, rules
from keras_ssm.engine import Composed
from keras_ssm.rules.base import register


class _Preset(Composed):
    """An optimizer whose arguments are the settings of its rules."""

    def _rule_config(self) -> dict[str, Any]:
        configs = [rule.get_config() for rule in self._current_formula().rules]
        return {name: value for config in configs for name, value in config.items()}


@register
class SGD(_Preset):
    """Stochastic gradient descent: `θ ← θ − ηg`."""

    def __init__(self, learning_rate: Any = 0.01, **kwargs: Any) -> None:
        super().__init__(learning_rate, rules.Gradient(), rules.One(), None, **kwargs)


@register
class Momentum(_Preset):
    """Heavy-ball momentum: `u ← γu + ηg`, `θ ← θ − u`.

    Args:
        learning_rate: η. It is inside the velocity, as in Keras.
        momentum: γ in [0, 1], or a Keras schedule. A number can be set during training.
    """

    def __init__(self, learning_rate: Any = 0.01, momentum: Any = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate, rules.Velocity(momentum), rules.One(), None, **kwargs)


@register
class NAG(_Preset):
    """Nesterov's accelerated gradient: `u ← γu + ηg`, `θ ← θ − (γu + ηg)`.

    The stored weights are the look-ahead point, at which Nesterov's method takes the gradient.

    Args:
        learning_rate: η.
        momentum: γ in [0, 1], or a Keras schedule. A number can be set during training.
    """

    def __init__(self, learning_rate: Any = 0.01, momentum: Any = 0.9, **kwargs: Any) -> None:
        first = rules.LookAheadVelocity(momentum)
        super().__init__(learning_rate, first, rules.One(), None, **kwargs)


@register
class Adagrad(_Preset):
    """Adagrad: `v ← v + g²`, `θ ← θ − ηg / sqrt(v + ε)`.

    Args:
        learning_rate: η.
        initial_accumulator_value: The start of v.
        epsilon: ε, at least 1e-30.
    """

    def __init__(
        self,
        learning_rate: Any = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        second = rules.SumOfSquares(initial_accumulator_value, epsilon)
        super().__init__(learning_rate, rules.Gradient(), second, None, **kwargs)


@register
class RMSprop(_Preset):
    """RMSprop: `v ← ρv + (1−ρ)g²`, `θ ← θ − ηg / sqrt(v + ε)`.

    Args:
        learning_rate: η.
        rho: ρ in [0, 1).
        epsilon: ε, at least 1e-30.
    """

    def __init__(
        self, learning_rate: Any = 0.001, rho: float = 0.9, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        second = rules.MeanSquare(rho, epsilon)
        super().__init__(learning_rate, rules.Gradient(), second, None, **kwargs)


@register
class Adadelta(_Preset):
    """Zeiler's Adadelta: `Δ = g sqrt((E[Δ²] + ε) / (E[g²] + ε))`, `θ ← θ − ηΔ`.

    Args:
        learning_rate: η. Zeiler's method has none, hence the default of 1.
        rho: The decay of both moving means, in [0, 1).
        epsilon: ε, at least 1e-30.
    """

    def __init__(
        self, learning_rate: Any = 1.0, rho: float = 0.95, epsilon: float = 1e-6, **kwargs: Any
    ) -> None:
        second = rules.DeltaRatio(rho, epsilon)
        super().__init__(learning_rate, rules.Gradient(), second, None, **kwargs)


class _AdamLike(_Preset):
    _mean = rules.Mean

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **kwargs: Any,
    ) -> None:
        second = rules.DebiasedMeanSquare(beta_2, epsilon)
        super().__init__(learning_rate, self._mean(beta_1), second, None, **kwargs)


@register
class Adam(_AdamLike):
    """Adam: `θ ← θ − ηâ / (sqrt(b̂) + ε)`, with debiased moving means â of g and b̂ of g².

    It matches torch and optax. Keras's own Adam in effect uses `ε / sqrt(1−β₂ᵗ)`.

    Args:
        learning_rate: η.
        beta_1: The decay of the mean of g, in [0, 1).
        beta_2: The decay of the mean of g², in [0, 1).
        epsilon: ε, at least 1e-30.
    """


@register
class NAdam(_AdamLike):
    """`Adam` with Nesterov's look-ahead: `m = η[β₁a/(1−β₁ᵗ⁺¹) + (1−β₁)g/(1−β₁ᵗ)]`.

    It has the arguments of `Adam` and matches `optax.nadam`. Keras and torch also schedule β₁.
    """

    _mean = rules.LookAheadMean


@register
class SSM(_Preset):
    """Momentum SGD that drops a coordinate's momentum where the loss bends sharply.

    `u ← γ·keep·u + ηg` and `θ ← θ − u`. By default, `keep = η·bend < 0.002`. With a number as the
    threshold, `keep = (1 + g²)^1.5 / bend > threshold`.

    After Wen, Yang, Zhang and Zhang, "Deep Learning and Optimization Algorithm Based on Momentum
    Separation", Computer Simulation 2022(2). The estimates of `bend` are our reconstruction, and
    `"auto"` is our addition.

    Example:
        ```python
        model.compile(optimizer=keras_ssm.SSM(), loss="mse")
        ```

    Args:
        learning_rate: η.
        momentum: γ in [0, 1], or a Keras schedule. A number can be set during training.
        threshold: `"auto"`, which follows the rate and so the scale of the loss; or the radius at
            or below which momentum is dropped, as a number or a Keras schedule. 0 gives `Momentum`
            and `inf` gives `SGD`. `"auto"` or a number can be set during training. The default is
            `"auto"` for `"history"`, and 30 for the other estimates, which take no `"auto"`.
        curvature: The estimate of `bend`: `"history"` is `|g − u/η|` and needs no second slot,
            `"gradient"` is `|g − g_prev|`, and `"secant"` is `|g − g_prev| / |u|`.
    """

    def __init__(
        self,
        learning_rate: Any = 0.05,
        momentum: Any = 0.9,
        threshold: Any = None,
        curvature: str = "history",
        **kwargs: Any,
    ) -> None:
        switch = rules.Radius(threshold, curvature)
        super().__init__(learning_rate, rules.Velocity(momentum), rules.One(), switch, **kwargs)

    @classmethod
    def from_paper(cls, steps_per_epoch: int, **kwargs: Any) -> Self:
        """Return SSM with the paper's printed constants and the `"secant"` estimate.

        The rate is 0.1, the momentum 0.999, and the threshold 60 for two epochs and then 30.

        Args:
            steps_per_epoch: The number of batches in an epoch.
            **kwargs: Any argument of `SSM`, such as a schedule for `learning_rate`.
        """
        last_step = 2 * checks.integer("steps_per_epoch", steps_per_epoch, 1) - 1
        threshold = keras.optimizers.schedules.PiecewiseConstantDecay([last_step], [60.0, 30.0])
        paper: dict[str, Any] = {"learning_rate": 0.1, "momentum": 0.999, "curvature": "secant"}
        return cls(**(paper | {"threshold": threshold} | kwargs))
