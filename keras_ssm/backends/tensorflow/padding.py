"""A job on all weights joined and padded to a standard length, so that any model can reuse it.

TensorFlow never frees what XLA has compiled, and a tuner tries hundreds of shapes. Joining costs
copies, so the first few models of a process get code for their own shapes. Both give the same bits.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_ssm.backends.base.types import Form, Job, Scalars, Shape, Tensor, Unit
from keras_ssm.backends.tensorflow import xla
from keras_ssm.backends.tensorflow.arrays import native

OWN_CODE_FOR = 8  # Sets of shapes.
LARGEST = 1 << 23  # Weights in all. Above that, the copies would be larger than the code.
seen: set[tuple[Shape, ...]] = set()


def is_due(units: Sequence[Unit]) -> bool:
    """Whether these weights should do without code of their own."""
    shapes = tuple(unit.traits.form.shape for unit in units)
    if len(seen) < OWN_CODE_FOR:
        seen.add(shapes)
    # On a GPU, Keras compiles the whole step for each model anyway.
    on_cpu = tf.DeviceSpec.from_string(native(units[0].weight).device).device_type == "CPU"
    return on_cpu and shapes not in seen and sum(map(math.prod, shapes)) <= LARGEST


class _Held:
    """A tensor that passes for a variable."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype

    def __tf_tensor__(self, dtype: Any = None, name: Any = None) -> Tensor:
        return self.tensor

    def assign(self, tensor: Tensor) -> None:
        self.tensor = tensor


def with_padding(job: Job, key: Hashable, units: Sequence[Unit], *arguments: Any) -> xla.Compiled:
    """Return a graph that runs an element-wise job once for each kind of weight."""
    return xla.trace(functools.partial(_run, job, key, units), None, *arguments)


def _run(
    job: Job, key: Hashable, units: Sequence[Unit], inputs: list[Tensor], scalars: Scalars
) -> None:
    kinds = collections.defaultdict(list)
    for unit, x in zip(units, inputs, strict=True):
        variables = [native(variable) for variable in (unit.weight, *unit.slots.values())]
        kinds[variables[0].dtype, unit.traits.decays].append((unit, variables, x))
    for members in kinds.values():
        some, rows, tensors = zip(*members, strict=True)
        sizes = [math.prod(unit.traits.form.shape) for unit in some]
        sizes.append(_standard(sum(sizes)) - sum(sizes))
        columns = list(zip(*rows, strict=True))
        joined = None if tensors[0] is None else _joined(tensors, sizes[-1])
        results = _compiled(
            job, key, some[0], [_joined(x, sizes[-1]) for x in columns], joined, scalars
        )
        for column, result in zip(columns, results, strict=True):
            for variable, part in zip(column, tf.split(result, sizes), strict=False):
                variable.assign(tf.reshape(part, variable.shape))


def _standard(size: int) -> int:
    """Round up to a power of two, or to three quarters of one."""
    power = 1 << max(size - 1, 1023).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _joined(tensors: Sequence[Tensor], padding: int) -> Tensor:
    parts = [tf.reshape(x, [-1]) for x in tensors]
    return tf.concat([*parts, tf.zeros(padding, parts[0].dtype)], 0)


def _compiled(job: Job, key: Hashable, like: Unit, *arguments: Any) -> list[Tensor]:
    traits = dataclasses.replace(like.traits, form=Form(tuple(arguments[0][0].shape)))
    names = tuple(like.slots)

    def pure(values: list[Tensor], x: Tensor, scalars: Scalars) -> list[Tensor]:
        weight, *slots = held = list(map(_Held, values))
        unit = Unit(
            weight, dict(zip(names, slots, strict=True)), traits, (0,), (traits.form.shape,)
        )
        job([unit], [x], scalars)
        return [one.tensor for one in held]

    return xla.shared((key, "padded", traits, *names), pure, *arguments)(*arguments)
