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


class EigenReference:
    """One weight under EigenSSM, with the `settings` of its config."""

    def __init__(self, settings: Mapping[str, Any], weight: ArrayLike, table: bool = False) -> None:
        self.settings, self.weight, self.table = dict(settings), np.array(weight, "float64"), table
        shape, block = self.weight.shape, settings["block"]
        cuts = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
        m, n = sorted(cuts, key=max)[0] if cuts else (self.weight.size, 1)
        self.base = settings["base_rate"] * (8 / max(n if table else m, 16) ** 0.5 if cuts else 1)
        rotated = bool(cuts and m * n and not table)
        height = math.ceil(m / math.ceil(m / block)) if rotated else 1
        rows = [slice(i, i + height) for i in range(0, m, height)]
        self.left = _Side(m, rows if rotated and m <= 16384 else [])
        self.right = _Side(n, [slice(n)] if rotated and n <= block else [])
        self.padded = len(rows) * height
        self.v, self.lead = np.zeros((m, n)), np.zeros_like(self.weight)
        self.start = self.log_gain = -1.0 if table else -2.0
        self.t, self.drops = 0, 0
        self.peak = self.signals = self.last = self.recent = self.mean = self.echo = 0.0

    def step(
        self, gradient: ArrayLike, rate: float, decay: float = 0.0, others: object = None
    ) -> Array:
        """Take a step. The gradients of the `others` do not matter."""
        self.t += 1
        g, t, beta = np.array(gradient, "float64"), self.t, self.settings["beta_1"]
        u = self._whitened(g.reshape(self.v.shape)).reshape(g.shape) + decay * self.weight
        self.peak = max(self.peak, rate)
        pace = rate / self.peak if self.peak else 0.0
        wanted = self.base * math.exp(self.log_gain)
        signal = float(-np.sum(g * self.lead))
        if self.recent < -0.75:
            self.lead, self.recent, self.drops = 0 * self.lead, 0.0, self.drops + 1
        self._steer(signal, pace, capped=wanted > self.peak)

        x = self.weight - (1 - beta) * self.lead
        z = x + self.lead - min(t / 10, 1) * pace * min(wanted, self.peak) * u
        x = x + pace * 5 / (t + 4) * (z - x)
        self.weight, self.lead = beta * x + (1 - beta) * z, z - x
        return self.weight

    def _steer(self, signal: float, pace: float, capped: bool) -> None:
        self.signals += 0.05 * (signal**2 - self.signals)
        push = signal / (math.sqrt(self.signals / (1 - 0.95**self.t)) + 1e-18)
        self.recent += 0.1 * (push - self.recent)
        self.mean += 0.02 * (push - self.mean)
        centre = self.mean / (1 - 0.98**self.t)
        self.echo += 0.02 * ((push - centre) * (self.last - centre) - self.echo)
        self.last, brake = push, 5 * max(self.echo - 0.2, 0) * max(self.log_gain - self.start, 0)
        lift = min(self.t / 4000, 1) * max(-1.5 - self.log_gain, 0)
        speed = (0.006 if self.table else 0.02) * pace**2 / math.sqrt(1 + self.t / 200)
        rise = speed * (push + 0.1 * (1 - self.log_gain) + lift - brake)
        self.log_gain += min(rise, 0) if capped and self.log_gain > 0 else rise

    def _whitened(self, g: Array) -> Array:
        t, beta, left, right = self.t, self.settings["beta_2"], self.left, self.right
        r = left.basis.T @ g @ right.basis
        self.v += (1 - beta) * (r**2 - self.v)
        root = np.sqrt(self.v / (1 - beta**t)) + self.settings["epsilon"]
        u = left.basis @ (r / root) @ right.basis.T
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
        return u
