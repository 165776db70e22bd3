"""EigenSSM, written from docs/eigen.md with whole block-diagonal matrices and Gram-Schmidt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Array = np.ndarray


def _orthonormal(columns: Array) -> Array:
    done = np.zeros_like(columns)
    for j, column in enumerate(columns.T):
        for _ in range(2):
            column = column - done @ (done.T @ column)
        done[:, j] = column / np.linalg.norm(column)
    return done


class _Side:
    """The covariance and the basis of one side, of which only `blocks` are kept up."""

    def __init__(self, size: int, blocks: Sequence[slice]) -> None:
        self.blocks, self.basis, self.covariance = blocks, np.eye(size), np.zeros((size, size))

    def refresh(self, t: int) -> None:
        for block in self.blocks:
            c, q = self.covariance[block, block], self.basis[block, block]
            shifted = c / (np.trace(c) + 1e-30) + (1e-6 + t**-3) * np.eye(len(c))
            self.basis[block, block] = _orthonormal(shifted @ q)


class _Weight:
    """One weight with its point z, its average x and its rotation."""

    def __init__(self, value: ArrayLike, block: int, table: bool) -> None:
        self.weight, self.table = np.array(value, "float64"), table
        shape = self.weight.shape
        cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
        m, n = sorted(cuts, key=max)[0] if cuts else (self.weight.size, 1)
        self.kernel = bool(cuts) and not table
        self.width = n if table else math.prod(shape[:-1]) if cuts else 64
        rotated = bool(self.kernel and m * n)
        height = math.ceil(m / math.ceil(m / block)) if rotated else 1
        rows = [slice(i, i + height) for i in range(0, m, height)]
        self.left = _Side(m, rows if rotated else [])
        self.right = _Side(n, [slice(n)] if rotated and n <= block else [])
        self.padded = len(rows) * height
        self.v, self.lead = np.zeros((m, n)), np.zeros_like(self.weight)
        self.warm = self.size = 0.0

    def whitened(self, g: Array, t: int, beta: float, epsilon: float) -> Array:
        g, left, right = g.reshape(self.v.shape), self.left, self.right
        r = left.basis.T @ g @ right.basis
        self.v += (1 - beta) * (r**2 - self.v)
        u = left.basis @ (r / (np.sqrt(self.v / (1 - beta**t)) + epsilon)) @ right.basis.T
        phase = 987 * t % 1597
        if phase < 400 and (left.blocks or right.blocks):
            for side, x, scales, count in (
                (left, g @ right.basis, self.v.sum(0), g.shape[1]),
                (right, g.T @ left.basis, self.v.sum(1), self.padded),
            ):
                weights = 1 / (scales / (scales.sum() / count + 1e-30) + 1e-3)
                side.covariance += 0.1 * (x * weights @ x.T - side.covariance)
            if t < 20 or phase < 80:
                left.refresh(t)
                right.refresh(t)
        return u.reshape(self.weight.shape)


class EigenReference:
    """Small weights under one EigenSSM, with the `settings` of its config.

    Args:
        tables: The positions of the embedding tables.
        constrained: Whether all are vectors with a constraint, which the caller applies.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        weights: Sequence[ArrayLike],
        tables: Sequence[int] = (),
        constrained: bool = False,
    ) -> None:
        self.settings, block = dict(settings), settings["block"]
        self.parts = [_Weight(x, block, i in tables) for i, x in enumerate(weights)]
        self.constrained = constrained
        self.t = self.age = self.restarts = 0
        self.log_gain = self.mean_log_gain = -1.4
        self.peak = self.slopes = self.surprise = 0.0

    def step(self, gradients: Sequence[Any], rate: float, decays: Sequence[float] = ()) -> None:
        """Take a step under a ceiling. A gradient may be None."""
        s, beta = self.settings, self.settings["beta_1"]
        given = [
            (x, np.array(g, "float64"), decay)
            for x, g, decay in zip(
                self.parts, gradients, decays or [0] * len(gradients), strict=True
            )
            if g is not None
        ]
        self._age([x.size for x, _, _ in given if x.size])
        self.peak = max(self.peak, rate)
        pace, most = rate / self.peak if self.peak else 0.0, self.peak / (1 - beta) / 2
        slope = sum(-np.sum(g * x.lead) for x, g, _ in given if not (x.table or self.constrained))
        for x, g, decay in given:
            u = x.whitened(g, self.t, s["beta_2"], s["epsilon"])
            square = np.sum(u**2) / max(u.size, 1)
            x.size = min(square, 6)
            x.warm = min(x.warm + 0.1 if square else 0.995 * x.warm, self.age / 10, 1)
            gain = math.exp(max(self.log_gain, -1) if x.table else self.log_gain)
            wanted = gain * s["base_rate"] * 8 / max(x.width, 16) ** 0.5
            own = min(wanted, most)
            u = np.sign(g) + own / wanted * (u / max(square / 6, 1) ** 0.5 - np.sign(g))
            shrink = min(s["shrinkage"] * own, 5e-4 * self.age / (self.age + 4000))
            mean = x.weight - (1 - beta) * x.lead
            z = (1 - pace * shrink * (x.kernel and square > 0)) * (mean + x.lead)
            z = z - pace * x.warm * own * (u + decay * x.weight)
            mean = mean + pace * 5 / (self.age + 4) * (z - mean)
            change = beta * mean + (1 - beta) * z - x.weight
            part = np.minimum(rate / (abs(change) + 1e-30), 1)
            x.weight, x.lead = x.weight + part * change, x.lead + part * (z - mean - x.lead)
        self._steer(float(slope), pace, capped=s["base_rate"] * math.exp(self.log_gain) > most)

    def _age(self, sizes: Sequence[float]) -> None:
        self.t, self.age = self.t + 1, self.age + 1
        self.surprise += 0.1 * (sum(sizes) / max(len(sizes), 1) - self.surprise)
        if self.surprise > 3 and self.age > 200:
            self.age, self.restarts, self.log_gain = 1, self.restarts + 1, (self.log_gain - 1.4) / 2
            for x in self.parts:
                x.lead = 0 * x.lead

    def _steer(self, slope: float, pace: float, capped: bool) -> None:
        self.slopes += 0.1 * (slope**2 - self.slopes)
        if self.age <= 200:
            rise = 0.02 * pace**2 / (1 + self.age / 200) ** 0.5 * slope / (self.slopes**0.5 + 1e-18)
            self.log_gain += min(rise, 0) if capped else rise
            self.mean_log_gain += 5 / (self.age + 4) * (self.log_gain - self.mean_log_gain)
        if self.age >= 200:
            self.log_gain = self.mean_log_gain
