"""What the monitor records for an epoch."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class SwitchReport:
    """What the switch did in one epoch, and where the gains stood at its end.

    Attributes:
        epoch: The epoch, from 0.
        dropped: Of the coordinates that had momentum, the share that lost it. NaN once the
            weights are not finite.
        layers: That share for each layer, by path.
        radius: The radius at each requested quantile. NaN for a switch that has no radius.
        advice: What to do about a stuck switch or a run that has diverged, or else None.
        gains: The gain of each weight that steers its own rate, by path.
    """

    epoch: int
    dropped: float
    layers: dict[str, float]
    radius: dict[float, float]
    advice: str | None
    gains: dict[str, float] = dataclasses.field(default_factory=dict)
