"""First moments that average the path in place of a decaying rate."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from keras_ssm import checks
from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.form import Form
from keras_ssm.rules import gain
from keras_ssm.rules.base import FirstMoment, State, register
from keras_ssm.rules.step import Slot, Step

# Step t counts in the average about as t to this power.
POWER = 4
WARM_UP = 10
# The most that a step shrinks a kernel. A short run does not overfit, so half of it takes so long.
MOST_SHRINK, SHRINK_AGE = 5e-4, 4000


def _share(age: Tensor) -> Tensor:
    return (POWER + 1) / (age + POWER)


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
        rate = step.once("warmed", lambda: step.rate * arrays.minimum(step.count / WARM_UP, 1.0))
        share = step.once("share", lambda: _share(step.count))
        descent = rate * (gradient if step.decay is None else gradient + step.decay)
        change, growth = self._follow(state["lead"], descent, share)
        return change, {"lead": state["lead"] + growth}

    def _follow(self, lead: Tensor, descent: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight's change and the lead's growth, as z descends and x follows."""
        followed = lead - descent
        followed *= -share
        change = (1 - self.beta_1) * descent
        change += self.beta_1 * followed
        followed -= descent
        return change, followed


@register
@dataclass(frozen=True)
class SteeredLead(Lead):
    """`Lead` for a whitened gradient, at a rate that the model finds: a gain times `base_rate`.

    The gain follows the loss's slope along the lead, and is then held. The average starts anew
    when the gradients change. The learning rate is a ceiling on each entry's change, and below
    its highest value so far it slows everything in proportion.

    The slot `activity` has the weight's progress through its warm-up, and the mean squares of its
    last whitened gradient and of its last change.
    """

    base_rate: float = 0.008
    shrinkage: float = 0.15

    version = 2
    reads_weight = True
    ranges: ClassVar = {
        "beta_1": checks.FRACTION,
        "base_rate": checks.POSITIVE,
        "shrinkage": checks.NON_NEGATIVE,
    }

    def slots_for(self, form: Form) -> dict[str, Slot]:
        return super().slots_for(form) | {"activity": Slot((3,))}

    def model_slots(self) -> dict[str, float]:
        return dict(gain.SLOTS)

    def asked_rate(self, rate: float, model: Mapping[str, float]) -> float:
        """Return the user's learning rate, where its variable holds `rate`."""
        return gain.CEILING if gain.is_default(rate, model) else rate

    def base(self, form: Form) -> float:
        """Return a weight's rate at a gain of 1."""
        width = form.inputs if form.kernel else form.shape[1] if form.table else 64
        return self.base_rate * math.sqrt(64 / max(width, 16))

    def terms(self, state: State, gradient: Tensor, step: Step) -> dict[str, Tensor]:
        _, size, change = (state["activity"][i] for i in range(3))
        terms = {
            "active": arrays.sign(size),
            "size": size,
            "change": change,
            "squared_change": change**2,
        }
        # Few rows of a table have a gradient, and against a constraint the loss falls for ever.
        if step.form.table or step.form.constrained:
            return terms
        return terms | {"slope": -arrays.dot(gradient, state["lead"])}

    def advance(self, model: State, sums: State, step: Step) -> tuple[State, State]:
        size = gain.finite(sums["size"] / arrays.maximum(sums["active"], 1.0))
        # The fastest weights count most.
        change = gain.finite(sums["squared_change"] / (sums["change"] + 1e-30))
        anew, restarted = gain.restart(model, size, step.count)
        ceiling, peak, rates = gain.ceiling(model, step.rate, arrays.sqrt(change))
        age, pace = step.count - restarted["restarted_at"], ceiling / (peak + 1e-30)
        # The newest gradient may use half of the ceiling, which leaves room for the average.
        most, level = rates["highest_ceiling"] / (2 * (1 - self.beta_1)), restarted["log_gain"]
        shared = {
            "kept": arrays.where(anew, 0 * pace, 1.0),
            "warm_up": arrays.minimum(age / WARM_UP, 1.0),
            "pace": pace,
            "share": pace * _share(age),
            "ceiling": ceiling + 1e-30,
            "most_rate": most,
            "most_shrink": MOST_SHRINK * age / (age + SHRINK_AGE),
            "gain": arrays.exp(level),
            "table_gain": arrays.exp(arrays.maximum(level, gain.TABLE)),
        }
        slope, capped = shared["kept"] * sums["slope"], self.base_rate * shared["gain"] > most
        steered = gain.steered(
            {**model, **restarted}, gain.finite(slope), age, _share(age), pace, capped
        )
        return shared, {**restarted, **rates, **steered}

    def __call__(self, state: State, gradient: Tensor, step: Step) -> tuple[Tensor, State]:
        shared, form, size = step.shared, step.form, max(math.prod(step.form.shape), 1)
        lead, square = shared["kept"] * state["lead"], arrays.dot(gradient, gradient) / size
        # A weight has a warm-up of its own, which it forgets while it has no gradient.
        active, warm = square > 0, state["activity"][0]
        warm = arrays.where(active, warm + 1 / WARM_UP, warm * (1 - 1 / gain.SETTLED))
        warm = arrays.minimum(warm, shared["warm_up"])
        wanted = self.base(form) * shared["table_gain" if form.table else "gain"]
        rate = arrays.minimum(wanted, shared["most_rate"])
        warmed, free = shared["pace"] * warm * rate, rate / wanted
        descent = warmed * free / arrays.sqrt(arrays.maximum(square / gain.LIMIT, 1.0)) * gradient
        # Under a low ceiling, the steepest way down is along the gradient's signs.
        descent += (
            warmed * (1 - free) * arrays.sign(gradient if step.gradient is None else step.gradient)
        )
        if step.decay is not None:
            descent += warmed * step.decay
        if form.kernel and self.shrinkage:
            shrink = shared["pace"] * arrays.minimum(self.shrinkage * rate, shared["most_shrink"])
            descent += arrays.where(active, shrink, 0.0) * (step.weight + self.beta_1 * lead)
        change, growth = self._follow(lead, descent, shared["share"])
        del descent
        # An entry that would pass the ceiling takes a part of its whole step, so z cannot run off.
        excess = abs(change)
        excess /= shared["ceiling"]
        excess = arrays.maximum(excess, 1.0)
        change /= excess
        growth /= excess
        growth += lead
        activity = [warm, arrays.minimum(square, gain.LIMIT), arrays.dot(change, change) / size]
        return change, {"lead": growth, "activity": arrays.stack(activity)}
