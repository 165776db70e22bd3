"""Whether each optimizer, in `fit` on this device, goes where its float64 reference goes."""

import math
import sys
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ssm.experiments import entrants
from keras_ssm.experiments.references.eigen import EigenReference
from keras_ssm.experiments.references.elementwise import Reference
from keras_ssm.experiments.speed import steppers

STEPS = 30
SHAPES = ((3, 3, 2, 8), (12, 7), (7,))
TOLERANCE = 1e-4
# With gradients near 1, each switch keeps some momentum and drops some. The guard acts in the
# first of these, and in the second only on the larger gradients.
CASES = (
    "ssm",
    "ssm:learning_rate=0.006,nesterov=true",
    "ssm:threshold=2",
    "ssm:threshold=2,curvature=gradient",
    "ssm:threshold=0.25,curvature=secant",
    *("sgd", "momentum", "nag", "adagrad", "rmsprop", "adadelta", "adam", "nadam"),
    *("adamw:weight_decay=5", "muon:weight_decay=5,adam_weight_decay=1", "soap"),
    "eigenssm:block=8",
)


class Check(NamedTuple):
    """The largest error in a weight, as a share of the longest way that any in its tensor went."""

    optimizer: str
    mode: str
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE


class _Slope(keras.Layer):
    """A layer whose output has its input as the gradient, with no product of matrices to round."""

    def __init__(self) -> None:
        super().__init__()
        self.parts = [self.add_weight(shape, "zeros") for shape in SHAPES]

    def call(self, gradients: list[Any]) -> Any:
        terms = (keras.ops.sum(g * part) for g, part in zip(gradients, self.parts, strict=True))
        return keras.ops.reshape(sum(terms), (1, 1))


def gradients() -> list[np.ndarray]:
    """Return each weight's gradient for each step: noise of varying size around a steady slope."""
    random = np.random.default_rng(0)
    sizes = random.uniform(0.5, 1.2, STEPS)
    draws = [random.normal(size=x) / 2 + random.normal(size=(STEPS, *x)) for x in SHAPES]
    return [(draw.T * sizes).T.astype("float32") for draw in draws]


def expected(optimizer: keras.Optimizer, given: list[np.ndarray]) -> list[np.ndarray]:
    """Return the reference's weights after the last step."""
    config = optimizer.get_config()
    kind = type(optimizer).__name__
    if kind == "EigenSSM":
        whole = EigenReference(config, [np.zeros(x) for x in SHAPES])
        for step in zip(*given, strict=True):
            whole.step(step, config["learning_rate"])
        return [part.weight for part in whole.parts]
    references = [Reference(kind, config, np.zeros(x)) for x in SHAPES]
    for step in zip(*given, strict=True):
        for reference, gradient in zip(references, step, strict=True):
            adam = kind == "Muon" and gradient.ndim < 2
            decay = config["adam_weight_decay" if adam else "weight_decay"] or 0.0
            reference.step(gradient, config["learning_rate"], decay, others=step)
    return [reference.weight for reference in references]


def error(found: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    """Return the error of `Check`, which is infinite for a weight that is not finite."""
    errors = [np.abs(a - b).max() / np.abs(b).max() for a, b in zip(found, wanted, strict=True)]
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def check() -> list[Check]:
    """Train with each optimizer, in each way that the backend runs a step."""
    checks, given = [], gradients()
    for mode in steppers.modes():
        for label, optimizer in entrants.parse_all(CASES).items():
            print(f"check, {mode}: {label}", file=sys.stderr, flush=True)
            wanted = expected(optimizer, given)
            inputs = [keras.Input(shape, batch_size=1) for shape in SHAPES]
            model = keras.Model(inputs, _Slope()(inputs))
            model.compile(optimizer, lambda _, output: output, jit_compile=mode == "xla")
            model.fit(given, np.zeros((STEPS, 1)), batch_size=1, shuffle=False, verbose=0)
            checks.append(Check(label, mode, error(model.get_weights(), wanted)))
    return checks
