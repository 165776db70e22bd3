"""The named optimizers. Each is a choice of rules for `Composed`.

All take the `**kwargs` of `Composed`, and a `learning_rate` η that may be a Keras schedule. Those
that Keras has too take its arguments in its order, with `*args` from `weight_decay` to `name`.
"""

from collections.abc import Sequence
from typing import Any, Self

import keras

from keras_ssm import checks, rules
from keras_ssm.engine import Composed
from keras_ssm.engine.settings import Rate
from keras_ssm.rules import gain, radius
from keras_ssm.rules.base import Schedule, register

_KERAS_ORDER = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "use_ema", "ema_momentum"),
    *("ema_overwrite_frequency", "loss_scale_factor", "gradient_accumulation_steps", "name"),
)


def _by_name(args: Sequence[Any]) -> dict[str, Any]:
    if len(args) > len(_KERAS_ORDER):
        raise TypeError(f"No argument follows `name`. Received: {args[len(_KERAS_ORDER) :]}")
    return dict(zip(_KERAS_ORDER, args, strict=False))


def _velocity(momentum: float | Schedule, nesterov: bool) -> rules.Velocity:
    ahead = checks.flag("nesterov", nesterov)
    return (rules.LookAheadVelocity if ahead else rules.Velocity)(momentum)


def _optional_velocity(momentum: float | Schedule, nesterov: bool = False) -> rules.FirstMoment:
    """Return the rule for Keras's `momentum`, which keeps no slot at 0."""
    velocity = _velocity(momentum, nesterov)
    return velocity if velocity.momentum else rules.Gradient()


class _Preset(Composed):
    """An optimizer whose arguments are the settings of its rules."""

    def _rule_config(self) -> dict[str, Any]:
        configs = [rule.get_config() for rule in self._current_formula().rules]
        chosen = {name: value for name, value in self._choices.items() if value}
        return chosen | {name: value for config in configs for name, value in config.items()}


@register
class SGD(_Preset):
    """Stochastic gradient descent: `θ ← θ − ηg`, or with a momentum `Momentum` or `NAG`.

    Args:
        learning_rate: η.
        momentum: γ in [0, 1], or a Keras schedule. Unless it is 0, it can be set during training.
        nesterov: Whether to look ahead.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float | Schedule = 0.0,
        nesterov: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        first = _optional_velocity(momentum, nesterov)
        super().__init__(learning_rate, first, **_by_name(args), **kwargs)
        self._choices = {"momentum": 0.0, "nesterov": bool(nesterov)}


@register
class Momentum(_Preset):
    """Heavy-ball momentum: `u ← γu + ηg`, `θ ← θ − u`.

    Args:
        learning_rate: η. It is inside the velocity, as in Keras.
        momentum: γ in [0, 1], or a Keras schedule. A number can be set during training.
    """

    def __init__(
        self, learning_rate: Rate = 0.01, momentum: float | Schedule = 0.9, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, rules.Velocity(momentum), **kwargs)


@register
class NAG(_Preset):
    """Nesterov's accelerated gradient: `u ← γu + ηg`, `θ ← θ − (γu + ηg)`.

    The stored weights are the look-ahead point, at which Nesterov's method takes the gradient.

    Args:
        learning_rate: η.
        momentum: γ in [0, 1], or a Keras schedule. A number can be set during training.
    """

    def __init__(
        self, learning_rate: Rate = 0.01, momentum: float | Schedule = 0.9, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, rules.LookAheadVelocity(momentum), **kwargs)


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
        learning_rate: Rate = 0.01,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-8,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        second = rules.SumOfSquares(initial_accumulator_value, epsilon)
        super().__init__(learning_rate, second=second, **_by_name(args), **kwargs)


@register
class RMSprop(_Preset):
    """RMSprop: `v ← ρv + (1−ρ)g²`, `u ← γu + ηg / sqrt(v + ε)`, `θ ← θ − u`.

    Args:
        learning_rate: η.
        rho: ρ in [0, 1).
        momentum: γ in [0, 1], or a Keras schedule. Unless it is 0, it can be set during training.
        epsilon: ε, at least 1e-30.
        centered: Whether to take the squared moving mean of g off v.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        rho: float = 0.9,
        momentum: float | Schedule = 0.0,
        epsilon: float = 1e-8,
        centered: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        first = _optional_velocity(momentum)
        second = (rules.MeanSquareFirst if first.memory else rules.MeanSquare)(
            rho, epsilon, centered
        )
        super().__init__(learning_rate, first, second, **_by_name(args), **kwargs)
        self._choices = {"momentum": 0.0}


@register
class Adadelta(_Preset):
    """Zeiler's Adadelta: `Δ = g sqrt((E[Δ²] + ε) / (E[g²] + ε))`, `θ ← θ − ηΔ`.

    Args:
        learning_rate: η. Zeiler's method has none, hence the default of 1.
        rho: The decay of both moving means, in [0, 1).
        epsilon: ε, at least 1e-30.
    """

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        second = rules.DeltaRatio(rho, epsilon)
        super().__init__(learning_rate, second=second, **_by_name(args), **kwargs)


@register
class Adam(_Preset):
    """Adam: `θ ← θ − ηâ / (sqrt(b̂) + ε)`, with debiased moving means â of g and b̂ of g².

    It matches torch and optax. Keras's own Adam in effect uses `ε / sqrt(1−β₂ᵗ)`.

    Args:
        learning_rate: η.
        beta_1: The decay of the mean of g, in [0, 1).
        beta_2: The decay of the mean of g², in [0, 1).
        epsilon: ε, at least 1e-30.
        amsgrad: Whether to use the largest mean of g² so far.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        second = rules.DebiasedMeanSquare(beta_2, epsilon, amsgrad)
        super().__init__(learning_rate, rules.Mean(beta_1), second, **_by_name(args), **kwargs)


@register
class AdamW(Adam):
    """`Adam` with decoupled weight decay: `θ ← θ − ηλθ` besides its step.

    It has the arguments and defaults of Keras's `AdamW`, with λ as `weight_decay`.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        decay = checks.NON_NEGATIVE.check("weight_decay", weight_decay)
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, decay, *args, **kwargs)


@register
class NAdam(_Preset):
    """`Adam` with Nesterov's look-ahead: `m = η[β₁a/(1−β₁ᵗ⁺¹) + (1−β₁)g/(1−β₁ᵗ)]`.

    It has the arguments of `Adam` but `amsgrad`, and matches `optax.nadam`. Keras and torch also
    schedule β₁. `Nadam`, Keras's spelling, is the same class.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        first, second = rules.LookAheadMean(beta_1), rules.DebiasedMeanSquare(beta_2, epsilon)
        super().__init__(learning_rate, first, second, **_by_name(args), **kwargs)


Nadam = NAdam


@register
class Muon(_Preset):
    """Muon (Jordan et al. 2024): each kernel steps along its orthogonalised momentum.

    Convolutions and attention kernels count as matrices of inputs by outputs. Vectors and
    embedding tables get `AdamW`'s step. It has the arguments and defaults of Keras's `Muon`, and
    on kernels it matches `optax.contrib.muon` with `consistent_rms`.

    Args:
        learning_rate: η.
        adam_beta_1: Adam's β₁ for the other weights.
        adam_beta_2: Their β₂.
        adam_weight_decay: Their weight decay, or None.
        epsilon: Their ε.
        weight_decay: That of the kernels, or None.
        exclude_layers: Regular expressions for the paths of kernels that get Adam's step.
        exclude_embeddings: Whether weights with "embedding" in their path do.
        muon_a: The linear coefficient of a Newton-Schulz step.
        muon_b: Its cubic coefficient.
        muon_c: Its quintic coefficient.
        adam_lr_ratio: The rate of Adam's step, over η.
        momentum: The decay of a kernel's mean gradient, in [0, 1).
        ns_steps: The number of Newton-Schulz steps.
        nesterov: Whether that mean looks ahead.
        rms_rate: The root mean square of a kernel's step, over η. None leaves it unscaled.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        adam_weight_decay: float | None = 0.004,
        epsilon: float = 1e-7,
        weight_decay: float | None = 0.004,
        *args: Any,
        exclude_layers: Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float = rules.Orthogonal.muon_a,
        muon_b: float = rules.Orthogonal.muon_b,
        muon_c: float = rules.Orthogonal.muon_c,
        adam_lr_ratio: float = 1.0,
        momentum: float = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: float | None = 0.2,
        **kwargs: Any,
    ) -> None:
        muon: Any = (momentum, nesterov, ns_steps, muon_a, muon_b, muon_c, rms_rate)
        adam: Any = (adam_beta_2, epsilon, adam_lr_ratio, adam_weight_decay)
        excluded: Any = (exclude_layers, exclude_embeddings)
        first = rules.Mean(checks.FRACTION.check("adam_beta_1", adam_beta_1))
        second = rules.Orthogonal(*muon, *adam, *excluded)
        super().__init__(learning_rate, first, second, **_by_name((weight_decay, *args)), **kwargs)
        self._choices = {"adam_beta_1": first.beta_1}

    def _rule_config(self) -> dict[str, Any]:
        return {**self._choices, **self.second.get_config()}


@register
class SOAP(_Preset):
    """SOAP (Vyas et al. 2024): Adam in the eigenbasis of each kernel's gradients.

    It has the blocks, covariances and refreshes of `EigenSSM`, and needs a schedule as Adam does.

    Args:
        learning_rate: η.
        beta_1: The decay of the mean gradient, in [0, 1).
        beta_2: The decay of its mean square in the eigenbasis, in [0, 1).
        epsilon: Added to the root of that. At least 1e-30.
        block: The most rows or columns that are rotated together. With 1, this is `Adam`.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.003,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        epsilon: float = 1e-8,
        block: int = 128,
        **kwargs: Any,
    ) -> None:
        second = rules.Eigenbasis(beta_2, epsilon, block)
        super().__init__(learning_rate, rules.Mean(beta_1), second, **kwargs)


@register
class SSM(_Preset):
    """Momentum SGD that drops a coordinate's momentum where the loss bends sharply.

    `u ← γ·keep·u + ηg` and `θ ← θ − u`. With a number as the threshold,
    `keep = (1 + g²)^1.5 / bend > threshold`. With `"auto"`, a guard shortens a step ηg that is
    longer than 0.1, and momentum stays where that step is near u and not suddenly large.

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
        threshold: `"auto"`, which follows the rate and so the scale of the loss; or the radius
            at or below which momentum is dropped, as a number or a Keras schedule. 0 gives
            `Momentum` and `inf` gives `SGD`. The word or a number can be set during training. The
            default is `"auto"` for `"history"`, and 30 for the other estimates, which take no word.
        curvature: The estimate of `bend`: `"history"` is `|g − u/η|` and needs no second slot,
            `"gradient"` is `|g − g_prev|`, and `"secant"` is `|g − g_prev| / |u|`.
        nesterov: Whether to step by `γu + ηg`, as `NAG` does.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.05,
        momentum: float | Schedule = 0.9,
        threshold: radius.Threshold = None,
        curvature: radius.Curvature = "history",
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        switch = rules.Radius(threshold, curvature)
        super().__init__(learning_rate, _velocity(momentum, nesterov), switch=switch, **kwargs)
        self._choices = {"nesterov": bool(nesterov)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return super().from_config(radius.migrated(config), custom_objects)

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


@register
class EigenSSM(_Preset):
    """An optimizer that needs no rate, schedule or step count.

    It divides each gradient by its root mean square in the weight's own eigenbasis, keeps the
    weight near an average of its path, and lets the model find its rate.

    It is our design and not the SSM paper's. The rotation is after SOAP (Vyas et al. 2024), and the
    average after Schedule-Free (Defazio et al. 2024).

    Example:
        ```python
        model.compile(optimizer=keras_ssm.EigenSSM(), loss="mse")
        ```

    Args:
        learning_rate: The most that any entry of a weight moves in one step. When a schedule or
            a callback lowers it, all steps shrink in proportion. If it is left at its default,
            `optimizer.learning_rate` reads as the rate in use.
        beta_1: The average's share in the weight, in [0, 1).
        beta_2: The decay of the mean square, in [0, 1).
        epsilon: Added to its root. At least 1e-30.
        block: The most rows or columns that are rotated together. 1 turns the rotation off.
        base_rate: The rate of a vector, or a kernel with 64 inputs, at a gain of 1.
        shrinkage: The weight decay that kernels get once the run is long. 0 turns it off.
    """

    def __init__(
        self,
        learning_rate: Rate = gain.CEILING,
        beta_1: float = 0.87,
        beta_2: float = 0.98,
        epsilon: float = 1e-8,
        block: int = 128,
        base_rate: float = 0.008,
        shrinkage: float = 0.15,
        **kwargs: Any,
    ) -> None:
        second = rules.EigenbasisFirst(beta_2, epsilon, block)
        first = rules.SteeredLead(beta_1, base_rate, shrinkage)
        super().__init__(learning_rate, first, second, **kwargs)
