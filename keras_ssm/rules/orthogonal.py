"""Muon's second moment: a kernel's momentum with all singular values near 1."""

import math
import re
from dataclasses import dataclass
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.form import Form
from keras_ssm.rules.base import FirstMoment, SecondMoment, State, register
from keras_ssm.rules.first import LookAheadMean, Mean
from keras_ssm.rules.second import DebiasedMeanSquare
from keras_ssm.rules.step import Slot, Step

_FINITE = checks.Range(-math.inf, math.inf, "()")


@register
@dataclass(frozen=True)
class Orthogonal(SecondMoment):
    """Muon's form: Newton-Schulz steps make a kernel's mean gradient nearly orthogonal.

    A kernel counts as a matrix of inputs by outputs, and its mean decays by `momentum`. Other
    weights get Adam's second moment. The first moment must be a `Mean`. `keras_ssm.Muon`
    describes the settings.
    """

    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5
    muon_a: float = 3.4445
    muon_b: float = -4.7750
    muon_c: float = 2.0315
    rms_rate: float | None = 0.2
    adam_beta_2: float = 0.999
    epsilon: float = 1e-7
    adam_lr_ratio: float = 1.0
    adam_weight_decay: float | None = None
    exclude_layers: tuple[str, ...] = ()
    exclude_embeddings: bool = True

    ranges: ClassVar = {
        **dict.fromkeys(("momentum", "adam_beta_2"), checks.FRACTION),
        **dict.fromkeys(("muon_a", "muon_b", "muon_c"), _FINITE),
        "epsilon": checks.EPSILON,
        "adam_lr_ratio": checks.NON_NEGATIVE,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.exclude_layers, str):
            checks.refuse("exclude_layers", self.exclude_layers, "a list of strings")
        checked = {
            "exclude_layers": tuple(self.exclude_layers or ()),
            "ns_steps": checks.integer("ns_steps", self.ns_steps, 1),
            **{x: checks.flag(x, getattr(self, x)) for x in ("nesterov", "exclude_embeddings")},
            **{
                name: checks.NON_NEGATIVE.check(name, value, " or None")
                for name in ("rms_rate", "adam_weight_decay")
                if (value := getattr(self, name)) is not None
            },
        }
        for name, checked_value in checked.items():
            object.__setattr__(self, name, checked_value)

    @property
    def _adam(self) -> DebiasedMeanSquare:
        return DebiasedMeanSquare(self.adam_beta_2, self.epsilon)

    def takes(self, form: Form) -> bool:
        """Whether a weight gets Muon's step, and not Adam's."""
        patterns = (*self.exclude_layers, *["(?i)embedding"] * self.exclude_embeddings)
        excluded = any(re.search(pattern, form.path) for pattern in patterns)
        return len(form.shape) > 1 and 0 not in form.shape and not excluded

    def slots_for(self, form: Form) -> dict[str, Slot]:
        return {} if self.takes(form) else self._adam.slots_for(form)

    def decay_for(self, form: Form, weight_decay: float | None) -> float | None:
        return weight_decay if self.takes(form) else self.adam_weight_decay

    def precondition(
        self, first: FirstMoment, state: State, gradient: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        if not isinstance(first, Mean):
            checks.refuse("first", first, "a `rules.Mean` beside `rules.Orthogonal`")
        if self._adam.slots().keys() <= state.keys():
            change, new = self._adam.precondition(first, state, gradient, step)
            return self.adam_lr_ratio * change, new
        m, new = (LookAheadMean if self.nesterov else Mean)(self.momentum)(state, gradient, step)
        shape = (step.form.inputs, math.prod(step.form.shape) // step.form.inputs)
        size = 1.0 if self.rms_rate is None else self.rms_rate * math.sqrt(max(shape))
        direction = self._orthogonalised(arrays.reshape(m, shape))
        return size * step.rate * arrays.reshape(direction, step.form.shape), new

    def _orthogonalised(self, x: Tensor) -> Tensor:
        """Apply an odd quintic to the singular values, through the smaller Gram matrix."""
        tall = x.shape[0] > x.shape[1]
        x = x / arrays.sqrt(arrays.sum(x * x) + 1e-36)
        for _ in range(self.ns_steps):
            gram = arrays.matmul(x, x, transpose_a=tall, transpose_b=not tall)
            factor = self.muon_b * gram + self.muon_c * arrays.matmul(gram, gram)
            x = self.muon_a * x + (arrays.matmul(x, factor) if tall else arrays.matmul(factor, x))
        return x
