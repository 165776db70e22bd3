"""SSM, Muon, SOAP and the classic optimizers, written from the textbook forms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Array = np.ndarray
Settings = Mapping[str, Any]


def radius(curvature: str, gradient: Array, previous: Array, velocity: Array, rate: float) -> Array:
    with np.errstate(all="ignore"):
        bend = {
            "history": lambda: np.abs(gradient - np.divide(velocity, rate)),
            "gradient": lambda: np.abs(gradient - previous),
            "secant": lambda: np.abs(gradient - previous) / np.abs(velocity),
        }[curvature]()
        return (1 + gradient**2) ** 1.5 / bend


class Reference:
    """One weight under the optimizer called `kind`, with Keras-style `settings`."""

    def __init__(self, kind: str, settings: Settings, weight: ArrayLike) -> None:
        self.kind, self.settings = kind, dict(settings)
        self.weight = np.array(weight, "float64")
        self.a = self.b = self.previous = np.zeros_like(self.weight)
        self.t, self.length, self.peak = 0, 0.0, 0.0
        self.radii: list[Array] = []  # Of the coordinates that had momentum, for each step.
        self.kept: list[Array] = []

    def step(
        self,
        gradient: ArrayLike,
        rate: float,
        decay: float = 0.0,
        others: Sequence[Array] | None = None,
    ) -> Array:
        """Take a step. `others` has the gradients of all weights, if there are several."""
        self.t += 1
        g, before = np.array(gradient, "float64"), dict(vars(self))
        self.norm = np.sqrt(sum(np.sum(np.square(x, dtype="float64")) for x in others or [g]))
        change = getattr(self, self.kind.lower())(g, rate, self.settings)
        self.weight = self.weight * (1 - rate * decay) - change
        if self.settings.get("lazy"):
            named = np.any(g != 0, axis=tuple(range(1, g.ndim)), keepdims=True)
            for name in ("weight", "a", "b", "previous"):
                setattr(self, name, np.where(named, getattr(self, name), before[name]))
        return self.weight

    def sgd(self, g: Array, rate: float, s: Settings) -> Array:
        return rate * g

    def momentum(self, g: Array, rate: float, s: Settings) -> Array:
        self.a = s["momentum"] * self.a + rate * g
        return self.a

    def nag(self, g: Array, rate: float, s: Settings) -> Array:
        return s["momentum"] * self.momentum(g, rate, s) + rate * g

    def ssm(self, g: Array, rate: float, s: Settings) -> Array:
        length = rate * self.norm if self.norm < np.inf else 0
        if s["threshold"] == "auto":
            overshot = length > 2 and length > 2 * self.length > 0
            risen = min(length, max(10 * self.peak, 1)) if overshot else 0
            self.length, self.peak = length, max(0.999 * self.peak, risen)
            g = g * np.minimum(1, 0.1 * (1 + np.abs(self.weight) / 5) / max(length, self.peak, 0.1))
        found = radius(s["curvature"], g, self.previous, self.a, rate)
        if s["threshold"] == "auto":
            keep = (rate * g) ** 2 < rate * g * self.a + np.hypot(0.001, self.weight / 50) ** 2
            keep &= (g == 0) | (np.abs(rate * g - self.a) < 0.002 + length**2 / 5)
        else:
            keep = found > s["threshold"]
        self.radii.append(np.asarray(found)[np.asarray(self.a != 0)])
        self.kept.append(np.asarray(keep)[np.asarray(self.a != 0)])
        self.a, self.previous = self.a * keep, g
        return (self.nag if s.get("nesterov") else self.momentum)(g, rate, s)

    def adagrad(self, g: Array, rate: float, s: Settings) -> Array:
        self.b = self.b + g**2
        return rate * g / np.sqrt(s["initial_accumulator_value"] + self.b + s["epsilon"])

    def rmsprop(self, g: Array, rate: float, s: Settings) -> Array:
        self.b = self.b + (1 - s["rho"]) * (g**2 - self.b)
        return rate * g / np.sqrt(self.b + s["epsilon"])

    def adadelta(self, g: Array, rate: float, s: Settings) -> Array:
        self.b = self.b + (1 - s["rho"]) * (g**2 - self.b)
        delta = np.sqrt(self.a + s["epsilon"]) / np.sqrt(self.b + s["epsilon"]) * g
        self.a = self.a + (1 - s["rho"]) * (delta**2 - self.a)
        return rate * delta

    def adam(self, g: Array, rate: float, s: Settings) -> Array:
        self.a = self.a + (1 - s["beta_1"]) * (g - self.a)
        self.b = self.b + (1 - s["beta_2"]) * (g**2 - self.b)
        self.root = np.sqrt(self.b / (1 - s["beta_2"] ** self.t)) + s["epsilon"]
        return rate * self.a / (1 - s["beta_1"] ** self.t) / self.root

    adamw = adam

    def muon(self, g: Array, rate: float, s: Settings) -> Array:
        """Take a convolution or a dense kernel through its singular values."""
        if g.ndim < 2:
            betas = {"beta_1": s["adam_beta_1"], "beta_2": s["adam_beta_2"]}
            return s["adam_lr_ratio"] * self.adam(g, rate, {**s, **betas})
        beta = s["momentum"]
        self.a = self.a + (1 - beta) * (g - self.a)
        ahead = beta * self.a / (1 - beta ** (self.t + 1)) + (1 - beta) * g / (1 - beta**self.t)
        matrix = (ahead if s["nesterov"] else self.a).reshape(-1, g.shape[-1])
        left, x, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(s["ns_steps"]):
            x = s["muon_a"] * x + s["muon_b"] * x**3 + s["muon_c"] * x**5
        return rate * s["rms_rate"] * max(matrix.shape) ** 0.5 * (left * x @ right).reshape(g.shape)

    def soap(self, g: Array, rate: float, s: Settings) -> Array:
        """Take a weight whose sides each fit in one block."""
        if g.ndim < 2:
            return self.adam(g, rate, s)
        rows = min(np.cumprod(g.shape[:-1]), key=lambda rows: max(rows, g.size // rows))
        g, t = g.reshape(rows, -1), self.t
        if t == 1:
            self.a = self.b = 0 * g
            self.bases, self.covariances = ([k * np.eye(n) for n in g.shape] for k in (1, 0))
        left, right = self.bases
        self.a = self.a + (1 - s["beta_1"]) * (g - self.a)
        self.b = self.b + (1 - s["beta_2"]) * ((left.T @ g @ right) ** 2 - self.b)
        root = np.sqrt(self.b / (1 - s["beta_2"] ** t)) + s["epsilon"]
        change = left @ (left.T @ self.a @ right / root) @ right.T / (1 - s["beta_1"] ** t)
        phase = 987 * t % 1597
        for i, x in enumerate((g @ right, g.T @ left) if phase < 400 else ()):
            c, scales = self.covariances[i], self.b.sum(i)
            c += 0.1 * (x / (scales / scales.mean() + 1e-3) @ x.T - c)
            if t < 20 or phase < 80:
                shifted = c / np.trace(c) + (1e-6 + t**-3) * np.eye(len(c))
                self.bases[i] = np.linalg.qr(shifted @ self.bases[i])[0]
        return rate * change.reshape(self.weight.shape)

    def nadam(self, g: Array, rate: float, s: Settings) -> Array:
        self.adam(g, rate, s)
        beta = s["beta_1"]
        ahead = beta * self.a / (1 - beta ** (self.t + 1)) + (1 - beta) * g / (1 - beta**self.t)
        return rate * ahead / self.root
