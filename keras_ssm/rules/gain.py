"""How a weight steers its gain, from a signal: how steeply the loss falls along its lead."""

from typing import NamedTuple, Self

from keras_ssm.backends import Tensor, arrays
from keras_ssm.backends.base.types import Form
from keras_ssm.rules.step import Step

# The gain's logarithm at first, and how far a typical signal moves it in one step.
START, SPEED = -2.0, 0.02
# Few rows of a table have a gradient in one step, so its signal is weak and it leans on its start.
TABLE_START, TABLE_SPEED = -1.0, 0.006
SETTLING_STEPS = 200
# The signal alone is short-sighted, and would sink the gain. This draws its logarithm towards 1.
PULL = 0.1
# In a long run the loss sharpens as the gain sinks, which sinks it further and overfits. So below
# this logarithm a second pull acts, which reaches a strength of 1 after so many steps.
FLOOR, FLOOR_STEPS = -1.5, 4000
SQUARE_DECAY, RECENT_DECAY, SLOW_DECAY = 0.95, 0.9, 0.98
# Noise seldom takes the recent mean below this.
UPHILL = -0.75
# Independent batches seldom take the echo above this. Data in order of class does, and its signal
# would have the gain chase each class in turn.
ORDERED, BRAKE = 0.2, 5.0


class Steering(NamedTuple):
    """The scalars behind one weight's gain. They start at 0, and share a slot to save time.

    Attributes:
        moved: How far the gain's logarithm is from its start.
        square: The signal's mean square. The signal over its root is the push.
        push: The last push.
        recent: The mean of the last few pushes.
        mean: The mean of many.
        echo: The covariance of each push with the one before.
        peak: The highest learning rate so far.
    """

    moved: Tensor
    square: Tensor
    push: Tensor
    recent: Tensor
    mean: Tensor
    echo: Tensor
    peak: Tensor

    @classmethod
    def of(cls, slot: Tensor) -> Self:
        return cls(*(slot[i] for i in range(len(cls._fields))))

    def log_gain(self, form: Form) -> Tensor:
        return self.moved + (TABLE_START if form.table else START)

    @property
    def uphill(self) -> Tensor:
        """Whether the loss has been rising along the lead for many steps."""
        return self.recent < UPHILL

    def after(self, signal: Tensor, step: Step, pace: Tensor, capped: Tensor) -> Self:
        """Return the scalars after one more signal.

        Args:
            pace: The learning rate over its peak.
            capped: Whether the gain asks for more than that peak.
        """
        square = arrays.moving_mean(self.square, signal * signal, SQUARE_DECAY)
        push = signal / (arrays.sqrt(step.debias(SQUARE_DECAY) * square) + 1e-18)
        recent = arrays.moving_mean(arrays.where(self.uphill, 0.0, self.recent), push, RECENT_DECAY)
        mean = arrays.moving_mean(self.mean, push, SLOW_DECAY)
        centre = step.debias(SLOW_DECAY) * mean
        echo = arrays.moving_mean(self.echo, (push - centre) * (self.push - centre), SLOW_DECAY)

        level, ordered = self.log_gain(step.form), (echo > ORDERED) & (self.moved > 0)
        brake = arrays.where(ordered, BRAKE * (echo - ORDERED) * self.moved, 0.0)
        settling = step.once("settling", lambda: (1 + step.count / SETTLING_STEPS) ** -0.5)
        # With the square of the pace, the gain is too slow to undo a cut of the learning rate.
        speed = (TABLE_SPEED if step.form.table else SPEED) * settling * pace * pace
        age = step.count / FLOOR_STEPS
        lift = arrays.where(level < FLOOR, arrays.where(age < 1, age, 1.0) * (FLOOR - level), 0.0)
        rise = speed * (push + PULL * (1 - level) + lift - brake)
        moved = self.moved + arrays.where(capped & (level > 0) & (rise > 0), 0.0, rise)
        return type(self)(moved, square, push, recent, mean, echo, self.peak)
