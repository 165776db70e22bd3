"""The scalars that EigenSSM keeps once for the model: its gain, its age and its ceiling."""

from keras_ssm.backends import Tensor, arrays
from keras_ssm.rules.base import State

# The gain's logarithm at first, how far a typical slope moves it in one step, and a table's least.
START, SPEED, TABLE = -1.4, 0.02, -1.0
# Until this age the gain is free. From then on it is held, and a surprise can start the run anew.
SETTLED = 200
# The decay of every moving mean here.
DECAY = 0.9
# The most that a whitened gradient's mean square counts. It is usually 1, and half this surprises.
LIMIT = 6.0
# The default learning rate. Until the user sets another, the rate in use shows in its place.
CEILING = 0.1

SLOTS = {
    "log_gain": START,
    "mean_log_gain": START,
    "mean_square_slope": 0.0,
    "surprise": 0.0,
    "restarted_at": 0.0,
    "peak_rate": 0.0,
    "highest_ceiling": 0.0,
    "rate_in_use": CEILING,
}


def finite(x: Tensor) -> Tensor:
    """Return 0 for what cannot be squared, so that one weight's NaN does not reach the others."""
    return arrays.where(abs(x) < 1e18, x, 0.0)


def restart(model: State, mean_square: Tensor, count: Tensor) -> tuple[Tensor, State]:
    """Return whether the run starts anew in this step, because the gradients have changed."""
    surprise = arrays.moving_mean(model["surprise"], mean_square, DECAY)
    anew = (surprise > LIMIT / 2) & (count - model["restarted_at"] > SETTLED)
    since = arrays.where(anew, count - 1, model["restarted_at"])
    # Going half the way back keeps restarts from raising the gain again and again.
    level = arrays.where(anew, (START + model["log_gain"]) / 2, model["log_gain"])
    return anew, {"surprise": surprise, "restarted_at": since, "log_gain": level}


def is_default(rate: Tensor, model: State) -> Tensor:
    """Return whether the learning rate is still what the optimizer itself has put there."""
    return (model["peak_rate"] == 0) & _equal(rate, model["rate_in_use"])


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return abs(x - y) <= 1e-6 * y  # The two may have different dtypes.


def ceiling(model: State, rate: Tensor, change: Tensor) -> tuple[Tensor, Tensor, State]:
    """Return the ceiling on a weight's change, and the rate below which all steps shrink.

    The user's first rate is measured against the rate in use, which is what they could read.

    Args:
        change: The root mean square of the last step.
    """
    default, shown, peak = is_default(rate, model), model["rate_in_use"], model["peak_rate"]
    unknown = _equal(shown, CEILING)
    peak = arrays.maximum(arrays.where((peak > 0) | unknown, peak, shown), rate)
    # Few entries move more than thrice the root mean square, as few move more than Adam's rate.
    measured = arrays.where(unknown, 3 * change, arrays.moving_mean(shown, 3 * change, DECAY))
    shown = arrays.where(change > 0, measured, shown)
    limit = arrays.where(default, CEILING, rate)
    new = {
        "highest_ceiling": arrays.maximum(model["highest_ceiling"], limit),
        "peak_rate": arrays.where(default, 0.0, peak),
        "rate_in_use": shown,
        "learning_rate": arrays.where(default, shown, rate),
    }
    return limit, arrays.where(default, CEILING, peak), new


def steered(
    model: State, slope: Tensor, age: Tensor, share: Tensor, pace: Tensor, capped: Tensor
) -> State:
    """Return the gain after one more slope of the loss along the lead.

    Args:
        share: The weight of this step in the average.
        pace: The share of their length that steps keep after a cut of the rate.
        capped: Whether the gain asks for more than the highest ceiling allows.
    """
    square = arrays.moving_mean(model["mean_square_slope"], slope * slope, DECAY)
    # With the square of the pace, the gain is too slow to undo a cut of the learning rate.
    speed = SPEED * pace * pace / arrays.sqrt(1 + age / SETTLED)
    rise = speed * slope / (arrays.sqrt(square) + 1e-18)
    level = model["log_gain"] + arrays.where(capped & (rise > 0), 0.0, rise)
    mean = model["mean_log_gain"] + share * (level - model["mean_log_gain"])
    # The slope is short-sighted. Later it would only follow the noise down, or ordered data up.
    mean = arrays.where(age > SETTLED, model["mean_log_gain"], mean)
    return {
        "log_gain": arrays.where(age < SETTLED, level, mean),
        "mean_log_gain": mean,
        "mean_square_slope": square,
    }
