"""Compiling a job with XLA, once for all the optimizers that need the same one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from keras_ssm.backends.base.types import Job, Scalars, Tensor, Unit, Variable
from keras_ssm.backends.tensorflow.arrays import native
from keras_ssm.backends.tensorflow.storage import copies

Compiled = Callable[[list[Tensor], Scalars], Any]


@functools.cache
def works_on(device: str) -> bool:
    """Whether XLA can compile for `device`. A plug-in's device may call itself GPU and lack it."""
    try:
        with tf.init_scope(), tf.device(device):
            zero = tf.zeros(())
            tf.function(lambda x: x + x, jit_compile=True).get_concrete_function(zero)(zero)
    except tf.errors.OpError:
        return False
    return True


def with_captures(job: Job, units: Sequence[Unit], inputs: list[Tensor], scalars: Scalars) -> Any:
    """Compile a job for these very variables."""
    return trace(lambda inputs, scalars: job(units, inputs, scalars), True, inputs, scalars)


def with_arguments(
    job: Job, key: Hashable, units: Sequence[Unit], inputs: list[Tensor], scalars: Scalars
) -> Compiled:
    """Compile a job that gets its variables as arguments, so that other models can use it."""
    variables = [[_local(x) for x in (unit.weight, *unit.slots.values())] for unit in units]
    blanks = [dataclasses.replace(x, weight=None, slots=dict.fromkeys(x.slots)) for x in units]

    def filled(variables: list[list[Variable]], inputs: list[Tensor], scalars: Scalars) -> Any:
        units = [
            dataclasses.replace(x, weight=weight, slots=dict(zip(x.slots, slots, strict=True)))
            for x, (weight, *slots) in zip(blanks, variables, strict=True)
        ]
        return job(units, inputs, scalars)

    layout = (key, variables[0][0].device, *((unit.traits, *unit.slots) for unit in units))
    call = functools.partial(shared(layout, filled, variables, inputs, scalars), variables)
    # An eager call would check each variable again every time.
    return trace(lambda *x: call(*x), None, inputs, scalars) if tf.executing_eagerly() else call


def shared(key: Hashable, function: Callable[..., Any], *arguments: Any) -> Any:
    """Compile a function that ends with the scalars, unless its like was compiled before.

    TensorFlow never frees what XLA has compiled, so a loop over models must not compile anew.
    """
    specs = [(tuple(x.shape), x.dtype) for x in tf.nest.flatten(arguments) if x is not None]
    cell = _cell((key, *arguments[-1], *specs))
    if not cell:
        cell.append(trace(function, True, *arguments))
        # It holds weak references to the first caller's variables, and would fail once they die.
        cell[0].set_variables([])
    return cell[0]


@functools.lru_cache(maxsize=64)
def _cell(key: Hashable) -> list[Any]:
    return []


def _local(variable: Variable) -> tf.Variable:
    """Return the copy that a mirrored variable stands for here."""
    device = native(variable).device
    return next(x for x in copies(variable) if x.device == device)


def trace(function: Callable[..., Any], jit: bool | None, *arguments: Any) -> Any:
    """Return `function` as a graph for these arguments, and with `jit` as one for XLA."""

    def spec(x: Any) -> Any:
        return x if x is None or isinstance(x, tf.Variable) else tf.TensorSpec(x.shape, x.dtype)

    # Rules hold no control flow on tensors, and AutoGraph would double the time to trace them.
    @tf.function(jit_compile=jit, autograph=False)
    def keras_ssm_update(*arguments: Any) -> Any:
        return function(*arguments)

    return keras_ssm_update.get_concrete_function(*tf.nest.map_structure(spec, arguments))
