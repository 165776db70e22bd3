"""What all optimizers of a race share: the model, the data, the loss and what is scored."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from keras_ssm import checks
from keras_ssm.experiments import baselines, limits
from keras_ssm.experiments.data.dataset import Split
from keras_ssm.experiments.data.feeds import Feed

OneLoss: TypeAlias = str | keras.Loss | Callable[..., object]
Loss: TypeAlias = OneLoss | Sequence[OneLoss] | Mapping[str, OneLoss]
OneMetric: TypeAlias = str | keras.Metric | Callable[..., object]
Metric: TypeAlias = OneMetric | Mapping[str, OneMetric]
Callbacks: TypeAlias = (
    Sequence[keras.callbacks.Callback] | Callable[[], Sequence[keras.callbacks.Callback]]
)


class Compiled(NamedTuple):
    """A new model, its outputs for the data's sample, and the names of the metrics it brought."""

    model: keras.Model
    outputs: Any
    own_metrics: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Task:
    """What every optimizer of a comparison trains. See `compare` for the attributes.

    Attributes:
        validation: The data whose scores the callbacks see, if that is not the scored split.
    """

    build: Callable[[], keras.Model]
    data: Feed
    loss: Loss | None
    metric: Metric | None
    epochs: int
    mixed_precision: bool = False
    higher_is_better: bool = True
    loss_weights: Sequence[float] | Mapping[str, float] | None = None
    class_weight: Mapping[int, float] | None = None
    callbacks: Callbacks = ()
    validation: Feed | None = None

    def __post_init__(self) -> None:
        limits.count("epochs", self.epochs)

    @property
    def steps(self) -> int:
        """The number of batches in a run."""
        return self.epochs * self.data.steps

    def compile(self, optimizer: keras.Optimizer, seed: int) -> Compiled:
        """Build the model of a seed, ready to train with `optimizer`."""
        with _precision(self.mixed_precision):
            keras.utils.set_random_seed(seed)
            model = self.build()
            outputs = _outputs(model, self.data.sample)
            own = frozenset(metric.name for metric in model.metrics)
            metrics = self._metrics(outputs, own)
            weighted = next(self.data.scored()).weights is not None
            # Keras's default, jit_compile="auto", compiles the whole step wherever there is a GPU.
            model.compile(
                optimizer,
                self.loss,
                self.loss_weights,
                **{"weighted_metrics" if weighted else "metrics": metrics},
            )
            model.optimizer.build(model.trainable_variables)
        return Compiled(model, outputs, own)

    def loss_and_score(self, compiled: Compiled, logs: Mapping[str, Any]) -> tuple[float, float]:
        """Pick the loss and the score from Keras's logs."""
        loss = logs[next(name for name in ("loss", "total_loss", *logs) if name in logs)]
        if self.metric is None:
            return float(loss), float(loss)
        if self._is_own(compiled.own_metrics):
            return float(loss), float(logs[str(self.metric)])
        added = [name for name in logs if name not in compiled.own_metrics]
        name = min(added, key=lambda name: name == "loss" or name.endswith("_loss"))
        if np.size(score := keras.ops.convert_to_numpy(logs[name])) != 1:
            checks.refuse("metric", name, "one number, such as an average over the classes")
        return float(loss), float(score.item())

    @functools.cached_property
    def baseline(self) -> baselines.Baseline:
        """The score of a constant answer, or of the untrained model where there is none."""
        compiled = self.compile(keras.optimizers.SGD(), seed=0)
        model, scorer = compiled.model, self.loss if self.metric is None else self.metric
        # A model's own loss or metric is no function of the answer alone.
        own_loss = model.losses or type(model).compute_loss is not keras.Model.compute_loss
        own = (
            bool(own_loss or self.loss is None)
            if self.metric is None
            else self._is_own(compiled.own_metrics)
        )
        if own or not (answer := baselines.constant(self.data, model, compiled.outputs, scorer)):
            logs = model.evaluate(**self.data.scoring(), verbose=0, return_dict=True)
            return baselines.Baseline("untrained model", self.loss_and_score(compiled, logs)[1])
        total, count = 0.0, 0
        for batch in self.data.scored():
            x, y, weights = tensors(batch)
            if self.metric is None:
                loss = model.compute_loss(x, y, answer.like(batch), weights, training=False)
                total, count = total + float(loss) * len(batch), count + len(batch)
            else:
                logs = model.compute_metrics(x, y, answer.like(batch), weights)
        score = total / count if count else self.loss_and_score(compiled, logs)[1]
        return baselines.Baseline(answer.name, score)

    def _is_own(self, own_metrics: frozenset[str]) -> bool:
        return isinstance(self.metric, str) and self.metric in own_metrics

    def _metrics(self, outputs: Any, own: frozenset[str]) -> Any:
        if self.metric is None or self._is_own(own):
            return None
        if self.data.sample.y is None:
            checks.refuse("metric", self.metric, f"None or one of the model's own: {sorted(own)}")
        if isinstance(self.metric, Mapping):
            return {output: _fresh(metric) for output, metric in self.metric.items()}
        if len(keras.tree.flatten(outputs)) > 1:
            checks.refuse("metric", self.metric, "{output name: metric} with several outputs")
        return [_fresh(self.metric)]


def tensors(batch: Split) -> list[Any]:
    """Return x, y and the sample weights, with tensors for arrays of numbers."""

    def convert(array: np.ndarray | None) -> Any:
        if array is None or array.dtype.kind not in "buif":
            return array
        return keras.ops.convert_to_tensor(array, "float32" if array.dtype == float else None)

    return [keras.tree.map_structure(convert, part) for part in (batch.x, batch.y, batch.weights)]


def _outputs(model: keras.Model, sample: Split) -> Any:
    wanted, given = getattr(model, "inputs", None), keras.tree.flatten(sample.x)
    if wanted and len(wanted) > len(given):
        raise ValueError(
            f"The model has {len(wanted)} inputs, but x has {len(given)}. Write several inputs as "
            "a list or a dict: ([x1, x2], y)."
        )
    if type(model).call is not keras.Model.call:
        return model(sample.x)
    if type(model).test_step is keras.Model.test_step:
        raise ValueError("The model has neither `call` nor `test_step`, so it cannot be scored.")
    return None


def _fresh(metric: Any) -> Any:
    if isinstance(metric, keras.Metric):  # One that wraps a user's function cannot be copied.
        metric.reset_state()
    return metric


@contextlib.contextmanager
def _precision(mixed: bool) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_float16" if mixed else before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)
