"""Compiling an element-wise job with XLA, once for all the optimizers that need the same one.

TensorFlow never frees what XLA has compiled, and a tuner tries hundreds of shapes. So only the
first few models of a process get code for their own shapes. The weights of later ones are joined
and padded to a standard length, which costs copies and gives the same bits.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_ssm.backends.base.batch import Batch, settled
from keras_ssm.backends.base.types import WEIGHT, Form, Job, Shape, Tensor, Traits, Values
from keras_ssm.backends.tensorflow.batches import Single
from keras_ssm.backends.tensorflow.storage import copies

OWN_CODE_FOR = 8  # Sets of shapes.
LARGEST = 1 << 23  # Weights in all. Above that, the copies would be larger than the code.
seen: set[tuple[Shape, ...]] = set()
Map = Callable[[Job, Sequence[Batch], Values], list[Values]]


@functools.cache
def works_on(device: str) -> bool:
    """Whether XLA can compile for `device`. A plug-in's device may call itself GPU and lack it."""
    try:
        with tf.init_scope(), tf.device(device):
            zero = tf.zeros(())
            trace(lambda x: x + x, True, zero)(zero)
    except tf.errors.OpError:
        return False
    return True


def run(plainly: Map, job: Job, batches: Sequence[Batch], scalars: Values) -> list[Values]:
    """Do what `plainly` does, for dense batches on one device."""
    device, traits = batches[0].sources[WEIGHT].device, tuple(batch.traits for batch in batches)
    with tf.device(device):
        if job.flat and not any(x.optional for x in traits) and _pads(device, traits):
            _run_padded(job, batches, scalars)
            return [{}] * len(batches)

        def filled(sources: list[Values], scalars: Values) -> list[Values]:
            batches = [Single([], *pair) for pair in zip(traits, sources, strict=True)]
            return plainly(job, batches, scalars)

        used = {WEIGHT, *job.reads, *job.writes}
        sources = [{k: _local(x) for k, x in one.sources.items() if k in used} for one in batches]
        return _shared((job.bind, device, traits), filled, sources, scalars)


def _pads(device: str, traits: Sequence[Traits]) -> bool:
    shapes = tuple(x.form.shape for x in traits)
    if len(seen) < OWN_CODE_FOR:
        seen.add(shapes)
    # On a GPU, Keras compiles the whole step for each model anyway.
    on_cpu = tf.DeviceSpec.from_string(device).device_type == "CPU"
    return on_cpu and shapes not in seen and sum(map(math.prod, shapes)) <= LARGEST


def _run_padded(job: Job, batches: Sequence[Batch], scalars: Values) -> None:
    kinds = collections.defaultdict(list)
    for batch in batches:
        kinds[dataclasses.replace(batch.traits, form=Form(()))].append(batch)
    for traits, members in kinds.items():
        sizes = [math.prod(batch.traits.form.shape) for batch in members]
        power = 1 << max(sum(sizes) - 1, 1023).bit_length()
        sizes.append((power * 3 // 4 if sum(sizes) <= power * 3 // 4 else power) - sum(sizes))
        padding = tf.zeros(sizes[-1], traits.dtype)
        values = {
            name: tf.concat([*(tf.reshape(x.read(name), [-1]) for x in members), padding], 0)
            for name in members[0].sources
            if name in (WEIGHT, *job.reads)
        }

        def pure(values: Values, scalars: Values, traits: Traits = traits) -> Values:
            return settled(Single.arrays, job.late, values, job.bind(scalars)(traits, values))

        for name, joined in _shared((job.bind, traits), pure, values, scalars).items():
            for batch, part in zip(members, tf.split(joined, sizes), strict=False):
                batch.write(name, tf.reshape(part, batch.traits.form.shape))


def _shared(key: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function under XLA, and compile it unless its like was compiled before."""
    specs = tf.nest.map_structure(lambda x: f"{x.shape} {x.dtype}", arguments)
    cell = _cell((key, str(specs)))
    if not cell:
        cell.append(trace(function, True, *arguments))
        # It holds weak references to the first caller's variables, and would fail once they die.
        cell[0].set_variables([])
    return cell[0](*arguments)


@functools.lru_cache(maxsize=64)
def _cell(key: Hashable) -> list[Any]:
    return []


def _local(x: Any) -> Any:
    """Return a tensor as it is, and of a mirrored variable the copy that it stands for here."""
    return next(y for y in copies(x) if y.device == x.device) if isinstance(x, tf.Variable) else x


def trace(function: Callable[..., Any], jit: bool | None, *arguments: Any) -> Any:
    """Return `function` as a graph for these arguments, and with `jit` as one for XLA."""

    def spec(x: Tensor) -> Any:
        return x if isinstance(x, tf.Variable) else tf.TensorSpec(x.shape, x.dtype)

    # Rules hold no control flow on tensors, and AutoGraph would double the time to trace them.
    @tf.function(jit_compile=jit, autograph=False)
    def keras_ssm_update(*arguments: Any) -> Any:
        return function(*arguments)

    return keras_ssm_update.get_concrete_function(*tf.nest.map_structure(spec, arguments))
