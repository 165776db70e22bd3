"""The trivial answer that a run must beat: the mean, or the commonest class."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_ssm.experiments.data.dataset import Split
from keras_ssm.experiments.data.feeds import Feed


class Baseline(NamedTuple):
    """What is answered, in words, and its score."""

    name: str
    score: float


@dataclasses.dataclass(frozen=True)
class Answer:
    """One vector for each output of a model, to be given whatever the input."""

    name: str
    model: keras.Model
    outputs: Any
    vectors: list[np.ndarray]

    def like(self, batch: Split) -> Any:
        """Return the answer as the model's outputs for a batch."""
        outputs = keras.tree.flatten(self.outputs)
        targets = _per_output(batch.y, self.model, self.outputs)
        flat = []
        for output, y, vector in zip(outputs, targets, self.vectors, strict=True):
            shape = y.shape[: len(output.shape) - 1] + vector.shape if output.ndim > 1 else len(y)
            flat.append(keras.ops.convert_to_tensor(np.full(shape, vector, "float32")))
        return keras.tree.pack_sequence_as(self.outputs, flat)


def constant(data: Feed, model: keras.Model, outputs: Any, scorer: Any) -> Answer | None:
    """Return the mean of the scored targets, or None if they are not shaped like the outputs.

    The mean of labels is the share of each class, whose greatest entry is the commonest class.

    Args:
        outputs: The model's outputs for `data.sample`.
        scorer: The loss or metric that will score the answer, which may want logits.
    """
    flat, samples = keras.tree.flatten(outputs), _per_output(data.sample.y, model, outputs)
    if outputs is None or len(samples) != len(flat) or not all(map(_fits, samples, flat)):
        return None
    widths = [output.shape[-1] if output.ndim > 1 else 1 for output in flat]
    sparse = [y.size != np.prod(x.shape) for y, x in zip(samples, flat, strict=True)]
    sums, totals = [np.zeros(width) for width in widths], np.zeros(len(flat))
    binary = [True] * len(flat)
    for batch in data.scored():
        weights = _per_output(batch.weights, model, outputs)
        for i, y in enumerate(_per_output(batch.y, model, outputs)):
            rows = y.reshape(-1, 1 if sparse[i] else widths[i])
            given = weights[i % len(weights)] if weights else None
            weight = np.ones(len(y)) if given is None else given.ravel()
            weight = np.repeat(weight, len(rows) // len(weight))
            if sparse[i]:
                known = (rows[:, 0] >= 0) & (rows[:, 0] < widths[i])  # Others mean "ignore".
                weight = weight[known]
                sums[i] += np.bincount(rows[known, 0].astype(int), weight, widths[i])
            else:
                sums[i] += weight @ rows
                binary[i] &= bool(np.isin(rows, (0, 1)).all())
            totals[i] += weight.sum()
    vectors = [total / (count or 1) for total, count in zip(sums, totals, strict=True)]
    scorers = _per_output(scorer, model, outputs)
    for i, vector in enumerate(vectors):
        if _wants_logits(one := scorers[i % len(scorers)]):
            share = np.clip(vector, 1e-7, 1 - 1e-7)
            vectors[i] = np.log(share) - ("Binary" in type(one).__name__) * np.log1p(-share)
    classes = all(a or b for a, b in zip(sparse, binary, strict=True))
    return Answer("commonest class" if classes else "mean", model, outputs, vectors)


def _per_output(nest: Any, model: keras.Model, outputs: Any) -> list[Any]:
    """Return targets, weights or losses in the order of the model's outputs."""
    if isinstance(nest, Mapping):
        names = sorted(outputs) if isinstance(outputs, Mapping) else []
        return [nest.get(name) for name in names or getattr(model, "output_names", list(nest))]
    return [] if nest is None else list(nest) if isinstance(nest, tuple | list) else [nest]


def _fits(y: Any, output: Any) -> bool:
    if not isinstance(y, np.ndarray) or y.dtype.kind not in "buif":
        return False
    shape = tuple(output.shape)
    if y.shape == shape or (*y.shape, 1) == shape or y.shape == (*shape, 1):
        return True
    return y.shape in (shape[:-1], (*shape[:-1], 1)) and bool((y == np.floor(y)).all())


def _wants_logits(scorer: Any) -> bool:
    return hasattr(scorer, "get_config") and bool(scorer.get_config().get("from_logits"))
