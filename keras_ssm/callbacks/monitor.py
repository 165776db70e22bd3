"""A callback that shows what the switch and the gains do."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.backends import is_trained, path_of, storage
from keras_ssm.callbacks.probe import Counts, Probe
from keras_ssm.callbacks.report import SwitchReport
from keras_ssm.compat.hooks import FirstCallback
from keras_ssm.compat.wrappers import unwrap
from keras_ssm.engine import Composed
from keras_ssm.rules import Form, SteeredLead, gain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Outside these shares the switch counts as stuck.
STUCK_ON, STUCK_OFF = 1e-5, 0.99
# The share that the suggested threshold would have dropped.
SUGGESTED_SHARE = 0.01
DIVERGED = "The run has diverged: some weights are not finite. Check the data, or lower the rate."


class StuckSwitchWarning(UserWarning):
    """The switch kept or dropped nearly all momentum for a whole epoch."""


class SwitchMonitor(FirstCallback):
    """Adds `momentum_dropped`, the share of coordinates that lost their momentum, to the logs.

    For `EigenSSM` it adds `rate_in_use` and `median_gain`, and reports the gain of each weight.

    It warns once in a `fit` if the switch is stuck, or the run has diverged. The step does the
    counting only during that `fit`.

    Example:
        ```python
        monitor = keras_ssm.SwitchMonitor()
        model.fit(x, y, epochs=5, callbacks=[monitor])
        monitor.plot("switch.png")
        ```

    Args:
        quantiles: The quantiles of the radius to report.

    Attributes:
        reports: A `SwitchReport` for each epoch so far.
    """

    def __init__(self, quantiles: Sequence[float] = (0.01, 0.1, 0.5, 0.9)) -> None:
        super().__init__()
        self.quantiles = sorted(checks.UNIT.check("quantiles", q) for q in quantiles)
        self.reports: list[SwitchReport] = []
        self._probes: list[tuple[Composed, Probe]] = []
        self._steered: list[Composed] = []
        self._warned: set[type[Warning]] = set()

    def on_train_begin(self, logs: Any = None) -> None:
        model = self.model
        if model.built and not model.optimizer.built:
            # A `MultiOptimizer` may learn its inner optimizers only here.
            model.optimizer.build(model.trainable_variables)
        inner = unwrap(model.optimizer)
        switched = [x for x in inner if isinstance(x, Composed) and x.switch]
        self._steered = [
            x for x in inner if isinstance(x, Composed) and isinstance(x.first, SteeredLead)
        ]
        if not (switched or self._steered):
            raise ValueError(
                "SwitchMonitor needs an optimizer with a switch, such as `keras_ssm.SSM`, or "
                f"`keras_ssm.EigenSSM`. Received: {[type(x).__name__ for x in inner]}"
            )
        self._probes = [(optimizer, Probe(optimizer)) for optimizer in switched]
        self._warned = set()
        model.make_train_function(force=bool(switched))

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        layers: dict[str, Counts] = {}
        for _, probe in self._probes:
            for layer, counts in probe.take():
                layers[layer] = layers.get(layer, Counts()) + counts
        total = sum(layers.values(), Counts())
        auto = all(_is_auto(optimizer) for optimizer, _ in self._probes)
        diverged = not all(map(_is_finite, self.model.trainable_weights))
        report = SwitchReport(
            epoch,
            math.nan if diverged else total.share,
            {layer: math.nan if diverged else counts.share for layer, counts in layers.items()},
            {q: total.quantile(q) for q in self.quantiles},
            DIVERGED if diverged else _advice(total, auto),
            dict(pair for optimizer in self._steered for pair in _gains(optimizer)),
        )
        self.reports.append(report)
        if logs is not None and self._probes:
            logs["momentum_dropped"] = report.dropped
        if logs is not None and report.gains:
            logs["median_gain"] = float(np.median(list(report.gains.values())))
            logs["rate_in_use"] = max(_scalar(x, "rate_in_use") for x in self._steered if x.built)
        kind = RuntimeWarning if diverged else StuckSwitchWarning
        if report.advice and kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"Epoch {epoch + 1}: {report.advice}", kind, stacklevel=1)

    def on_train_end(self, logs: Any = None) -> None:
        for optimizer, _ in self._probes:
            optimizer.watch(None)
        self.model.make_train_function(force=bool(self._probes))
        self._probes, self._steered = [], []

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Return a Matplotlib figure of the reports, and save it if `path` is given."""
        from keras_ssm.callbacks.plot import draw  # Matplotlib is slow to import.

        if not self.reports:
            raise ValueError("There is nothing to plot before an epoch has ended.")
        figure = draw(self.reports)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure


def _scalar(optimizer: Composed, name: str) -> float:
    return float(storage.read(optimizer.model_slots[name]))


def _gains(optimizer: Composed) -> Iterator[tuple[str, float]]:
    level = _scalar(optimizer, "log_gain")
    for weight in filter(is_trained, optimizer.trained_weights):
        yield path_of(weight), math.exp(max(level, gain.TABLE) if Form.of(weight).table else level)


def _is_finite(weight: keras.Variable) -> bool:
    return bool(np.isfinite(storage.read(weight)).all())


def _is_auto(optimizer: Composed) -> bool:
    return getattr(optimizer, "threshold", None) == "auto"


def _advice(counts: Counts, auto: bool) -> str | None:
    # At a low rate, "auto" is meant to keep all momentum.
    if not counts.moving or (0 if auto else STUCK_ON) <= counts.share <= STUCK_OFF:
        return None
    if counts.share < STUCK_ON:
        state = "stuck on: it keeps nearly all momentum, so SSM is just Momentum"
    else:
        state = "stuck off: it drops nearly all momentum, so SSM is just SGD"
    advice = f"The switch is {state}."
    if auto:
        return f"{advice} A lower learning rate would keep more."
    if math.isnan(threshold := counts.quantile(SUGGESTED_SHARE)):
        return advice
    return f"{advice} threshold={threshold:.3g} would have dropped about {SUGGESTED_SHARE:.0%}."
