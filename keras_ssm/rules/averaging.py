"""First moments that average the path in place of a decaying rate."""

import math
from dataclasses import dataclass
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import Form
from keras_ssm.rules.base import FirstMoment, State, register
from keras_ssm.rules.gain import Steering
from keras_ssm.rules.matrix import matrix_shape
from keras_ssm.rules.step import Slot, Step

# Step t counts in the average about as t to this power.
POWER = 4
WARM_UP = 10


@register
@dataclass(frozen=True)
class Lead(FirstMoment):
    """The schedule-free form: z takes the steps, x averages z, and the weight is `β₁x + (1−β₁)z`.

    The slot holds the lead `z − x`. Weight decay joins the gradient, so it shrinks z.
    """

    beta_1: float = 0.87

    ranges: ClassVar = {"beta_1": checks.FRACTION}
    late = ("lead",)
    takes_decay = True

    def slots(self) -> dict[str, float]:
        return {"lead": 0.0}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        return self._advance(state["lead"], gradient, step, step.rate, 1.0)

    def _advance(
        self, lead: Tensor, gradient: Tensor, step: Step, rate: Tensor, pace: Tensor
    ) -> tuple[Tensor, State]:
        """Step z by `rate` times the gradient, and move x after it. `pace` slows both."""
        t = step.count
        warm = step.once("warm-up", lambda: arrays.where(t < WARM_UP, t / WARM_UP, 1.0))
        share = pace * step.once("share", lambda: (POWER + 1) / (t + POWER))
        descent = warm * pace * rate * (gradient if step.decay is None else gradient + step.decay)
        lead = lead - descent
        change = (1 - self.beta_1) * descent - self.beta_1 * share * lead
        return change, {"lead": (1 - share) * lead}


@register
@dataclass(frozen=True)
class SteeredLead(Lead):
    """`Lead` at a rate that each weight finds: a gain times `base_rate`, scaled by its width.

    The gain rises while the loss still falls along the lead, and sinks once z overshoots. A lead
    that keeps pointing uphill is dropped. The learning rate is a ceiling, and below its highest
    value so far it slows everything in proportion.
    """

    base_rate: float = 0.008

    ranges: ClassVar = {"beta_1": checks.FRACTION, "base_rate": checks.POSITIVE}

    def slots_for(self, form: Form) -> dict[str, Slot]:
        return super().slots_for(form) | {"steering": Slot((len(Steering._fields),))}

    def base(self, form: Form) -> float:
        """Return a weight's rate at a gain of 1."""
        if len(form.shape) < 2:
            return self.base_rate
        rows, columns = matrix_shape(form.shape)
        return self.base_rate * math.sqrt(64 / max(columns if form.table else rows, 16))

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        steering, lead = Steering.of(state["steering"]), state["lead"]
        peak = arrays.maximum(steering.peak, step.rate)
        wanted = self.base(step.form) * arrays.exp(steering.log_gain(step.form))
        pace, capped = step.rate / (peak + 1e-30), wanted > peak
        signal = -arrays.sum((gradient if step.gradient is None else step.gradient) * lead)
        steered = steering._replace(peak=peak).after(signal, step, pace, capped)
        kept = arrays.where(steering.uphill, 0.0, lead)
        change, new = self._advance(kept, gradient, step, arrays.where(capped, peak, wanted), pace)
        return change, {**new, "steering": arrays.stack(list(steered))}
