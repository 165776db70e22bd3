"""The parts of `weight -= m / sqrt(v + epsilon)`: first moments, second moments and switches."""

from keras_ssm.rules.base import FirstMoment, Rule, SecondMoment, State, Step, Switch
from keras_ssm.rules.first import Gradient, LookAheadMean, LookAheadVelocity, Mean, Velocity
from keras_ssm.rules.second import DebiasedMeanSquare, DeltaRatio, MeanSquare, One, SumOfSquares
from keras_ssm.rules.switches import Radius, Random, Sign

__all__ = [
    "DebiasedMeanSquare",
    "DeltaRatio",
    "FirstMoment",
    "Gradient",
    "LookAheadMean",
    "LookAheadVelocity",
    "Mean",
    "MeanSquare",
    "One",
    "Radius",
    "Random",
    "Rule",
    "SecondMoment",
    "Sign",
    "State",
    "Step",
    "SumOfSquares",
    "Switch",
    "Velocity",
]
