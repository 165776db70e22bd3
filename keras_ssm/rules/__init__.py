"""The parts of `weight -= m / sqrt(v + epsilon)`: first moments, second moments and switches."""

from keras_ssm.backends.base.types import Form
from keras_ssm.rules.averaging import Lead, SteeredLead
from keras_ssm.rules.base import FirstMoment, Rule, SecondMoment, State, Switch
from keras_ssm.rules.first import Gradient, LookAheadMean, LookAheadVelocity, Mean, Velocity
from keras_ssm.rules.matrix import Eigenbasis, EigenbasisFirst
from keras_ssm.rules.orthogonal import Orthogonal
from keras_ssm.rules.radius import Radius
from keras_ssm.rules.second import (
    DebiasedMeanSquare,
    DeltaRatio,
    MeanSquare,
    MeanSquareFirst,
    One,
    SumOfSquares,
)
from keras_ssm.rules.step import Slot, Step, Upkeep
from keras_ssm.rules.switches import Random, Sign

__all__ = [
    "DebiasedMeanSquare",
    "DeltaRatio",
    "Eigenbasis",
    "EigenbasisFirst",
    "FirstMoment",
    "Form",
    "Gradient",
    "Lead",
    "LookAheadMean",
    "LookAheadVelocity",
    "Mean",
    "MeanSquare",
    "MeanSquareFirst",
    "One",
    "Orthogonal",
    "Radius",
    "Random",
    "Rule",
    "SecondMoment",
    "Sign",
    "Slot",
    "State",
    "SteeredLead",
    "Step",
    "SumOfSquares",
    "Switch",
    "Upkeep",
    "Velocity",
]
